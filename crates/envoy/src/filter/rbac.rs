//! RBAC filters. envoy-types keeps policies in a hash map, which encodes in no fixed order, so the three messages
//! that lead to that map are declared again here.

use std::collections::BTreeMap;

use envoy_types::pb::{
    envoy::{
        config::{
            core::v3::TypedExtensionConfig,
            rbac::v3::{Policy, rbac::Action},
        },
        extensions::filters::{http::rbac::v3 as http, network::rbac::v3 as network},
    },
    google::protobuf::Any,
};
use prost::{Message, Name};
use rbacd_policy::{MeshConfig, Transport};

use super::{Shape, lookup, matcher, tunnelled};
pub use crate::metadata::filter_name;
use crate::{
    Via,
    metadata::PEER_PREFIX,
    proto::named,
    rules::{ByCaller, Rules, Stage},
};

pub const CUSTOM_PREFIX: &str = "istio_ext_authz_";
const DRY_RUN_ALLOW_PREFIX: &str = "istio_dry_run_allow_";
const DRY_RUN_DENY_PREFIX: &str = "istio_dry_run_deny_";
/// Keeps a later HTTP filter from overwriting the name of the AUDIT rule that matched.
const AUDIT_PREFIX: &str = "audit_";
const GUARD_PREFIX: &str = "guard_";
pub const TCP_STAT_PREFIX: &str = "tcp.";

#[derive(Clone, PartialEq, Message)]
struct RuleSet {
    #[prost(enumeration = "Action", tag = "1")]
    action: i32,
    #[prost(btree_map = "string, message", tag = "2")]
    policies: BTreeMap<String, Policy>,
}

#[derive(Clone, PartialEq, Message)]
struct HttpRbac {
    #[prost(message, optional, tag = "1")]
    rules: Option<RuleSet>,
    #[prost(message, optional, tag = "2")]
    shadow_rules: Option<RuleSet>,
    #[prost(string, tag = "3")]
    shadow_rules_stat_prefix: String,
    #[prost(string, tag = "6")]
    rules_stat_prefix: String,
    #[prost(bool, tag = "7")]
    track_per_rule_stats: bool,
}

#[derive(Clone, PartialEq, Message)]
struct NetworkRbac {
    #[prost(message, optional, tag = "1")]
    rules: Option<RuleSet>,
    #[prost(message, optional, tag = "2")]
    shadow_rules: Option<RuleSet>,
    #[prost(string, tag = "3")]
    stat_prefix: String,
    #[prost(string, tag = "5")]
    shadow_rules_stat_prefix: String,
}

/// The default decides nothing.
#[derive(Default)]
pub struct Rbac<'a> {
    enforced: Option<(Action, &'a Rules)>,
    enforced_prefix: &'static str,
    shadow: Option<(Action, &'a Rules, &'static str)>,
    via: Via,
}

impl<'a> Rbac<'a> {
    pub fn allow(stage: &'a Stage) -> Self {
        Self::of(stage, Action::Allow, DRY_RUN_ALLOW_PREFIX)
    }

    pub fn allow_peer(stage: &'a Stage) -> Self {
        Self { enforced_prefix: PEER_PREFIX, ..Self::of(stage, Action::Allow, PEER_PREFIX) }
    }

    pub fn deny(stage: &'a Stage) -> Self {
        Self::of(stage, Action::Deny, DRY_RUN_DENY_PREFIX)
    }

    pub fn audit(stage: &'a Stage) -> Self {
        Self::of(stage, Action::Log, "")
    }

    pub fn refusing(rules: &'a Rules) -> Self {
        Self { enforced: Some((Action::Deny, rules)), ..Self::default() }
    }

    /// Adds shadow rules whose match switches the external authorizer on.
    pub fn marking_custom(self, rules: Option<&'a Rules>) -> Self {
        Self { shadow: rules.map(|rules| (Action::Deny, rules, CUSTOM_PREFIX)).or(self.shadow), ..self }
    }

    pub fn via(self, via: Via) -> Self {
        Self { via, ..self }
    }

    fn of(stage: &'a Stage, action: Action, prefix: &'static str) -> Self {
        Self {
            enforced: stage.enforced.as_ref().map(|rules| (action, rules)),
            enforced_prefix: "",
            shadow: stage.shadow.as_ref().map(|rules| (action, rules, prefix)),
            via: Via::Socket,
        }
    }

    /// `None` if it has no rules of either kind.
    pub fn filter(&self, name: &str, transport: Transport, shape: Shape) -> Option<TypedExtensionConfig> {
        (self.enforced.is_some() || self.shadow.is_some()).then(|| named(name, self.encode(transport, shape)))
    }

    /// The cheapest HTTP filters that do the work of this one.
    pub fn optimised(&self, name: &str, mesh: &MeshConfig) -> Vec<TypedExtensionConfig> {
        let large = self.enforced.and_then(|(action, rules)| Some((action, rules, ByCaller::new(rules, mesh)?)));
        let Some((action, rules, by_caller)) = large else {
            return Vec::from_iter(self.filter(name, Transport::Http, Shape::Guarded));
        };
        let enforcing = |rules: &Rules, shape| {
            named(name, Rbac { enforced: Some((action, rules)), shadow: None, ..*self }.encode(Transport::Http, shape))
        };
        let lookup = lookup::for_plain_callers(&by_caller, self.via, |rules| enforcing(rules, Shape::ForPlainCallers));
        let list = lookup::for_other_callers(&by_caller, self.via, enforcing(rules, Shape::Guarded));
        // First, as within one filter, so that a refused request still gets its dry-run result.
        let dry_run =
            Self { enforced: None, ..*self }.filter(&format!("{name}.dry_run"), Transport::Http, Shape::Guarded);
        dry_run.into_iter().chain([named(&format!("{name}.by_caller"), lookup), named(name, list)]).collect()
    }

    pub fn encode(&self, transport: Transport, shape: Shape) -> Any {
        let rules = self.enforced.map(|(action, rules)| rule_set(action, rules, shape, self.via));
        let shadow_rules = self.shadow.map(|(action, rules, _)| rule_set(action, rules, shape, self.via));
        let shadow_rules_stat_prefix = self.shadow.map_or("", |(_, _, prefix)| prefix).to_owned();
        let is_served_audit = shape != Shape::Istio && matches!(self.enforced, Some((Action::Log, _)));
        let rules_stat_prefix = if is_served_audit { AUDIT_PREFIX } else { self.enforced_prefix }.to_owned();
        match transport {
            Transport::Http => {
                let track_per_rule_stats = shape != Shape::Istio && matches!(self.enforced, Some((Action::Allow, _)));
                let config =
                    HttpRbac { rules, shadow_rules, shadow_rules_stat_prefix, rules_stat_prefix, track_per_rule_stats };
                Any { type_url: http::Rbac::type_url(), value: config.encode_to_vec() }
            }
            Transport::Tcp => {
                let stat_prefix = TCP_STAT_PREFIX.to_owned();
                let config = NetworkRbac { rules, shadow_rules, stat_prefix, shadow_rules_stat_prefix };
                Any { type_url: network::Rbac::type_url(), value: config.encode_to_vec() }
            }
        }
    }
}

/// An HTTP filter that refuses what `policies` match, and is counted apart from the DENY rules.
pub fn guard(policies: BTreeMap<String, Policy>) -> Any {
    let rules = Some(RuleSet { action: Action::Deny.into(), policies });
    let config = HttpRbac { rules, rules_stat_prefix: GUARD_PREFIX.to_owned(), ..HttpRbac::default() };
    Any { type_url: http::Rbac::type_url(), value: config.encode_to_vec() }
}

fn rule_set(action: Action, rules: &Rules, shape: Shape, via: Via) -> RuleSet {
    let effect = match action {
        Action::Allow => rbacd_policy::Action::Allow,
        Action::Deny => rbacd_policy::Action::Deny,
        Action::Log => rbacd_policy::Action::Audit,
    };
    let mut policies: BTreeMap<String, Policy> =
        rules.iter().map(|(name, rule)| (name.clone(), matcher::policy(rule.as_ref(), effect, shape))).collect();
    if via == Via::Tunnel {
        policies.values_mut().flat_map(|policy| &mut policy.principals).for_each(tunnelled::adapt);
    }
    RuleSet { action: action.into(), policies }
}
