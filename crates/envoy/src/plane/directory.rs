//! What is behind each address of the cluster, for the sidecars that have asked.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use rbacd_index::{Inventory, Proxy, Stale};
use rbacd_xds::Resource;

use super::destinations::cluster;
use crate::outbound::DestinationName;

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
