//! The policy that keeps callers from going round a waypoint.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError},
};

use serde_json::json;

use crate::{AuthorizationPolicy, Shared};

/// The waypoints' identities, and the ports that are not behind them.
type Terms = (Vec<String>, Vec<u16>);

const LEAST_PRUNED: usize = 64;

/// Profiles compare policies by identity, so workloads with equal terms must get the very same one.
#[derive(Debug, Default)]
pub(crate) struct Guards(Mutex<Known>);

#[derive(Debug, Default)]
struct Known {
    policies: HashMap<Terms, Shared<AuthorizationPolicy>>,
    /// How many were in use at the last pruning.
    kept: usize,
}

impl Guards {
    pub fn get(&self, terms: Terms) -> Shared<AuthorizationPolicy> {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if known.policies.len() > 2 * known.kept + LEAST_PRUNED {
            known.policies.retain(|_, policy| !policy.is_unique());
            known.kept = known.policies.len();
        }
        known.policies.entry(terms).or_insert_with_key(guard).clone()
    }
}

fn guard((principals, ports): &Terms) -> Shared<AuthorizationPolicy> {
    let mut rule = json!({});
    if !principals.is_empty() {
        rule["from"] = json!([{"source": {"notPrincipals": principals}}]);
    }
    if !ports.is_empty() {
        rule["to"] = json!([{"operation": {"notPorts": Vec::from_iter(ports.iter().map(u16::to_string))}}]);
    }
    AuthorizationPolicy::built_in_deny("waypoint-only", rule)
}
