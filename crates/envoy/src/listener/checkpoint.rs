//! The internal listener that asks a gRPC authorizer about a TCP connection before the application is dialled.
//!
//! Only a connection that a CUSTOM rule matches comes here, as a CONNECT. The listener holds no policy, and nothing
//! outside Envoy can reach it, so it believes the CONNECT's headers.

use std::time::Duration;

use envoy_types::pb::envoy::{
    config::{
        cluster::v3::Cluster,
        core::v3::{Http2ProtocolOptions, data_source::Specifier, header_value_option::HeaderAppendAction},
        listener::v3::Listener,
        route::v3::route_action::ClusterSpecifier,
    },
    extensions::filters::{
        common::set_filter_state::v3::{FilterStateValue, filter_state_value::SharedWithUpstream},
        http::{lua::v3::Lua, router::v3::Router, set_filter_state::v3::Config},
        network::{http_connection_manager::v3::HttpConnectionManager, tcp_proxy::v3::tcp_proxy::TunnelingConfig},
    },
};

use super::parts::{chain, ending_connects, http_filter, internal_listener, network_filter, only_route};
use crate::{
    Via,
    cluster::{self, HttpVersion},
    filter::gate::key,
    metadata::{DESTINATION, TUNNELLED_CALLER},
    proto::{data_source, duration, filter_state, set_header},
};

/// Of the listener, and of the cluster that leads to it.
pub const NAME: &str = "rbacd-checkpoint";
/// Envoy's reason for the failure of a connection that the authorizer refused.
pub const REFUSAL: &str = "tunnel_response:403";
/// The same where it gave no answer. A 503 would be that of an application which is down.
pub const FAILURE: &str = "tunnel_response:424";

pub fn tunnel(application: &str, via: Via) -> TunnelingConfig {
    let caller = if via == Via::Tunnel { TUNNELLED_CALLER } else { "%CEL(connection.uri_san_peer_certificate)%" };
    let header = |(name, format): (&str, &str)| {
        set_header(&format!("x-rbacd-{name}"), format, HeaderAppendAction::AppendIfExistsOrAdd)
    };
    let headers = [
        ("application", application),
        ("authorizer", &format!("%FILTER_STATE({}:PLAIN)%", key::AUTHORIZER)),
        ("connection", "%CONNECTION_ID%"),
        ("source", "%DOWNSTREAM_REMOTE_ADDRESS%"),
        ("caller", caller),
        ("server", "%CEL(connection.uri_san_local_certificate)%"),
        ("sni", "%REQUESTED_SERVER_NAME%"),
    ];
    let hostname = "%DOWNSTREAM_LOCAL_ADDRESS%".to_owned();
    TunnelingConfig { hostname, headers_to_add: headers.map(header).into(), ..Default::default() }
}

pub fn cluster() -> Cluster {
    cluster::speaking(HttpVersion::Two, cluster::to_internal_listener(NAME, NAME))
}

pub fn listener(is_waypoint: bool) -> Listener {
    let script = data_source(Specifier::InlineString(include_str!("checkpoint.lua").to_owned()));
    // A sidecar's clusters lead to the address that the caller dialled, and so may a waypoint's next tunnel.
    let destination = match is_waypoint {
        false => filter_state("envoy.network.transport_socket.original_dst_address", "%REQ(:AUTHORITY)%"),
        true => FilterStateValue {
            shared_with_upstream: SharedWithUpstream::Once.into(),
            ..filter_state(DESTINATION, "%REQ(:AUTHORITY)%")
        },
    };
    let state = Config { on_request_headers: vec![destination], ..Default::default() };
    // Envoy goes on after an error in a script. So only the script's approval names a cluster.
    let route = ending_connects(ClusterSpecifier::ClusterHeader("x-rbacd-approved".to_owned()));
    let manager = HttpConnectionManager {
        stat_prefix: NAME.to_owned(),
        route_specifier: only_route(NAME, route),
        http_filters: vec![
            http_filter("envoy.filters.http.lua", &Lua { default_source_code: Some(script), ..Default::default() }),
            http_filter("envoy.filters.http.set_filter_state", &state),
            http_filter("envoy.filters.http.router", &Router::default()),
        ],
        http2_protocol_options: Some(Http2ProtocolOptions { allow_connect: true, ..Default::default() }),
        stream_idle_timeout: duration(Duration::ZERO),
        ..Default::default()
    };
    let filters = vec![network_filter("envoy.filters.network.http_connection_manager", &manager)];
    internal_listener(NAME, vec![chain(NAME, filters)])
}
