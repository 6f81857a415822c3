//! Questions about the policies that a server holds.

use rbacd_policy::WorkloadRef;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NameQuestion {
    pub workload: WorkloadRef,
    /// For a workload that names none.
    pub namespace: String,
}
