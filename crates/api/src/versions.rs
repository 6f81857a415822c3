//! What an installation runs.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct NoQuestion {}

#[derive(Serialize, Deserialize)]
pub struct Versions {
    /// Of the replica that answers.
    pub server: String,
    /// Of the other replicas, by name. `None` for one that does not say.
    pub replicas: BTreeMap<String, Option<String>>,
    /// How many connected proxies run each version of Envoy.
    pub envoy: BTreeMap<String, usize>,
}
