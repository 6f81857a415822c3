//! The cluster that holds some endpoints.

use std::collections::BTreeSet;

use envoy_types::pb::envoy::config::{
    cluster::v3::{Cluster, cluster::TransportSocketMatch},
    core::v3::Metadata,
    endpoint::v3::LbEndpoint,
};

use super::tunnel::{self, Tunnel};
use crate::{
    cluster::{endpoint, to_endpoints},
    proto::{single_field, socket_address},
    tls,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    /// An IP address or, for an authorizer, a name to look up.
    pub host: String,
    pub port: u16,
    /// The SPIFFE URIs, any of which it may prove. Empty for plaintext.
    pub identities: Vec<String>,
    /// It is called by HBONE, and `port` is where that ends.
    pub tunnel: Option<Tunnel>,
}

/// Endpoints with identities get mTLS, and the others plaintext.
pub fn to_members(name: &str, endpoints: &[Endpoint], alpn: &[&str], sni: &str) -> Cluster {
    let meshed = || single_field("tlsMode", "istio");
    let member = |Endpoint { host, port, identities, tunnel }: &Endpoint| {
        if let Some(tunnel) = tunnel {
            return tunnel.member(host, *port, identities);
        }
        let metadata = (!identities.is_empty()).then(|| Metadata {
            filter_metadata: [("envoy.transport_socket_match".to_owned(), meshed())].into(),
            ..Default::default()
        });
        LbEndpoint { metadata, ..endpoint(socket_address(host, *port)) }
    };
    let mut cluster = to_endpoints(name, endpoints.iter().map(member).collect());
    if endpoints.iter().any(|it| it.tunnel.is_some()) {
        tunnel::allow_members(&mut cluster);
    }
    let direct = endpoints.iter().filter(|it| it.tunnel.is_none());
    let identities: BTreeSet<&str> = direct.flat_map(|it| &it.identities).map(String::as_str).collect();
    if !identities.is_empty() {
        let transport_socket = Some(tls::outbound(alpn, identities.into_iter(), sni));
        let mutual_tls = TransportSocketMatch { name: "mtls".to_owned(), r#match: Some(meshed()), transport_socket };
        cluster.transport_socket_matches.push(mutual_tls);
    }
    cluster
}
