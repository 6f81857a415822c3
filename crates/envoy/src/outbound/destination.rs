use std::{collections::BTreeSet, fmt, net::SocketAddr};

use envoy_types::pb::envoy::{
    config::{
        cluster::v3::{Cluster, cluster::TransportSocketMatch},
        core::v3::Metadata,
        endpoint::v3::LbEndpoint,
    },
    extensions::transport_sockets::{internal_upstream::v3::InternalUpstreamTransport, raw_buffer::v3::RawBuffer},
};
use rbacd_xds::Resource;

use super::{NAME_PREFIX, SNIFFED_SUFFIX, SNIFFER};
use crate::{
    cluster::{endpoint, to_endpoints, to_internal_listener},
    proto::{resource, single_field, socket_address},
    tls::{self, TCP_ALPN},
};

/// The name under which a sidecar asks for the address that its application dialled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DestinationName {
    pub address: SocketAddr,
    /// The connection has been through the sniffer.
    sniffed: bool,
}

impl DestinationName {
    pub fn parse(name: &str) -> Option<Self> {
        let rest = name.strip_prefix(NAME_PREFIX)?;
        let address = rest.strip_suffix(SNIFFED_SUFFIX);
        let parsed = Self { address: address.unwrap_or(rest).parse().ok()?, sniffed: address.is_some() };
        (parsed.to_string() == name).then_some(parsed)
    }
}

impl fmt::Display for DestinationName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{NAME_PREFIX}{}{}", self.address, if self.sniffed { SNIFFED_SUFFIX } else { "" })
    }
}

/// Where connections to an address go. Without endpoints they are closed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Destination {
    pub endpoints: Vec<Endpoint>,
    pub sni: String,
    /// A meshed endpoint needs to be told whether each connection is HTTP.
    pub needs_sniffing: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    /// An IP address or, for an authorizer, a name to look up.
    pub host: String,
    pub port: u16,
    /// The SPIFFE URIs, any of which it may prove. Empty for plaintext.
    pub identities: Vec<String>,
}

impl Destination {
    pub fn cluster(&self, name: DestinationName) -> Resource {
        let text = name.to_string();
        if self.needs_sniffing && !name.sniffed {
            return resource(&text, &to_sniffer(&text));
        }
        resource(&text, &to_members(&text, &self.endpoints, &TCP_ALPN[..1], &self.sni))
    }
}

/// Endpoints with identities get mTLS, and the others plaintext.
pub(super) fn to_members(name: &str, endpoints: &[Endpoint], alpn: &[&str], sni: &str) -> Cluster {
    let meshed = || single_field("tlsMode", "istio");
    let member = |Endpoint { host, port, identities }: &Endpoint| {
        let metadata = (!identities.is_empty()).then(|| Metadata {
            filter_metadata: [("envoy.transport_socket_match".to_owned(), meshed())].into(),
            ..Default::default()
        });
        LbEndpoint { metadata, ..endpoint(socket_address(host, *port)) }
    };
    let mut cluster = to_endpoints(name, endpoints.iter().map(member).collect());
    let identities: BTreeSet<&str> = endpoints.iter().flat_map(|it| &it.identities).map(String::as_str).collect();
    if !identities.is_empty() {
        let transport_socket = Some(tls::outbound(alpn, identities.into_iter(), sni));
        let mutual_tls = TransportSocketMatch { name: "mtls".to_owned(), r#match: Some(meshed()), transport_socket };
        cluster.transport_socket_matches.push(mutual_tls);
    }
    cluster
}

fn to_sniffer(name: &str) -> Cluster {
    // This socket hands the destination over to the sniffer.
    let handover = InternalUpstreamTransport {
        transport_socket: Some(tls::socket("envoy.transport_sockets.raw_buffer", &RawBuffer {})),
        ..Default::default()
    };
    let transport_socket = Some(tls::socket("envoy.transport_sockets.internal_upstream", &handover));
    Cluster { transport_socket, ..to_internal_listener(name, SNIFFER) }
}
