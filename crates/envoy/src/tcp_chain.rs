//! The network filters of some ports, and when they may change in place.

use envoy_types::pb::envoy::config::core::v3::TypedExtensionConfig;
use rbacd_policy::{Attribute, Profile, Rule, Transport, covers};
use rbacd_xds::Resource;

use crate::{
    FilterName, Ports, TcpSlot,
    filter::{Shape, ext_authz, gate, rbac::Rbac},
    proto::{named, resource},
    rules::{Rules, Stages},
    stream_notes,
};

/// The filters of a TCP chain. Envoy has no way to change them as one, or to check an open connection again.
#[derive(Debug, PartialEq)]
pub struct TcpChain {
    ports: Ports,
    stages: Stages,
}

impl TcpChain {
    pub fn new(profile: &Profile, ports: &Ports) -> Self {
        let mut stages = Stages::for_ports(profile, Transport::Tcp, ports);
        for rules in std::mem::take(&mut stages.refusing).into_values() {
            stages.deny.enforced.get_or_insert_default().extend(rules);
        }
        stages.held = stream_notes::held(profile, ports);
        Self { ports: ports.clone(), stages }
    }

    pub fn resources(&self, epoch: u32) -> [Resource; 5] {
        TcpSlot::ALL.map(|slot| self.resource(slot, epoch))
    }

    pub(crate) fn resource(&self, slot: TcpSlot, epoch: u32) -> Resource {
        let filter = self.filter(slot, epoch);
        resource(&filter.name, &filter)
    }

    /// Whether a verdict depends on the server name. Dry-run and AUDIT rules do not count: they must not hold up a caller.
    pub fn reads_sni(&self) -> bool {
        let Stages { custom, deny, allow, .. } = &self.stages;
        let sets = custom.iter().map(|custom| &custom.rules).chain(&deny.enforced).chain(&allow.enforced);
        let rules = sets.flat_map(Rules::values).flatten();
        rules.flat_map(Rule::conditions).any(|condition| condition.attribute == Attribute::Sni)
    }

    /// Those that have something to do.
    pub(crate) fn working_filters(&self) -> Vec<TypedExtensionConfig> {
        let idle = [Rbac::default().encode(Transport::Tcp, Shape::Guarded), gate::filter(&Stages::default())];
        let slots = TcpSlot::ALL.map(|slot| self.filter(slot, 0));
        slots.into_iter().filter(|filter| filter.typed_config.as_ref().is_some_and(|it| !idle.contains(it))).collect()
    }

    fn filter(&self, slot: TcpSlot, epoch: u32) -> TypedExtensionConfig {
        let Stages { custom, audit, deny, allow, via, .. } = &self.stages;
        let name = FilterName::Tcp { ports: self.ports.clone(), slot, epoch }.to_string();
        let rbac = match (slot, custom) {
            (TcpSlot::Gate, _) => return named(&name, gate::filter(&self.stages)),
            (TcpSlot::Mark, _) => Rbac::audit(audit).marking_custom(custom.as_ref().map(|custom| &custom.rules)),
            (TcpSlot::Custom, Some(custom)) => {
                return TypedExtensionConfig { name, ..ext_authz::filter(custom, Transport::Tcp, *via) };
            }
            (TcpSlot::Custom, None) => Rbac::default(),
            (TcpSlot::Deny, _) => Rbac::deny(deny),
            (TcpSlot::Allow, _) => Rbac::allow(allow),
        };
        named(&name, rbac.via(*via).encode(Transport::Tcp, Shape::Guarded))
    }

    /// Whether each filter alone admits all that it did in `old`. Then no open connection needs closing, and any mix
    /// of old and new filters lies between the two policies.
    pub fn only_widens(&self, old: &Self) -> bool {
        fn listed(rules: Option<&Rules>) -> Vec<&Rule> {
            rules.into_iter().flat_map(Rules::values).flatten().collect()
        }
        let includes =
            |wide: Option<&Rules>, narrow: Option<&Rules>| wide == narrow || covers(&listed(wide), &listed(narrow));
        let (old, new) = (&old.stages, &self.stages);
        let custom_shrinks = match (&old.custom, &new.custom) {
            (_, None) => true,
            (None, Some(_)) => false,
            (Some(old), Some(new)) => {
                (&old.provider, &old.authorizer) == (&new.provider, &new.authorizer)
                    && includes(Some(&old.rules), Some(&new.rules))
            }
        };
        let allow_grows = match (&old.allow.enforced, &new.allow.enforced) {
            (_, None) => true,
            (None, Some(new)) => covers(&listed(Some(new)), &[&Rule::default()]),
            (Some(old), Some(new)) => includes(Some(new), Some(old)),
        };
        custom_shrinks && allow_grows && includes(old.deny.enforced.as_ref(), new.deny.enforced.as_ref())
    }
}
