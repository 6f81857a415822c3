//! Calls by HBONE, to ambient Pods and to waypoints.
//!
//! Such an endpoint is the address of one internal listener, which opens the tunnel that the endpoint's metadata
//! describes. So a cluster can mix them with those that take mTLS or plaintext.

use std::{net::SocketAddr, time::Duration};

use envoy_types::pb::{
    envoy::{
        config::{
            cluster::v3::Cluster,
            core::v3::{Http2ProtocolOptions, KeepaliveSettings, Metadata},
            endpoint::v3::LbEndpoint,
            listener::v3::Listener,
        },
        extensions::{
            filters::network::{
                set_filter_state::v3::Config,
                tcp_proxy::v3::{TcpProxy, tcp_proxy::TunnelingConfig},
            },
            transport_sockets::internal_upstream::v3::internal_upstream_transport::MetadataValueSource,
        },
        r#type::metadata::v3::{MetadataKind, metadata_kind},
    },
    google::protobuf::{ListValue, Struct, Value, value::Kind},
};
use rbacd_policy::MeshConfig;

use crate::{
    cluster::{endpoint, handing_over, internal_address, speaking_http2, to_original_destination},
    limits::tunnel_options,
    listener::parts::{chain, internal_listener, network_filter, original_destination, tcp_proxy},
    proto::{duration, filter_state},
    tls,
};

/// Of the listener, and of the cluster that it tunnels through.
const NAME: &str = "outboundTunnel";
/// The metadata's namespace. Its one field is a list, since more would be encoded in no fixed order.
const METADATA: &str = "rbacd";
/// How long a connection without a new tunnel is kept for the next.
const POOL_TIME: Duration = Duration::from_secs(60);
/// A peer that is gone would hold up every tunnel of its connection.
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(20);

/// The address that the CONNECT names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tunnel {
    To(SocketAddr),
    /// That of the tunnel by which the call came.
    Onward,
}

impl Tunnel {
    /// `host` is an IP address. Whoever answers there must prove one of `identities`.
    pub(super) fn member(self, host: &str, port: u16, identities: &[String]) -> LbEndpoint {
        let peer = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        let authority = if let Self::To(address) = self { address.to_string() } else { String::new() };
        let address = internal_address(NAME, format!("{peer}/{authority}"));
        let values = [peer, identities.join(","), authority].map(|text| Value { kind: Some(Kind::StringValue(text)) });
        let list = Value { kind: Some(Kind::ListValue(ListValue { values: values.into() })) };
        let filter_metadata = [(METADATA.to_owned(), Struct { fields: [("tunnel".to_owned(), list)].into() })].into();
        LbEndpoint { metadata: Some(Metadata { filter_metadata, ..Default::default() }), ..endpoint(Some(address)) }
    }
}

/// For a cluster with such endpoints. On a real socket this transport is plaintext.
pub(super) fn allow_members(cluster: &mut Cluster) {
    let of_endpoint = MetadataKind { kind: Some(metadata_kind::Kind::Host(metadata_kind::Host {})) };
    let source = MetadataValueSource { kind: Some(of_endpoint), name: METADATA.to_owned() };
    (cluster.transport_socket, cluster.upstream_connection_options) = (Some(handing_over(vec![source])), None);
}

pub fn listener() -> Listener {
    let [peer, identities, authority] =
        [0, 1, 2].map(|at| format!("metadata.filter_metadata['{METADATA}'].tunnel[{at}]"));
    let on_new_connection = vec![
        filter_state("envoy.network.transport_socket.original_dst_address", &format!("%CEL({peer})%")),
        // Otherwise any workload of the mesh could answer.
        filter_state("envoy.network.upstream_subject_alt_names", &format!("%CEL({identities})%")),
    ];
    let hostname = format!("%CEL({authority}!=''?{authority}:destination.address)%");
    let tunneling_config = Some(TunnelingConfig { hostname, ..Default::default() });
    let filters = vec![
        network_filter("envoy.filters.network.set_filter_state", &Config { on_new_connection, ..Default::default() }),
        network_filter("envoy.filters.network.tcp_proxy", &TcpProxy { tunneling_config, ..tcp_proxy(NAME, NAME) }),
    ];
    Listener {
        listener_filters: vec![original_destination()],
        ..internal_listener(NAME, vec![chain("tunnel", filters)])
    }
}

pub fn cluster(mesh: &MeshConfig) -> Cluster {
    let pings =
        KeepaliveSettings { interval: duration(PING_INTERVAL), timeout: duration(PING_TIMEOUT), ..Default::default() };
    let cluster = Cluster {
        transport_socket: Some(tls::tunnelling(mesh)),
        cleanup_interval: duration(POOL_TIME),
        ..to_original_destination(NAME)
    };
    speaking_http2(Http2ProtocolOptions { connection_keepalive: Some(pings), ..tunnel_options() }, cluster)
}
