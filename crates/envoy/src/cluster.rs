//! Clusters toward the application, and what all clusters share.

use std::{net::IpAddr, time::Duration};

use envoy_types::pb::envoy::{
    config::{
        cluster::v3::{
            CircuitBreakers, Cluster, UpstreamConnectionOptions,
            circuit_breakers::Thresholds,
            cluster::{ClusterDiscoveryType, DiscoveryType, DnsLookupFamily, LbPolicy},
        },
        core::v3::{
            Address, BindConfig, EnvoyInternalAddress, Http2ProtocolOptions, SocketAddress, TransportSocket, address,
            envoy_internal_address::AddressNameSpecifier, socket_address::PortSpecifier,
        },
        endpoint::v3::{ClusterLoadAssignment, Endpoint, LbEndpoint, LocalityLbEndpoints, lb_endpoint::HostIdentifier},
    },
    extensions::transport_sockets::{
        internal_upstream::v3::{InternalUpstreamTransport, internal_upstream_transport::MetadataValueSource},
        raw_buffer::v3::RawBuffer,
    },
    extensions::upstreams::http::v3::{
        HttpProtocolOptions,
        http_protocol_options::{
            ExplicitHttpConfig, UpstreamProtocolOptions, UseDownstreamHttpConfig, explicit_http_config::ProtocolConfig,
        },
    },
};
use prost::Name;
use rbacd_policy::well_known::SIDECAR_SOURCE;

use crate::{
    limits::{Limits, keepalive},
    proto::{duration, number, pack, socket_address},
    tls,
};

/// Where an inbound TCP connection goes unless it is admitted. No listener has this name, so each attempt fails at once.
pub const HOLD: &str = "rbacd-hold";

/// What Envoy speaks upstream when it proxies HTTP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HttpVersion {
    One,
    Two,
    AsReceived,
}

pub fn to_host(name: &str, host: &str, port: u16) -> Cluster {
    let cluster = to_endpoints(name, vec![endpoint(socket_address(host, port))]);
    if host.parse::<IpAddr>().is_ok() { cluster } else { looked_up(cluster) }
}

/// For endpoints that are names.
pub fn looked_up(cluster: Cluster) -> Cluster {
    Cluster {
        cluster_discovery_type: Some(ClusterDiscoveryType::Type(DiscoveryType::StrictDns.into())),
        dns_lookup_family: DnsLookupFamily::V4Preferred.into(),
        ..cluster
    }
}

pub fn endpoint(address: Option<Address>) -> LbEndpoint {
    LbEndpoint {
        host_identifier: Some(HostIdentifier::Endpoint(Endpoint { address, ..Default::default() })),
        ..Default::default()
    }
}

pub fn to_endpoints(name: &str, lb_endpoints: Vec<LbEndpoint>) -> Cluster {
    let endpoints = vec![LocalityLbEndpoints { lb_endpoints, ..Default::default() }];
    Cluster {
        load_assignment: Some(ClusterLoadAssignment { cluster_name: name.to_owned(), endpoints, ..Default::default() }),
        ..base(name, DiscoveryType::Static)
    }
}

pub fn to_internal_listener(name: &str, listener: &str) -> Cluster {
    let address = internal_address(listener, String::new());
    // There is no socket to keep alive.
    Cluster { upstream_connection_options: None, ..to_endpoints(name, vec![endpoint(Some(address))]) }
}

/// `endpoint_id` tells the endpoints of one listener apart.
pub fn internal_address(listener: &str, endpoint_id: String) -> Address {
    let address_name_specifier = Some(AddressNameSpecifier::ServerListenerName(listener.to_owned()));
    let listener = EnvoyInternalAddress { address_name_specifier, endpoint_id };
    Address { address: Some(address::Address::EnvoyInternalAddress(listener)) }
}

/// A cluster that leads to an internal listener, and gives it the filter state that is shared.
pub fn hand_over(name: &str, listener: &str) -> Cluster {
    Cluster { transport_socket: Some(handing_over(Vec::new())), ..to_internal_listener(name, listener) }
}

pub fn handing_over(passthrough_metadata: Vec<MetadataValueSource>) -> TransportSocket {
    let transport_socket = Some(tls::socket("envoy.transport_sockets.raw_buffer", &RawBuffer {}));
    let handover = InternalUpstreamTransport { passthrough_metadata, transport_socket };
    tls::socket("envoy.transport_sockets.internal_upstream", &handover)
}

pub fn to_original_destination(name: &str) -> Cluster {
    Cluster { lb_policy: LbPolicy::ClusterProvided.into(), ..base(name, DiscoveryType::OriginalDst) }
}

pub fn to_captured_application(name: &str) -> Cluster {
    let source = SocketAddress {
        address: SIDECAR_SOURCE.to_string(),
        port_specifier: Some(PortSpecifier::PortValue(0)),
        ..Default::default()
    };
    Cluster {
        upstream_bind_config: Some(BindConfig { source_address: Some(source), ..Default::default() }),
        ..to_original_destination(name)
    }
}

pub fn speaking(version: HttpVersion, cluster: Cluster) -> Cluster {
    match version {
        HttpVersion::One => cluster,
        _ => with_options(cluster, &choosing(version, Http2ProtocolOptions::default())),
    }
}

/// The application's responses may have headers as large as its requests.
pub fn speaking_to_application(version: HttpVersion, limits: &Limits, cluster: Cluster) -> Cluster {
    let common_http_protocol_options = Some(limits.toward_application());
    with_options(cluster, &HttpProtocolOptions { common_http_protocol_options, ..choosing(version, limits.http2()) })
}

pub fn speaking_http2(options: Http2ProtocolOptions, cluster: Cluster) -> Cluster {
    with_options(cluster, &choosing(HttpVersion::Two, options))
}

fn choosing(version: HttpVersion, http2: Http2ProtocolOptions) -> HttpProtocolOptions {
    let always =
        |config| UpstreamProtocolOptions::ExplicitHttpConfig(ExplicitHttpConfig { protocol_config: Some(config) });
    let options = match version {
        HttpVersion::One => always(ProtocolConfig::HttpProtocolOptions(Default::default())),
        HttpVersion::Two => always(ProtocolConfig::Http2ProtocolOptions(http2)),
        HttpVersion::AsReceived => UpstreamProtocolOptions::UseDownstreamProtocolConfig(UseDownstreamHttpConfig {
            http_protocol_options: Some(Default::default()),
            http2_protocol_options: Some(http2),
            ..Default::default()
        }),
    };
    HttpProtocolOptions { upstream_protocol_options: Some(options), ..Default::default() }
}

fn with_options(mut cluster: Cluster, options: &HttpProtocolOptions) -> Cluster {
    cluster.typed_extension_protocol_options.insert(HttpProtocolOptions::full_name(), pack(options));
    cluster
}

pub fn base(name: &str, discovery: DiscoveryType) -> Cluster {
    // Envoy's default of 1024 would make a proxy that only authorizes shed load.
    let unlimited = Thresholds {
        max_connections: number(u32::MAX),
        max_pending_requests: number(u32::MAX),
        max_requests: number(u32::MAX),
        ..Default::default()
    };
    Cluster {
        name: name.to_owned(),
        cluster_discovery_type: Some(ClusterDiscoveryType::Type(discovery.into())),
        connect_timeout: duration(Duration::from_secs(10)),
        upstream_connection_options: Some(UpstreamConnectionOptions {
            tcp_keepalive: Some(keepalive()),
            ..Default::default()
        }),
        circuit_breakers: Some(CircuitBreakers { thresholds: vec![unlimited], ..Default::default() }),
        ..Default::default()
    }
}
