//! Finds the addresses of the cluster's Pods and Services. Sidecars send plaintext to all others.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use ipnet::IpNet;
use jiff::Timestamp;
use parking_lot::Mutex;
use rbacd_index::SharedIndex;
use rbacd_kube::{Cluster, follow_ranges};
use rbacd_policy::{Change, Object, Workload, WorkloadKind};
use tokio_util::sync::CancellationToken;

use crate::spawn;

const LOGGED_RANGES: usize = 20;

/// Stands before the index, so that no sidecar is served a new address with ranges that lack it.
pub struct Ranges {
    index: Arc<SharedIndex>,
    /// Lock it before the index.
    discovered: Mutex<Option<Discovered>>,
}

impl Ranges {
    pub fn start(
        index: &Arc<SharedIndex>,
        cluster: Option<&Cluster>,
        stated: &[IpNet],
        stop: &CancellationToken,
    ) -> Arc<Self> {
        let ranges = Arc::new(Self { index: index.clone(), discovered: Mutex::default() });
        match (cluster.filter(|_| stated.is_empty()), ranges.clone()) {
            (Some(cluster), ranges) => {
                spawn(stop, follow_ranges(cluster.clone(), move |declared| ranges.declare(declared)))
            }
            (None, ranges) => ranges.set(stated),
        }
        ranges
    }

    pub fn apply(&self, changes: Vec<Change>) {
        let mut discovered = self.discovered.lock();
        discovered.as_mut().and_then(|ranges| ranges.cover_changes(&changes)).inspect(|grown| self.set(grown));
        self.index.apply(changes);
    }

    fn declare(&self, declared: Vec<IpNet>) {
        let mut ranges = Discovered { declared: IpNet::aggregate(&declared), guessed: BTreeSet::new() };
        let (mut current, catalog) = (self.discovered.lock(), self.index.catalog());
        catalog.workloads().for_each(|workload| ranges.cover(meshed_addresses(workload)));
        let services = catalog.namespaces().flat_map(|namespace| catalog.services_in(namespace));
        services.for_each(|service| ranges.cover(&service.cluster_ips));
        if current.as_ref().is_none_or(|old| old.all() != ranges.all()) {
            self.set(&ranges.announce());
        }
        *current = Some(ranges);
    }

    fn set(&self, ranges: &[IpNet]) {
        self.index.write().set_cluster_ranges(ranges, Timestamp::now());
    }
}

/// The declared ranges, and blocks around the addresses in use that lie outside them.
struct Discovered {
    /// Sorted and disjoint.
    declared: Vec<IpNet>,
    guessed: BTreeSet<IpNet>,
}

impl Discovered {
    /// Returns all ranges if `changes` made them grow.
    fn cover_changes(&mut self, changes: &[Change]) -> Option<Vec<IpNet>> {
        let before = self.guessed.len();
        for change in changes {
            match change {
                Change::Put(Object::Workload(workload)) => self.cover(meshed_addresses(workload)),
                Change::Put(Object::Service(service)) => self.cover(&service.cluster_ips),
                _ => {}
            }
        }
        (self.guessed.len() > before).then(|| self.announce())
    }

    /// A whole block, so that few new Pods change every sidecar's listener. A small one, because an address in it that
    /// is no Pod's or Service's cannot be reached.
    fn cover(&mut self, addresses: &[IpAddr]) {
        for address in addresses {
            let next = self.declared.partition_point(|range| range.broadcast() < *address);
            if self.declared.get(next).is_none_or(|range| !range.contains(address)) {
                self.guessed.insert(IpNet::new_assert(*address, if address.is_ipv4() { 24 } else { 80 }).trunc());
            }
        }
    }

    fn all(&self) -> Vec<IpNet> {
        IpNet::aggregate(&self.declared.iter().chain(&self.guessed).copied().collect())
    }

    fn announce(&self) -> Vec<IpNet> {
        let all = self.all();
        let shown = &all[..all.len().min(LOGGED_RANGES)];
        let count = all.len();
        if self.guessed.is_empty() {
            tracing::info!(count, "the cluster's ranges are {shown:?}");
        } else {
            let remedy = "name the real ones with --cluster-range";
            let doubt = "in part guessed from addresses in use";
            tracing::warn!(count, "the cluster's ranges are {shown:?}, {doubt}; {remedy}");
        }
        all
    }
}

/// Tenants write a WorkloadEntry's address themselves, and must not be able to claim one outside the cluster.
fn meshed_addresses(workload: &Workload) -> &[IpAddr] {
    if workload.kind == WorkloadKind::Pod && workload.speaks_mtls { &workload.addresses } else { &[] }
}
