//! Policies that others cancel, or that do far more or less than they seem to.

use rbacd_policy::{Action, AuthorizationPolicy, Code, Protocol, Rule, covers};

use super::{
    findings::Findings,
    ports::{matches_all_tcp, named_ports},
    rules::complete,
    world::{Group, World, while_wanted},
};
use crate::diff::IdleRules;

pub(super) fn check(world: &World<'_>, policy: &AuthorizationPolicy, groups: &[&Group<'_>], out: &mut Findings<'_>) {
    let mesh = world.catalog.mesh();
    match policy.action {
        Action::Allow if policy.rules.is_empty() => {
            let is_in_root = *policy.meta.name.namespace == *mesh.root_namespace;
            refuses_everything(policy, is_in_root, groups, out);
        }
        Action::Allow => while_wanted(complete(policy)).for_each(|rule| overruled(rule, groups, out)),
        Action::Audit if mesh.access_log_file.is_empty() && !groups.is_empty() => {
            let message = "an AUDIT policy only marks requests for an access log, and the mesh has none";
            out.warn(policy.meta.position, Code::AuditNotLogged, message, "set accessLogFile in the MeshConfig");
        }
        _ => {}
    }
}

/// Call it last: it leaves out what another lint has already traced to its cause.
pub(super) fn idle(idle: &IdleRules, policy: &AuthorizationPolicy, out: &mut Findings<'_>) {
    for (position, warning) in idle.get(&policy.meta.name).into_iter().flatten().rev() {
        let causes: &[Code] = match warning.code {
            Code::UnreachableRule => {
                &[Code::NotAMethod, Code::PathNeverMatches, Code::RegexSyntax, Code::ClaimNeverMatches]
            }
            Code::RedundantRule => &[Code::SplitRule],
            _ => &[],
        };
        if !causes.iter().any(|cause| out.has(*cause)) {
            out.warn(*position, warning.code, &warning.message, &warning.remedy);
        }
    }
}

/// Default deny is what such a policy is for. It surprises in a dry run, and on a gateway.
fn refuses_everything(policy: &AuthorizationPolicy, is_in_root: bool, groups: &[&Group<'_>], out: &mut Findings<'_>) {
    let is_surprise = |group: &Group<'_>| policy.dry_run || (is_in_root && group.is_gateway());
    let has_no_grant = |group: &Group<'_>| {
        !group.profile.policies.iter().any(|other| other.action == Action::Allow && !other.rules.is_empty())
    };
    if let Some(group) = groups.iter().find(|group| is_surprise(group) && has_no_grant(group)) {
        let message = match policy.dry_run {
            true => format!("once enforced, this policy refuses all traffic to {group}, which no ALLOW rule selects"),
            false => format!("this policy also selects the gateway {group}, which no ALLOW rule opens"),
        };
        out.warn(policy.meta.position, Code::RefusesEverything, message, "add an ALLOW rule for its callers");
    }
}

fn overruled(rule: &Rule, groups: &[&Group<'_>], out: &mut Findings<'_>) {
    let remedy = "DENY is decided before ALLOW; make the exception in the DENY rule";
    if let Some(deny) = on_all(groups, |_, deny| covers(&[deny], &[rule])) {
        let message = format!("this rule never takes effect, because {} denies all that it allows", deny.meta.name);
        return out.warn(rule.position, Code::OverruledAllow, message, remedy);
    }
    for port in named_ports(rule) {
        let closes = |group: &Group<'_>, deny: &Rule| {
            group.reads_http() && group.profile.protocol(port) == Protocol::Tcp && matches_all_tcp(deny, port)
        };
        if let Some(deny) = on_all(groups, closes) {
            let message = format!("this rule never opens TCP port {port}, because {} closes it", deny.meta.name);
            out.warn(rule.position, Code::OverruledAllow, message, remedy);
        }
    }
}

/// A policy with such a DENY rule, if every group has one.
fn on_all<'a>(groups: &[&'a Group<'_>], fits: impl Fn(&Group<'_>, &Rule) -> bool) -> Option<&'a AuthorizationPolicy> {
    let find = |group: &&'a Group<'_>| group.compared_rules(Action::Deny).find(|(_, deny)| fits(group, deny));
    groups.iter().map(find).collect::<Option<Vec<_>>>()?.first().map(|(policy, _)| *policy)
}
