//! What is behind each address of the cluster, for the sidecars that have asked.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use rbacd_compile::{Destination, DestinationName, Endpoint};
use rbacd_policy::{Catalog, Change, Key, Kind, MtlsMode, Object, Protocol, Service, Workload, WorkloadKind};
use rbacd_xds::Resource;

use crate::{Proxy, target::resource};

/// A sidecar's readiness and probes, which capture leaves alone.
const AGENT_PORT: u16 = 15021;

#[derive(Default)]
pub(crate) struct Directory {
    /// An address can have two owners for a moment, when a new Pod takes it over.
    owners: HashMap<IpAddr, Vec<Object>>,
    addresses: HashMap<Key, Vec<IpAddr>>,
    watched: HashMap<IpAddr, BTreeMap<DestinationName, Watched>>,
    stale_addresses: BTreeSet<IpAddr>,
    stale_namespaces: BTreeSet<Arc<str>>,
    /// Those whose PeerAuthentications changed. One of them may be the root.
    stale_modes: BTreeSet<Arc<str>>,
    all_stale: bool,
}

struct Watched {
    cluster: Resource,
    watchers: HashMap<u64, Arc<Proxy>>,
}

impl Directory {
    /// Call `refresh` once the catalog has all changes of the batch.
    pub fn note(&mut self, change: &Change) {
        let (key, object) = match change {
            Change::Put(object) => (object.key(), Some(object)),
            Change::Remove(key) => (key.clone(), None),
            Change::Mesh(_) => return self.all_stale = true,
            Change::Keys(..) => return,
        };
        match key.kind {
            Kind::AuthorizationPolicy | Kind::RequestAuthentication => return,
            Kind::PeerAuthentication => {
                self.stale_modes.insert(key.name.namespace);
                return;
            }
            Kind::Workload(_) | Kind::Service => self.stale_namespaces.insert(key.name.namespace.clone()),
        };
        for address in self.addresses.remove(&key).unwrap_or_default() {
            self.stale_addresses.insert(address);
            let owners = self.owners.entry(address).or_default();
            owners.retain(|owner| owner.key() != key);
            if owners.is_empty() {
                self.owners.remove(&address);
            }
        }
        let (owner, addresses) = match object {
            Some(owner @ Object::Workload(workload)) => (owner, workload.addresses.clone()),
            Some(owner @ Object::Service(service)) => (owner, service.cluster_ips.clone()),
            _ => return,
        };
        addresses.iter().for_each(|address| self.owners.entry(*address).or_default().push(owner.clone()));
        self.addresses.insert(key, addresses);
    }

    pub fn refresh(&mut self, catalog: &Catalog) {
        let mut stale = std::mem::take(&mut self.stale_addresses);
        self.all_stale |= self.stale_modes.contains(&*catalog.mesh().root_namespace);
        self.stale_namespaces.append(&mut self.stale_modes);
        let namespaces = std::mem::take(&mut self.stale_namespaces);
        if std::mem::take(&mut self.all_stale) || self.watched.is_empty() {
            stale = self.watched.keys().copied().collect();
        } else {
            for namespace in namespaces {
                stale.extend(catalog.workloads_in(&namespace).flat_map(|workload| &workload.addresses));
                stale.extend(catalog.services_in(&namespace).flat_map(|service| &service.cluster_ips));
            }
        }
        for address in stale {
            for (name, watched) in self.watched.get_mut(&address).into_iter().flatten() {
                let cluster = cluster(&self.owners, catalog, *name);
                if cluster.version != watched.cluster.version {
                    watched.watchers.values().for_each(|proxy| proxy.set_destination(cluster.clone()));
                    watched.cluster = cluster;
                }
            }
        }
    }

    pub fn watch(&mut self, catalog: &Catalog, proxy: &Arc<Proxy>) {
        for name in proxy.wanted_destinations() {
            let unwatched = || Watched { cluster: cluster(&self.owners, catalog, name), watchers: HashMap::new() };
            let watched = self.watched.entry(name.address.ip()).or_default().entry(name).or_insert_with(unwatched);
            watched.watchers.insert(proxy.serial, proxy.clone());
            proxy.set_destination(watched.cluster.clone());
        }
    }

    pub fn unwatch(&mut self, proxy: &Proxy) {
        for address in proxy.destinations().iter().map(|name| name.address.ip()) {
            let names = self.watched.entry(address).or_default();
            names.retain(|_, watched| {
                watched.watchers.remove(&proxy.serial);
                !watched.watchers.is_empty()
            });
            if names.is_empty() {
                self.watched.remove(&address);
            }
        }
    }
}

/// An address that nobody owns yet may be a new meshed Pod's, so it leads nowhere rather than to plaintext.
fn cluster(owners: &HashMap<IpAddr, Vec<Object>>, catalog: &Catalog, name: DestinationName) -> Resource {
    // Tenants write a WorkloadEntry's address themselves, so it never displaces a Pod or a Service.
    let precedence = |owner: &&Object| match owner {
        Object::Workload(workload) => {
            (false, workload.kind == WorkloadKind::Pod, workload.running, workload.has_sidecar)
        }
        _ => (true, true, true, true),
    };
    let destination = match owners.get(&name.address.ip()).into_iter().flatten().max_by_key(precedence) {
        Some(Object::Workload(workload)) => to_workloads(catalog, [(&**workload, name.address)], String::new()),
        Some(Object::Service(service)) => to_service(catalog, service, name.address),
        _ => Destination::default(),
    };
    resource(destination.cluster(name))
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
        service.selector.is_empty() || (!members.is_empty() && !members.iter().any(|member| member.has_sidecar));
    match port {
        _ if is_unmeshed => {
            Destination { endpoints: vec![Endpoint { address: dialled, identities: Vec::new() }], ..Default::default() }
        }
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
        let is_agent = workload.kind == WorkloadKind::Pod && address.port() == AGENT_PORT;
        let is_captured = workload.has_sidecar && !is_agent && !workload.uncaptured_ports.contains(&address.port());
        let profile = is_captured.then(|| catalog.profile(workload));
        let mut identities = Vec::new();
        if let Some(profile) = profile.filter(|profile| profile.mtls_mode(Some(address.port())) != MtlsMode::Disable) {
            destination.needs_sniffing |= profile.protocol(address.port()) == Protocol::Sniffed;
            identities.extend(
                profile.mesh.own_trust_domains().map(|domain| format!("spiffe://{}", workload.principal(domain))),
            );
        }
        destination.endpoints.push(Endpoint { address, identities });
    }
    destination
}
