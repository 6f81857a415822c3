//! Rules whose structure says something else than their author meant.

use rbacd_policy::{Action, Attribute, AuthorizationPolicy, Code, Condition, Rule};

use super::{
    findings::{Findings, listed},
    world::Group,
};

const WRITING_METHODS: [&str; 4] = ["POST", "PUT", "PATCH", "DELETE"];

/// The rules that were read as written.
pub(super) fn complete(policy: &AuthorizationPolicy) -> impl Iterator<Item = &Rule> {
    policy.rules.iter().filter(|rule| !rule.incomplete)
}

pub(super) fn check(policy: &AuthorizationPolicy, groups: &[&Group<'_>], out: &mut Findings<'_>) {
    split_rules(policy, out);
    for rule in complete(policy) {
        if rule.conditions().next().is_none() {
            empty_rule(policy, rule, groups, out);
        }
        for operation in &rule.to {
            method_list(policy.action, operation, out);
        }
        host_as_selector(policy, rule, groups, out);
    }
}

/// One dash too many makes two rules of one.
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
        let message =
            format!("this `{}` starts a rule of its own, so it matches whatever the `{}` above says", parts.1, parts.0);
        let remedy = format!("to require both, remove the dash before `{}`", parts.1);
        out.warn(second.position, Code::SplitRule, message, remedy);
    }
}

fn empty_rule(policy: &AuthorizationPolicy, rule: &Rule, groups: &[&Group<'_>], out: &mut Findings<'_>) {
    let mut allowing = groups.iter().flat_map(|group| group.rules(Action::Allow));
    let effect = match policy.action {
        _ if policy.rules.len() > 1 => "the other rules of this policy have no effect".to_owned(),
        Action::Allow => match allowing.find(|(other, _)| other.meta.name != policy.meta.name) {
            Some((other, _)) => format!("{} has no effect", other.meta.name),
            None => "no ALLOW policy can restrict what this one selects".to_owned(),
        },
        // The usual way to deny, audit or delegate everything.
        Action::Deny | Action::Audit | Action::Custom => return,
    };
    let message = format!("an empty rule matches every request, so {effect}");
    out.warn(rule.position, Code::EmptyRule, message, "remove the rule; an ALLOW policy without rules allows nothing");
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
    if (1..WRITING_METHODS.len()).contains(&missed.len()) {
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
