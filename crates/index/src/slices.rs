//! The EndpointSlices of each Service, and the Services that lead to each address through them.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use rbacd_policy::{Catalog, EndpointSlice, Name, Service, Shared};

#[derive(Default)]
pub struct Slices {
    by_service: HashMap<Name, Vec<Shared<EndpointSlice>>>,
    /// The Service of each slice.
    services: HashMap<Name, Arc<str>>,
    /// These two hold the addresses in `of` each Service, and so nothing for the usual Service with a selector.
    addresses: HashMap<Name, BTreeSet<IpAddr>>,
    listers: HashMap<IpAddr, BTreeSet<Name>>,
}

impl Slices {
    /// Those that add to what its selector gives. Generated ones only repeat the Pods, and later than they do.
    pub fn of<'a>(&'a self, service: &Service) -> impl Iterator<Item = &'a EndpointSlice> + use<'a> {
        let has_selector = !service.selector.is_empty();
        let all = self.by_service.get(&service.name).into_iter().flatten();
        all.map(|slice| &**slice).filter(move |slice| !(has_selector && slice.is_generated))
    }

    /// Whether a Service without slices is known to have none. Every cluster has one for its API server.
    pub fn are_all_known(&self) -> bool {
        self.by_service.contains_key(&Name::new("default", "kubernetes"))
    }

    pub(crate) fn addresses_of(&self, service: &Name) -> impl Iterator<Item = IpAddr> + use<'_> {
        self.addresses.get(service).into_iter().flatten().copied()
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.listers.keys().copied()
    }

    pub(crate) fn services_listing(&self, address: IpAddr) -> impl Iterator<Item = &Name> {
        self.listers.get(&address).into_iter().flatten()
    }

    /// Returns the Services that it was and is for. Call `relist` for each.
    pub(crate) fn set(&mut self, name: &Name, slice: Option<&Shared<EndpointSlice>>) -> Vec<Name> {
        let in_namespace = |service: Arc<str>| Name { namespace: name.namespace.clone(), name: service };
        let mut touched = Vec::new();
        if let Some(service) = self.services.remove(name).map(in_namespace) {
            let slices = self.by_service.entry(service.clone()).or_default();
            slices.retain(|other| other.name != *name);
            if slices.is_empty() {
                self.by_service.remove(&service);
            }
            touched.push(service);
        }
        if let Some(slice) = slice
            && let Some(service) = slice.service.clone().map(in_namespace)
        {
            self.services.insert(name.clone(), service.name.clone());
            let slices = self.by_service.entry(service.clone()).or_default();
            // In the order of their names, so that every replica lists the endpoints alike.
            slices.insert(slices.partition_point(|other| other.name < *name), slice.clone());
            touched.push(service);
        }
        touched
    }

    /// Catches up with a change to a Service or its slices. False if they did not matter before, and do not now.
    pub(crate) fn relist(&mut self, catalog: &Catalog, service: &Name) -> bool {
        let before = self.addresses.remove(service);
        for address in before.iter().flatten() {
            let listers = self.listers.entry(*address).or_default();
            listers.remove(service);
            if listers.is_empty() {
                self.listers.remove(address);
            }
        }
        let slices: Vec<&EndpointSlice> = catalog.service(service).into_iter().flat_map(|it| self.of(it)).collect();
        if slices.is_empty() {
            return before.is_some();
        }
        let addresses: BTreeSet<IpAddr> = slices.iter().flat_map(|it| &it.endpoints).map(|it| it.address).collect();
        for address in &addresses {
            self.listers.entry(*address).or_default().insert(service.clone());
        }
        self.addresses.insert(service.clone(), addresses);
        true
    }
}
