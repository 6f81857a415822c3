//! The internal listener that asks a gRPC authorizer about a TCP connection before the application is dialled.
//!
//! Only a connection that a CUSTOM rule matches comes here, as a CONNECT. The listener holds no policy, and nothing
//! outside Envoy can reach it, so it believes the CONNECT's headers.

use std::time::Duration;

use envoy_types::pb::envoy::{
    config::{
        cluster::v3::Cluster,
        core::v3::{Http2ProtocolOptions, data_source::Specifier, header_value_option::HeaderAppendAction},
        listener::v3::{
            FilterChain, Listener,
            listener::{InternalListenerConfig, ListenerSpecifier},
        },
        route::v3::{
            Route, RouteAction, RouteConfiguration, RouteMatch, VirtualHost,
            route::Action,
            route_action::{ClusterSpecifier, UpgradeConfig, upgrade_config::ConnectConfig},
            route_match::{ConnectMatcher, PathSpecifier},
        },
    },
    extensions::filters::{
        http::{lua::v3::Lua, router::v3::Router, set_filter_state::v3::Config},
        network::{
            http_connection_manager::v3::{
                HttpConnectionManager, HttpFilter, http_connection_manager::RouteSpecifier, http_filter::ConfigType,
            },
            tcp_proxy::v3::tcp_proxy::TunnelingConfig,
        },
    },
};

use super::network_filter;
use crate::{
    cluster::{self, HttpVersion},
    filter::gate::key,
    proto::{data_source, duration, filter_state, pack, set_header},
};

/// Of the listener, and of the cluster that leads to it.
pub const NAME: &str = "rbacd-checkpoint";
/// Envoy's reason for the failure of a connection that the authorizer refused.
pub const REFUSAL: &str = "tunnel_response:403";
/// The same where it gave no answer. A 503 would be that of an application which is down.
pub const FAILURE: &str = "tunnel_response:424";

pub fn tunnel(application: &str) -> TunnelingConfig {
    let header = |(name, format): (&str, &str)| {
        set_header(&format!("x-rbacd-{name}"), format, HeaderAppendAction::AppendIfExistsOrAdd)
    };
    let headers = [
        ("application", application),
        ("authorizer", &format!("%FILTER_STATE({}:PLAIN)%", key::AUTHORIZER)),
        ("connection", "%CONNECTION_ID%"),
        ("source", "%DOWNSTREAM_REMOTE_ADDRESS%"),
        ("caller", "%CEL(connection.uri_san_peer_certificate)%"),
        ("server", "%CEL(connection.uri_san_local_certificate)%"),
        ("sni", "%REQUESTED_SERVER_NAME%"),
    ];
    let hostname = "%DOWNSTREAM_LOCAL_ADDRESS%".to_owned();
    TunnelingConfig { hostname, headers_to_add: headers.map(header).into(), ..Default::default() }
}

pub fn cluster() -> Cluster {
    cluster::speaking(HttpVersion::Two, cluster::to_internal_listener(NAME, NAME))
}

pub fn listener() -> Listener {
    let filter = |name: &str, config| HttpFilter {
        name: format!("envoy.filters.http.{name}"),
        config_type: Some(ConfigType::TypedConfig(config)),
        ..Default::default()
    };
    let script = data_source(Specifier::InlineString(include_str!("checkpoint.lua").to_owned()));
    // A sidecar's clusters lead to the address that the caller dialled.
    let destination = filter_state("envoy.network.transport_socket.original_dst_address", "%REQ(:AUTHORITY)%");
    let manager = HttpConnectionManager {
        stat_prefix: NAME.to_owned(),
        route_specifier: Some(RouteSpecifier::RouteConfig(routes())),
        http_filters: vec![
            filter("lua", pack(&Lua { default_source_code: Some(script), ..Default::default() })),
            filter("set_filter_state", pack(&Config { on_request_headers: vec![destination], ..Default::default() })),
            filter("router", pack(&Router::default())),
        ],
        http2_protocol_options: Some(Http2ProtocolOptions { allow_connect: true, ..Default::default() }),
        stream_idle_timeout: duration(Duration::ZERO),
        ..Default::default()
    };
    let filters = vec![network_filter("envoy.filters.network.http_connection_manager", &manager)];
    Listener {
        name: NAME.to_owned(),
        listener_specifier: Some(ListenerSpecifier::InternalListener(InternalListenerConfig::default())),
        filter_chains: vec![FilterChain { name: NAME.to_owned(), filters, ..Default::default() }],
        ..Default::default()
    }
}

/// Envoy goes on after an error in a script. So only the script's approval names a cluster.
fn routes() -> RouteConfiguration {
    let connect = UpgradeConfig {
        upgrade_type: "CONNECT".to_owned(),
        connect_config: Some(ConnectConfig::default()),
        ..Default::default()
    };
    let forward = RouteAction {
        cluster_specifier: Some(ClusterSpecifier::ClusterHeader("x-rbacd-approved".to_owned())),
        upgrade_configs: vec![connect],
        timeout: duration(Duration::ZERO),
        ..Default::default()
    };
    let tunnels = PathSpecifier::ConnectMatcher(ConnectMatcher {});
    let route = Route {
        r#match: Some(RouteMatch { path_specifier: Some(tunnels), ..Default::default() }),
        action: Some(Action::Route(forward)),
        ..Default::default()
    };
    let host =
        VirtualHost { name: NAME.to_owned(), domains: vec!["*".to_owned()], routes: vec![route], ..Default::default() };
    RouteConfiguration { name: NAME.to_owned(), virtual_hosts: vec![host], ..Default::default() }
}
