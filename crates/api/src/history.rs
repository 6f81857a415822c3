//! Revisions, and the way back to one.

use rbacd_history::{Revision, Step};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HistoryQuestion {
    pub namespace: String,
    /// Of a history, asks for this revision's manifests too. Of a plan, the default is the set before the present one.
    pub revision: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HistoryAnswer {
    pub namespace: String,
    /// The revision that the cluster holds. `None` if that is not recorded.
    pub current: Option<u64>,
    /// The oldest first.
    pub revisions: Vec<Revision>,
    pub warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub manifests: Option<Vec<Value>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RollbackPlan<Diff = Value> {
    /// The revision that the cluster holds. `None` if that is not recorded.
    pub from: Option<u64>,
    pub to: u64,
    /// Whether these policies reach every namespace.
    pub is_root_namespace: bool,
    /// As `rbacd diff` prints it, in JSON and as text. A client only passes it on.
    pub diff: Diff,
    pub diff_text: String,
    pub steps: Vec<Step>,
    pub warnings: Vec<String>,
    /// Why the steps must not be taken.
    pub refusal: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ComparisonQuestion {
    pub namespace: String,
    pub from: u64,
    /// `None` is the present state.
    pub to: Option<u64>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RevisionComparison {
    pub namespace: String,
    pub from: u64,
    /// `None` for a present state that is not recorded.
    pub to: Option<u64>,
    /// The resources that differ, each before and after.
    pub changes: Vec<Step>,
    /// For the workloads that exist now, as `rbacd diff` prints it.
    pub diff: Value,
    pub diff_text: String,
}
