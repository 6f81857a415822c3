//! Filters in chain order, and the resources that carry them.

use envoy_types::pb::{
    envoy::{
        config::core::v3::TypedExtensionConfig,
        extensions::filters::http::filter_chain::v3::{FilterChain, FilterChainConfig},
    },
    google::protobuf::Any,
};
use rbacd_policy::{Action, Profile, Rule, Transport, covers};

use crate::{
    Encoded, FilterName, Ports, RenderError, TcpSlot,
    filter::{
        Shape, ext_authz, guard,
        jwt::{self, KeySets},
        rbac::{Rbac, filter_name},
    },
    json,
    proto::{named, pack},
    rules::{Rules, Stages},
};

/// The workload's filters as canonical proto JSON. With a port, those that are served on it; otherwise Istio's.
pub fn render(profile: &Profile, transport: Transport, port: Option<u16>) -> Result<serde_json::Value, RenderError> {
    let filters = match (port.map(Ports::One), transport) {
        (None, _) => {
            let rbac = |name: &str, rbac: Rbac<'_>| Vec::from_iter(rbac.filter(name, transport, Shape::Istio));
            in_istio_order(&Stages::new(profile, transport), profile, transport, KeySets::AsGiven, rbac)
        }
        (Some(ports), Transport::Http) => AllowFilters::new(profile, &ports).end_http_filters(profile, &ports),
        (Some(ports), Transport::Tcp) => {
            let (chain, idle) =
                (TcpChain::new(profile, &ports), Rbac::default().encode(Transport::Tcp, Shape::Guarded));
            let slots = TcpSlot::ALL.map(|slot| chain.filter(slot, 0));
            slots.into_iter().filter(|filter| filter.typed_config.as_ref() != Some(&idle)).collect()
        }
    };
    json::filters(&filters)
}

fn in_istio_order(
    stages: &Stages,
    profile: &Profile,
    transport: Transport,
    keys: KeySets,
    rbac: impl Fn(&str, Rbac<'_>) -> Vec<TypedExtensionConfig>,
) -> Vec<TypedExtensionConfig> {
    let mut filters = Vec::new();
    filters.extend(stages.refusing.values().flat_map(|rules| rbac("istio_authz_custom_deny", Rbac::refusing(rules))));
    if let Some(custom) = &stages.custom {
        filters.extend(rbac("istio_authz_custom", Rbac::default().marking_custom(Some(&custom.rules))));
        filters.push(ext_authz::filter(custom, transport));
    }
    if transport == Transport::Http {
        filters.extend(jwt::filter(profile, keys));
    }
    filters.extend(rbac("istio_authz_audit", Rbac::audit(&stages.audit)));
    filters.extend(rbac("istio_authz_deny", Rbac::deny(&stages.deny)));
    filters.extend(rbac(filter_name(transport), Rbac::allow(&stages.allow)));
    filters
}

/// The whole HTTP chain as one resource, so that no request meets the new DENY with the old ALLOW or the reverse.
pub fn http_resource(profile: &Profile, ports: &Ports) -> Encoded {
    AllowFilters::new(profile, ports).end_http_resource(profile, ports)
}

/// The end of an HTTP chain. It is most of the work, and an edit of a mesh-wide DENY leaves it as it is.
pub struct AllowFilters(Vec<TypedExtensionConfig>);

impl AllowFilters {
    pub fn new(profile: &Profile, ports: &Ports) -> Self {
        let stages = Stages::for_ports(profile, Transport::Http, ports);
        let mut filters = Rbac::allow_peer(&stages.allow_peer).optimised("rbacd_allow_peer", &profile.mesh);
        filters.extend(Rbac::allow(&stages.allow).optimised(filter_name(Transport::Http), &profile.mesh));
        Self(filters)
    }

    /// These must be for the same ports, mesh configuration and ALLOW policies.
    pub fn end_http_resource(&self, profile: &Profile, ports: &Ports) -> Encoded {
        let name = FilterName::Http(ports.clone()).to_string();
        Encoded::new(&name, &named(&name, as_one_filter(self.end_http_filters(profile, ports))))
    }

    fn end_http_filters(&self, profile: &Profile, ports: &Ports) -> Vec<TypedExtensionConfig> {
        let mut others = profile.clone();
        others.policies.retain(|policy| policy.action != Action::Allow);
        let stages = Stages::for_ports(&others, Transport::Http, ports);
        let rbac = |name: &str, rbac: Rbac<'_>| rbac.optimised(name, &profile.mesh);
        let mut filters = Vec::from_iter(guard::filter(profile, ports));
        filters.extend(in_istio_order(&stages, profile, Transport::Http, KeySets::AlwaysUsable, rbac));
        filters.extend_from_slice(&self.0);
        filters
    }
}

/// For a proxy whose workload is gone: whatever `name` is for, it refuses everything.
pub fn refusing_resource(name: &FilterName) -> Encoded {
    let everything = Rules::from([("rbacd-unknown-workload".to_owned(), Some(Rule::default()))]);
    let refusing = Rbac::refusing(&everything);
    let config = match name {
        FilterName::Http(_) => {
            as_one_filter(vec![named("istio_authz_deny", refusing.encode(Transport::Http, Shape::Guarded))])
        }
        FilterName::Tcp { .. } => refusing.encode(Transport::Tcp, Shape::Guarded),
    };
    Encoded::new(&name.to_string(), &named(&name.to_string(), config))
}

/// Not the composite filter: when a filter inside it pauses, as `ext_authz` does, the request resumes after the
/// composite and skips DENY and ALLOW.
fn as_one_filter(mut filters: Vec<TypedExtensionConfig>) -> Any {
    if filters.is_empty() {
        // Envoy rejects an empty chain.
        filters.push(named(filter_name(Transport::Http), Rbac::default().encode(Transport::Http, Shape::Guarded)));
    }
    pack(&FilterChainConfig { default_filter_chain: Some(FilterChain { filters }) })
}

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
        Self { ports: ports.clone(), stages }
    }

    pub fn resources(&self, epoch: u32) -> [Encoded; 4] {
        TcpSlot::ALL.map(|slot| self.filter(slot, epoch)).map(|filter| Encoded::new(&filter.name, &filter))
    }

    fn filter(&self, slot: TcpSlot, epoch: u32) -> TypedExtensionConfig {
        let Stages { custom, audit, deny, allow, .. } = &self.stages;
        let name = FilterName::Tcp { ports: self.ports.clone(), slot, epoch }.to_string();
        let rbac = match (slot, custom) {
            (TcpSlot::Mark, _) => Rbac::audit(audit).marking_custom(custom.as_ref().map(|custom| &custom.rules)),
            (TcpSlot::Custom, Some(custom)) => {
                return TypedExtensionConfig { name, ..ext_authz::filter(custom, Transport::Tcp) };
            }
            (TcpSlot::Custom, None) => Rbac::default(),
            (TcpSlot::Deny, _) => Rbac::deny(deny),
            (TcpSlot::Allow, _) => Rbac::allow(allow),
        };
        named(&name, rbac.encode(Transport::Tcp, Shape::Guarded))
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
