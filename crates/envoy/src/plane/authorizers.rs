//! The endpoints of the external authorizers that proxies ask. They are no part of a profile, so that a Pod which
//! comes or goes has no filter compiled and no connection drained.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use rbacd_index::{Inventory, Owner, Proxy, Stale};
use rbacd_policy::{Authorizer, Catalog, MtlsMode, Readiness, Service, ServiceEntry, Workload};
use rbacd_xds::Resource;

use super::destinations::{identities, listed, mesh_profile};
use crate::outbound::{Endpoint, authorizer_endpoints};

/// Whom a proxy asks, and with what.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Call {
    pub authorizer: Authorizer,
    pub has_certificates: bool,
}

#[derive(Default)]
pub(crate) struct Authorizers {
    watched: HashMap<Arc<Call>, Watched>,
    /// By the proxy's serial number.
    calls: HashMap<u64, Arc<Call>>,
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
    /// Keeps the proxy supplied with the endpoints for `call`. Call it before the proxy gets the filter that uses them.
    pub fn watch(&mut self, inventory: &Inventory, proxy: &Arc<Proxy>, call: Option<&Call>) {
        if self.calls.get(&proxy.serial()).map(|old| &**old) == call {
            return;
        }
        self.unwatch(proxy);
        let Some(call) = call else { return };
        let call = self.watched.get_key_value(call).map_or_else(|| Arc::new(call.clone()), |(known, _)| known.clone());
        let unwatched = || Watched { route: Route::new(inventory, &call), callers: HashMap::new() };
        let watched = self.watched.entry(call.clone()).or_insert_with(unwatched);
        watched.callers.insert(proxy.serial(), proxy.clone());
        if let Some(cluster) = &watched.route.cluster {
            proxy.supply(cluster.clone());
        }
        self.calls.insert(proxy.serial(), call);
    }

    pub fn unwatch(&mut self, proxy: &Proxy) {
        let Some(call) = self.calls.remove(&proxy.serial()) else { return };
        let Some(watched) = self.watched.get_mut(&call) else { return };
        watched.callers.remove(&proxy.serial());
        if watched.callers.is_empty() {
            self.watched.remove(&call);
        }
    }

    pub fn call_of(&self, proxy: &Proxy) -> Option<Arc<Call>> {
        self.calls.get(&proxy.serial()).cloned()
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
    fn new(inventory: &Inventory, Call { authorizer, has_certificates }: &Call) -> Self {
        let catalog = &inventory.catalog;
        let mut search =
            Search { catalog, inventory, authorizer, namespaces: BTreeSet::new(), addresses: BTreeSet::new() };
        let mut found = search.endpoints();
        let mut is_refused = false;
        if !has_certificates {
            is_refused = !found.is_empty() && found.iter().all(|it| it.is_strict);
            found.retain(|it| !it.is_strict);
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
    /// It takes no plaintext.
    is_strict: bool,
}

struct Search<'a> {
    catalog: &'a Catalog,
    inventory: &'a Inventory,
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

    fn of_service(&self, service: &Service, port: u16) -> Vec<Found> {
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
            let meshed: Vec<_> = backend.owners.iter().filter(|it| it.speaks_mtls).map(|it| (*it, port)).collect();
            found.extend((backend.readiness == Readiness::Ready).then(|| self.any_of(&meshed, &host, port)));
            members.extend(backend.owners.iter().map(|owner| (*owner, port)));
        }
        let is_meshed = members.iter().any(|(member, _)| member.speaks_mtls);
        if !found.is_empty() && (is_meshed || cluster_ip.is_none()) {
            return found;
        }
        // The cluster's service proxy or DNS picks the endpoint, which may then be any of the members.
        vec![self.any_of(&members, &cluster_ip.unwrap_or_else(|| service.host()), port)]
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
        found
    }

    /// A tenant's WorkloadEntry is not believed: by calling the address meshed, it could make every check fail open.
    fn at_host(&mut self, host: &str, port: u16) -> Vec<Found> {
        if let Some(name) = Service::named_by(host) {
            self.namespaces.insert(name.namespace.clone());
            if let Some(service) = self.catalog.service(&name) {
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
        match self.inventory.addresses.owner(address, is_believed) {
            Owner::Nobody => vec![self.any_of(&[], host, port)],
            Owner::Service(service) => self.of_service(service, port),
            Owner::Workloads(owners) => {
                let meshed: Vec<_> = owners.into_iter().filter(|it| it.speaks_mtls).map(|it| (it, port)).collect();
                vec![self.any_of(&meshed, host, port)]
            }
        }
    }

    fn of_member(&self, member: &Workload, port: u16) -> Option<Found> {
        let address = member.addresses.iter().min_by_key(|address| address.is_ipv6())?;
        Some(self.any_of(&[(member, port)], &address.to_string(), port))
    }

    /// An endpoint at which any of `members` may answer, each on its own port. It gets mTLS if one of them needs it,
    /// or if all of them take it.
    fn any_of(&self, members: &[(&Workload, u16)], host: &str, port: u16) -> Found {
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
        Found { endpoint: Endpoint { host: host.to_owned(), port, identities }, is_strict }
    }
}
