//! Calls to a Service's port that is declared HTTP or gRPC. Each request is balanced, and is otherwise left as it is:
//! limits and checks are the far side's.

use std::time::Duration;

use envoy_types::pb::envoy::{
    config::{
        cluster::v3::Cluster,
        common::mutation_rules::v3::{HeaderMutation, header_mutation},
        core::v3::{
            Http1ProtocolOptions, Http2ProtocolOptions, HttpProtocolOptions, header_value_option::HeaderAppendAction,
        },
        listener::v3::{Filter, Listener},
        route::v3::{
            HeaderMatcher, RetryPolicy, Route, RouteAction, RouteConfiguration, RouteMatch, VirtualHost,
            header_matcher::HeaderMatchSpecifier,
            retry_policy::{RetryHostPredicate, retry_host_predicate},
            route::Action,
            route_action::ClusterSpecifier,
            route_match::{ConnectMatcher, PathSpecifier},
        },
    },
    extensions::{
        filters::{
            http::{
                on_demand::v3::{OnDemand, OnDemandCds},
                router::v3::Router,
            },
            network::http_connection_manager::v3::{
                HttpConnectionManager,
                http_connection_manager::{
                    ForwardClientCertDetails, PathWithEscapedSlashesAction, RouteSpecifier, ServerHeaderTransformation,
                    UpgradeConfig,
                },
            },
        },
        http::early_header_mutation::header_mutation::v3::HeaderMutation as EarlyMutation,
        retry::host::previous_hosts::v3::PreviousHostsPredicate,
        upstreams::http::v3::{
            HttpProtocolOptions as UpstreamOptions,
            http_protocol_options::{UpstreamProtocolOptions, UseDownstreamHttpConfig},
        },
    },
};
use prost::Name;

use super::{
    name::Stage,
    relay::{HANDED_OVER, LOOKUP_TIMEOUT},
};
use crate::{
    listener::parts::{chain, http_filter, internal_listener, network_filter},
    proto::{duration, extension, flag, from_ads, number, pack, set_header},
};

/// Takes the connections that were opened before the sidecar knew their destination's protocol.
pub const HTTP_LISTENER: &str = "outboundHttp";

/// A route can take its cluster only from a header. Whatever the application put there is overwritten.
const CLUSTER_HEADER: &str = "x-rbacd-cluster";
/// Envoy refuses an upgrade that it has not been told of by name. So each goes by one name up to the router, while its
/// own waits in this header.
const UPGRADE_HEADER: &str = "x-rbacd-upgrade";
const ANY_UPGRADE: &str = "any";
/// The most that Envoy can be set to.
const MAX_HEADERS_KB: u32 = 8192;
const MAX_HTTP2_HEADER_KB: u32 = 256;
const MAX_HEADERS: u32 = 65_536;
/// In each of these cases the application has seen nothing of the request.
const RETRY_ON: &str = "connect-failure,refused-stream,reset-before-request";
const RETRIES: u32 = 3;
/// For a pooled connection without a request. A request can fail if the far side is the one to close it.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(300);

pub fn listener() -> Listener {
    internal_listener(HTTP_LISTENER, vec![chain("http", vec![connection_manager(HANDED_OVER)])])
}

/// `destination` is the format string that gives the dialled address.
pub fn connection_manager(destination: &str) -> Filter {
    use HeaderAppendAction::{OverwriteIfExists, OverwriteIfExistsOrAdd};
    let mutations = [
        set_header(CLUSTER_HEADER, &Stage::Http.name(destination), OverwriteIfExistsOrAdd),
        set_header(UPGRADE_HEADER, "%REQ(upgrade)%", OverwriteIfExistsOrAdd),
        set_header("upgrade", ANY_UPGRADE, OverwriteIfExists),
    ];
    let mutations = mutations.map(|header| HeaderMutation { action: Some(header_mutation::Action::Append(header)) });
    let mutation = EarlyMutation { mutations: mutations.into() };
    let lookup = OnDemandCds { source: from_ads(), timeout: duration(LOOKUP_TIMEOUT), ..Default::default() };
    let upgrade = |kind: &str| UpgradeConfig { upgrade_type: kind.to_owned(), ..Default::default() };
    let manager = HttpConnectionManager {
        stat_prefix: "outbound".to_owned(),
        early_header_mutation_extensions: vec![extension(
            "envoy.http.early_header_mutation.header_mutation",
            &mutation,
        )],
        route_specifier: Some(RouteSpecifier::RouteConfig(routes())),
        http_filters: vec![
            http_filter("envoy.filters.http.on_demand", &OnDemand { odcds: Some(lookup) }),
            http_filter("envoy.filters.http.router", &Router { suppress_envoy_headers: true, ..Default::default() }),
        ],
        upgrade_configs: vec![upgrade(ANY_UPGRADE), upgrade("CONNECT")],
        common_http_protocol_options: Some(HttpProtocolOptions {
            idle_timeout: duration(Duration::ZERO),
            max_headers_count: number(MAX_HEADERS),
            ..Default::default()
        }),
        http_protocol_options: Some(Http1ProtocolOptions {
            accept_http_10: true,
            // It travels on as HTTP/1.1, which needs one.
            default_host_for_http_10: "no-host.invalid".to_owned(),
            ..http1()
        }),
        http2_protocol_options: Some(http2()),
        max_request_headers_kb: number(MAX_HEADERS_KB),
        stream_idle_timeout: duration(Duration::ZERO),
        proxy_100_continue: true,
        normalize_path: flag(false),
        path_with_escaped_slashes_action: PathWithEscapedSlashesAction::KeepUnchanged.into(),
        // The far side believes this caller's X-Forwarded-For, so it must be the application's own.
        use_remote_address: flag(false),
        generate_request_id: flag(false),
        forward_client_cert_details: ForwardClientCertDetails::AlwaysForwardOnly.into(),
        server_header_transformation: ServerHeaderTransformation::PassThrough.into(),
        ..Default::default()
    };
    network_filter("envoy.filters.network.http_connection_manager", &manager)
}

/// Makes `cluster` carry requests, in the version of HTTP that the application used.
pub fn carrying_requests(mut cluster: Cluster) -> Cluster {
    let as_received = UseDownstreamHttpConfig {
        http_protocol_options: Some(http1()),
        http2_protocol_options: Some(http2()),
        ..Default::default()
    };
    let options = UpstreamOptions {
        common_http_protocol_options: Some(HttpProtocolOptions {
            idle_timeout: duration(POOL_IDLE_TIMEOUT),
            max_headers_count: number(MAX_HEADERS),
            max_response_headers_kb: number(MAX_HEADERS_KB),
            ..Default::default()
        }),
        upstream_protocol_options: Some(UpstreamProtocolOptions::UseDownstreamProtocolConfig(as_received)),
        ..Default::default()
    };
    cluster.typed_extension_protocol_options.insert(UpstreamOptions::full_name(), pack(&options));
    // Envoy's default is three at a time, and a Pod that dies fails many more.
    for thresholds in cluster.circuit_breakers.iter_mut().flat_map(|breakers| &mut breakers.thresholds) {
        thresholds.max_retries = number(u32::MAX);
    }
    cluster
}

fn http1() -> Http1ProtocolOptions {
    Http1ProtocolOptions { enable_trailers: true, ..Default::default() }
}

fn http2() -> Http2ProtocolOptions {
    Http2ProtocolOptions { max_header_field_size_kb: number(MAX_HTTP2_HEADER_KB), ..Default::default() }
}

fn routes() -> RouteConfiguration {
    let route = |path, headers| Route {
        r#match: Some(RouteMatch { path_specifier: Some(path), headers, ..Default::default() }),
        action: Some(Action::Route(RouteAction {
            cluster_specifier: Some(ClusterSpecifier::ClusterHeader(CLUSTER_HEADER.to_owned())),
            timeout: duration(Duration::ZERO),
            retry_policy: Some(retry_policy()),
            ..Default::default()
        })),
        ..Default::default()
    };
    let any_path = || PathSpecifier::Prefix(String::new());
    let is_upgrade = HeaderMatcher {
        name: "upgrade".to_owned(),
        header_match_specifier: Some(HeaderMatchSpecifier::PresentMatch(true)),
        ..Default::default()
    };
    let own_name = set_header("upgrade", &format!("%REQ({UPGRADE_HEADER})%"), HeaderAppendAction::OverwriteIfExists);
    let host = VirtualHost {
        name: "outbound".to_owned(),
        domains: vec!["*".to_owned()],
        routes: vec![
            Route { request_headers_to_add: vec![own_name], ..route(any_path(), vec![is_upgrade]) },
            route(any_path(), Vec::new()),
            route(PathSpecifier::ConnectMatcher(ConnectMatcher {}), Vec::new()),
        ],
        // Envoy applies these after the route's own.
        request_headers_to_remove: vec![CLUSTER_HEADER.to_owned(), UPGRADE_HEADER.to_owned()],
        ..Default::default()
    };
    RouteConfiguration { name: "outbound".to_owned(), virtual_hosts: vec![host], ..Default::default() }
}

fn retry_policy() -> RetryPolicy {
    let elsewhere = RetryHostPredicate {
        name: "envoy.retry_host_predicates.previous_hosts".to_owned(),
        config_type: Some(retry_host_predicate::ConfigType::TypedConfig(pack(&PreviousHostsPredicate {}))),
    };
    RetryPolicy {
        retry_on: RETRY_ON.to_owned(),
        num_retries: number(RETRIES),
        retry_host_predicate: vec![elsewhere],
        host_selection_retry_max_attempts: 5,
        ..Default::default()
    }
}
