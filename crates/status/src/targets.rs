//! The targets of a policy that no waypoint stands in front of. No workload's guard tells of those.

use rbacd_policy::{Catalog, Code, Object, Verdicts};

/// A sentence for each, unless the policy accepts the gap. Only rbacd's own waypoints are vouched for.
pub fn unguarded_targets(catalog: &Catalog, policy: &Object) -> Vec<String> {
    let Some((meta, attachment)) = policy.meta().zip(policy.attachment()) else { return Vec::new() };
    if attachment.targets.is_empty() || meta.ignores(Code::Unprotected) || catalog.ambient_owner() != Verdicts::Rbacd {
        return Vec::new();
    }
    let targets = catalog.unenforced_targets(&meta.name.namespace, attachment).into_iter();
    targets.map(|(target, why)| format!("nothing enforces {} for {target}: {why}", meta.name)).collect()
}
