//! The policy that would have allowed a request, had its selector fitted.

use std::cmp::Reverse;

use rbacd_policy::{Action, AuthorizationPolicy, Catalog, Matcher, Workload};

use super::answer::{RulePlace, Unselected};
use crate::selector::MissedLabel;

/// Of the enforced ALLOW policies that miss `target` by one label, the likeliest to be meant for it.
pub(super) fn likeliest(catalog: &Catalog, target: &Workload, matcher: &Matcher<'_>) -> Option<Unselected> {
    let (own, root) = (&*target.name.namespace, catalog.mesh().root_namespace.as_str());
    let is_in_reach = |policy: &&AuthorizationPolicy| [own, root].contains(&&*policy.meta.name.namespace);
    let allowing = (catalog.policies().map(|policy| &**policy).filter(is_in_reach))
        .filter(|policy| policy.action == Action::Allow && !policy.dry_run && policy.attachment.targets.is_empty());
    let candidates = allowing.filter_map(|policy| {
        let missed = MissedLabel::of(&policy.attachment.selector, target)?;
        let index = policy.rules.iter().position(|rule| matcher.matches(Action::Allow, rule))?;
        let mut peers = catalog.workloads_in(&policy.meta.name.namespace);
        let is_unused = !peers.any(|workload| workload.has_labels(&policy.attachment.selector));
        // The policy of any other application misses by its one label too.
        let is_likely = missed.shared > 0 || missed.is_slip() || (is_unused && *policy.meta.name.namespace == *own);
        is_likely.then_some((Reverse((is_unused, missed.is_slip(), missed.shared)), policy, index, missed))
    });
    let (_, policy, index, missed) = candidates.min_by_key(|(rank, ..)| *rank)?;
    Some(Unselected {
        rule: RulePlace::new(policy, index),
        expected: format!("{}={}", missed.key, missed.value),
        actual: missed.instead.map(|_| missed.found()),
    })
}
