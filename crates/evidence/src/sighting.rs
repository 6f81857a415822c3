//! One request or connection, as a proxy reports it.

use std::{net::IpAddr, str, sync::Arc};

use rbacd_policy::{Fronted, Name, has_hidden_dot_segment};
use serde::{Deserialize, Serialize};
use strum::VariantNames;

use crate::{Cause, Held};

const MAX_PATH: usize = 256;
/// A name, its last dot and a port.
const MAX_HOST: usize = 260;

pub struct Report {
    pub sighting: Sighting,
    pub origin: Origin,
    /// It is about a connection or stream that another report counts.
    pub is_repeat: bool,
}

impl From<Sighting> for Report {
    fn from(sighting: Sighting) -> Self {
        Self { sighting, origin: Origin::default(), is_repeat: false }
    }
}

/// What differs too freely to make a row of its own. A row has that of its latest request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub host: Option<Arc<str>>,
    pub address: Option<IpAddr>,
}

impl Origin {
    /// A host is kept whole or not at all. One with an `@` may hold a password.
    pub fn new(host: &[u8], address: Option<IpAddr>) -> Self {
        let is_plain =
            (1..=MAX_HOST).contains(&host.len()) && host.iter().all(|it| it.is_ascii_graphic() && *it != b'@');
        Self { host: str::from_utf8(host).ok().filter(|_| is_plain).map(Arc::from), address }
    }
}

/// What tells the requests of one row from those of another.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Call {
    /// At a waypoint, what the caller dialled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub destination: Option<Box<Fronted>>,
    /// The port of that, or else of the workload.
    pub port: u16,
    /// The identity in its certificate, without `spiffe://`. `None` is plaintext.
    pub caller: Option<String>,
    /// In a sighting, only for a caller without an identity.
    pub source_ip: Option<IpAddr>,
    /// `None` on TCP, as is `path`.
    pub method: Option<String>,
    pub path: Option<String>,
    /// `path` is only how the real ones start.
    pub path_is_prefix: bool,
}

impl Call {
    pub fn tcp(port: u16, caller: Option<String>, source_ip: Option<IpAddr>) -> Self {
        let source_ip = source_ip.filter(|_| caller.is_none());
        Self { destination: None, port, caller, source_ip, method: None, path: None, path_is_prefix: false }
    }

    /// Leaves out the query, and the parameters after a `;`, where sessions are often named.
    pub fn with_request(self, method: String, target: &[u8]) -> Self {
        let path = target.split(|byte| b"?#".contains(byte)).next().unwrap_or_default();
        let readable = path.iter().take(MAX_PATH).take_while(|byte| byte.is_ascii_graphic()).count();
        let kept = path[..readable].iter().position(|byte| *byte == b';').map_or(readable, |at| at + 1);
        let text = String::from_utf8_lossy(&path[..kept]).into_owned();
        Self { method: Some(method), path: Some(text), path_is_prefix: kept < path.len(), ..self }
    }

    /// `shop/orders:8080`, or at a waypoint `service/shop/orders:80`.
    pub fn place(&self, reporter: &Name) -> String {
        match &self.destination {
            Some(destination) => format!("{destination}:{}", self.port),
            None => format!("{reporter}:{}", self.port),
        }
    }

    /// Enforcing any rule about paths refuses such a request, whatever the rule matches.
    pub(crate) fn hides_dot_segment(&self) -> bool {
        self.path.as_deref().is_some_and(has_hidden_dot_segment)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Sighting {
    pub call: Call,
    pub verdict: Verdict,
    /// Of a refusal. Records of earlier releases lack it.
    pub cause: Option<Cause>,
    /// The first rule by name that matched, of all dry-run DENY policies.
    pub dry_run_deny: Option<String>,
    pub dry_run_allow: DryRunAllow,
    pub audit_rule: Option<String>,
    /// `None` where the proxy held no dry-run policy for the port.
    pub under: Option<Held>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    Passed,
    NoAllowRule,
    /// A DENY rule, or the CUSTOM rule whose authorizer did not agree.
    RefusedBy(String),
    Unauthenticated,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DryRunAllow {
    /// There was no such policy, or the request was refused before it.
    NotAsked,
    Missed,
    /// The first rule by name that matched.
    Matched(String),
}

/// The "would" outcomes suppose that all dry-run policies are enforced together.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case", parse_err_ty = UnknownOutcome, parse_err_fn = unknown_outcome)]
pub enum CallOutcome {
    Denied,
    Unauthenticated,
    WouldDeny,
    WouldAllow,
    Audited,
    /// Reported only because a dry-run policy selects the workload.
    Allowed,
}

#[derive(Debug, thiserror::Error)]
#[error("write one of {}", CallOutcome::VARIANTS.join(", "))]
pub struct UnknownOutcome;

fn unknown_outcome(_: &str) -> UnknownOutcome {
    UnknownOutcome
}

/// Each kind of report has room of its own. Where there is little, later ones get more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::EnumCount, strum::VariantArray)]
pub enum Kind {
    /// Refused or audited, whatever a dry run says.
    Other,
    /// It only missed a dry-run DENY.
    Routine,
    /// Refused, and a dry-run ALLOW matches.
    WouldAllow,
    /// It passed, and a dry-run rule has a view on it.
    Tried,
}

impl Sighting {
    /// One that no dry-run or AUDIT rule has seen.
    pub fn bare(call: Call, verdict: Verdict, cause: Option<Cause>) -> Self {
        Self {
            call,
            verdict,
            cause,
            dry_run_deny: None,
            dry_run_allow: DryRunAllow::NotAsked,
            audit_rule: None,
            under: None,
        }
    }

    pub fn kind(&self) -> Kind {
        let is_tried =
            self.under.is_some() || self.dry_run_deny.is_some() || self.dry_run_allow != DryRunAllow::NotAsked;
        match (&self.verdict, &self.dry_run_allow) {
            _ if self.is_routine() => Kind::Routine,
            (Verdict::Passed, _) if is_tried => Kind::Tried,
            (Verdict::NoAllowRule, DryRunAllow::Matched(_)) => Kind::WouldAllow,
            _ => Kind::Other,
        }
    }

    /// It passed, and no rule has anything to say of it. It shows only that a dry-run DENY was tried.
    pub(crate) fn is_routine(&self) -> bool {
        let is_unremarked = self.dry_run_deny.is_none() && self.audit_rule.is_none();
        self.verdict == Verdict::Passed
            && self.dry_run_allow == DryRunAllow::NotAsked
            && is_unremarked
            && !self.call.hides_dot_segment()
    }

    /// With the rule behind it, if there is one.
    pub(crate) fn outcome(&self) -> (CallOutcome, Option<&String>) {
        match (&self.verdict, &self.dry_run_deny, &self.dry_run_allow) {
            (Verdict::Unauthenticated, ..) => (CallOutcome::Unauthenticated, None),
            (Verdict::RefusedBy(rule), ..) => (CallOutcome::Denied, Some(rule)),
            (Verdict::NoAllowRule, None, DryRunAllow::Matched(rule)) => (CallOutcome::WouldAllow, Some(rule)),
            (Verdict::NoAllowRule, ..) => (CallOutcome::Denied, None),
            (Verdict::Passed, Some(rule), _) => (CallOutcome::WouldDeny, Some(rule)),
            // Beside an enforced ALLOW that let it pass, a dry-run ALLOW that misses changes nothing.
            (Verdict::Passed, None, DryRunAllow::Missed)
                if self.under.as_ref().is_some_and(|it| !it.denies_by_default()) =>
            {
                (CallOutcome::WouldDeny, None)
            }
            (Verdict::Passed, ..) if self.audit_rule.is_some() => (CallOutcome::Audited, self.audit_rule.as_ref()),
            (Verdict::Passed, None, DryRunAllow::Matched(rule)) => (CallOutcome::Allowed, Some(rule)),
            (Verdict::Passed, ..) => (CallOutcome::Allowed, None),
        }
    }

    /// A request that is marked for audit counts as audited whatever else became of it.
    pub(crate) fn has_outcome(&self, wanted: CallOutcome) -> bool {
        self.outcome().0 == wanted || (wanted == CallOutcome::Audited && self.audit_rule.is_some())
    }
}
