//! The endpoints of the external authorizers that proxies ask. They are no part of a profile, so that a Pod which
//! comes or goes has no filter compiled and no connection drained.

use std::{
    collections::{BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use rbacd_index::{Inventory, Owner, Proxy, Stale};
use rbacd_policy::{Authorizer, Binding, Catalog, MtlsMode, Name, Readiness, Service, ServiceEntry, Workload};
use rbacd_xds::Resource;

use super::destinations::{
    binding, identities, is_meshed, is_tunnelled_to, listed, mesh_profile, tunnel_to, waypoint_endpoints,
};
use crate::outbound::{Endpoint, authorizer_endpoints, tunnel::Tunnel};

/// Whom a proxy asks, and with what.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Call {
    pub authorizer: Authorizer,
    pub has_certificates: bool,
    pub opens_tunnels: bool,
    /// The waypoint that the proxy is.
    pub waypoint: Option<Name>,
}

#[derive(Default)]
pub(crate) struct Authorizers {
    watched: HashMap<Arc<Call>, Watched>,
    /// By the proxy's serial number.
    calls: HashMap<u64, Box<[Arc<Call>]>>,
}

struct Watched {
    route: Route,
    callers: HashMap<u64, Arc<Proxy>>,
}

struct Route {
    /// `None` if every endpoint would refuse the proxy.
    cluster: Option<Resource>,
    /// What it was worked out from.
    namespaces: BTreeSet<Arc<str>>,
    addresses: BTreeSet<IpAddr>,
}

impl Authorizers {
    /// Keeps the proxy supplied with the endpoints for `calls`. Call it before the proxy gets the filters that use them.
    pub fn watch(&mut self, inventory: &Inventory, proxy: &Arc<Proxy>, calls: &[Call]) {
        if self.calls.get(&proxy.serial()).into_iter().flatten().map(|old| &**old).eq(calls) {
            return;
        }
        self.unwatch(proxy);
        if !calls.is_empty() {
            let shared = calls.iter().map(|call| self.add_caller(inventory, proxy, call)).collect();
            self.calls.insert(proxy.serial(), shared);
        }
    }

    fn add_caller(&mut self, inventory: &Inventory, proxy: &Arc<Proxy>, call: &Call) -> Arc<Call> {
        let call = self.watched.get_key_value(call).map_or_else(|| Arc::new(call.clone()), |(known, _)| known.clone());
        let unwatched = || Watched { route: Route::new(inventory, &call), callers: HashMap::new() };
        let watched = self.watched.entry(call.clone()).or_insert_with(unwatched);
        watched.callers.insert(proxy.serial(), proxy.clone());
        if let Some(cluster) = &watched.route.cluster {
            proxy.supply(cluster.clone());
        }
        call
    }

    pub fn unwatch(&mut self, proxy: &Proxy) {
        for call in self.calls.remove(&proxy.serial()).into_iter().flatten() {
            let Some(watched) = self.watched.get_mut(&call) else { continue };
            watched.callers.remove(&proxy.serial());
            if watched.callers.is_empty() {
                self.watched.remove(&call);
            }
        }
    }

    /// Has `proxy` make the calls that `other` does.
    pub fn watch_like(&mut self, inventory: &Inventory, proxy: &Arc<Proxy>, other: &Proxy) {
        if self.calls.get(&proxy.serial()) != self.calls.get(&other.serial()) {
            let calls = Vec::from_iter(self.calls.get(&other.serial()).into_iter().flatten().map(|it| Call::clone(it)));
            self.watch(inventory, proxy, &calls);
        }
    }

    /// Whether every endpoint would refuse a watched call.
    pub fn refuses(&self, call: &Call) -> bool {
        self.watched.get(call).is_some_and(|watched| watched.route.cluster.is_none())
    }

    /// Returns the proxies for which `refuses` has changed.
    pub fn refresh(&mut self, inventory: &Inventory, stale: &Stale) -> Vec<Arc<Proxy>> {
        let mut turned = Vec::new();
        for (call, Watched { route, callers }) in &mut self.watched {
            let is_stale = stale.everything
                || !route.namespaces.is_disjoint(&stale.namespaces)
                || !route.namespaces.is_disjoint(&stale.memberships)
                || route.addresses.iter().any(|address| stale.addresses.contains(address));
            if !is_stale {
                continue;
            }
            let old = std::mem::replace(route, Route::new(inventory, call)).cluster;
            if let Some(cluster) = route.cluster.as_ref().filter(|new| old.as_ref() != Some(new)) {
                callers.values().for_each(|proxy| proxy.supply(cluster.clone()));
            }
            if old.is_some() != route.cluster.is_some() {
                turned.extend(callers.values().cloned());
            }
        }
        turned
    }
}

impl Route {
    fn new(inventory: &Inventory, call: &Call) -> Self {
        let (catalog, Call { authorizer, has_certificates, .. }) = (&inventory.catalog, call);
        let mut search =
            Search { catalog, inventory, call, authorizer, namespaces: BTreeSet::new(), addresses: BTreeSet::new() };
        let mut found = search.endpoints();
        let is_refused = !found.is_empty() && found.iter().all(|it| it.would_refuse);
        found.retain(|it| !it.would_refuse);
        if !has_certificates {
            found.iter_mut().for_each(|it| it.endpoint.identities.clear());
        }
        let endpoints: Vec<_> = found.into_iter().map(|it| it.endpoint).collect();
        Self {
            cluster: (!is_refused).then(|| authorizer_endpoints(authorizer, &endpoints)),
            namespaces: search.namespaces,
            addresses: search.addresses,
        }
    }
}

struct Found {
    endpoint: Endpoint,
    /// It takes no call that this proxy can make.
    would_refuse: bool,
}

struct Search<'a> {
    catalog: &'a Catalog,
    inventory: &'a Inventory,
    call: &'a Call,
    authorizer: &'a Authorizer,
    namespaces: BTreeSet<Arc<str>>,
    addresses: BTreeSet<IpAddr>,
}

impl Search<'_> {
    fn endpoints(&mut self) -> Vec<Found> {
        let (catalog, Authorizer { host, port, entry, .. }) = (self.catalog, self.authorizer);
        let Some(name) = entry else { return self.at_host(host, *port) };
        self.namespaces.insert(name.namespace.clone());
        catalog.service_entry(name).map(|entry| self.of_entry(entry)).unwrap_or_default()
    }

    fn of_service(&mut self, service: &Service, port: u16) -> Vec<Found> {
        let dialled = service.cluster_ips.first().map(|address| SocketAddr::new(*address, port));
        if let Some(found) = self.through_waypoint(&Owner::Service(service), dialled) {
            return found;
        }
        let members = self.catalog.workloads_in(&service.name.namespace).filter(|member| service.selects(member));
        let declared = service.ports.iter().find(|own| own.port == port);
        let target = |member: &Workload| match declared {
            Some(declared) => declared.target_on(member),
            // A headless Service leads to every port.
            None => service.cluster_ips.is_empty().then_some(port),
        };
        let mut members: Vec<(&Workload, u16)> = members.filter_map(|it| Some((&**it, target(it)?))).collect();
        let cluster_ip = service.cluster_ips.first().map(IpAddr::to_string);
        let ready = members.iter().filter(|(member, _)| member.ready || service.publishes_not_ready);
        let mut found: Vec<Found> = ready.filter_map(|(member, port)| self.of_member(member, *port)).collect();
        for backend in declared.into_iter().flat_map(|port| listed(self.inventory, service, port)) {
            let (host, port) = (backend.address.ip().to_string(), backend.address.port());
            let meshed: Vec<_> =
                backend.owners.iter().filter(|it| is_meshed(self.catalog, it)).map(|it| (*it, port)).collect();
            found.extend((backend.readiness == Readiness::Ready).then(|| self.any_of(&meshed, &host, port)));
            members.extend(backend.owners.iter().map(|owner| (*owner, port)));
        }
        let is_any_meshed = members.iter().any(|(member, _)| is_meshed(self.catalog, member));
        if !found.is_empty() && (is_any_meshed || cluster_ip.is_none()) {
            return found;
        }
        // The cluster's service proxy or DNS picks the endpoint, which may then be any of the members.
        vec![self.any_of(&members, &cluster_ip.unwrap_or_else(|| service.host()), port)]
    }

    /// `None` if the call goes straight. A waypoint does not ask through itself, which would ask again.
    fn through_waypoint(&mut self, owner: &Owner<'_>, dialled: Option<SocketAddr>) -> Option<Vec<Found>> {
        let gateway = match binding(self.catalog, owner) {
            Binding::None => return None,
            Binding::Bound(gateway) if Some(&gateway.name) == self.call.waypoint.as_ref() => return None,
            Binding::Bound(gateway) => Some(gateway),
            Binding::Missing(_) | Binding::Refused(..) => None,
        };
        let Some((gateway, dialled)) = gateway.zip(dialled).filter(|_| self.call.opens_tunnels) else {
            return Some(vec![Found { would_refuse: true, ..self.any_of(&[], "", 0) }]);
        };
        self.namespaces.insert(gateway.name.namespace.clone());
        let endpoints = waypoint_endpoints(self.catalog, &gateway, dialled);
        Some(endpoints.into_iter().map(|endpoint| Found { endpoint, would_refuse: false }).collect())
    }

    fn of_entry(&mut self, entry: &ServiceEntry) -> Vec<Found> {
        let Authorizer { host, port, .. } = self.authorizer;
        let mut found = Vec::new();
        let members = self.catalog.workloads_in(&entry.name.namespace).filter(|it| it.ready && entry.selects(it));
        found.extend(members.filter_map(|member| self.of_member(member, entry.target_on(*port, member))));
        for listed in &entry.endpoints {
            let port = entry.target_on(*port, &listed.workload);
            if listed.workload.speaks_mtls {
                found.push(self.any_of(&[(&listed.workload, port)], &listed.host, port));
            } else {
                found.extend(self.at_host(&listed.host, port));
            }
        }
        if entry.endpoints.is_empty() && !entry.has_selector() {
            let itself = Workload::described(entry.name.clone(), Default::default());
            found.extend(self.at_host(host, entry.target_on(*port, &itself)));
        }
        for meshed in found.iter_mut().filter(|it| !it.endpoint.identities.is_empty()) {
            meshed.endpoint.identities.extend(entry.subject_alt_names.iter().filter(|name| !name.is_empty()).cloned());
        }
        // Envoy cannot mix them with names to look up.
        if found.iter().any(|it| it.endpoint.host.parse::<IpAddr>().is_err()) {
            found.retain(|it| it.endpoint.tunnel.is_none());
        }
        found
    }

    /// A tenant's WorkloadEntry is not believed: by calling the address meshed, it could make every check fail open.
    fn at_host(&mut self, host: &str, port: u16) -> Vec<Found> {
        if let Some(name) = Service::named_by(host) {
            self.namespaces.insert(name.namespace.clone());
            let catalog = self.catalog;
            if let Some(service) = catalog.service(&name) {
                return self.of_service(service, port);
            }
        }
        let Ok(address) = host.parse() else { return vec![self.any_of(&[], host, port)] };
        self.addresses.insert(address);
        self.namespaces.extend(self.inventory.addresses.claims(address).map(|key| key.name.namespace.clone()));
        let Authorizer { namespace, entry, .. } = self.authorizer;
        let is_believed = |other: &str| {
            other == self.catalog.mesh().root_namespace
                || namespace.as_deref() == Some(other)
                || entry.as_ref().is_some_and(|entry| *entry.namespace == *other)
        };
        let inventory = self.inventory;
        let owner = inventory.addresses.owner(address, is_believed);
        if let Some(found) = self.through_waypoint(&owner, Some(SocketAddr::new(address, port))) {
            return found;
        }
        match owner {
            Owner::Nobody => vec![self.any_of(&[], host, port)],
            Owner::Service(service) => self.of_service(service, port),
            Owner::Workloads(owners) => {
                let meshed: Vec<_> =
                    owners.into_iter().filter(|it| is_meshed(self.catalog, it)).map(|it| (it, port)).collect();
                vec![self.any_of(&meshed, host, port)]
            }
        }
    }

    fn of_member(&self, member: &Workload, port: u16) -> Option<Found> {
        let address = member.remote_addresses().min_by_key(IpAddr::is_ipv6)?;
        Some(self.any_of(&[(member, port)], &address.to_string(), port))
    }

    /// An endpoint at which any of `members` may answer, each on its own port. It gets mTLS if one of them needs it,
    /// or if all of them take it.
    fn any_of(&self, members: &[(&Workload, u16)], host: &str, port: u16) -> Found {
        if let ([(member, _)], Ok(address), true) = (members, host.parse::<IpAddr>(), self.call.opens_tunnels)
            && member.addresses.contains(&address)
            && is_tunnelled_to(self.catalog, member)
        {
            let endpoint = tunnel_to(self.catalog, member, address, Tunnel::To(SocketAddr::new(address, port)));
            return Found { endpoint, would_refuse: false };
        }
        let needs_tunnel = |(member, port): &(&Workload, u16)| {
            !self.call.opens_tunnels
                && is_tunnelled_to(self.catalog, member)
                && self.catalog.ztunnel_profile(member).mtls_mode(Some(*port)) == MtlsMode::Strict
        };
        let (mut names, mut is_strict, mut all_take_it) = (Vec::new(), false, true);
        for (member, port) in members {
            match mesh_profile(self.catalog, member, *port) {
                Some(profile) => {
                    is_strict |= profile.mtls_mode(Some(*port)) == MtlsMode::Strict;
                    names.extend(identities(self.catalog, member));
                }
                None => all_take_it = false,
            }
        }
        let identities = if is_strict || all_take_it { names } else { Vec::new() };
        let would_refuse = (is_strict && !self.call.has_certificates) || members.iter().any(needs_tunnel);
        Found { endpoint: Endpoint { host: host.to_owned(), port, identities, tunnel: None }, would_refuse }
    }
}
