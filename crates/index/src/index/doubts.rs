//! Which addresses are looked up before a proxy is told about them, and what follows from the answer.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use jiff::Timestamp;
use rbacd_policy::Service;
use tokio::sync::Notify;

use super::Index;
use crate::{Demand, Lookup, Origin, Owner, Proxy, Stale};

impl Index {
    /// Until this is called, an address in doubt leads nowhere. The result is notified of each new lookup.
    pub fn start_lookups(&mut self) -> Arc<Notify> {
        self.lookups.queued.get_or_insert_default().clone()
    }

    /// The next that is due in a namespace which `may_ask`. It comes up again until it is finished.
    pub fn next_lookup(&mut self, may_ask: impl Fn(&str) -> bool) -> Option<Lookup> {
        loop {
            let lookup = self.lookups.next(&may_ask)?;
            if self.addresses().is_in_doubt(lookup.address) {
                return Some(lookup);
            }
            self.finish_lookup(&lookup);
        }
    }

    /// Call it once every Pod and Service that has the address has been applied.
    pub fn finish_lookup(&mut self, lookup: &Lookup) {
        let was_in_doubt = self.addresses().is_in_doubt(lookup.address);
        self.inventory.addresses.note_if_vacant(&lookup.namespace, lookup.address);
        if was_in_doubt {
            let mut stale = Stale { addresses: [lookup.address].into(), ..Stale::default() };
            self.inventory.addresses.settle(&self.inventory.catalog, &mut stale);
            self.assign(&self.plane.refresh(&self.inventory, &stale), Timestamp::now());
        }
        for (proxy, demand) in self.lookups.finish(lookup) {
            self.watch(&proxy, &[demand]);
        }
    }

    /// Whether the request now waits for a lookup.
    pub(super) fn defer(&mut self, proxy: &Arc<Proxy>, demand: &Demand) -> bool {
        let (Some(address), Some(caller)) = (self.plane.address_of(&demand.name), proxy.workload()) else {
            return false;
        };
        let addresses = self.addresses();
        if addresses.is_vacant(address) && proxy.refusal().is_none() {
            self.inventory.addresses.note_if_vacant(&caller.namespace, address);
            return false;
        }
        let lookup = match addresses.owner(address, |_| false) {
            // It may have made its namespace up, to get more turns.
            _ if proxy.refusal().is_some() => None,
            // Most of those were Pods that are long gone. It asks again for one that it still calls.
            Owner::Nobody if demand.origin == Origin::EarlierRequest && addresses.claims(address).next().is_none() => {
                None
            }
            Owner::Nobody => Some(Lookup { namespace: caller.namespace.clone(), address }),
            Owner::Workloads(_) => None,
            Owner::Service(Service { name, .. }) => {
                let doubtful = addresses.slices.addresses_of(name).find(|it| self.is_doubtful_endpoint(*it));
                doubtful.map(|address| Lookup { namespace: name.namespace.clone(), address })
            }
        };
        lookup.is_some_and(|lookup| self.lookups.defer(lookup, proxy, demand))
    }

    /// Those of `addresses` that an EndpointSlice lists.
    pub(super) fn look_up_endpoints(&mut self, addresses: BTreeSet<IpAddr>) {
        for address in addresses {
            if self.inventory.cluster_ranges.is_some() && self.is_doubtful_endpoint(address) {
                for service in self.inventory.addresses.slices.services_listing(address) {
                    self.lookups.ask(Lookup { namespace: service.namespace.clone(), address });
                }
            }
        }
    }

    fn is_doubtful_endpoint(&self, address: IpAddr) -> bool {
        self.inventory.is_in_cluster(address) && self.addresses().is_in_doubt(address)
    }
}
