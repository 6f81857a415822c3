//! Ranges that block IPv4 alone, on Pods that can be called over IPv6.

use std::{cell::LazyCell, collections::BTreeSet, net::IpAddr};

use rbacd_policy::{Action, AuthorizationPolicy, Code, Condition, Rule, Value, Workload};

use super::{
    findings::Findings,
    rules,
    world::{Group, while_wanted},
};

/// Nothing tells which ranges name the same hosts, so any IPv6 range that blocks by the same attribute is the twin.
pub(super) fn check(policy: &AuthorizationPolicy, groups: &[&Group<'_>], out: &mut Findings<'_>) {
    let action = policy.action;
    let is_twin = |it: &&Condition| action.blocks(it) && has_range(it, IpAddr::is_ipv6);
    let twins = policy.rules.iter().flat_map(Rule::conditions).filter(is_twin);
    let twinned = BTreeSet::from_iter(twins.map(|twin| &twin.attribute));
    let is_half = |it: &&Condition| action.blocks(it) && is_ipv4_only(it) && !twinned.contains(&it.attribute);
    let exposed = LazyCell::new(|| Vec::from_iter(groups.iter().filter_map(|it| Some((*it, ipv6_member(it)?)))));
    for rule in while_wanted(rules::complete(policy)) {
        let Some(condition) = rule.conditions().find(is_half) else { continue };
        let is_closed = |group: &Group<'_>| match action {
            // Another ALLOW policy takes nothing away from this one.
            Action::Allow => matches_only_ipv4(rule),
            _ => {
                let others = group.compared_rules(action).flat_map(|(_, other)| other.conditions());
                others.filter(is_twin).any(|twin| twin.attribute == condition.attribute)
            }
        };
        let Some((_, pod)) = exposed.iter().find(|(group, _)| !is_closed(group)) else { continue };
        let message = format!(
            "`{}` blocks only IPv4 addresses, but {} has an IPv6 address: a caller gets past it over IPv6",
            condition.field, pod.name
        );
        out.warn(condition.position, Code::Ipv4Only, message, "add the IPv6 ranges of the same hosts");
    }
}

fn ipv6_member<'a>(group: &Group<'a>) -> Option<&'a Workload> {
    group.members.iter().copied().find(|pod| pod.addresses.iter().any(IpAddr::is_ipv6))
}

fn has_range(condition: &Condition, is_of_family: fn(&IpAddr) -> bool) -> bool {
    condition.values.iter().any(|value| matches!(value, Value::Range(range) if is_of_family(&range.addr())))
}

fn is_ipv4_only(condition: &Condition) -> bool {
    has_range(condition, IpAddr::is_ipv4) && !has_range(condition, IpAddr::is_ipv6)
}

fn matches_only_ipv4(rule: &Rule) -> bool {
    let asks = |conditions: &Vec<Condition>| conditions.iter().any(|it| !it.negated && is_ipv4_only(it));
    asks(&rule.when) || (!rule.from.is_empty() && rule.from.iter().all(asks))
}
