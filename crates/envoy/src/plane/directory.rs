//! What is behind each address of the cluster, for the sidecars that have asked.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use rbacd_index::{Inventory, Owner, Proxy, Stale};
use rbacd_policy::{Catalog, MtlsMode, Profile, Protocol, Service, Workload, WorkloadKind, well_known::STATUS_PORT};
use rbacd_xds::Resource;

use crate::outbound::{Destination, DestinationName, Endpoint};

#[derive(Default)]
pub(crate) struct Directory {
    watched: HashMap<IpAddr, BTreeMap<DestinationName, Watched>>,
    /// What each proxy watches, by its serial number.
    addresses: HashMap<u64, BTreeSet<IpAddr>>,
}

struct Watched {
    cluster: Resource,
    watchers: HashMap<u64, Arc<Proxy>>,
}

impl Directory {
    pub fn refresh(&mut self, inventory: &Inventory, stale: &Stale) {
        let catalog = &inventory.catalog;
        let mut addresses = BTreeSet::new();
        if stale.everything || self.watched.is_empty() {
            addresses.extend(self.watched.keys().copied());
        } else {
            addresses.extend(&stale.addresses);
            for namespace in &stale.namespaces {
                addresses.extend(catalog.workloads_in(namespace).flat_map(|workload| &workload.addresses));
                addresses.extend(catalog.services_in(namespace).flat_map(|service| &service.cluster_ips));
            }
        }
        for address in addresses {
            for (name, watched) in self.watched.get_mut(&address).into_iter().flatten() {
                let cluster = cluster(inventory, *name);
                if cluster.version != watched.cluster.version {
                    watched.watchers.values().for_each(|proxy| proxy.supply(cluster.clone()));
                    watched.cluster = cluster;
                }
            }
        }
    }

    pub fn watch(&mut self, inventory: &Inventory, proxy: &Arc<Proxy>, names: &[Arc<str>]) {
        for name in names.iter().filter_map(|name| DestinationName::parse(name)) {
            self.addresses.entry(proxy.serial()).or_default().insert(name.address.ip());
            let unwatched = || Watched { cluster: cluster(inventory, name), watchers: HashMap::new() };
            let watched = self.watched.entry(name.address.ip()).or_default().entry(name).or_insert_with(unwatched);
            watched.watchers.insert(proxy.serial(), proxy.clone());
            proxy.supply(watched.cluster.clone());
        }
    }

    pub fn unwatch(&mut self, proxy: &Proxy) {
        for address in self.addresses.remove(&proxy.serial()).unwrap_or_default() {
            let names = self.watched.entry(address).or_default();
            names.retain(|_, watched| {
                watched.watchers.remove(&proxy.serial());
                !watched.watchers.is_empty()
            });
            if names.is_empty() {
                self.watched.remove(&address);
            }
        }
    }
}

fn cluster(inventory: &Inventory, name: DestinationName) -> Resource {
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
