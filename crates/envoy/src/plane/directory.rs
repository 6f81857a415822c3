//! What is behind each address of the cluster, for the sidecars that have asked.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use rbacd_index::{Inventory, Proxy, Stale};
use rbacd_xds::Resource;

use super::choices::Choices;
use crate::outbound::{DestinationName, next_stage};

#[derive(Default)]
pub(crate) struct Directory {
    watched: HashMap<IpAddr, BTreeMap<DestinationName, Watched>>,
}

struct Watched {
    choices: Choices,
    watchers: HashMap<u64, Arc<Proxy>>,
}

impl Directory {
    /// Returns the clusters to which changed ones lead on, each with the serial number of a proxy that needs it.
    pub fn refresh(&mut self, inventory: &Inventory, stale: &Stale) -> Vec<(u64, DestinationName)> {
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
        let mut next_stages = Vec::new();
        for address in addresses {
            for (name, watched) in self.watched.get_mut(&address).into_iter().flatten() {
                for (caller, cluster) in watched.choices.refresh(inventory, watched.watchers.values()) {
                    next_stages.extend(next_stage(&cluster).map(|stage| (caller.serial(), stage.of(name.address))));
                    caller.supply(cluster);
                }
            }
        }
        next_stages
    }

    /// Supplies the cluster, and returns it.
    pub fn watch(&mut self, inventory: &Inventory, proxy: &Arc<Proxy>, name: DestinationName) -> Resource {
        let unwatched = || Watched { choices: Choices::new(inventory, name), watchers: HashMap::new() };
        let watched = self.watched.entry(name.address.ip()).or_default().entry(name).or_insert_with(unwatched);
        watched.watchers.insert(proxy.serial(), proxy.clone());
        let cluster = watched.choices.cluster_for(&inventory.catalog, proxy);
        proxy.supply(cluster.clone());
        cluster
    }

    pub fn unwatch(&mut self, proxy: &Proxy, name: DestinationName) {
        let Some(names) = self.watched.get_mut(&name.address.ip()) else { return };
        let Some(watched) = names.get_mut(&name) else { return };
        watched.watchers.remove(&proxy.serial());
        watched.choices.forget(proxy);
        if watched.watchers.is_empty() {
            names.remove(&name);
        }
        if names.is_empty() {
            self.watched.remove(&name.address.ip());
        }
    }

    pub fn is_watched(&self, address: IpAddr) -> bool {
        self.watched.contains_key(&address)
    }

    /// By their serial numbers.
    pub fn watchers(&self, address: IpAddr) -> impl Iterator<Item = (u64, DestinationName)> {
        let names = self.watched.get(&address).into_iter().flatten();
        names.flat_map(|(name, watched)| watched.watchers.keys().map(|serial| (*serial, *name)))
    }

    pub fn leads_somewhere(&self, name: DestinationName) -> bool {
        let watched = self.watched.get(&name.address.ip()).and_then(|names| names.get(&name));
        watched.is_some_and(|watched| watched.choices.has_endpoints())
    }
}
