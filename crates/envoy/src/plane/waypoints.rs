//! Keeps each waypoint supplied with the endpoints of what is behind it. They are no part of its target, so that a Pod
//! which comes or goes has no policy selected and no listener built again.

use std::{
    collections::{BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use rbacd_index::{Inventory, Owner, Proxy, Stale};
use rbacd_policy::{Binding, Destination, Fronted, Keys, Name, Protocol, ServedProfiles, Transport};
use rbacd_xds::{Resource, Version};

use super::{
    destinations::{Routes, onward_to},
    target::CompiledLayout,
};
use crate::{
    Layout,
    cluster::speaking_to_application,
    layout::{Entrance, Inbound},
    outbound::{Endpoint, to_members},
    proto::resource,
    tls::{HTTP_ALPN, TCP_ALPN},
};

#[derive(Default)]
pub(crate) struct Waypoints {
    /// By the proxy's serial number.
    watched: HashMap<u64, Watched>,
    /// Each is under its own namespace, and under those of all that is behind it.
    by_namespace: HashMap<Arc<str>, BTreeSet<u64>>,
}

struct Watched {
    proxy: Arc<Proxy>,
    gateway: Option<Name>,
    layout: Arc<CompiledLayout>,
    supplied: HashMap<Arc<str>, Version>,
}

impl Waypoints {
    /// Call it before the proxy gets `layout`.
    pub fn watch(
        &mut self,
        inventory: &Inventory,
        proxy: &Arc<Proxy>,
        gateway: Option<Name>,
        layout: &Arc<CompiledLayout>,
    ) {
        let is_current = |it: &Watched| Arc::ptr_eq(&it.layout, layout) && it.gateway == gateway;
        if self.watched.get(&proxy.serial()).is_some_and(is_current) {
            return;
        }
        let (old, supplied) = self.unwatch(proxy).map(|it| (it.layout, it.supplied)).unzip();
        let mut watched =
            Watched { proxy: proxy.clone(), gateway, layout: layout.clone(), supplied: supplied.unwrap_or_default() };
        let alike = old.iter().filter(|old| old.spec.limits == layout.spec.limits);
        let kept: HashMap<_, _> = alike.flat_map(|old| &old.spec.entrances).map(|it| (&it.fronted, it)).collect();
        for entrance in layout.spec.entrances.iter().filter(|it| kept.get(&it.fronted) != Some(it)) {
            watched.supply(inventory, entrance);
        }
        watched.withdraw_others();
        for namespace in watched.namespaces() {
            self.by_namespace.entry(namespace.clone()).or_default().insert(proxy.serial());
        }
        self.watched.insert(proxy.serial(), watched);
    }

    pub fn forget(&mut self, proxy: &Proxy) {
        self.unwatch(proxy);
    }

    fn unwatch(&mut self, proxy: &Proxy) -> Option<Watched> {
        let watched = self.watched.remove(&proxy.serial())?;
        for namespace in watched.namespaces() {
            let Some(serials) = self.by_namespace.get_mut(namespace) else { continue };
            serials.remove(&proxy.serial());
            if serials.is_empty() {
                self.by_namespace.remove(namespace);
            }
        }
        Some(watched)
    }

    /// Returns the waypoints that may need another target: those of a namespace that was edited, and those that a
    /// workload has come behind, changed behind or left.
    pub fn refresh(&mut self, inventory: &Inventory, stale: &Stale) -> Vec<Arc<Proxy>> {
        if self.watched.is_empty() {
            return Vec::new();
        }
        let mut reached = self.fronting_changed_workloads(inventory, stale);
        reached.extend(stale.profiles.namespaces.iter().flat_map(|namespace| self.filed_under(namespace)));
        let serials: BTreeSet<u64> = match stale.everything {
            true => self.watched.keys().copied().collect(),
            false => stale.namespaces.union(&stale.memberships).flat_map(|it| self.filed_under(it)).collect(),
        };
        for serial in serials {
            let Some(watched) = self.watched.get_mut(&serial) else { continue };
            let layout = watched.layout.clone();
            for entrance in layout.spec.entrances.iter().filter(|entrance| is_stale(entrance, stale)) {
                watched.supply(inventory, entrance);
                if matches!(entrance.fronted, Some(Fronted::Workload(_))) {
                    reached.insert(serial);
                }
            }
        }
        reached.iter().filter_map(|serial| Some(self.watched.get(serial)?.proxy.clone())).collect()
    }

    fn fronting_changed_workloads(&self, inventory: &Inventory, stale: &Stale) -> BTreeSet<u64> {
        let catalog = &inventory.catalog;
        let mut serials = BTreeSet::new();
        for workload in
            stale.addresses.iter().flat_map(|address| inventory.addresses.workloads_within((*address).into()))
        {
            let Binding::Bound(gateway) = catalog.binding(Destination::Workload(workload)) else { continue };
            let runs_it =
                |serial: &u64| self.watched.get(serial).is_some_and(|it| it.gateway.as_ref() == Some(&gateway.name));
            serials.extend(self.filed_under(&gateway.name.namespace).filter(runs_it));
        }
        serials
    }

    fn filed_under(&self, namespace: &str) -> impl Iterator<Item = u64> + use<'_> {
        self.by_namespace.get(namespace).into_iter().flatten().copied()
    }
}

impl Watched {
    fn namespaces(&self) -> impl Iterator<Item = &Arc<str>> {
        let fronted = self.layout.spec.entrances.iter().flat_map(|entrance| &entrance.fronted).map(Fronted::name);
        fronted.chain(&self.gateway).map(|name| &name.namespace)
    }

    fn supply(&mut self, inventory: &Inventory, entrance: &Entrance) {
        for inbound in &entrance.inbound {
            let endpoints = endpoints(inventory, self.gateway.as_ref(), entrance, inbound);
            for transport in transports(inbound) {
                let cluster = backend(&self.layout.spec, inbound, transport, &endpoints);
                if self.supplied.insert(cluster.name.clone(), cluster.version) != Some(cluster.version) {
                    self.proxy.supply(cluster);
                }
            }
        }
    }

    /// A chain that is draining then leads nowhere.
    fn withdraw_others(&mut self) {
        let all = self.layout.spec.entrances.iter().flat_map(|entrance| &entrance.inbound);
        let needed: BTreeSet<String> =
            all.flat_map(|it| transports(it).map(|transport| it.cluster_name(transport))).collect();
        for (name, _) in self.supplied.extract_if(|name, _| !needed.contains(&**name)) {
            self.proxy.supply(Resource::new(&name, Vec::new()));
        }
    }
}

/// Keys that are on their way hold back all of a proxy's HTTP filters, and a guest could name new ones without end.
/// So its tokens are refused until they come. Those of the first load are awaited, or every restart would refuse some.
pub(super) fn await_no_keys_of_guests(inventory: &Inventory, profiles: &mut ServedProfiles, host: &str) {
    let tokens = profiles.fronted.values_mut().flat_map(|profile| &mut profile.token_rules);
    for token in tokens.filter(|token| token.keys == Keys::Pending) {
        let owner = &*token.owner.meta.name.namespace;
        let is_first = token.rule().key_source.as_ref().is_some_and(|it| inventory.first_key_sources.contains(it));
        if owner != host && owner != inventory.catalog.mesh().root_namespace && !is_first {
            token.keys = Keys::Unavailable;
        }
    }
}

/// The namespaces with workloads behind a waypoint. Another's WorkloadEntry may claim any address, and is not believed.
pub(super) fn namespaces_of_workloads(profiles: &ServedProfiles) -> BTreeSet<&str> {
    let workloads = profiles.fronted.keys().filter(|it| matches!(it, Fronted::Workload(_)));
    workloads.map(|it| &*it.name().namespace).collect()
}

/// Those that are really its own.
pub(super) fn addresses_of(inventory: &Inventory, fronted: &Fronted, believed: &BTreeSet<&str>) -> Vec<IpAddr> {
    let claimed = match fronted {
        Fronted::Service(name) => inventory.catalog.service(name).map(|service| service.cluster_ips.clone()),
        Fronted::Workload(name) => inventory.catalog.workload(name).map(|it| it.remote_addresses().collect()),
    };
    let is_own = |address: &IpAddr| match (inventory.addresses.owner(*address, |it| believed.contains(it)), fronted) {
        (Owner::Service(owner), Fronted::Service(name)) => owner.name == *name,
        (Owner::Workloads(owners), Fronted::Workload(name)) => matches!(owners[..], [owner] if owner.name == *name),
        _ => false,
    };
    claimed.into_iter().flatten().filter(is_own).collect()
}

fn is_stale(entrance: &Entrance, stale: &Stale) -> bool {
    stale.everything
        || entrance.fronted.as_ref().is_some_and(|fronted| stale.namespaces.contains(&fronted.name().namespace))
        || entrance.addresses.iter().any(|address| stale.addresses.contains(address))
}

fn transports(inbound: &Inbound) -> impl Iterator<Item = Transport> {
    let http = (inbound.protocol != Protocol::Tcp).then_some(Transport::Http);
    http.into_iter().chain((inbound.protocol != Protocol::Http).then_some(Transport::Tcp))
}

/// By the name, and not by the address: whoever has that next may be under other policies.
fn endpoints(inventory: &Inventory, gateway: Option<&Name>, entrance: &Entrance, inbound: &Inbound) -> Vec<Endpoint> {
    let (catalog, port) = (&inventory.catalog, inbound.ports.number());
    let (Some(fronted), Some(&address)) = (&entrance.fronted, entrance.addresses.first()) else { return Vec::new() };
    let dialled = port.map(|port| SocketAddr::new(address, port));
    let routes = match (fronted, dialled) {
        (Fronted::Service(name), Some(dialled)) => {
            catalog.service(name).map(|it| Routes::to_service(inventory, it, dialled, gateway))
        }
        (Fronted::Service(_), None) => None,
        (Fronted::Workload(name), Some(dialled)) => {
            catalog.workload(name).map(|it| Routes::straight_to(catalog, dialled, &[it]))
        }
        (Fronted::Workload(name), None) => {
            return Vec::from_iter(catalog.workload(name).and_then(|workload| onward_to(catalog, workload, address)));
        }
    };
    routes.map(|routes| routes.through(routes.places_for(None)).endpoints).unwrap_or_default()
}

fn backend(layout: &Layout, inbound: &Inbound, transport: Transport, endpoints: &[Endpoint]) -> Resource {
    let name = inbound.cluster_name(transport);
    let cluster = match transport {
        Transport::Http => {
            speaking_to_application(inbound.upstream, &layout.limits, to_members(&name, endpoints, &HTTP_ALPN[..1], ""))
        }
        Transport::Tcp => to_members(&name, endpoints, &TCP_ALPN[..1], ""),
    };
    resource(&name, &cluster)
}
