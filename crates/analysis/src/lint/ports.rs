//! Fields that the ports which a rule reaches cannot check, or cannot trust.

use std::collections::BTreeSet;

use rbacd_policy::{Action, Attribute, Code, Condition, PortSet, Position, Protocol, Rule, Value, Verdicts};

use super::{
    findings::{Findings, listed},
    world::Group,
};

/// Stands for every port that nothing names.
pub(super) const ANY_OTHER_PORT: u16 = 0;

pub(super) fn check(group: &Group<'_>, action: Action, rule: &Rule, out: &mut Findings<'_>) {
    let reached = reached_ports(group, rule);
    if group.reads_http() {
        http_on_tcp(group, action, rule, &reached, out);
        forged_address(group, action, rule, &reached, out);
    }
    for condition in rule.conditions() {
        condition.ports().for_each(|port| service_port(group, port, condition.position, out));
    }
}

/// The ports that the rule asks for by number.
pub(super) fn named_ports(rule: &Rule) -> BTreeSet<u16> {
    rule.conditions().filter(|condition| !condition.negated).flat_map(Condition::ports).collect()
}

fn admits(conditions: &[Condition], port: u16) -> bool {
    let mut on_ports = conditions.iter().filter(|condition| condition.attribute == Attribute::Port);
    on_ports.all(|condition| condition.values.contains(&Value::Port(port)) != condition.negated)
}

pub(super) fn reaches(rule: &Rule, port: u16) -> bool {
    admits(&rule.when, port) && (rule.to.is_empty() || rule.to.iter().any(|entry| admits(entry, port)))
}

/// Among the workload's known ports and those that the rule names, where a proxy sees them.
pub(super) fn reached_ports(group: &Group<'_>, rule: &Rule) -> Vec<u16> {
    let mut reached = PortSet::default();
    reached.add_reached_by(rule, |_| true);
    let is_reached = |port: &u16| reached.contains(*port) && !group.profile.unguarded.contains(*port);
    (&group.ports | &named_ports(rule)).into_iter().filter(is_reached).collect()
}

/// Whether a DENY or CUSTOM rule matches every connection to a TCP port.
pub(super) fn matches_all_tcp(rule: &Rule, port: u16) -> bool {
    let says_nothing = |conditions: &Vec<Condition>| {
        let is_moot =
            |condition: &Condition| condition.attribute.is_http_only() || condition.attribute == Attribute::Port;
        admits(conditions, port) && conditions.iter().all(is_moot)
    };
    let any_says_nothing = |entries: &[Vec<Condition>]| entries.is_empty() || entries.iter().any(says_nothing);
    any_says_nothing(&rule.from) && any_says_nothing(&rule.to) && says_nothing(&rule.when)
}

/// `port 80`, `ports 80 and 81`.
pub(super) fn port_list(ports: &[u16]) -> String {
    format!("port{} {}", if ports.len() == 1 { "" } else { "s" }, listed(ports))
}

pub(super) fn service_port(group: &Group<'_>, port: u16, at: Option<Position>, out: &mut Findings<'_>) {
    if let Some((service, target)) = group.service_ports.get(&port) {
        let message = format!("{port} is a port of Service {service}, but policies see the port of {group}");
        out.warn(at, Code::ServicePort, message, format!("write {target}"));
    }
}

fn http_on_tcp(group: &Group<'_>, action: Action, rule: &Rule, reached: &[u16], out: &mut Findings<'_>) {
    // In an ALLOW rule, an HTTP field of one entry voids the entries for other ports too.
    let http_field = |port: u16| {
        let entries = rule.to.iter().filter(|entry| action == Action::Allow || admits(entry, port));
        entries.chain(&rule.from).flatten().chain(&rule.when).find(|condition| condition.attribute.is_http_only())
    };
    let named = named_ports(rule);
    // Granting nothing on a port is harmless if the rule is not about it, and another one is.
    let is_left_to_another = |port: u16| {
        let opens = |other: &Rule| reaches(other, port) && !other.conditions().any(|it| it.attribute.is_http_only());
        action == Action::Allow
            && !named.contains(&port)
            && group.compared_rules(Action::Allow).any(|(_, other)| opens(other))
    };
    let is_affected = |port: &u16| {
        group.profile.protocol(*port) == Protocol::Tcp && http_field(*port).is_some() && !is_left_to_another(*port)
    };
    let tcp: Vec<u16> = reached.iter().copied().filter(is_affected).collect();
    let Some(condition) = tcp.first().and_then(|port| http_field(*port)) else { return };
    let whom = match tcp.iter().all(|port| matches_all_tcp(rule, *port)) {
        true => "every connection",
        false => "every connection that fits its other fields",
    };
    let effect = match action {
        Action::Allow => "allows nothing".to_owned(),
        Action::Deny => format!("closes {whom}"),
        Action::Audit => return,
        Action::Custom if group.has_http_authorizer() => return,
        Action::Custom => format!("applies to {whom}"),
    };
    let message = format!(
        "`{}` cannot be checked on TCP {} of {group}, where this rule {effect}",
        condition.field,
        port_list(&tcp)
    );
    let remedy = format!(
        "limit the rule to the HTTP ports with `ports`, and give TCP ports a rule of their own; if the port does \
         speak HTTP, say so in its {}",
        if group.profile.gateway.is_some() { "Gateway" } else { "Service" }
    );
    out.warn(condition.position, Code::HttpFieldOnTcp, message, remedy);
}

/// Whether a port may carry TCP without being declared so. Otherwise `http-field-on-tcp` knows all that a rule closes.
pub(super) fn may_hide_tcp(group: &Group<'_>) -> bool {
    let is_sniffed = |port: &u16| group.profile.protocol(*port) == Protocol::Sniffed;
    match &group.profile.gateway {
        _ if !group.reads_http() => false,
        Some(described) => described.is_empty() || described.keys().any(is_sniffed),
        None => group.profile.ports.is_empty() || group.profile.ports.keys().any(is_sniffed),
    }
}

fn forged_address(group: &Group<'_>, action: Action, rule: &Rule, reached: &[u16], out: &mut Findings<'_>) {
    let has_http =
        reaches(rule, ANY_OTHER_PORT) || reached.iter().any(|port| group.profile.protocol(*port) != Protocol::Tcp);
    if group.profile.verdicts == Verdicts::Rbacd || group.profile.trusted_hops.is_some() || !has_http {
        return;
    }
    // A header is as good as the caller that is known to have sent it.
    let names_caller = |conditions: &[Condition]| {
        let is_caller = |attribute: &Attribute| attribute.is_peer_identity() || *attribute == Attribute::SourceIp;
        action == Action::Allow
            && conditions.iter().any(|condition| !condition.negated && is_caller(&condition.attribute))
    };
    if names_caller(&rule.when) || (!rule.from.is_empty() && rule.from.iter().all(|entry| names_caller(entry))) {
        return;
    }
    let mut unguarded = rule.from.iter().filter(|entry| !names_caller(entry)).flatten().chain(&rule.when);
    if let Some(condition) = unguarded.find(|condition| condition.attribute == Attribute::RemoteIp) {
        let message = format!(
            "on {group}, `{}` reads the last X-Forwarded-For entry, which any caller can write",
            condition.field
        );
        let remedy = "check the address on the gateway, or also require the gateway's principal";
        out.warn(condition.position, Code::ForgeableRemoteIp, message, remedy);
    }
}
