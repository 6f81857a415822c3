//! Which of a destination's endpoints each caller gets. Most get all, and then share one cluster.

use std::{
    any::Any,
    collections::{BTreeMap, HashMap},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use rbacd_index::{Inventory, Proxy};
use rbacd_policy::{Catalog, Name};
use rbacd_xds::Resource;

use super::destinations::{Routes, claimants};
use crate::{
    NodeDescription,
    outbound::{Destination, DestinationName},
};

pub(super) struct Choices {
    name: DestinationName,
    routes: Routes,
    /// In place of `routes`, for the callers in these namespaces.
    of_claimants: BTreeMap<Arc<str>, Routes>,
    /// Those of `routes`, by the places of their endpoints and by whether their callers balance requests.
    clusters: HashMap<(Vec<usize>, bool), Resource>,
    /// The host that each caller is kept to, by its serial number.
    hosts: HashMap<u64, String>,
}

impl Choices {
    pub fn new(inventory: &Inventory, name: DestinationName) -> Self {
        let own = |namespace: Arc<str>| (namespace.clone(), Routes::to(inventory, name.address, Some(&namespace)));
        Self {
            name,
            routes: Routes::to(inventory, name.address, None),
            of_claimants: claimants(inventory, name.address.ip()).into_iter().map(own).collect(),
            clusters: HashMap::new(),
            hosts: HashMap::new(),
        }
    }

    pub fn cluster_for(&mut self, catalog: &Catalog, caller: &Proxy) -> Resource {
        if let Some(routes) = caller.workload().and_then(|name| self.of_claimants.get(&name.namespace)) {
            return routes.through(routes.places_for(None)).cluster(self.name);
        }
        let workload = caller.workload().and_then(|name| catalog.workload(name));
        let mut places = self.routes.places_for(workload.and_then(|workload| workload.node.as_deref()));
        if self.routes.is_sticky {
            let host = |place: &usize| &self.routes.endpoint(*place).host;
            let last = self.hosts.remove(&caller.serial());
            // The same in every replica, and for every port of the Service.
            let rank = |place| BuildHasherDefault::<DefaultHasher>::new().hash_one((caller.workload(), host(place)));
            let kept = places.iter().find(|place| Some(host(place)) == last.as_ref());
            let chosen = kept.or_else(|| places.iter().max_by_key(|place| rank(*place)));
            self.hosts.extend(chosen.map(|place| (caller.serial(), host(place).clone())));
            places = chosen.map_or(&[], std::slice::from_ref);
        }
        let node = caller.description().and_then(|it| (it as &dyn Any).downcast_ref::<NodeDescription>());
        let balances_requests = node.is_some_and(NodeDescription::balances_requests);
        let cluster = || {
            let destination = self.routes.through(places);
            Destination { is_http: destination.is_http && balances_requests, ..destination }.cluster(self.name)
        };
        self.clusters.entry((places.to_vec(), balances_requests)).or_insert_with(cluster).clone()
    }

    /// Returns each of `callers` whose cluster has changed, with the new one.
    pub fn refresh<'a>(
        &mut self,
        inventory: &Inventory,
        callers: impl Iterator<Item = &'a Arc<Proxy>>,
    ) -> Vec<(&'a Proxy, Resource)> {
        let new = Self::new(inventory, self.name);
        if new.routes == self.routes && new.of_claimants == self.of_claimants {
            return Vec::new();
        }
        let hosts = self.hosts.clone();
        let mut old = std::mem::replace(self, Self { hosts, ..new });
        let mut changed = Vec::new();
        for caller in callers {
            let cluster = self.cluster_for(&inventory.catalog, caller);
            if cluster.version != old.cluster_for(&inventory.catalog, caller).version {
                changed.push((&**caller, cluster));
            }
        }
        changed
    }

    pub fn waypoints(&self) -> impl Iterator<Item = &Name> {
        [&self.routes].into_iter().chain(self.of_claimants.values()).flat_map(|routes| &routes.waypoint)
    }

    pub fn has_endpoints(&self) -> bool {
        self.routes.has_endpoints()
    }

    pub fn forget(&mut self, caller: &Proxy) {
        self.hosts.remove(&caller.serial());
    }
}
