//! Whether conditions and rules fit one request.

use std::net::IpAddr;

use serde_json::Value as Json;

use super::{request::SeenRequest, respelling};
use crate::{
    Action, Attribute, Condition, GRPC_WEB_TYPES, Hop, HostSpelling, MeshConfig, Pattern, Request, Rule, Value,
    Verdicts,
};

/// A request at one point of the filter chain.
#[derive(Clone, Debug)]
pub struct Matcher<'a> {
    pub(super) mesh: &'a MeshConfig,
    pub(super) verdicts: Verdicts,
    pub(super) hop: Hop,
    pub(super) takes_grpc_web_for_grpc: bool,
    pub(super) request: &'a Request,
    /// `None` on TCP.
    pub(super) http: Option<SeenRequest>,
}

impl Matcher<'_> {
    /// A DENY or CUSTOM rule also matches a caller that it would match without a doubted `X-Forwarded-For`.
    pub fn matches(&self, action: Action, rule: &Rule) -> bool {
        let all_hold = |conditions: &Vec<Condition>| conditions.iter().all(|it| self.holds(action, it).unwrap_or(true));
        let is_dropped = |condition: &Condition| self.is_dropped(condition);
        // To ztunnel, an entry of which istiod has dropped every field matches nothing.
        let holds = |entry: &Vec<Condition>| all_hold(entry) && (entry.is_empty() || !entry.iter().all(is_dropped));
        let any_holds = |entries: &[Vec<Condition>]| entries.is_empty() || entries.iter().any(holds);
        if any_holds(&rule.from) && any_holds(&rule.to) && all_hold(&rule.when) && !rule.when.iter().any(is_dropped) {
            return !self.is_void(action, rule);
        }
        matches!(action, Action::Deny | Action::Custom)
            && rule.conditions().any(|condition| condition.attribute == Attribute::RemoteIp)
            && self.as_from_peer().is_some_and(|peer| peer.matches(action, rule))
    }

    /// The request as from the peer's own address. `None` unless it names another, and is doubted.
    pub(super) fn as_from_peer(&self) -> Option<Self> {
        let http = self.http.as_ref().filter(|http| http.is_remote_ip_doubted)?;
        let http = SeenRequest { remote_ip: self.request.source_ip, is_remote_ip_doubted: false, ..http.clone() };
        Some(Self { http: Some(http), ..*self })
    }

    /// An ALLOW rule allows nothing if it is incomplete, or if any part of it cannot be checked on TCP.
    pub fn is_void(&self, action: Action, rule: &Rule) -> bool {
        let needs_http = || match self.hop {
            Hop::Ztunnel => rule.is_withheld_from_ztunnel(self.verdicts),
            Hop::Sidecar | Hop::Waypoint => rule.conditions().any(|condition| condition.attribute.is_http_only()),
        };
        action == Action::Allow && (rule.incomplete || (self.http.is_none() && needs_http()))
    }

    /// Whether istiod leaves it out of what ztunnel is sent.
    pub fn is_dropped(&self, condition: &Condition) -> bool {
        self.is_istios_ztunnel() && self.is_unchecked(condition)
    }

    fn is_istios_ztunnel(&self) -> bool {
        self.hop == Hop::Ztunnel && self.verdicts == Verdicts::Istio
    }

    fn is_unchecked(&self, condition: &Condition) -> bool {
        match self.hop {
            Hop::Ztunnel => !condition.reaches_ztunnel(self.verdicts),
            Hop::Sidecar | Hop::Waypoint => self.http.is_none() && condition.attribute.is_http_only(),
        }
    }

    pub fn hop(&self) -> Hop {
        self.hop
    }

    /// Istio's waypoint does not read it.
    fn sni(&self) -> &str {
        if self.hop == Hop::Waypoint && self.verdicts == Verdicts::Istio { "" } else { &self.request.sni }
    }

    /// `None` for an HTTP attribute on TCP, and for what ztunnel does not check.
    pub fn holds(&self, action: Action, condition: &Condition) -> Option<bool> {
        if self.is_unchecked(condition) {
            return None;
        }
        let any_fits = |values: &[Value]| values.iter().any(|value| self.fits(&condition.attribute, value));
        let has_aliases = self.request.principal.is_some() && !self.is_istios_ztunnel();
        let fits = match has_aliases && self.mesh.may_rewrite(condition) {
            true => any_fits(&self.mesh.expand_aliases(condition)),
            false => any_fits(&condition.values),
        };
        let is_respelt = || self.verdicts == Verdicts::Rbacd && action.blocks(condition) && self.respells(condition);
        Some((fits || is_respelt()) != condition.negated)
    }

    fn respells(&self, condition: &Condition) -> bool {
        let Some(http) = &self.http else { return false };
        if condition.attribute == Attribute::Path {
            let path = http.target().0;
            return !http.has_plain_path && condition.values.iter().any(|value| respelling::spells(path, value));
        }
        if self.takes_grpc_web_for_grpc && condition.names_grpc() {
            return self.text_fits(&condition.attribute, GRPC_WEB_TYPES);
        }
        let host = http.first(":authority").filter(|_| condition.attribute.is_host()).unwrap_or_default();
        if !host.contains(':') && !host.ends_with('.') {
            return false;
        }
        let host = host.to_ascii_lowercase();
        condition.texts().flat_map(HostSpelling::others_of).any(|spelling| spelling.matches(&host))
    }

    /// What the request has for `attribute`, for people to read. `None` if it has nothing.
    pub fn actual(&self, attribute: &Attribute) -> Option<String> {
        match attribute {
            Attribute::Principal | Attribute::Namespace | Attribute::ServiceAccount | Attribute::TrustDomain => {
                self.request.principal.clone()
            }
            Attribute::SourceIp | Attribute::RemoteIp | Attribute::DestinationIp => {
                Some(self.address(attribute).to_string())
            }
            Attribute::Port => Some(self.request.port.to_string()),
            Attribute::Sni => Some(self.sni().to_owned()).filter(|sni| !sni.is_empty()),
            Attribute::Path => Some(self.http.as_ref()?.target().0.to_owned()),
            Attribute::Host | Attribute::Method | Attribute::Header(_) => {
                let values: Vec<&str> = self.header_values(attribute).collect();
                (!values.is_empty()).then(|| values.join(", "))
            }
            Attribute::RequestPrincipal => {
                let part = |name| self.claim(&[name]).and_then(Json::as_str);
                Some(format!("{}/{}", part("iss")?, part("sub").unwrap_or_default()))
            }
            Attribute::Claim(path) => self.claim(path).map(Json::to_string),
            Attribute::Metadata { .. } => None,
        }
    }

    fn fits(&self, attribute: &Attribute, value: &Value) -> bool {
        match value {
            Value::Port(port) => *port == self.request.port,
            Value::Range(range) => range.contains(&self.address(attribute)),
            Value::Template(template) => self.http.as_ref().is_some_and(|http| template.matches(http.target().0)),
            Value::Text(text) if *attribute == Attribute::Namespace && self.hop == Hop::Ztunnel => {
                let namespace = self.request.principal.as_deref().and_then(|peer| peer.split('/').nth(2));
                namespace.is_some_and(|namespace| Pattern::of(text).matches(namespace))
            }
            Value::Text(text) if attribute.is_peer_identity() => {
                self.request.principal.as_deref().is_some_and(|peer| identity_fits(attribute, text, peer))
            }
            Value::Text(text) => self.text_fits(attribute, text),
        }
    }

    fn text_fits(&self, attribute: &Attribute, text: &str) -> bool {
        let pattern = Pattern::of(text);
        let string_fits =
            |pattern: Pattern<'_>, claim: &Json| claim.as_str().is_some_and(|value| pattern.matches(value));
        match attribute {
            Attribute::Sni => pattern.matches(self.sni()),
            Attribute::Path => self.http.as_ref().is_some_and(|http| pattern.matches(http.target().0)),
            Attribute::Host | Attribute::Method | Attribute::Header(_) => self.header_values(attribute).any(|value| {
                pattern == Pattern::Present
                    || match self.ignores_case(attribute) {
                        true => Pattern::of(&text.to_ascii_lowercase()).matches(&value.to_ascii_lowercase()),
                        false => pattern.matches(value),
                    }
            }),
            Attribute::RequestPrincipal => {
                let (issuer, subject) = Pattern::of_request_principal(text);
                [("iss", issuer), ("sub", subject)]
                    .into_iter()
                    .all(|(name, pattern)| self.claim(&[name]).is_some_and(|claim| string_fits(pattern, claim)))
            }
            Attribute::Claim(path) => match self.claim(path) {
                Some(Json::Array(members)) => members.iter().any(|member| string_fits(pattern, member)),
                Some(claim) => string_fits(pattern, claim),
                None => false,
            },
            // Metadata comes from filters that rbacd does not configure.
            _ => false,
        }
    }

    fn ignores_case(&self, attribute: &Attribute) -> bool {
        match self.verdicts {
            Verdicts::Istio => *attribute == Attribute::Host,
            Verdicts::Rbacd => attribute.is_host(),
        }
    }

    fn address(&self, attribute: &Attribute) -> IpAddr {
        match (attribute, &self.http) {
            (Attribute::DestinationIp, _) => self.request.destination_ip,
            (Attribute::RemoteIp, Some(http)) => http.remote_ip,
            _ => self.request.source_ip,
        }
    }

    fn header_values<'a>(&'a self, attribute: &Attribute) -> impl Iterator<Item = &'a str> {
        let name = match attribute {
            Attribute::Header(name) if !attribute.is_host() => name,
            Attribute::Method => ":method",
            _ => ":authority",
        };
        self.http.iter().flat_map(move |http| http.values(name))
    }

    fn claim(&self, path: &[impl AsRef<str>]) -> Option<&Json> {
        let (first, rest) = path.split_first()?;
        let top = self.http.as_ref()?.claims.as_ref()?.get(first.as_ref())?;
        rest.iter().try_fold(top, |value, name| value.get(name.as_ref()))
    }
}

/// `peer` has no `spiffe://`.
fn identity_fits(attribute: &Attribute, text: &str, peer: &str) -> bool {
    match attribute {
        // Each star may cross slashes.
        Attribute::Namespace => glob_fits(&format!("*/ns/{text}/*"), &format!("/{peer}")),
        Attribute::ServiceAccount => text.split_once('/').is_some_and(|(namespace, account)| {
            let segments: Vec<&str> = peer.split('/').collect();
            let pair_from = |start: usize, pair: [&str; 2]| {
                segments.windows(2).enumerate().skip(start).find(|(_, window)| *window == pair).map(|(at, _)| at)
            };
            pair_from(1, ["ns", namespace]).and_then(|at| pair_from(at + 2, ["sa", account])).is_some()
        }),
        Attribute::TrustDomain => match Pattern::of(text) {
            Pattern::Present => true,
            Pattern::Exact(domain) => peer.strip_prefix(domain).is_some_and(|rest| rest.starts_with('/')),
            Pattern::Prefix(start) => peer.strip_prefix(start).is_some_and(|rest| rest.contains('/')),
            Pattern::Suffix(end) => {
                let domain_length = peer.find('/').unwrap_or(peer.len());
                let ends_at = |at: usize| peer.get(at..).and_then(|rest| rest.strip_prefix(end));
                (0..=domain_length).any(|at| ends_at(at).is_some_and(|rest| rest.starts_with('/')))
            }
        },
        _ => Pattern::of(text).matches(peer),
    }
}

/// `glob` starts and ends with a star.
fn glob_fits(glob: &str, text: &str) -> bool {
    glob.split('*').try_fold(text, |rest, piece| rest.find(piece).map(|at| &rest[at + piece.len()..])).is_some()
}
