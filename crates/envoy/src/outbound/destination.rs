use std::{collections::BTreeSet, fmt, net::SocketAddr};

use envoy_types::pb::envoy::{
    config::{
        cluster::v3::{Cluster, cluster::TransportSocketMatch},
        core::v3::{
            Address, EnvoyInternalAddress, Metadata, TransportSocket, address,
            envoy_internal_address::AddressNameSpecifier,
        },
        endpoint::v3::LbEndpoint,
    },
    extensions::transport_sockets::{internal_upstream::v3::InternalUpstreamTransport, raw_buffer::v3::RawBuffer},
};
use rbacd_xds::Resource;

use super::{NAME_PREFIX, SNIFFED_SUFFIX, SNIFFER};
use crate::{
    cluster::{endpoint, to_endpoints},
    proto::{resource, single_field, socket_address},
    tls,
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
    pub address: SocketAddr,
    /// The SPIFFE URIs, any of which it may prove. Empty for plaintext.
    pub identities: Vec<String>,
}

impl Destination {
    pub fn cluster(&self, name: DestinationName) -> Resource {
        let text = name.to_string();
        let cluster = if self.needs_sniffing && !name.sniffed { to_sniffer(&text) } else { self.to_endpoints(&text) };
        resource(&text, &cluster)
    }

    fn to_endpoints(&self, name: &str) -> Cluster {
        let members = self
            .endpoints
            .iter()
            .map(|it| member(socket_address(it.address.ip(), it.address.port()), !it.identities.is_empty()));
        let identities: BTreeSet<&str> =
            self.endpoints.iter().flat_map(|member| &member.identities).map(String::as_str).collect();
        let secured = (!identities.is_empty()).then(|| mutual_tls(tls::outbound(identities.into_iter(), &self.sni)));
        Cluster { transport_socket_matches: secured.into_iter().collect(), ..to_endpoints(name, members.collect()) }
    }
}

pub(super) fn member(address: Option<Address>, is_meshed: bool) -> LbEndpoint {
    let metadata = is_meshed.then(|| Metadata {
        filter_metadata: [("envoy.transport_socket_match".to_owned(), single_field("tlsMode", "istio"))].into(),
        ..Default::default()
    });
    LbEndpoint { metadata, ..endpoint(address) }
}

/// Gives the meshed members of a cluster this socket.
pub(super) fn mutual_tls(socket: TransportSocket) -> TransportSocketMatch {
    TransportSocketMatch {
        name: "mtls".to_owned(),
        r#match: Some(single_field("tlsMode", "istio")),
        transport_socket: Some(socket),
    }
}

fn to_sniffer(name: &str) -> Cluster {
    let listener = EnvoyInternalAddress {
        address_name_specifier: Some(AddressNameSpecifier::ServerListenerName(SNIFFER.to_owned())),
        ..Default::default()
    };
    let address = Address { address: Some(address::Address::EnvoyInternalAddress(listener)) };
    // This socket hands the destination over to the sniffer.
    let handover = InternalUpstreamTransport {
        transport_socket: Some(tls::socket("envoy.transport_sockets.raw_buffer", &RawBuffer {})),
        ..Default::default()
    };
    let transport_socket = Some(tls::socket("envoy.transport_sockets.internal_upstream", &handover));
    Cluster { transport_socket, ..to_endpoints(name, vec![endpoint(Some(address))]) }
}
