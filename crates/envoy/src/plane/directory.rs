//! What is behind each address of the cluster, for the sidecars that have asked.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use rbacd_index::{Inventory, Proxy, Stale};

use super::choices::Choices;
use crate::outbound::DestinationName;

#[derive(Default)]
pub(crate) struct Directory {
    watched: HashMap<IpAddr, BTreeMap<DestinationName, Watched>>,
    /// What each proxy watches, by its serial number.
    addresses: HashMap<u64, BTreeSet<IpAddr>>,
}

struct Watched {
    choices: Choices,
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
            for watched in self.watched.get_mut(&address).into_iter().flat_map(BTreeMap::values_mut) {
                watched.choices.refresh(inventory, watched.watchers.values());
            }
        }
    }

    pub fn watch(&mut self, inventory: &Inventory, proxy: &Arc<Proxy>, names: &[Arc<str>]) {
        for name in names.iter().filter_map(|name| DestinationName::parse(name)) {
            self.addresses.entry(proxy.serial()).or_default().insert(name.address.ip());
            let unwatched = || Watched { choices: Choices::new(inventory, name), watchers: HashMap::new() };
            let watched = self.watched.entry(name.address.ip()).or_default().entry(name).or_insert_with(unwatched);
            watched.watchers.insert(proxy.serial(), proxy.clone());
            proxy.supply(watched.choices.cluster_for(&inventory.catalog, proxy));
        }
    }

    pub fn unwatch(&mut self, proxy: &Proxy) {
        for address in self.addresses.remove(&proxy.serial()).unwrap_or_default() {
            let names = self.watched.entry(address).or_default();
            names.retain(|_, watched| {
                watched.watchers.remove(&proxy.serial());
                watched.choices.forget(proxy);
                !watched.watchers.is_empty()
            });
            if names.is_empty() {
                self.watched.remove(&address);
            }
        }
    }
}
