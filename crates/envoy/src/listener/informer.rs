//! The internal listener that tells a gRPC authorizer who is calling through a tunnel.
//!
//! `ext_authz` takes `source.principal` from the connection's TLS, of which such a connection has none. An authorizer
//! that refuses some callers would let them all pass. So its checks come by here, and get the name added.

use std::time::Duration;

use envoy_types::pb::envoy::{
    config::{
        cluster::v3::Cluster,
        core::v3::{Http2ProtocolOptions, data_source::Specifier},
        listener::v3::Listener,
        route::v3::{
            Route, RouteAction, RouteMatch, route::Action, route_action::ClusterSpecifier, route_match::PathSpecifier,
        },
    },
    extensions::filters::{
        http::{lua::v3::Lua, router::v3::Router},
        network::http_connection_manager::v3::HttpConnectionManager,
    },
};

use super::parts::{chain, http_filter, internal_listener, network_filter, only_route};
use crate::{
    cluster::{self, HttpVersion},
    metadata::informer::{AUTHORIZER_HEADER, CALLER_HEADER, NAME},
    proto::{data_source, duration, number},
};

/// Envoy goes on after an error in a script. So only its last step names a cluster.
const CLUSTER_HEADER: &str = "x-rbacd-informed";
/// The script holds a whole check, which may hold a request's body. One that did not fit would count as an outage.
const MAX_CHECK_BYTES: u32 = i32::MAX.cast_unsigned();

pub fn cluster() -> Cluster {
    cluster::speaking(HttpVersion::Two, cluster::to_internal_listener(NAME, NAME))
}

pub fn listener() -> Listener {
    let script = data_source(Specifier::InlineString(include_str!("informer.lua").to_owned()));
    let forward = RouteAction {
        cluster_specifier: Some(ClusterSpecifier::ClusterHeader(CLUSTER_HEADER.to_owned())),
        timeout: duration(Duration::ZERO),
        ..Default::default()
    };
    let route = Route {
        r#match: Some(RouteMatch { path_specifier: Some(PathSpecifier::Prefix("/".to_owned())), ..Default::default() }),
        action: Some(Action::Route(forward)),
        request_headers_to_remove: [CLUSTER_HEADER, AUTHORIZER_HEADER, CALLER_HEADER].map(str::to_owned).into(),
        ..Default::default()
    };
    let manager = HttpConnectionManager {
        stat_prefix: NAME.to_owned(),
        route_specifier: only_route(NAME, route),
        http_filters: vec![
            http_filter("envoy.filters.http.lua", &Lua { default_source_code: Some(script), ..Default::default() }),
            http_filter("envoy.filters.http.router", &Router::default()),
        ],
        http2_protocol_options: Some(Http2ProtocolOptions {
            initial_stream_window_size: number(MAX_CHECK_BYTES),
            initial_connection_window_size: number(MAX_CHECK_BYTES),
            ..Default::default()
        }),
        stream_idle_timeout: duration(Duration::ZERO),
        ..Default::default()
    };
    let filters = vec![network_filter("envoy.filters.network.http_connection_manager", &manager)];
    internal_listener(NAME, vec![chain(NAME, filters)])
}
