//! How much was judged of each workload, and whether that is enough.

use jiff::Timestamp;
use rbacd_policy::{AuthorizationPolicy, Catalog, Enforcer, Name, Workload};
use serde::{Deserialize, Serialize};

use super::trial::reaches;
use crate::{Tally, tcp_ports};

/// What each policy needs on each workload that it selects.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Enough {
    pub min_requests: u64,
    /// From the first request to the last.
    pub min_seconds: u32,
}

impl Default for Enough {
    fn default() -> Self {
        Self { min_requests: 10, min_seconds: 0 }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Judged {
    #[serde(rename = "judged")]
    pub count: u64,
    pub first_seen: Option<Timestamp>,
    pub last_seen: Option<Timestamp>,
    /// Like requests are counted together, so the count may have begun before `first_seen`.
    pub counts_earlier: bool,
}

impl Judged {
    /// A row can be older than the window, but the rows beside it have aged out, so that time does not count.
    pub(super) fn of(tally: Tally, window_start: Timestamp) -> Self {
        let first_seen = Some(tally.first_seen.max(window_start));
        Self {
            count: tally.count,
            first_seen,
            last_seen: Some(tally.last_seen),
            counts_earlier: tally.first_seen < window_start,
        }
    }

    pub(super) fn add(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.first_seen = self.first_seen.into_iter().chain(other.first_seen).min();
        self.last_seen = self.last_seen.max(other.last_seen);
        self.counts_earlier |= other.counts_earlier;
    }

    pub fn seconds(&self) -> u64 {
        let span = self.first_seen.zip(self.last_seen).map(|(first, last)| last.duration_since(first).as_secs());
        span.unwrap_or_default().try_into().unwrap_or_default()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Traffic {
    pub workload: Name,
    #[serde(flatten)]
    pub judged: Judged,
    /// Why nothing can be promised of it.
    pub shortfall: Option<Shortfall>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shortfall {
    /// `unprotected`, `not-ours`, `open-connections`, `not-reporting`, `no-traffic`, `too-few` or `too-short`.
    pub code: String,
    pub message: String,
}

impl Shortfall {
    fn new(code: &str, message: String) -> Self {
        Self { code: code.to_owned(), message }
    }

    pub(super) fn of_silent_istio() -> Self {
        Self::new("not-ours", "Istio enforces it, and has reported nothing; see `rbacd telemetry`".to_owned())
    }

    pub(super) fn of_absent_proxy() -> Self {
        Self::new("not-reporting", "no connected proxy of it holds the policy; see `rbacd status`".to_owned())
    }

    /// For traffic that no proxy reports.
    pub(super) fn of_proxy(catalog: &Catalog, workload: &Workload, policy: &AuthorizationPolicy) -> Option<Self> {
        let not_ours =
            |whose| Some(Self::new("not-ours", format!("{whose} enforces it, and reports nothing to rbacd")));
        match catalog.enforcer(workload) {
            Enforcer::Istio if catalog.is_istio_gateway(workload) => return not_ours("Istio"),
            Enforcer::Istio => {
                let ports = tcp_ports(&catalog.effective_profile(workload), workload);
                if let Some(port) = ports.into_iter().find(|port| reaches(policy, *port)) {
                    let message = format!("port {port} may be TCP, and Istio reports no connection that is still open");
                    return Some(Self::new("open-connections", message));
                }
            }
            Enforcer::Ztunnel => return not_ours("ztunnel"),
            Enforcer::Rbacd | Enforcer::None(_) => {}
        }
        let found = catalog.unprotected(workload, &policy.meta, &policy.attachment)?;
        let ports = Vec::from_iter(found.ports.iter().map(u16::to_string)).join(", ");
        let place = if ports.is_empty() { ports } else { format!(" on port {ports}") };
        Some(Self::new("unprotected", format!("unprotected{place}: {}; {}", found.gap.cause(), found.gap.remedy())))
    }

    /// `policy`, or a Service, is given where it has to be told from others.
    pub(super) fn of_amount(judged: Judged, enough: Enough, policy: Option<&Name>) -> Option<Self> {
        let Enough { min_requests, min_seconds } = enough;
        let (code, message) = if judged.count == 0 && min_requests > 0 {
            ("no-traffic", "no traffic".to_owned())
        } else if judged.count < min_requests {
            ("too-few", format!("only {} of {min_requests} requests", judged.count))
        } else if judged.seconds() < min_seconds.into() {
            ("too-short", format!("only {} s of {min_seconds} s", judged.seconds()))
        } else {
            return None;
        };
        let about = policy.map(|policy| format!(" for {policy}")).unwrap_or_default();
        Some(Self::new(code, message + &about))
    }
}
