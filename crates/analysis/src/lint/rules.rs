//! Rules whose structure says something else than their author meant.

use std::collections::BTreeMap;

use rbacd_policy::{Action, Attribute, AuthorizationPolicy, Code, Condition, Key, Kind, Name, Rule};

use super::{
    findings::{Findings, listed},
    world::{Group, World, while_wanted},
};

const WRITING_METHODS: [&str; 4] = ["POST", "PUT", "PATCH", "DELETE"];
/// Found in the paths that probes and scrapers call.
const OPERATIONS_WORDS: [&str; 8] =
    ["health", "ready", "readiness", "live", "ping", "metrics", "prometheus", "actuator"];

/// The rules that were read as written.
pub(super) fn complete(policy: &AuthorizationPolicy) -> impl Iterator<Item = &Rule> {
    policy.rules.iter().filter(|rule| !rule.incomplete)
}

pub(super) fn check(world: &World<'_>, policy: &AuthorizationPolicy, groups: &[&Group<'_>], out: &mut Findings<'_>) {
    if policy.action == Action::Allow {
        split_rules(policy, out);
    }
    for rule in while_wanted(complete(policy)) {
        if rule.conditions().next().is_none() {
            empty_rule(world, policy, rule, out);
        }
        for operation in &rule.to {
            method_list(policy.action, operation, out);
        }
        host_as_selector(policy, rule, groups, out);
    }
}

/// One dash too many makes two rules of one, and either is enough.
fn split_rules(policy: &AuthorizationPolicy, out: &mut Findings<'_>) {
    let sole_part = |rule: &Rule| match (rule.from.is_empty(), rule.to.is_empty(), rule.when.is_empty()) {
        _ if rule.incomplete => None,
        (false, true, true) => Some("from"),
        (true, false, true) => Some("to"),
        (true, true, false) => Some("when"),
        _ => None,
    };
    for (first, second) in policy.rules.iter().zip(policy.rules.iter().skip(1)) {
        // An open path followed by trusted callers is a common design, so only the order of one rule's parts counts.
        let parts = match (sole_part(first), sole_part(second)) {
            (Some("from"), Some(part @ ("to" | "when"))) => ("from", part),
            (_, Some("when")) if first.when.is_empty() && !first.to.is_empty() => ("to", "when"),
            _ => continue,
        };
        if stands_alone(second) {
            continue;
        }
        let message =
            format!("this `{}` starts a rule of its own, so it matches whatever the `{}` above says", parts.1, parts.0);
        let remedy = format!("to require both, remove the dash before `{}`", parts.1);
        out.warn(second.position, Code::SplitRule, message, remedy);
    }
}

/// It is for other callers than the rule above: probes and scrapers, or those that lack some header.
fn stands_alone(rule: &Rule) -> bool {
    let is_of_operations =
        |path: &str| path.split(['/', '-', '_']).any(|part| OPERATIONS_WORDS.iter().any(|word| part.starts_with(word)));
    let has_only_those_paths = |operation: &Vec<Condition>| {
        let mut on_paths = operation.iter().filter(|it| it.attribute == Attribute::Path && !it.negated);
        on_paths.any(|paths| paths.values.iter().all(|path| path.text().is_some_and(is_of_operations)))
    };
    let asks_for_absence = |it: &Condition| it.negated && it.texts().any(|text| text == "*");
    (!rule.to.is_empty() && rule.to.iter().all(has_only_those_paths)) || rule.when.iter().any(asks_for_absence)
}

/// Letting everyone in is how a public workload is opened. It is a mistake where it cancels what was written.
fn empty_rule(world: &World<'_>, policy: &AuthorizationPolicy, rule: &Rule, out: &mut Findings<'_>) {
    let is_mesh_wide = policy.attachment.selector.is_empty()
        && policy.attachment.targets.is_empty()
        && *policy.meta.name.namespace == *world.catalog.mesh().root_namespace;
    let effect = match policy.action {
        _ if policy.rules.len() > 1 => "the other rules of this policy have no effect".to_owned(),
        Action::Allow if is_mesh_wide => "no ALLOW policy can restrict any workload of the mesh".to_owned(),
        Action::Allow => match cancelled_by(world, policy, out) {
            Some(other) => format!("{other} has no effect"),
            None => return,
        },
        // The usual way to deny, audit or delegate everything.
        Action::Deny | Action::Audit | Action::Custom => return,
    };
    let message = format!("an empty rule matches every request, so {effect}");
    let remedy = "if every caller is meant, remove what has no effect; otherwise remove or narrow this rule";
    out.warn(rule.position, Code::EmptyRule, message, remedy);
}

/// An ALLOW policy that is no wider than `open`, and selects only workloads that `open` lets everyone into.
fn cancelled_by<'a>(world: &'a World<'_>, open: &AuthorizationPolicy, out: &Findings<'_>) -> Option<&'a Name> {
    let groups = world.selected_by(&out.key);
    let is_aimed = |it: &AuthorizationPolicy| !it.attachment.selector.is_empty() || !it.attachment.targets.is_empty();
    let is_a_default = |other: &AuthorizationPolicy| {
        !is_aimed(other) && (is_aimed(open) || other.meta.name.namespace != open.meta.name.namespace)
    };
    let mut opened: BTreeMap<&Name, usize> = BTreeMap::new();
    for other in groups.iter().flat_map(|group| &group.profile.policies) {
        if other.action == Action::Allow && !other.dry_run && !other.allows_everything() && !is_a_default(other) {
            *opened.entry(&other.meta.name).or_default() += 1;
        }
    }
    let reach = |name: &Name| world.selected_by(&Key { kind: Kind::AuthorizationPolicy, name: name.clone() }).len();
    opened.into_iter().find(|(name, count)| reach(name) == *count).map(|(name, _)| name)
}

/// Looks at the methods that an operation blocks on every path.
fn method_list(action: Action, operation: &[Condition], out: &mut Findings<'_>) {
    let on = |attribute| operation.iter().find(|condition| condition.attribute == attribute);
    let Some(methods) = on(Attribute::Method) else { return };
    if action == Action::Custom || !action.blocks(methods) || on(Attribute::Path).is_some() {
        return;
    }
    let missed: Vec<&str> =
        WRITING_METHODS.into_iter().filter(|method| !methods.texts().any(|text| text == *method)).collect();
    // Stopping one method is meant as it is written; stopping several is meant to stop writing.
    if (1..WRITING_METHODS.len() - 1).contains(&missed.len()) {
        let message = format!("`{}` stops some methods that write, but not {}", methods.field, listed(missed));
        let remedy = "list the permitted methods in an ALLOW rule instead";
        out.warn(methods.position, Code::MethodBlocklist, message, remedy);
    }
}

fn host_as_selector(policy: &AuthorizationPolicy, rule: &Rule, groups: &[&Group<'_>], out: &mut Findings<'_>) {
    if policy.action != Action::Allow || !policy.attachment.selector.is_empty() || !policy.attachment.targets.is_empty()
    {
        return;
    }
    let hosts = rule.conditions().find(|condition| condition.attribute.is_host() && !condition.negated);
    if let Some((hosts, group)) = hosts.zip(groups.iter().find(|group| !group.is_gateway())) {
        let message = format!(
            "callers choose the host they send, so `{}` does not keep this rule from any workload, {group} included",
            hosts.field
        );
        out.warn(hosts.position, Code::HostAsSelector, message, "pick the workload with a selector");
    }
}
