//! A workload's rules, sorted into the stages of Istio's filter chain.

mod by_caller;
mod forwarded;
mod grpc_web;
mod specialize;

use std::collections::BTreeMap;

pub use by_caller::ByCaller;
use rbacd_policy::{
    Action, Attribute, AuthorizationPolicy, Authorizer, AuthorizerProtocol, Condition, Profile, Rule, Transport, Value,
};
pub use specialize::{bearing_on, may_ask_about_tcp, rule_on_ports};

use crate::Via;

/// Rules by the name that Envoy logs. `None` stands for a policy without rules, which matches nothing.
pub type Rules = BTreeMap<String, Option<Rule>>;

/// One RBAC filter. Absent rules decide nothing, while empty ALLOW rules refuse everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stage {
    pub enforced: Option<Rules>,
    pub shadow: Option<Rules>,
}

impl Stage {
    fn sets_mut(&mut self) -> impl Iterator<Item = &mut Rules> {
        self.enforced.iter_mut().chain(&mut self.shadow)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stages {
    /// By provider, the CUSTOM rules that deny because it cannot be asked.
    pub refusing: BTreeMap<String, Rules>,
    pub custom: Option<Custom>,
    pub audit: Stage,
    pub deny: Stage,
    /// The ALLOW rules as from the peer's own address, where they read a forwarded one that is doubted.
    pub allow_peer: Stage,
    pub allow: Stage,
    /// On TCP, the stamp that has every connection reported.
    pub held: Option<rbacd_evidence::Held>,
    pub via: Via,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Custom {
    pub provider: String,
    pub authorizer: Authorizer,
    pub rules: Rules,
}

impl Stages {
    pub fn new(profile: &Profile, transport: Transport) -> Self {
        let mut stages = Self::default();
        for policy in &profile.policies {
            let rules = translate(policy, profile, transport);
            let stage = match (policy.action, &profile.authorizer) {
                (Action::Allow, _) => &mut stages.allow,
                (Action::Deny, _) => &mut stages.deny,
                (Action::Audit, _) => &mut stages.audit,
                (Action::Custom, Some(Ok(authorizer))) if !policy.dry_run => {
                    if transport == Transport::Http || authorizer.protocol == AuthorizerProtocol::Grpc {
                        let (provider, authorizer) = (policy.provider.clone(), authorizer.clone());
                        let custom = stages.custom.get_or_insert(Custom { provider, authorizer, rules: Rules::new() });
                        custom.rules.extend(rules.map(|(index, rule)| (policy.rule_name(index), rule)));
                    }
                    continue;
                }
                (Action::Custom, _) => {
                    let refusing = stages.refusing.entry(policy.provider.clone()).or_default();
                    refusing.extend(rules.map(|(index, rule)| (policy.refusing_rule_name(index), rule)));
                    continue;
                }
            };
            let set = if policy.dry_run { &mut stage.shadow } else { &mut stage.enforced };
            set.get_or_insert_default().extend(rules.map(|(index, rule)| (policy.rule_name(index), rule)));
        }
        if transport == Transport::Http {
            for invalid in profile.request_authentications.iter().filter(|policy| policy.fails_closed) {
                let name = &invalid.meta.name;
                let rule_name = format!("ns[{}]-invalid-request-authentication[{}]", name.namespace, name.name);
                stages.deny_also(rule_name, Rule::default());
            }
        }
        stages
    }

    /// All but those of `allow_peer`, which are made last.
    fn sets_mut(&mut self) -> impl Iterator<Item = &mut Rules> {
        let staged = [&mut self.audit, &mut self.deny, &mut self.allow].into_iter().flat_map(Stage::sets_mut);
        staged.chain(self.refusing.values_mut()).chain(self.custom.iter_mut().map(|custom| &mut custom.rules))
    }

    pub fn deny_also(&mut self, name: String, rule: Rule) {
        self.deny.enforced.get_or_insert_default().insert(name, Some(rule));
    }
}

fn condition(attribute: Attribute, negated: bool, values: Vec<Value>) -> Condition {
    Condition { attribute, negated, values, field: String::new(), position: None }
}

fn has_identity(has: bool) -> Condition {
    condition(Attribute::TrustDomain, !has, vec![Value::Text("*".to_owned())])
}

/// The policy's rules by index, without those that can allow nothing on this transport.
fn translate<'a>(
    policy: &'a AuthorizationPolicy,
    profile: &'a Profile,
    transport: Transport,
) -> impl Iterator<Item = (usize, Option<Rule>)> + 'a {
    let is_visible = move |condition: &Condition| transport == Transport::Http || !condition.attribute.is_http_only();
    let conditions = move |list: &Vec<Condition>| -> Vec<Condition> {
        let visible = list.iter().filter(|condition| is_visible(condition));
        visible.map(|it| condition(it.attribute.clone(), it.negated, profile.mesh.expand_aliases(it))).collect()
    };
    let usable = policy.rules.iter().enumerate().filter(move |(_, rule)| {
        policy.action != Action::Allow || (!rule.incomplete && rule.conditions().all(is_visible))
    });
    let translated = usable.map(move |(index, rule)| {
        let (from, to) = (rule.from.iter().map(conditions).collect(), rule.to.iter().map(conditions).collect());
        let digest = if policy.action == Action::Allow { rule.digest } else { 0 };
        (index, Some(Rule { from, to, when: conditions(&rule.when), digest, ..Rule::default() }))
    });
    translated.chain(policy.rules.is_empty().then_some((0, None)))
}
