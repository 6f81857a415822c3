//! Where HBONE tunnels end: HTTP/2 CONNECT over mTLS, on port 15008.
//!
//! ```text
//! a connection manager ─ the dispatcher ─ "entrance|ADDRESS" ─ the internal listener of what was dialled, which enforces
//! ```
//!
//! Nothing here names a Service, so no tunnel is drained when one comes or goes. An address that has no cluster leads
//! nowhere, which keeps the proxy from being an open relay.

use std::time::Duration;

use envoy_types::pb::envoy::{
    config::{
        cluster::v3::Cluster,
        listener::v3::{FilterChain, Listener},
        rbac::v3::{Permission, Policy, Principal, permission::Rule as Is, principal::Identifier as Who},
        route::v3::route_action::ClusterSpecifier,
    },
    extensions::filters::{
        common::set_filter_state::v3::{FilterStateValue, filter_state_value::SharedWithUpstream},
        http::{router::v3::Router, set_filter_state::v3 as http_state},
        network::{
            http_connection_manager::v3::{
                HttpConnectionManager, HttpFilter, http_connection_manager::RouteSpecifier, http_filter::ConfigType,
            },
            set_filter_state::v3 as network_state,
        },
    },
};
use rbacd_policy::Transport;

use super::parts::{chain, ending_connects, http_filter, internal_listener, network_filter, only_route, tcp_proxy};
use crate::{
    Layout, Role,
    cluster::{HOLD, hand_over},
    filter::{gate::key::CLUSTER, rbac, tunnelled},
    layout::Entrance,
    limits::tunnel_options,
    metadata::{CALLER, DESTINATION, SOURCE},
    proto::{duration, filter_state, flag, number, regex},
    tls,
};

const DISPATCHER: &str = "tunnelDispatcher";
/// Starts the name of each cluster that leads to an entrance.
pub const ENTRANCE_PREFIX: &str = "entrance|";
/// What the tunnel's end tells the dispatcher.
const AUTHORITY: &str = "rbacd.tunnel.authority";
const PEER: &str = "rbacd.tunnel.peer";
const CERTIFIED: &str = "rbacd.tunnel.certified";
const OWN_IP: &str = "rbacd.tunnel.own_ip";
/// Envoy joins the URIs of a certificate with commas, and the whole would fit no DENY rule.
const ONE_IDENTITY: &str = r"spiffe://[\w./~-]+";

pub fn filter_chain(layout: &Layout) -> FilterChain {
    let on_request_headers = vec![
        handed_on(CERTIFIED, "%DOWNSTREAM_PEER_URI_SAN%"),
        handed_on(AUTHORITY, "%REQ(:AUTHORITY)%"),
        // The other would follow an X-Forwarded-For on the CONNECT.
        handed_on(PEER, "%DOWNSTREAM_DIRECT_REMOTE_ADDRESS%"),
        handed_on(OWN_IP, "%DOWNSTREAM_LOCAL_ADDRESS_WITHOUT_PORT%"),
    ];
    let mut route_specifier = only_route("tunnel", ending_connects(ClusterSpecifier::Cluster(DISPATCHER.to_owned())));
    if let Some(RouteSpecifier::RouteConfig(routes)) = &mut route_specifier {
        routes.validate_clusters = flag(false);
    }
    let state = http_state::Config { on_request_headers, ..Default::default() };
    let manager = HttpConnectionManager {
        stat_prefix: "tunnel".to_owned(),
        route_specifier,
        http_filters: vec![
            http_filter("envoy.filters.http.set_filter_state", &state),
            refusing_unclear_callers(),
            http_filter("envoy.filters.http.router", &Router::default()),
        ],
        http2_protocol_options: Some(tunnel_options()),
        stream_idle_timeout: duration(Duration::ZERO),
        ..Default::default()
    };
    FilterChain {
        transport_socket: Some(tls::inbound(&layout.mesh, &layout.revocations, Transport::Http)),
        ..chain("tunnel", vec![network_filter("envoy.filters.network.http_connection_manager", &manager)])
    }
}

/// Connection pools ignore a plain string, and would hand one caller's connection to another.
fn handed_on(key: &str, format: &str) -> FilterStateValue {
    let factory_key = "envoy.hashable_string".to_owned();
    FilterStateValue { factory_key, ..shared(key, format, SharedWithUpstream::Once) }
}

fn shared(key: &str, format: &str, how_far: SharedWithUpstream) -> FilterStateValue {
    FilterStateValue { shared_with_upstream: how_far.into(), ..filter_state(key, format) }
}

fn refusing_unclear_callers() -> HttpFilter {
    let is_unclear = Who::NotId(Box::new(tunnelled::has_text(CERTIFIED, regex(ONE_IDENTITY.to_owned()))));
    let policy = Policy {
        permissions: vec![Permission { rule: Some(Is::Any(true)) }],
        principals: vec![Principal { identifier: Some(is_unclear) }],
        ..Default::default()
    };
    let config = rbac::guard([("rbacd-unclear-identity".to_owned(), policy)].into());
    HttpFilter {
        name: "rbacd_guard".to_owned(),
        config_type: Some(ConfigType::TypedConfig(config)),
        ..Default::default()
    }
}

/// With buffers of one byte it is also a pacer, as the one before the outbound sniffer is.
pub fn dispatcher(layout: &Layout) -> Listener {
    let read = |key: &str| format!("%FILTER_STATE({key}:PLAIN)%");
    let dialled_ip = format!("%FILTER_STATE({DESTINATION}:FIELD:ip)%");
    let mut on_new_connection = vec![
        handed_on(CALLER, &read(CERTIFIED)),
        shared(SOURCE, &read(PEER), SharedWithUpstream::Once),
        // The next tunnel may be for the same address.
        shared(DESTINATION, &read(AUTHORITY), SharedWithUpstream::Transitive),
    ];
    if layout.role == Role::Sidecar {
        let key = "rbacd.tunnel.dialled_ip";
        let choice = format!("%CEL(filter_state['{key}']==filter_state['{OWN_IP}']?'{ENTRANCE_PREFIX}':'{HOLD}')%");
        let dialled = FilterStateValue { factory_key: "envoy.string".to_owned(), ..filter_state(key, &dialled_ip) };
        on_new_connection.extend([dialled, filter_state(CLUSTER, &choice)]);
    } else {
        on_new_connection.push(filter_state(CLUSTER, &format!("{ENTRANCE_PREFIX}{dialled_ip}")));
    }
    let state = network_state::Config { on_new_connection, ..Default::default() };
    let filters = vec![
        network_filter("envoy.filters.network.set_filter_state", &state),
        network_filter("envoy.filters.network.tcp_proxy", &tcp_proxy("tunnel", HOLD)),
    ];
    Listener {
        per_connection_buffer_limit_bytes: number(1_u32),
        ..internal_listener(DISPATCHER, vec![chain("dispatch", filters)])
    }
}

pub fn to_dispatcher() -> Cluster {
    hand_over(DISPATCHER, DISPATCHER)
}

/// One for each address. A sidecar's has none in its name, so that its layout fits every Pod.
pub fn to_entrance(entrance: &Entrance) -> Vec<Cluster> {
    let cluster = |address: String| Cluster {
        per_connection_buffer_limit_bytes: number(1_u32),
        ..hand_over(&format!("{ENTRANCE_PREFIX}{address}"), &entrance.name())
    };
    match entrance.fronted {
        None => vec![cluster(String::new())],
        Some(_) => entrance.addresses.iter().map(ToString::to_string).map(cluster).collect(),
    }
}
