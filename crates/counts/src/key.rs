//! What a count is kept under.

use std::collections::HashMap;

use rbacd_policy::{Action, AuthorizationPolicy, digest};
use serde_json::json;

/// A rule's text, and the workloads that its policy selects. It stays the same when the rule moves.
pub(crate) type Key = Box<str>;

pub fn is_counted(policy: &AuthorizationPolicy) -> bool {
    policy.action == Action::Allow && !policy.dry_run
}

/// Of each rule, in order. Records hold them, so they must come out the same in every release.
pub(crate) fn keys(policy: &AuthorizationPolicy) -> Vec<Key> {
    let targets = policy.attachment.targets.iter().map(|target| [&target.group, &target.kind, &target.name]);
    let selection = digest(json!([policy.attachment.selector, Vec::from_iter(targets)]));
    let mut seen = HashMap::<u64, u64>::new();
    let key = |rule: &rbacd_policy::Rule| {
        // Envoy names only one of two equal rules.
        let copies = seen.entry(rule.digest).or_default();
        *copies += 1;
        format!("{:016x}", (rule.digest ^ selection).wrapping_add(*copies - 1)).into()
    };
    policy.rules.iter().map(key).collect()
}
