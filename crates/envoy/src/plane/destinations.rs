//! What an address that an application dials leads to.

use std::net::SocketAddr;

use rbacd_index::{Inventory, Owner};
use rbacd_policy::{Catalog, MtlsMode, Profile, Protocol, Service, Workload, WorkloadKind, well_known::STATUS_PORT};
use rbacd_xds::Resource;

use crate::outbound::{Destination, DestinationName, Endpoint};

pub(super) fn cluster(inventory: &Inventory, name: DestinationName) -> Resource {
    destination(inventory, name.address).cluster(name)
}

/// An address that nobody owns yet may be a new meshed Pod's, so it leads nowhere rather than to plaintext.
fn destination(Inventory { catalog, addresses, .. }: &Inventory, dialled: SocketAddr) -> Destination {
    match addresses.owner(dialled.ip(), |_| true) {
        Owner::Nobody => Destination::default(),
        Owner::Service(service) => to_service(catalog, service, dialled),
        Owner::Workloads(owners) => to_any_owner(catalog, &owners, dialled),
    }
}

/// It is one endpoint, with mTLS if any of them takes it, so that no claim can turn another's into plaintext.
fn to_any_owner(catalog: &Catalog, owners: &[&Workload], address: SocketAddr) -> Destination {
    let each = to_workloads(catalog, owners.iter().map(|owner| (*owner, address)), String::new());
    let identities = each.endpoints.iter().flat_map(|endpoint| endpoint.identities.iter().cloned()).collect();
    Destination { endpoints: vec![endpoint(address, identities)], ..each }
}

fn to_service(catalog: &Catalog, service: &Service, dialled: SocketAddr) -> Destination {
    let members: Vec<&Workload> = catalog
        .workloads_in(&service.name.namespace)
        .filter(|workload| service.selects(workload))
        .map(|workload| &**workload)
        .collect();
    let port = service.ports.iter().find(|port| port.port == dialled.port());
    // With no selector, or no sidecar behind it, the cluster's own service proxy does the work.
    let is_unmeshed =
        service.selector.is_empty() || (!members.is_empty() && !members.iter().any(|member| member.speaks_mtls));
    match port {
        _ if is_unmeshed => Destination { endpoints: vec![endpoint(dialled, Vec::new())], ..Default::default() },
        None => Destination::default(),
        Some(port) => {
            let available = members.into_iter().filter(|member| member.ready || service.publishes_not_ready);
            let endpoints = available.filter_map(|member| {
                let ip = member.addresses.iter().find(|ip| ip.is_ipv4() == dialled.is_ipv4())?;
                Some((member, SocketAddr::new(*ip, port.target_on(member)?)))
            });
            to_workloads(catalog, endpoints, format!("outbound_.{}_._.{}", port.port, service.host()))
        }
    }
}

fn to_workloads<'a>(
    catalog: &Catalog,
    members: impl IntoIterator<Item = (&'a Workload, SocketAddr)>,
    sni: String,
) -> Destination {
    let mut destination = Destination { sni, ..Default::default() };
    for (workload, address) in members {
        let profile = mesh_profile(catalog, workload, address.port());
        destination.needs_sniffing |=
            profile.as_ref().is_some_and(|it| it.protocol(address.port()) == Protocol::Sniffed);
        let identities = if profile.is_some() { identities(catalog, workload) } else { Vec::new() };
        destination.endpoints.push(endpoint(address, identities));
    }
    destination
}

fn endpoint(address: SocketAddr, identities: Vec<String>) -> Endpoint {
    Endpoint { host: address.ip().to_string(), port: address.port(), identities }
}

/// The profile of `workload`, if `port` of it takes mTLS.
pub(crate) fn mesh_profile(catalog: &Catalog, workload: &Workload, port: u16) -> Option<Profile> {
    let is_agent = workload.kind == WorkloadKind::Pod && port == STATUS_PORT;
    let is_captured = workload.speaks_mtls && !is_agent && !workload.uncaptured_ports.contains(&port);
    is_captured.then(|| catalog.profile(workload)).filter(|profile| profile.mtls_mode(Some(port)) != MtlsMode::Disable)
}

/// The SPIFFE URIs, any of which `workload` may prove.
pub(crate) fn identities(catalog: &Catalog, workload: &Workload) -> Vec<String> {
    catalog.mesh().own_trust_domains().map(|domain| format!("spiffe://{}", workload.principal(domain))).collect()
}

#[cfg(test)]
mod tests;
