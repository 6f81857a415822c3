//! Questions about the policies that a server holds.

use rbacd_analysis::diff::Outcome;
use rbacd_policy::{Diagnostic, Name, WorkloadRef};
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NameQuestion {
    pub workload: WorkloadRef,
    /// For a workload that names none.
    pub namespace: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CallersQuestion {
    pub workload: Name,
    pub port: Option<u16>,
    pub method: Option<String>,
    pub path: Option<String>,
    pub host: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ValidateQuestion {
    pub namespace: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Validation {
    pub diagnostics: Vec<Diagnostic>,
    /// How many security resources were looked at.
    pub resources: usize,
    /// Where they are, unless that is everywhere.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespaces: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DiffQuestion {
    pub manifests: Vec<Value>,
    /// For manifests that name none.
    pub namespace: String,
    /// They replace the policies of every namespace that the viewer may read.
    #[serde(default)]
    pub all_namespaces: bool,
}

/// A diff in each form that `rbacd diff` prints, and what its exit status depends on.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DiffAnswer {
    pub diff: Value,
    pub text: String,
    pub markdown: String,
    #[serde(flatten)]
    pub outcome: Outcome,
}
