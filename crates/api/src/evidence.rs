//! What proxies have reported.

use rbacd_evidence::{Cause, Coverage, Decided, Grouping};
use rbacd_policy::Name;
use serde::{Deserialize, Serialize};

use crate::Unasked;

pub const MAX_DECISIONS: usize = 10_000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DecisionFilter {
    pub namespace: Option<String>,
    pub workload: Option<Name>,
    /// One, or several with commas between them.
    pub outcome: Option<String>,
    pub cause: Option<Cause>,
    pub caller: Option<String>,
    pub port: Option<u16>,
    pub path: Option<String>,
    pub rule: Option<String>,
    pub policy: Option<Name>,
    pub search: Option<String>,
    pub group: Option<Grouping>,
    pub since_seconds: Option<u32>,
    pub limit: Option<usize>,
    /// The `cursor` of an earlier answer.
    pub after: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DryRunQuestion {
    /// `NS/NAME`, or several with commas between them.
    pub policy: String,
    pub since_seconds: Option<u32>,
    pub min_requests: Option<u64>,
    pub min_seconds: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SuggestQuestion {
    pub namespace: Option<String>,
    pub workload: Option<Name>,
    pub since_seconds: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DecisionList {
    pub decisions: Vec<Decided>,
    pub truncated: bool,
    pub cursor: String,
    #[serde(flatten)]
    pub coverage: Coverage,
}

/// An answer, and the replicas whose evidence is missing from it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gathered<T> {
    #[serde(flatten)]
    pub answer: T,
    pub unasked: Vec<Unasked>,
}
