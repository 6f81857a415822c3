//! Extends a sidecar's listeners and clusters to IPv6. Each listener gains a socket, so both families meet the very same
//! filter chains. Only a Pod that has IPv6 gets this: without it in the kernel, Envoy would reject the resources.

use std::net::{Ipv4Addr, Ipv6Addr};

use envoy_types::pb::envoy::config::{
    cluster::v3::Cluster,
    core::v3::{ExtraSourceAddress, SocketAddress, address::Address},
    listener::v3::{AdditionalAddress, Listener},
};
use rbacd_policy::well_known::SIDECAR_SOURCE_V6;
use rbacd_xds::Resource;

use crate::{Layout, proto::resource};

impl Layout {
    pub(crate) fn listener_resource(&self, mut listener: Listener) -> Resource {
        if self.ipv6 {
            listener.additional_addresses.extend(ipv6_twin(&listener));
        }
        resource(&listener.name, &listener)
    }

    pub(crate) fn cluster_resource(&self, mut cluster: Cluster) -> Resource {
        if self.ipv6
            && let Some(bind) = &mut cluster.upstream_bind_config
        {
            let address = bind.source_address.as_ref().map(|source| at(SIDECAR_SOURCE_V6, source));
            bind.extra_source_addresses.push(ExtraSourceAddress { address, socket_options: None });
        }
        resource(&cluster.name, &cluster)
    }
}

/// A socket of its own, because one for both families would show IPv4 callers under mapped addresses.
fn ipv6_twin(listener: &Listener) -> Option<AdditionalAddress> {
    let mut address = listener.address.clone()?;
    let Some(Address::SocketAddress(socket)) = &mut address.address else { return None };
    let is_loopback = socket.address.parse::<Ipv4Addr>().ok()?.is_loopback();
    *socket = at(if is_loopback { Ipv6Addr::LOCALHOST } else { Ipv6Addr::UNSPECIFIED }, socket);
    Some(AdditionalAddress { address: Some(address), ..Default::default() })
}

fn at(ip: Ipv6Addr, socket: &SocketAddress) -> SocketAddress {
    SocketAddress { address: ip.to_string(), ..socket.clone() }
}
