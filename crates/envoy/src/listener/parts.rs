//! The parts from which listeners are made, inbound and outbound.

use std::time::Duration;

use envoy_types::pb::envoy::{
    config::{
        listener::v3::{
            Filter, FilterChain, Listener, ListenerFilter, filter,
            listener::{InternalListenerConfig, ListenerSpecifier},
            listener_filter,
        },
        route::v3::{
            Route, RouteAction, RouteConfiguration, RouteMatch, VirtualHost,
            route::Action,
            route_action::{ClusterSpecifier, UpgradeConfig, upgrade_config::ConnectConfig},
            route_match::{ConnectMatcher, PathSpecifier},
        },
    },
    extensions::filters::listener::original_dst::v3::OriginalDst,
    extensions::filters::network::http_connection_manager::v3::{
        HttpFilter, http_connection_manager::RouteSpecifier, http_filter::ConfigType,
    },
    extensions::filters::network::tcp_proxy::v3::{TcpProxy, tcp_proxy},
};
use prost::Name;

use crate::proto::{duration, pack};

pub fn internal_listener(name: &str, filter_chains: Vec<FilterChain>) -> Listener {
    Listener {
        name: name.to_owned(),
        listener_specifier: Some(ListenerSpecifier::InternalListener(InternalListenerConfig::default())),
        filter_chains,
        ..Default::default()
    }
}

pub fn chain(name: &str, filters: Vec<Filter>) -> FilterChain {
    FilterChain { name: name.to_owned(), filters, ..Default::default() }
}

pub fn network_filter(name: &str, config: &impl Name) -> Filter {
    Filter { name: name.to_owned(), config_type: Some(filter::ConfigType::TypedConfig(pack(config))) }
}

pub fn http_filter(name: &str, config: &impl Name) -> HttpFilter {
    HttpFilter { name: name.to_owned(), config_type: Some(ConfigType::TypedConfig(pack(config))), ..Default::default() }
}

pub fn only_route(name: &str, route: Route) -> Option<RouteSpecifier> {
    let host =
        VirtualHost { name: name.to_owned(), domains: vec!["*".to_owned()], routes: vec![route], ..Default::default() };
    let routes = RouteConfiguration { name: name.to_owned(), virtual_hosts: vec![host], ..Default::default() };
    Some(RouteSpecifier::RouteConfig(routes))
}

/// Makes a connection to `cluster` of each CONNECT.
pub fn ending_connects(cluster: ClusterSpecifier) -> Route {
    let connect = UpgradeConfig {
        upgrade_type: "CONNECT".to_owned(),
        connect_config: Some(ConnectConfig::default()),
        ..Default::default()
    };
    let forward = RouteAction {
        cluster_specifier: Some(cluster),
        upgrade_configs: vec![connect],
        timeout: duration(Duration::ZERO),
        ..Default::default()
    };
    let tunnels = PathSpecifier::ConnectMatcher(ConnectMatcher {});
    Route {
        r#match: Some(RouteMatch { path_specifier: Some(tunnels), ..Default::default() }),
        action: Some(Action::Route(forward)),
        ..Default::default()
    }
}

pub fn original_destination() -> ListenerFilter {
    listener_filter("envoy.filters.listener.original_dst", &OriginalDst::default())
}

pub fn listener_filter(name: &str, config: &impl Name) -> ListenerFilter {
    let config_type = Some(listener_filter::ConfigType::TypedConfig(pack(config)));
    ListenerFilter { name: name.to_owned(), config_type, filter_disabled: None }
}

/// It lets a connection be silent for good. The cluster's keepalive finds a dead server.
pub fn tcp_proxy(stat_prefix: &str, cluster: &str) -> TcpProxy {
    let cluster_specifier = Some(tcp_proxy::ClusterSpecifier::Cluster(cluster.to_owned()));
    TcpProxy {
        stat_prefix: stat_prefix.to_owned(),
        cluster_specifier,
        idle_timeout: duration(Duration::ZERO),
        ..Default::default()
    }
}
