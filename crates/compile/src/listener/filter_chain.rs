//! The filter chains of one port: one for each way that a connection may arrive.

use envoy_types::pb::envoy::{
    config::{
        core::v3::ExtensionConfigSource,
        listener::v3::{Filter, FilterChain, FilterChainMatch, filter::ConfigType},
    },
    extensions::filters::network::{
        ext_authz::v3::ExtAuthz,
        rbac::v3::Rbac,
        tcp_proxy::v3::{TcpProxy, tcp_proxy::ClusterSpecifier},
    },
};
use prost::Name;
use rbacd_policy::{MtlsMode, Protocol, Transport};

use super::{access_log, http, network_filter};
use crate::{
    Epochs, FilterName, Layout, TcpSlot,
    layout::Inbound,
    proto::from_ads,
    tls::{self, HTTP_ALPN, TCP_ALPN},
};

/// What the HTTP inspector reports. HTTP/1.0 counts as TCP, as in Istio.
pub const PLAINTEXT_HTTP: [&str; 2] = ["http/1.1", "h2c"];

#[derive(Clone, Copy, PartialEq)]
enum Arrival {
    Plaintext,
    MutualTls,
    /// The application's own TLS, which passes through without an identity.
    OtherTls,
}

pub fn chains(layout: &Layout, inbound: &Inbound, epochs: &Epochs) -> Vec<FilterChain> {
    use Arrival::{MutualTls, OtherTls, Plaintext};
    use Transport::{Http, Tcp};
    let any_istio: Vec<&str> = HTTP_ALPN.into_iter().chain(TCP_ALPN).collect();
    let secured: Vec<(Arrival, &[&str], Transport)> = match (inbound.mode, inbound.protocol) {
        (MtlsMode::Disable, _) => vec![],
        (MtlsMode::Strict, Protocol::Http) => vec![(MutualTls, &[], Http)],
        (MtlsMode::Strict, Protocol::Tcp) => vec![(MutualTls, &[], Tcp)],
        (MtlsMode::Strict, Protocol::Sniffed) => vec![(MutualTls, &HTTP_ALPN, Http), (MutualTls, &[], Tcp)],
        (MtlsMode::Permissive, Protocol::Http) => vec![(MutualTls, &any_istio, Http)],
        (MtlsMode::Permissive, Protocol::Tcp) => vec![(MutualTls, &any_istio, Tcp)],
        (MtlsMode::Permissive, Protocol::Sniffed) => vec![(MutualTls, &HTTP_ALPN, Http), (MutualTls, &TCP_ALPN, Tcp)],
    };
    let unsecured: Vec<(Arrival, &[&str], Transport)> = match (inbound.mode, inbound.protocol) {
        (MtlsMode::Strict, _) => vec![],
        (_, Protocol::Http) => vec![(Plaintext, &[], Http)],
        (_, Protocol::Tcp) => vec![(Plaintext, &[], Tcp), (OtherTls, &[], Tcp)],
        (_, Protocol::Sniffed) => vec![(Plaintext, &PLAINTEXT_HTTP, Http), (Plaintext, &[], Tcp), (OtherTls, &[], Tcp)],
    };
    let chain = |(arrival, alpn, transport): (Arrival, &[&str], Transport)| {
        let (arrival_word, transport_protocol) = match arrival {
            Plaintext => ("plaintext", "raw_buffer"),
            MutualTls => ("mtls", "tls"),
            OtherTls => ("tls", "tls"),
        };
        let (transport_word, filters) = match transport {
            Http => ("http", vec![http::connection_manager(layout, inbound)]),
            Tcp => ("tcp", tcp_filters(layout, inbound, epochs)),
        };
        FilterChain {
            name: format!("{}_{arrival_word}_{transport_word}", inbound.ports),
            filter_chain_match: Some(FilterChainMatch {
                transport_protocol: transport_protocol.to_owned(),
                application_protocols: alpn.iter().map(|protocol| (*protocol).to_owned()).collect(),
                ..Default::default()
            }),
            transport_socket: (arrival == MutualTls)
                .then(|| tls::inbound(&layout.mesh, &layout.revocations, transport)),
            filters,
            ..Default::default()
        }
    };
    secured.into_iter().chain(unsecured).map(chain).collect()
}

fn tcp_filters(layout: &Layout, inbound: &Inbound, epochs: &Epochs) -> Vec<Filter> {
    let epoch = epochs.get(&inbound.ports).copied().unwrap_or_default();
    let discovered = |slot| {
        let type_urls =
            [Rbac::type_url()].into_iter().chain((slot == TcpSlot::Custom).then(ExtAuthz::type_url)).collect();
        Filter {
            name: FilterName::Tcp { ports: inbound.ports.clone(), slot, epoch }.to_string(),
            config_type: Some(ConfigType::ConfigDiscovery(discovery(type_urls))),
        }
    };
    let cluster = inbound.cluster_name();
    let proxy = TcpProxy {
        access_log: access_log::logs(layout, Transport::Tcp),
        access_log_options: access_log::tcp_options(),
        ..tcp_proxy(&cluster, &cluster)
    };
    TcpSlot::ALL
        .into_iter()
        .map(discovered)
        .chain([network_filter("envoy.filters.network.tcp_proxy", &proxy)])
        .collect()
}

/// It has no default configuration, so a missing filter refuses everything.
pub fn discovery(type_urls: Vec<String>) -> ExtensionConfigSource {
    ExtensionConfigSource { config_source: from_ads(), type_urls, ..Default::default() }
}

pub fn tcp_proxy(stat_prefix: &str, cluster: &str) -> TcpProxy {
    let cluster_specifier = Some(ClusterSpecifier::Cluster(cluster.to_owned()));
    TcpProxy { stat_prefix: stat_prefix.to_owned(), cluster_specifier, ..Default::default() }
}
