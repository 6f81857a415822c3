//! Narrows stages to the ports of one filter chain, so that an edit for other ports changes none of its bytes.

use rbacd_policy::{
    Action, Attribute, AuthorizerProtocol, Condition, MtlsMode, PortSet, Profile, Rule, Transport, Value,
};

use super::{Rules, Stages, condition, has_identity};
use crate::Ports;

/// These sort after every policy's rule, so they never take the credit for one of theirs.
const STRICT_MTLS_RULE: &str = "rbacd-strict-mtls";
const NOT_HTTP_RULE: &str = "rbacd-not-http";

impl Stages {
    /// The stages as they are served.
    pub fn for_ports(profile: &Profile, transport: Transport, ports: &Ports) -> Self {
        let mut stages = Self { via: ports.via(), ..Self::new(profile, transport) };
        stages.deny_also(STRICT_MTLS_RULE.to_owned(), plaintext_on_strict_ports(profile));
        if transport == Transport::Tcp {
            stages.deny_also(NOT_HTTP_RULE.to_owned(), anyone_on(&profile.http_only_ports()));
        }

        for rules in stages.sets_mut() {
            *rules = narrow(std::mem::take(rules), ports);
        }
        // Empty ALLOW rules stay, since they refuse everything.
        stages.refusing.retain(|_, rules| !rules.is_empty());
        stages.custom.take_if(|custom| custom.rules.is_empty());
        for stage in [&mut stages.audit, &mut stages.deny] {
            stage.enforced.take_if(|rules| rules.is_empty());
            stage.shadow.take_if(|rules| rules.is_empty());
        }
        if profile.takes_grpc_web_for_grpc() {
            stages.take_grpc_web_for_grpc();
        }
        if transport == Transport::Http {
            stages.doubt_forwarded_addresses(profile);
        }
        stages
    }
}

/// The profile without the DENY and AUDIT policies that are about other ports. It gives `ports` the same filters.
pub fn bearing_on(profile: &Profile, ports: &Ports) -> Profile {
    let mut narrowed = profile.clone();
    narrowed.policies.retain(|policy| {
        !matches!(policy.action, Action::Deny | Action::Audit)
            || policy.rules.is_empty()
            || policy.rules.iter().any(|rule| can_match(rule, ports))
    });
    narrowed
}

/// Whether a gRPC authorizer may be asked about a connection to `ports`.
pub fn may_ask_about_tcp(profile: &Profile, ports: &Ports) -> bool {
    let is_grpc = matches!(&profile.authorizer, Some(Ok(it)) if it.protocol == AuthorizerProtocol::Grpc);
    let custom = profile.policies.iter().filter(|policy| policy.action == Action::Custom);
    is_grpc && custom.flat_map(|policy| &policy.rules).any(|rule| can_match(rule, ports))
}

fn can_match(rule: &Rule, ports: &Ports) -> bool {
    let can_hold = |conditions: &Vec<Condition>| {
        let about_ports = conditions.iter().filter(|condition| condition.attribute == Attribute::Port);
        narrow_conditions(about_ports.cloned().collect(), ports).is_some()
    };
    (rule.to.is_empty() || rule.to.iter().any(can_hold)) && can_hold(&rule.when)
}

/// The listener refuses plaintext too, but it changes at another moment than the filters, drains slowly, and may be
/// the user's own. With this rule a change of mode and of policy takes effect as one.
fn plaintext_on_strict_ports(profile: &Profile) -> Rule {
    let is_strict = |port| profile.mtls_mode(port) == MtlsMode::Strict;
    let by_default = is_strict(None);
    let exceptions = profile.configured_ports().into_iter().filter(|port| is_strict(Some(*port)) != by_default);
    let mut rule = anyone_on(&PortSet { all_but: by_default, listed: exceptions.collect() });
    rule.when.push(has_identity(false));
    rule
}

fn anyone_on(set: &PortSet) -> Rule {
    let listed = set.listed.iter().copied().map(Value::Port).collect();
    Rule { when: vec![condition(Attribute::Port, set.all_but, listed)], ..Rule::default() }
}

/// The rule that matches everything on those of `ports` that are in `set`. `None` if there are none.
pub fn rule_on_ports(set: &PortSet, ports: &Ports) -> Option<Rule> {
    narrow_rule(anyone_on(set), ports)
}

fn narrow(rules: Rules, ports: &Ports) -> Rules {
    let narrow_entry = |(name, rule): (String, Option<Rule>)| match rule {
        Some(rule) => Some((name, Some(narrow_rule(rule, ports)?))),
        None => Some((name, None)),
    };
    rules.into_iter().filter_map(narrow_entry).collect()
}

/// `None` if the rule cannot match on these ports.
fn narrow_rule(rule: Rule, ports: &Ports) -> Option<Rule> {
    let had_operations = !rule.to.is_empty();
    let to: Vec<_> = rule.to.into_iter().filter_map(|entry| narrow_conditions(entry, ports)).collect();
    if had_operations && to.is_empty() {
        return None;
    }
    let to = if to.iter().any(Vec::is_empty) { Vec::new() } else { to };
    Some(Rule { to, when: narrow_conditions(rule.when, ports)?, ..rule })
}

/// `None` if they cannot all hold on these ports.
fn narrow_conditions(conditions: Vec<Condition>, ports: &Ports) -> Option<Vec<Condition>> {
    let mut open = Vec::new();
    for mut condition in conditions {
        let listed = match ports.number() {
            _ if condition.attribute != Attribute::Port => None,
            Some(port) => Some(condition.values.contains(&Value::Port(port))),
            None => {
                condition.values.retain(|value| !matches!(value, Value::Port(port) if !ports.contains(*port)));
                condition.values.is_empty().then_some(false)
            }
        };
        match listed {
            None => open.push(condition),
            Some(listed) if listed == condition.negated => return None,
            Some(_) => {}
        }
    }
    Some(open)
}
