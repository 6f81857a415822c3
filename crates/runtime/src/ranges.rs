//! Finds the addresses of the cluster's Pods and Services. Sidecars send plaintext to all others, without asking.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter::successors,
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;
use jiff::Timestamp;
use parking_lot::Mutex;
use rbacd_index::{SharedIndex, block_of};
use rbacd_kube::{Cluster, follow_ranges};
use rbacd_policy::{Change, Object, Workload, WorkloadKind};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::{
    arrivals::{Arrivals, PATIENCE},
    spawn,
};

const LOGGED_RANGES: usize = 20;
/// No cluster without ServiceCIDRs has a larger IPv4 range for its Services.
const LARGEST_SERVICE_PREFIX: u8 = 12;

/// Stands before the index, so that no sidecar is served a new address with ranges that lack it.
pub struct Ranges {
    index: Arc<SharedIndex>,
    are_stated: bool,
    /// `None` with files, which do not say when a Pod starts.
    pub arrivals: Option<Arc<Arrivals>>,
    /// Lock it before the arrivals and the index.
    discovered: Mutex<Option<Discovered>>,
}

impl Ranges {
    pub fn start(
        index: &Arc<SharedIndex>,
        cluster: Option<&Cluster>,
        stated: &[IpNet],
        stop: &CancellationToken,
    ) -> Arc<Self> {
        let (are_stated, arrivals) = (!stated.is_empty(), cluster.map(|_| Arc::default()));
        let ranges = Arc::new(Self { index: index.clone(), are_stated, arrivals, discovered: Mutex::default() });
        match (cluster.filter(|_| !are_stated), ranges.clone()) {
            (Some(cluster), ranges) => {
                index.write().expect_discovered_ranges();
                spawn(stop, follow_ranges(cluster.clone(), move |declared| ranges.declare(declared)))
            }
            (None, ranges) => ranges.set(stated),
        }
        ranges
    }

    pub fn apply(&self, changes: Vec<Change>) {
        let mut discovered = self.discovered.lock();
        discovered.as_mut().and_then(|ranges| ranges.cover_changes(&changes)).inspect(|grown| self.set(grown));
        let is_settled = |address| self.are_stated || discovered.as_ref().is_some_and(|it| it.is_settled(address));
        match &self.arrivals {
            Some(arrivals) => arrivals.apply(&self.index, changes, is_settled),
            None => self.index.apply(changes),
        }
    }

    fn declare(&self, declared: Vec<IpNet>) {
        let (mut current, catalog) = (self.discovered.lock(), self.index.catalog());
        let since = |range| current.as_ref().and_then(|old| old.declared.get(&range).copied());
        let declared = declared.iter().map(|range| (range.trunc(), since(range.trunc()).unwrap_or_else(Instant::now)));
        let mut ranges = Discovered { declared: declared.collect(), ..Discovered::default() };
        catalog.workloads().for_each(|workload| _ = ranges.cover_pod(workload));
        let services = catalog.namespaces().flat_map(|namespace| catalog.services_in(namespace));
        services.for_each(|service| _ = ranges.cover_service(&service.cluster_ips));
        if current.as_ref().is_none_or(|old| old.all() != ranges.all()) {
            self.set(&ranges.announce());
        }
        *current = Some(ranges);
    }

    fn set(&self, ranges: &[IpNet]) {
        self.index.write().set_cluster_ranges(ranges, Timestamp::now());
    }
}

/// The declared ranges, and those around the addresses in use that lie outside them.
#[derive(Default)]
struct Discovered {
    /// Each with the time when it was first seen.
    declared: BTreeMap<IpNet, Instant>,
    of_pods: BTreeSet<IpNet>,
    /// By the largest range that each could be.
    of_services: BTreeMap<IpNet, IpNet>,
}

impl Discovered {
    /// Returns all ranges if `changes` made them grow.
    fn cover_changes(&mut self, changes: &[Change]) -> Option<Vec<IpNet>> {
        let mut has_grown = false;
        for change in changes {
            has_grown |= match change {
                Change::Put(Object::Workload(workload)) => self.cover_pod(workload),
                Change::Put(Object::Service(service)) => self.cover_service(&service.cluster_ips),
                _ => false,
            };
        }
        has_grown.then(|| self.announce())
    }

    /// A whole block, so that few new Pods change every sidecar's listener. A small one, because calls to the other
    /// hosts in it then depend on rbacd.
    fn cover_pod(&mut self, workload: &Workload) -> bool {
        let before = self.of_pods.len();
        // Tenants write a WorkloadEntry's address themselves, and must not be able to claim one outside the cluster.
        if workload.kind == WorkloadKind::Pod && workload.speaks_mtls {
            for block in workload.addresses.iter().copied().map(block_of) {
                if self.declared_since(block).is_none() {
                    self.of_pods.insert(block);
                }
            }
        }
        self.of_pods.len() > before
    }

    /// ClusterIPs are drawn at random from one range that holds no host. So the smallest range around all of them is
    /// within it, and after a few Services is all of it.
    fn cover_service(&mut self, addresses: &[IpAddr]) -> bool {
        let mut has_grown = false;
        for &address in addresses {
            if self.declared_since(address.into()).is_some() {
                continue;
            }
            let block = block_of(address);
            let largest = if address.is_ipv4() { IpNet::new_assert(address, LARGEST_SERVICE_PREFIX) } else { block };
            let before = self.of_services.get(&largest.trunc()).copied();
            let range = successors(before, IpNet::supernet).find(|range| range.contains(&address)).unwrap_or(block);
            self.of_services.insert(largest.trunc(), range);
            has_grown |= before != Some(range);
        }
        has_grown
    }

    /// Whether it has been declared for as long as a Pod would wait.
    fn is_settled(&self, address: IpAddr) -> bool {
        self.declared_since(address.into()).is_some_and(|since| since.elapsed() >= PATIENCE)
    }

    fn declared_since(&self, range: IpNet) -> Option<Instant> {
        successors(Some(range), IpNet::supernet).filter_map(|range| self.declared.get(&range).copied()).min()
    }

    fn all(&self) -> Vec<IpNet> {
        IpNet::aggregate(&self.declared.keys().chain(&self.of_pods).chain(self.of_services.values()).copied().collect())
    }

    fn announce(&self) -> Vec<IpNet> {
        let all = self.all();
        tracing::info!(count = all.len(), "the cluster's ranges are {:?}", &all[..all.len().min(LOGGED_RANGES)]);
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn services_in_use_give_the_smallest_range_around_them() {
        let mut ranges = Discovered::default();
        for (address, has_grown, expected) in [
            ("10.100.0.1", true, "[10.100.0.0/24]"),
            ("10.100.200.7", true, "[10.100.0.0/16]"),
            ("10.100.77.3", false, "[10.100.0.0/16]"),
            ("172.20.1.1", true, "[10.100.0.0/16, 172.20.1.0/24]"),
        ] {
            assert_eq!(ranges.cover_service(&[address.parse().unwrap()]), has_grown);
            assert_eq!(format!("{:?}", ranges.all()), expected);
        }
    }
}
