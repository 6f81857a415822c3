use serde::{Deserialize, Serialize};

/// The product whose proxies are taken to enforce the policies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdicts {
    Istio,
    #[default]
    Rbacd,
}
