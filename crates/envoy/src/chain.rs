//! Filters in chain order, and the resources that carry them.

use envoy_types::pb::{
    envoy::{
        config::core::v3::TypedExtensionConfig,
        extensions::filters::http::filter_chain::v3::{FilterChain, FilterChainConfig},
    },
    google::protobuf::Any,
};
use prost::Message;
use rbacd_policy::{Action, Profile, Rule, Transport};
use rbacd_xds::Resource;

use crate::{
    FilterName, Ports, RenderError, TcpChain, TcpSlot,
    filter::{
        Shape, ext_authz, gate, guard,
        jwt::{self, KeySets},
        rbac::{Rbac, filter_name},
    },
    json,
    listener::inspector_resource,
    proto::{named, pack, resource},
    rules::{Rules, Stages},
    stream_notes,
};

/// The workload's filters as canonical proto JSON. With a port, those that are served on it; otherwise Istio's.
pub fn render(profile: &Profile, transport: Transport, port: Option<u16>) -> Result<serde_json::Value, RenderError> {
    let filters = match (port.map(Ports::One), transport) {
        (None, _) => {
            let rbac = |name: &str, rbac: Rbac<'_>| Vec::from_iter(rbac.filter(name, transport, Shape::Istio));
            in_istio_order(&Stages::new(profile, transport), profile, transport, KeySets::AsGiven, rbac)
        }
        (Some(ports), Transport::Http) => AllowFilters::new(profile, &ports).end_http_filters(profile, &ports),
        (Some(ports), Transport::Tcp) => TcpChain::new(profile, &ports).working_filters(),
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
        filters.push(ext_authz::filter(custom, transport, stages.via));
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
pub fn http_resource(profile: &Profile, ports: &Ports) -> Resource {
    AllowFilters::new(profile, ports).end_http_resource(profile, ports)
}

/// The end of an HTTP chain. It is most of the work, and an edit of a mesh-wide DENY leaves it as it is.
#[derive(Message)]
pub struct AllowFilters(#[prost(message, repeated, tag = "1")] Vec<TypedExtensionConfig>);

impl AllowFilters {
    pub fn new(profile: &Profile, ports: &Ports) -> Self {
        let stages = Stages::for_ports(profile, Transport::Http, ports);
        let mut filters =
            Rbac::allow_peer(&stages.allow_peer).via(stages.via).optimised("rbacd_allow_peer", &profile.mesh);
        filters
            .extend(Rbac::allow(&stages.allow).via(stages.via).optimised(filter_name(Transport::Http), &profile.mesh));
        Self(filters)
    }

    /// These must be for the same ports, mesh configuration and ALLOW policies.
    pub fn end_http_resource(&self, profile: &Profile, ports: &Ports) -> Resource {
        let name = FilterName::Http { ports: ports.clone(), epoch: 0 }.to_string();
        resource(&name, &named(&name, as_one_filter(self.end_http_filters(profile, ports))))
    }

    fn end_http_filters(&self, profile: &Profile, ports: &Ports) -> Vec<TypedExtensionConfig> {
        let mut others = profile.clone();
        others.policies.retain(|policy| policy.action != Action::Allow);
        let stages = Stages::for_ports(&others, Transport::Http, ports);
        let rbac = |name: &str, rbac: Rbac<'_>| rbac.via(stages.via).optimised(name, &profile.mesh);
        let mut filters = Vec::from_iter(stream_notes::stamp(profile, ports));
        filters.extend(guard::filter(profile, ports));
        filters.extend(in_istio_order(&stages, profile, Transport::Http, KeySets::AlwaysUsable, rbac));
        filters.extend_from_slice(&self.0);
        filters.extend(stream_notes::filter(profile, ports));
        filters
    }
}

/// For a proxy whose workload is gone: whatever `name` is for, it refuses everything.
pub fn refusing_resource(name: &FilterName) -> Resource {
    let everything = Rules::from([("rbacd-unknown-workload".to_owned(), Some(Rule::default()))]);
    let refusing = Rbac::refusing(&everything);
    let config = match name {
        FilterName::Http { .. } => {
            as_one_filter(vec![named("istio_authz_deny", refusing.encode(Transport::Http, Shape::Guarded))])
        }
        FilterName::Inspector(ports) => return inspector_resource(ports, true),
        FilterName::Tcp { slot: TcpSlot::Gate, .. } => {
            let mut stages = Stages::default();
            stages.deny.enforced = Some(everything.clone());
            gate::filter(&stages)
        }
        FilterName::Tcp { .. } => refusing.encode(Transport::Tcp, Shape::Guarded),
    };
    resource(&name.to_string(), &named(&name.to_string(), config))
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
