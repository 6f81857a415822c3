//! ALLOW rules that admit callers of other namespaces without naming them.

use std::collections::BTreeSet;

use rbacd_policy::{
    Action, Attribute, Catalog, Condition, Key, Kind, Pattern, Rule,
    well_known::{IGNORE, lists},
};

use crate::Finding;

const CODE: &str = "cross-namespace-wildcard";

pub fn check_wildcards(catalog: &Catalog) -> Vec<Finding> {
    let mut findings = Vec::new();
    for policy in catalog.policies().filter(|policy| policy.action == Action::Allow && !policy.dry_run) {
        let name = &policy.meta.name;
        if policy.meta.annotations.get(IGNORE).is_some_and(|codes| lists(codes, CODE)) {
            continue;
        }
        for (index, rule) in policy.rules.iter().enumerate().filter(|(_, rule)| !rule.incomplete) {
            findings.extend(wildcards(rule, &name.namespace).into_iter().map(|how| Finding {
                namespace: Some(name.namespace.to_string()),
                object: Key { kind: Kind::AuthorizationPolicy, name: name.clone() }.to_string(),
                code: CODE,
                message: format!("rule {index} admits callers of other namespaces by {how}"),
                remedy: format!("name their accounts or namespaces, or accept it with the annotation {IGNORE}: {CODE}"),
            }));
        }
    }
    findings
}

/// For each source that asks about the caller's identity and is bound by none of its conditions, the first of those.
fn wildcards(rule: &Rule, own: &str) -> BTreeSet<String> {
    let without_from = rule.from.is_empty().then_some(&[][..]);
    let mut found = BTreeSet::new();
    for source in rule.from.iter().map(Vec::as_slice).chain(without_from) {
        let of_identity = source.iter().chain(&rule.when).filter(|it| it.attribute.is_peer_identity());
        let openings: Option<Vec<String>> = of_identity.map(|condition| opening(condition, own)).collect();
        found.extend(openings.into_iter().flatten().next());
    }
    found
}

/// `None` if it admits only what it names, and callers of the namespace `own`.
fn opening(condition: &Condition, own: &str) -> Option<String> {
    if condition.negated {
        return Some(format!("only excluding some in {}", condition.field));
    }
    let wide = condition.texts().find(|text| !is_bound(&condition.attribute, text, own))?;
    Some(format!("{wide:?} in {}", condition.field))
}

fn is_bound(attribute: &Attribute, text: &str, own: &str) -> bool {
    match (attribute, Pattern::of(text)) {
        (Attribute::TrustDomain, _) | (_, Pattern::Present) => false,
        (Attribute::Principal, Pattern::Prefix(start)) => {
            matches!(Vec::from_iter(start.split('/'))[..], [_, "ns", namespace, _, ..] if namespace == own)
        }
        (Attribute::Principal, Pattern::Suffix(end)) => {
            matches!(Vec::from_iter(end.split('/'))[..], [.., "ns", _, "sa", _])
        }
        _ => !text.contains('*'),
    }
}
