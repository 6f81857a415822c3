//! One thing that a subject must do before it has a hold on an asset.

use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Step {
    pub means: Means,
    pub action: String,
    /// The binding and role that allow the action.
    pub grant: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Means {
    Bind,
    Escalate,
    Impersonate,
    Pod,
    Token,
}
