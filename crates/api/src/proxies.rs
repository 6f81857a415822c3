//! Which proxy holds what.

use std::{collections::BTreeMap, fmt};

use jiff::Timestamp;
use rbacd_policy::{Diagnostic, Name};
use rbacd_sources::{KeyHealth, SourceHealth};
use rbacd_status::{Coverage, ProxyState, ProxyStatus, Rollout};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProxyFilter {
    pub namespace: Option<String>,
    pub workload: Option<Name>,
    pub state: Option<ProxyState>,
    /// Proxies that enforce this policy, or are about to.
    pub policy: Option<Name>,
    /// Lists only the first few proxies that need a look, which may lack their `types`.
    #[serde(default)]
    pub summary: bool,
    /// A page ends with the namespace in which its workloads reach this number.
    pub limit: Option<usize>,
    /// The `next` of the page before.
    pub after: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProxyList {
    pub proxies: Vec<ProxyStatus>,
    /// Also of the proxies that a summary leaves out.
    pub states: BTreeMap<ProxyState, usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
    #[serde(flatten)]
    pub coverage: Coverage,
    /// The replicas whose proxies are missing.
    #[serde(default)]
    pub unasked: Vec<Unasked>,
    /// How many replicas run each version of rbacd.
    #[serde(default)]
    pub server_versions: BTreeMap<String, usize>,
    pub source: Option<SourceHealth>,
    pub key_sets: Vec<KeyHealth>,
    /// The caller may not read every namespace.
    #[serde(default)]
    pub key_sets_hidden: bool,
    /// The errors of stored policies, which fail closed.
    pub diagnostics: Vec<Diagnostic>,
}

impl ProxyList {
    pub const MAX_DIAGNOSTICS: usize = 200;

    pub fn append(&mut self, page: Self) {
        self.proxies.extend(page.proxies);
        for (state, count) in page.states {
            *self.states.entry(state).or_default() += count;
        }
        self.next = page.next;
        self.coverage.unprotected.extend(page.coverage.unprotected);
        self.coverage.missing_proxies.extend(page.coverage.missing_proxies);
        self.coverage.unconfirmable += page.coverage.unconfirmable;
        for unasked in page.unasked {
            if self.unasked.iter().all(|known| known.replica != unasked.replica) {
                self.unasked.push(unasked);
            }
        }
        self.diagnostics.extend(page.diagnostics);
        self.diagnostics.truncate(Self::MAX_DIAGNOSTICS);
    }
}

/// A replica whose part is missing from an answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Unasked {
    pub replica: String,
    pub reason: String,
}

impl fmt::Display for Unasked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "replica {} could not be asked, so its proxies are missing: {}", self.replica, self.reason)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct RolloutQuestion {
    /// None asks about all.
    pub policies: Vec<Name>,
    /// The policies are expected to be gone.
    pub deleted: bool,
    /// How long to wait for the proxies before answering "not done". At most a minute is used.
    pub timeout_ms: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutAnswer {
    #[serde(flatten)]
    pub rollout: Rollout,
    /// Why the current state cannot be known for now. Asking again may help.
    pub unavailable: Option<String>,
}

#[derive(Deserialize)]
pub struct SyncFilter {
    pub namespace: Option<String>,
}

/// A proxy in the form that Istio's tools read.
#[derive(Serialize)]
pub struct SyncStatus {
    pub cluster_id: &'static str,
    pub proxy: String,
    pub proxy_type: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub istio_version: Option<String>,
    /// `cluster_sent`, `listener_acked` and so on.
    #[serde(flatten)]
    pub nonces: BTreeMap<String, String>,
    /// By type URL.
    pub resources: BTreeMap<&'static str, SyncResource>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SyncResource {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub acked: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent_time: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_error: Option<String>,
}
