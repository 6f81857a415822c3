//! Whose an address is, when several objects claim it. The answer depends on the objects alone, and not on the order
//! in which they were seen, so every replica gives the same.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;
use jiff::Timestamp;
use rbacd_policy::{Catalog, Change, Key, Kind, Name, Object, Service, Shared, Workload, WorkloadKind};

use crate::{Slices, vacancies::Vacancies};

#[derive(Default)]
pub struct Addresses {
    by_address: BTreeMap<IpAddr, BTreeMap<Box<Key>, Object>>,
    addresses: HashMap<Key, Vec<IpAddr>>,
    pub slices: Slices,
    vacancies: Vacancies,
}

/// What may lead elsewhere since a batch of changes.
#[derive(Default)]
pub struct Stale {
    pub everything: bool,
    /// Every address of these.
    pub namespaces: BTreeSet<Arc<str>>,
    /// Those whose claims changed, and the ClusterIPs whose endpoints did.
    pub addresses: BTreeSet<IpAddr>,
    /// The namespaces in which a Service or ServiceEntry may have other endpoints.
    pub memberships: BTreeSet<Arc<str>>,
    /// Those whose EndpointSlices may say something else.
    pub(crate) services: BTreeSet<Name>,
    pub profiles: Reached,
}

/// The workloads that a batch of changes may have altered, or whose profiles it may have.
#[derive(Default)]
pub struct Reached {
    pub everything: bool,
    pub namespaces: BTreeSet<Arc<str>>,
    /// Each that came, changed or went.
    pub workloads: BTreeSet<Name>,
}

pub enum Owner<'a> {
    Nobody,
    Service(&'a Service),
    /// Several where nothing shows which namespace is right. Callers must then be safe with any of them.
    Workloads(Vec<&'a Workload>),
}

impl Addresses {
    /// Takes a change into account before `catalog` does, and adds what it touches to `stale`. End a batch with
    /// `settle`.
    pub fn apply(&mut self, change: &Change, catalog: &Catalog, stale: &mut Stale) {
        let (key, object) = match change {
            Change::Put(object) => (object.key(), Some(object)),
            Change::Remove(key) => (key.clone(), None),
            Change::Mesh(_) => return stale.everything = true,
            Change::Keys(..) => return,
        };
        let namespace = key.name.namespace.clone();
        match key.kind {
            Kind::AuthorizationPolicy | Kind::RequestAuthentication | Kind::Namespace | Kind::Gateway(_) => {}
            Kind::PeerAuthentication if *namespace == *catalog.mesh().root_namespace => stale.everything = true,
            Kind::PeerAuthentication => _ = stale.namespaces.insert(namespace),
            Kind::ServiceEntry => _ = stale.memberships.insert(namespace),
            Kind::EndpointSlice => {
                let slice = if let Some(Object::EndpointSlice(slice)) = object { Some(slice) } else { None };
                stale.services.extend(self.slices.set(&key.name, slice));
            }
            // Its ports tell the protocol of its members' own addresses, and so of their other Services too.
            Kind::Service => {
                stale.namespaces.insert(namespace);
                stale.services.insert(key.name.clone());
                stale.addresses.extend(self.set(key, object));
            }
            Kind::Workload(_) => {
                let before = catalog.object(&key);
                let [before, after] = [before.as_ref(), object].map(workload);
                if before == after {
                    return;
                }
                if !stale.everything {
                    stale.addresses.extend(before.into_iter().chain(after).flat_map(|it| cluster_ips_of(catalog, it)));
                }
                stale.memberships.insert(namespace);
                stale.addresses.extend(self.set(key, object));
            }
        }
    }

    /// Adds to `stale` each Service that leads to what it holds by an address that a tenant wrote.
    pub fn settle(&mut self, catalog: &Catalog, stale: &mut Stale) {
        stale.services.retain(|service| self.slices.relist(catalog, service));
        stale.memberships.extend(stale.services.iter().map(|service| service.namespace.clone()));
        if stale.everything {
            return;
        }
        let workloads = stale.namespaces.iter().flat_map(|namespace| catalog.workloads_in(namespace));
        let (mut services, mut cluster_ips) = (stale.services.clone(), Vec::<IpAddr>::new());
        for address in workloads.flat_map(|workload| &workload.addresses).chain(&stale.addresses) {
            services.extend(self.slices.services_listing(*address).cloned());
            let entries = self.claimants(*address).filter_map(|claim| workload(Some(claim)));
            let entries = entries.filter(|claimant| claimant.kind == WorkloadKind::Entry);
            cluster_ips.extend(entries.flat_map(|entry| cluster_ips_of(catalog, entry)));
        }
        for service in services.iter().filter_map(|name| catalog.service(name)) {
            cluster_ips.extend(&service.cluster_ips);
            stale.memberships.insert(service.name.namespace.clone());
        }
        stale.addresses.extend(cluster_ips);
    }

    /// Replaces what `key` claims, and returns the addresses that it had and has.
    fn set(&mut self, key: Key, object: Option<&Object>) -> Vec<IpAddr> {
        let mut touched = self.addresses.remove(&key).unwrap_or_default();
        for address in &touched {
            let claims = self.by_address.entry(*address).or_default();
            claims.remove(&key);
            if claims.is_empty() {
                self.by_address.remove(address);
            }
        }
        let (object, addresses) = match object {
            Some(object @ Object::Workload(workload)) => (object, &workload.addresses),
            Some(object @ Object::Service(service)) => (object, &service.cluster_ips),
            _ => return touched,
        };
        for address in addresses {
            self.by_address.entry(*address).or_default().insert(key.clone().into(), object.clone());
        }
        if is_given_out(&key) {
            addresses.iter().for_each(|address| self.vacancies.remove(*address));
        }
        touched.extend(addresses);
        self.addresses.insert(key, addresses.clone());
        touched
    }

    pub fn claims(&self, address: IpAddr) -> impl Iterator<Item = &Key> {
        self.by_address.get(&address).into_iter().flat_map(BTreeMap::keys).map(|key| &**key)
    }

    pub fn workloads_within(&self, range: IpNet) -> impl Iterator<Item = &Workload> {
        let claims = self.by_address.range(range.network()..=range.broadcast()).flat_map(|(_, it)| it.values());
        claims.filter_map(|claim| workload(Some(claim)))
    }

    /// Kubernetes has said that no Pod or Service has it, and none has taken it since.
    pub fn is_vacant(&self, address: IpAddr) -> bool {
        self.vacancies.contains(address)
    }

    /// No known Pod or Service has it, but one that is not known yet may.
    pub(crate) fn is_in_doubt(&self, address: IpAddr) -> bool {
        !self.is_vacant(address) && !self.claims(address).any(is_given_out)
    }

    /// For an address that is not in doubt, or whose every claim has just been caught up on.
    pub fn note_if_vacant(&mut self, namespace: &Arc<str>, address: IpAddr) {
        if !self.claims(address).any(is_given_out) {
            self.vacancies.insert(namespace, address, |it| self.slices.services_listing(it).next().is_some());
        }
    }

    fn claimants(&self, address: IpAddr) -> impl Iterator<Item = &Object> {
        self.by_address.get(&address).into_iter().flat_map(BTreeMap::values)
    }

    /// Kubernetes gives out the addresses of Pods and Services. Tenants write a WorkloadEntry's themselves, so it
    /// comes last, and counts only if `is_believed` of its namespace.
    pub fn owner(&self, address: IpAddr, is_believed: impl Fn(&str) -> bool) -> Owner<'_> {
        let (mut services, mut pods, mut entries) = (Vec::<&Shared<Service>>::new(), Vec::new(), Vec::new());
        for claim in self.claimants(address) {
            match claim {
                Object::Service(service) => services.push(service),
                Object::Workload(pod) if pod.kind == WorkloadKind::Pod => pods.push(&**pod),
                Object::Workload(entry) if is_believed(&entry.name.namespace) => entries.push(&**entry),
                _ => {}
            }
        }
        // A new Pod takes an address over from one that is going.
        if pods.iter().any(|pod| pod.running) {
            pods.retain(|pod| pod.running);
        }
        services.retain(|service| pods.iter().all(|pod| pod.name.namespace == service.name.namespace));
        match services.into_iter().min_by_key(|service| service.created.unwrap_or(Timestamp::MAX)) {
            Some(service) => Owner::Service(service),
            None if !pods.is_empty() => Owner::Workloads(one_of_each_namespace(pods)),
            None if !entries.is_empty() => Owner::Workloads(one_of_each_namespace(possibly_first(entries))),
            None => Owner::Nobody,
        }
    }
}

/// The addresses that are taken to be given out together with `address`.
pub fn block_of(address: IpAddr) -> IpNet {
    IpNet::new_assert(address, if address.is_ipv4() { 24 } else { 80 }).trunc()
}

/// Whether Kubernetes chose the object's address.
fn is_given_out(key: &Key) -> bool {
    matches!(key.kind, Kind::Service | Kind::Workload(WorkloadKind::Pod))
}

fn workload(object: Option<&Object>) -> Option<&Workload> {
    if let Some(Object::Workload(workload)) = object { Some(workload) } else { None }
}

/// Those of the Services that select `workload`.
fn cluster_ips_of<'a>(catalog: &'a Catalog, workload: &'a Workload) -> impl Iterator<Item = IpAddr> + 'a {
    let services = catalog.services_in(&workload.name.namespace).filter(|service| service.selects(workload));
    services.flat_map(|service| service.cluster_ips.iter().copied())
}

/// The entries of each namespace that may have been the first to claim their address. Age alone proves nothing, since
/// an old entry can be edited. But one that was never edited has had its address for longer than any younger one.
fn possibly_first(entries: Vec<&Workload>) -> Vec<&Workload> {
    let unedited = entries.iter().filter(|entry| entry.generation == Some(1));
    let Some(claimed_by) = unedited.filter_map(|entry| entry.created).min() else { return entries };
    let early = entries.iter().filter(|entry| entry.created.is_none_or(|created| created <= claimed_by));
    let namespaces: BTreeSet<&str> = early.map(|entry| &*entry.name.namespace).collect();
    entries.iter().copied().filter(|entry| namespaces.contains(&*entry.name.namespace)).collect()
}

fn one_of_each_namespace(mut workloads: Vec<&Workload>) -> Vec<&Workload> {
    workloads.sort_by_key(|workload| (&workload.name.namespace, Reverse(workload.speaks_mtls), &workload.name.name));
    workloads.dedup_by_key(|workload| &workload.name.namespace);
    workloads
}
