//! The two clusters through which a proxy asks an external authorizer.
//!
//! Envoy resets the checks that are under way through a cluster when that cluster is replaced, and `failOpen` would
//! let those requests pass. So the filter names an aggregate cluster that never changes, and its one member holds the
//! endpoints. Replacing the member only drains its connections.

use envoy_types::pb::envoy::{
    config::cluster::v3::{
        Cluster,
        cluster::{ClusterDiscoveryType, CustomClusterType, DiscoveryType, LbPolicy},
    },
    extensions::clusters::aggregate::v3::ClusterConfig,
};
use rbacd_policy::{Authorizer, AuthorizerProtocol};
use rbacd_xds::Resource;

use super::members::{Endpoint, to_members};
use crate::{
    cluster::{HttpVersion, base, looked_up, speaking},
    proto::{pack, resource},
};

/// The cluster that the filter names.
pub fn authorizer_cluster(authorizer: &Authorizer) -> Resource {
    let name = authorizer_cluster_name(authorizer);
    let members = ClusterConfig { clusters: vec![member_name(authorizer)] };
    let kind = CustomClusterType { name: "envoy.clusters.aggregate".to_owned(), typed_config: Some(pack(&members)) };
    let cluster = Cluster {
        cluster_discovery_type: Some(ClusterDiscoveryType::ClusterType(kind)),
        lb_policy: LbPolicy::ClusterProvided.into(),
        ..base(&name, DiscoveryType::Static)
    };
    resource(&name, &speaking(version(authorizer), cluster))
}

/// The member of `authorizer_cluster`.
pub fn authorizer_endpoints(authorizer: &Authorizer, endpoints: &[Endpoint]) -> Resource {
    let name = member_name(authorizer);
    // The first takes a sniffed port's HTTP chain, and the last tells the far side's codec.
    let alpn = match authorizer.protocol {
        AuthorizerProtocol::Grpc => ["istio-h2", "istio", "h2"],
        AuthorizerProtocol::Http(_) => ["istio-http/1.1", "istio", "http/1.1"],
    };
    let sni = format!("outbound_.{}_._.{}", authorizer.port, authorizer.host);
    // Envoy rejects a longer one, and the identity is what is checked.
    let sni = if sni.len() > 255 { "" } else { &sni };
    let mut cluster = to_members(&name, endpoints, &alpn, sni);
    if endpoints.iter().any(|endpoint| endpoint.host.parse::<std::net::IpAddr>().is_err()) {
        cluster = looked_up(cluster);
    }
    resource(&name, &speaking(version(authorizer), cluster))
}

pub fn authorizer_cluster_name(authorizer: &Authorizer) -> String {
    format!("outbound|{}", cluster_key(authorizer))
}

/// It sorts before the aggregate, so Envoy makes it first.
fn member_name(authorizer: &Authorizer) -> String {
    format!("authorizer|{}", cluster_key(authorizer))
}

/// With the ServiceEntry in it, the filter that trusts an entry's endpoints to fail open never meets another's, or DNS.
fn cluster_key(Authorizer { port, entry, host, .. }: &Authorizer) -> String {
    format!("{port}|{}|{host}", entry.as_ref().map(ToString::to_string).unwrap_or_default())
}

fn version(authorizer: &Authorizer) -> HttpVersion {
    if authorizer.protocol == AuthorizerProtocol::Grpc { HttpVersion::Two } else { HttpVersion::One }
}
