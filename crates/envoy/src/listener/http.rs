//! The HTTP connection manager of an inbound port.

use std::time::Duration;

use envoy_types::pb::envoy::{
    config::{
        common::mutation_rules::v3::{HeaderMutation as Mutation, header_mutation},
        core::v3::{Http1ProtocolOptions, header_value_option::HeaderAppendAction},
        listener::v3::Filter,
        route::v3::{
            DirectResponseAction, FilterConfig, Route, RouteAction, RouteConfiguration, RouteMatch, VirtualHost,
            route::Action, route_action::ClusterSpecifier, route_match::PathSpecifier,
        },
    },
    extensions::filters::{
        http::{
            filter_chain::v3::FilterChainConfig,
            grpc_web::v3::GrpcWeb,
            header_mutation::v3::{HeaderMutation, Mutations},
            router::v3::Router,
        },
        network::http_connection_manager::v3::{
            HttpConnectionManager, HttpFilter,
            http_connection_manager::{
                ForwardClientCertDetails, PathWithEscapedSlashesAction, RouteSpecifier, SetCurrentClientCertDetails,
                UpgradeConfig,
            },
            http_filter::ConfigType,
        },
    },
};
use prost::Name;
use rbacd_policy::{PathNormalization, Transport};

use super::{
    access_log,
    parts::{http_filter, network_filter},
    scheme,
};
use crate::{
    Epochs, FilterName, Layout, Via,
    filter::guard::has_lower_case_method,
    layout::{Inbound, PASSTHROUGH},
    metadata::TUNNELLED_CALLER,
    proto::{discovery, duration, flag, number, pack, set_header},
};

/// The host of an HTTP/1.0 request that names none, for the rules and the application alike. Nobody can own this name.
const NO_HOST: &str = "no-host.invalid";
/// Istio's proxies describe their Pod in these, for the proxy that they call.
const PEER_HEADERS: [&str; 2] = ["x-envoy-peer-metadata", "x-envoy-peer-metadata-id"];

pub fn connection_manager(layout: &Layout, inbound: &Inbound, epochs: &Epochs, ends_mtls: bool) -> Filter {
    let epoch = epochs.http.get(&inbound.ports).copied().unwrap_or_default();
    let policies = FilterName::Http { ports: inbound.ports.clone(), epoch }.to_string();
    let filter =
        |name: &str, config| HttpFilter { name: name.to_owned(), config_type: Some(config), ..Default::default() };
    let via = inbound.ports.via();
    let mut http_filters = Vec::from_iter((via == Via::Tunnel).then(naming_the_caller));
    http_filters.push(filter(&policies, ConfigType::ConfigDiscovery(discovery(vec![FilterChainConfig::type_url()]))));
    // After the policies, as in Istio, so that a rule about gRPC-Web still sees it.
    if inbound.translates_grpc_web {
        http_filters.push(filter("envoy.filters.http.grpc_web", ConfigType::TypedConfig(pack(&GrpcWeb {}))));
    }
    // The cluster's counters by status would repeat the manager's, for 5% of a request's CPU.
    let router = Router { dynamic_stats: flag(false), ..Default::default() };
    http_filters.push(filter("envoy.filters.http.router", ConfigType::TypedConfig(pack(&router))));
    let paths = layout.mesh.path_normalization;
    let escaped_slashes = match paths {
        PathNormalization::DecodeAndMergeSlashes => PathWithEscapedSlashesAction::UnescapeAndForward,
        _ => PathWithEscapedSlashesAction::KeepUnchanged,
    };
    let mut manager = HttpConnectionManager {
        stat_prefix: match inbound.ports.number() {
            Some(port) => format!("inbound_0.0.0.0_{port}"),
            None => PASSTHROUGH.to_owned(),
        },
        route_specifier: Some(RouteSpecifier::RouteConfig(routes(&inbound.cluster_name(Transport::Http), &policies))),
        http_filters,
        normalize_path: flag(paths != PathNormalization::None),
        merge_slashes: matches!(paths, PathNormalization::MergeSlashes | PathNormalization::DecodeAndMergeSlashes),
        path_with_escaped_slashes_action: escaped_slashes.into(),
        use_remote_address: flag(inbound.trusted_hops.is_some()),
        xff_num_trusted_hops: inbound.trusted_hops.unwrap_or_default(),
        // A caller's own entries would come before the true one.
        forward_client_cert_details: ForwardClientCertDetails::SanitizeSet.into(),
        set_current_client_cert_details: Some(SetCurrentClientCertDetails {
            subject: flag(true),
            uri: true,
            dns: true,
            ..Default::default()
        }),
        http_protocol_options: Some(Http1ProtocolOptions {
            accept_http_10: true,
            default_host_for_http_10: NO_HOST.to_owned(),
            ..Default::default()
        }),
        http2_protocol_options: Some(layout.limits.http2()),
        common_http_protocol_options: Some(layout.limits.toward_callers()),
        max_request_headers_kb: number(layout.limits.headers_kib),
        upgrade_configs: vec![UpgradeConfig { upgrade_type: "websocket".to_owned(), ..Default::default() }],
        // Otherwise Envoy invites the body itself, before any policy, and drops the application's 103.
        proxy_100_continue: true,
        stream_idle_timeout: duration(Duration::ZERO),
        access_log: access_log::logs(layout, Transport::Http, via),
        access_log_options: access_log::http_options(),
        ..Default::default()
    };
    if ends_mtls {
        scheme::hide_mtls(&mut manager, inbound.trusted_hops);
    }
    network_filter("envoy.filters.network.http_connection_manager", &manager)
}

/// Out of a tunnel, the connection manager only removes the caller's own header.
fn naming_the_caller() -> HttpFilter {
    let uri = format!("URI={TUNNELLED_CALLER}");
    let header = set_header("x-forwarded-client-cert", &uri, HeaderAppendAction::OverwriteIfExistsOrAdd);
    let request_mutations = vec![Mutation { action: Some(header_mutation::Action::Append(header)) }];
    let mutations = Some(Mutations { request_mutations, ..Default::default() });
    http_filter("envoy.filters.http.header_mutation", &HeaderMutation { mutations, ..Default::default() })
}

fn routes(cluster: &str, policies: &str) -> RouteConfiguration {
    let all_paths = |headers| {
        Some(RouteMatch { path_specifier: Some(PathSpecifier::Prefix("/".to_owned())), headers, ..Default::default() })
    };
    let refuse = Route {
        name: "lower-case-method".to_owned(),
        r#match: all_paths(vec![has_lower_case_method()]),
        action: Some(Action::DirectResponse(DirectResponseAction { status: 400, ..Default::default() })),
        typed_per_filter_config: [(policies.to_owned(), pack(&FilterConfig { disabled: true, ..Default::default() }))]
            .into(),
        ..Default::default()
    };
    let forward = Route {
        // By this, the report of an open stream tells which chain to drain.
        name: policies.to_owned(),
        r#match: all_paths(Vec::new()),
        action: Some(Action::Route(RouteAction {
            cluster_specifier: Some(ClusterSpecifier::Cluster(cluster.to_owned())),
            timeout: duration(Duration::ZERO),
            ..Default::default()
        })),
        ..Default::default()
    };
    let host = VirtualHost {
        name: "inbound".to_owned(),
        domains: vec!["*".to_owned()],
        routes: vec![refuse, forward],
        ..Default::default()
    };
    RouteConfiguration {
        name: cluster.to_owned(),
        virtual_hosts: vec![host],
        validate_clusters: flag(false),
        request_headers_to_remove: PEER_HEADERS.map(str::to_owned).into(),
        ..Default::default()
    }
}
