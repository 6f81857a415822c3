//! Whose an address is, when several objects claim it. The answer depends on the objects alone, and not on the order
//! in which they were seen, so every replica gives the same.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use jiff::Timestamp;
use rbacd_policy::{Change, Key, Kind, Object, Service, Shared, Workload, WorkloadKind};

#[derive(Default)]
pub struct Addresses {
    by_address: HashMap<IpAddr, BTreeMap<Box<Key>, Object>>,
    addresses: HashMap<Key, Vec<IpAddr>>,
}

/// What may lead elsewhere since a batch of changes.
#[derive(Default)]
pub struct Stale {
    pub everything: bool,
    pub namespaces: BTreeSet<Arc<str>>,
    /// Those whose claims changed.
    pub addresses: BTreeSet<IpAddr>,
}

pub enum Owner<'a> {
    Nobody,
    Service(&'a Service),
    /// Several where nothing shows which namespace is right. Callers must then be safe with any of them.
    Workloads(Vec<&'a Workload>),
}

impl Addresses {
    /// Takes a change into account, and adds what it touches to `stale`.
    pub fn apply(&mut self, change: &Change, root_namespace: &str, stale: &mut Stale) {
        let (key, object) = match change {
            Change::Put(object) => (object.key(), Some(object)),
            Change::Remove(key) => (key.clone(), None),
            Change::Mesh(_) => return stale.everything = true,
            Change::Keys(..) => return,
        };
        match key.kind {
            Kind::AuthorizationPolicy | Kind::RequestAuthentication | Kind::Namespace | Kind::Gateway(_) => {}
            Kind::PeerAuthentication if *key.name.namespace == *root_namespace => stale.everything = true,
            Kind::PeerAuthentication => _ = stale.namespaces.insert(key.name.namespace),
            Kind::Workload(_) | Kind::Service | Kind::ServiceEntry => {
                stale.namespaces.insert(key.name.namespace.clone());
                stale.addresses.extend(self.set(key, object));
            }
        }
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
        touched.extend(addresses);
        self.addresses.insert(key, addresses.clone());
        touched
    }

    pub fn claims(&self, address: IpAddr) -> impl Iterator<Item = &Key> {
        self.by_address.get(&address).into_iter().flat_map(BTreeMap::keys).map(|key| &**key)
    }

    /// Kubernetes gives out the addresses of Pods and Services. Tenants write a WorkloadEntry's themselves, so it
    /// comes last, and counts only if `is_believed` of its namespace.
    pub fn owner(&self, address: IpAddr, is_believed: impl Fn(&str) -> bool) -> Owner<'_> {
        let (mut services, mut pods, mut entries) = (Vec::<&Shared<Service>>::new(), Vec::new(), Vec::new());
        for claim in self.by_address.get(&address).into_iter().flat_map(BTreeMap::values) {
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
