//! Finds the addresses of the cluster's Pods and Services. Sidecars send plaintext to all others.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use ipnet::IpNet;
use jiff::Timestamp;
use kube::{
    Api, Client, ResourceExt,
    core::{ApiResource, GroupVersionKind, NotUsed},
    runtime::{
        WatchStreamExt,
        watcher::{self, Event, watcher},
    },
};
use rbacd_policy::{Change, Object, Workload, WorkloadKind};
use serde::Deserialize;
use tokio::{sync::watch, time::timeout};

use crate::Control;

/// Sidecars wait this long at most for the first lists.
const PATIENCE: Duration = Duration::from_secs(10);
const LOGGED_RANGES: usize = 20;

/// The declared ranges, and blocks around the addresses in use that lie outside them.
pub(crate) struct Ranges {
    /// Sorted and disjoint.
    declared: Vec<IpNet>,
    guessed: BTreeSet<IpNet>,
}

impl Ranges {
    /// Returns all ranges if `changes` made them grow.
    pub fn cover_changes(&mut self, changes: &[Change]) -> Option<Vec<IpNet>> {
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
            tracing::warn!(
                count,
                "the cluster's ranges are {shown:?}, in part guessed from addresses in use; {remedy}"
            );
        }
        all
    }
}

/// Tenants write a WorkloadEntry's address themselves, and must not be able to claim one outside the cluster.
fn meshed_addresses(workload: &Workload) -> &[IpAddr] {
    if workload.kind == WorkloadKind::Pod && workload.has_sidecar { &workload.addresses } else { &[] }
}

/// Keeps the cluster's ranges set until the control plane stops.
pub async fn discover_ranges(control: Arc<Control>, client: Client) {
    let ((to_pods, mut pods), (to_services, mut services)) = (watch::channel(None), watch::channel(None));
    let apply = async {
        let both = async {
            for ranges in [&mut pods, &mut services] {
                let _ = ranges.wait_for(Option::is_some).await;
            }
        };
        let _ = timeout(PATIENCE, both).await;
        loop {
            let declared = [&mut pods, &mut services].map(|ranges| ranges.borrow_and_update().clone());
            declare(&control, &declared.into_iter().flatten().flatten().collect());
            tokio::select! {
                _ = pods.changed() => {}
                _ = services.changed() => {}
            }
        }
    };
    let nodes = follow(&client, GroupVersionKind::gvk("", "v1", "Node"), &to_pods);
    let cidrs = follow(&client, GroupVersionKind::gvk("networking.k8s.io", "v1", "ServiceCIDR"), &to_services);
    control.stop.run_until_cancelled(futures::future::join3(nodes, cidrs, apply)).await;
}

fn declare(control: &Control, declared: &Vec<IpNet>) {
    let mut ranges = Ranges { declared: IpNet::aggregate(declared), guessed: BTreeSet::new() };
    let mut index = control.index.write();
    let catalog = index.catalog();
    catalog.workloads().for_each(|workload| ranges.cover(meshed_addresses(workload)));
    let services = catalog.namespaces().flat_map(|namespace| catalog.services_in(namespace));
    services.for_each(|service| ranges.cover(&service.cluster_ips));
    let mut current = control.ranges.lock();
    if current.as_ref().is_none_or(|old| old.all() != ranges.all()) {
        index.set_cluster_ranges(&ranges.announce(), Timestamp::now());
    }
    *current = Some(ranges);
}

/// Of a Node or a ServiceCIDR.
#[derive(Clone, Debug, Deserialize)]
struct Spec {
    #[serde(default, alias = "podCIDRs")]
    cidrs: Vec<String>,
}

async fn follow(client: &Client, kind: GroupVersionKind, found: &watch::Sender<Option<Vec<IpNet>>>) {
    type Holder = kube::core::Object<Spec, NotUsed>;
    let entry = |holder: Holder| -> (String, Vec<IpNet>) {
        (holder.name_any(), holder.spec.cidrs.iter().filter_map(|cidr| cidr.parse().ok()).collect())
    };
    let api = Api::<Holder>::all_with(client.clone(), &ApiResource::from_gvk(&kind));
    let mut events = pin!(watcher(api, watcher::Config::default()).default_backoff());
    let (mut known, mut relisted, mut has_warned) = (BTreeMap::new(), BTreeMap::new(), false);
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => {
                relisted.clear();
                continue;
            }
            Ok(Event::InitApply(holder)) => {
                relisted.extend([entry(holder)]);
                continue;
            }
            Ok(Event::InitDone) => known = std::mem::take(&mut relisted),
            Ok(Event::Apply(holder)) => {
                let (name, ranges) = entry(holder);
                if known.insert(name, ranges.clone()) == Some(ranges) {
                    continue;
                }
            }
            Ok(Event::Delete(holder)) => _ = known.remove(&holder.name_any()),
            Err(watcher::Error::InitialListFailed(kube::Error::Api(status))) if matches!(status.code, 403 | 404) => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!(cause = status.message, "cannot read the address ranges of each {}", kind.kind);
                }
            }
            Err(_) => continue,
        }
        let ranges = Some(known.values().flatten().copied().collect());
        found.send_if_modified(|current| std::mem::replace(current, ranges) != *current);
    }
}
