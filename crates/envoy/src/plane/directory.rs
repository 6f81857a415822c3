//! What is behind each address of the cluster, for the sidecars that have asked.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use rbacd_index::{Inventory, Proxy, Stale};
use rbacd_policy::{Catalog, Name, Shared, Workload};
use rbacd_xds::Resource;

use super::choices::Choices;
use crate::outbound::{DestinationName, next_stage};

#[derive(Default)]
pub(crate) struct Directory {
    watched: HashMap<IpAddr, BTreeMap<DestinationName, Watched>>,
    behind: BehindWaypoints,
}

/// For each waypoint that some watched addresses lead through: its Pods as they were then, and those addresses.
#[derive(Default)]
struct BehindWaypoints(BTreeMap<Name, (Vec<Shared<Workload>>, BTreeSet<IpAddr>)>);

impl BehindWaypoints {
    fn note(&mut self, catalog: &Catalog, address: IpAddr, choices: &Choices) {
        for waypoint in choices.waypoints() {
            let unnoted = || (pods_of(catalog, waypoint), BTreeSet::new());
            self.0.entry(waypoint.clone()).or_insert_with(unnoted).1.insert(address);
        }
    }

    /// The addresses whose waypoint, in `namespace`, has other Pods now. They are to be noted again.
    fn take_moved(&mut self, catalog: &Catalog, namespace: &str) -> Vec<IpAddr> {
        let here = self.0.range(Name::new(namespace, "")..).take_while(|(name, _)| *name.namespace == *namespace);
        let moved = here.filter(|(name, (pods, _))| *pods != pods_of(catalog, name));
        let moved: Vec<Name> = moved.map(|(name, _)| name.clone()).collect();
        moved.iter().filter_map(|name| self.0.remove(name)).flat_map(|(_, addresses)| addresses).collect()
    }
}

fn pods_of(catalog: &Catalog, waypoint: &Name) -> Vec<Shared<Workload>> {
    catalog.waypoint(waypoint).into_iter().flat_map(|gateway| catalog.waypoint_pods(gateway)).cloned().collect()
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
            self.behind.0.clear();
            addresses.extend(self.watched.keys().copied());
        } else {
            addresses.extend(&stale.addresses);
            for namespace in stale.namespaces.union(&stale.memberships) {
                addresses.extend(self.behind.take_moved(catalog, namespace));
            }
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
                self.behind.note(catalog, address, &watched.choices);
            }
        }
        next_stages
    }

    /// Supplies the cluster, and returns it.
    pub fn watch(&mut self, inventory: &Inventory, proxy: &Arc<Proxy>, name: DestinationName) -> Resource {
        let unwatched = || Watched { choices: Choices::new(inventory, name), watchers: HashMap::new() };
        let watched = self.watched.entry(name.address.ip()).or_default().entry(name).or_insert_with(unwatched);
        watched.watchers.insert(proxy.serial(), proxy.clone());
        self.behind.note(&inventory.catalog, name.address.ip(), &watched.choices);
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
