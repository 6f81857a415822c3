//! Which ALLOW rules traffic uses.

use std::collections::BTreeMap;

use jiff::Timestamp;
use rbacd_counts::{Counting, Ledger, Usage};
use rbacd_policy::Name;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct UnusedQuestion {
    /// Of the policies.
    pub namespace: Option<String>,
    /// Asks about this many past seconds, in place of all the time since counting began.
    pub for_seconds: Option<u32>,
    pub tighten: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UnusedAnswer {
    #[serde(flatten)]
    pub usage: Usage,
    /// If they were asked for, the policies that have unused rules, without those.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tightened: Vec<Value>,
    pub warnings: Vec<String>,
}

/// One replica's part.
#[derive(Default, Serialize, Deserialize)]
pub struct OwnCounts {
    /// By namespace.
    pub ledgers: BTreeMap<String, Ledger>,
    /// The workloads of which some proxy does not count everything.
    pub counting: BTreeMap<Name, Counting>,
    /// By owner, when one of Istio's sidecars last reported.
    #[serde(default)]
    pub heard: BTreeMap<Name, Timestamp>,
}
