//! Proxies that no Pod's injection tells of. Each replica lists its own in its Lease, so that they outlive it.

use std::{
    collections::{BTreeSet, HashSet},
    net::SocketAddr,
};

use rbacd_index::Proxy;
use rbacd_kube::{Departed, StandaloneProxies, fingerprint};
use rbacd_policy::{Catalog, Name};
use rbacd_status::{ProxyState, ProxyStatus, SIDECAR};

use crate::{Fleet, Replicas};

/// Keeps a Lease under 64 KiB.
const MAX_LISTED: usize = 1_000;
const MARK_LENGTH: usize = 12;

impl Fleet {
    /// For this replica's Lease. It waits for no proxy's lock, so nothing delays a renewal.
    pub fn standalone_proxies(&self) -> StandaloneProxies {
        let (catalog, proxies) = (self.index.catalog(), self.index.read().proxies(None));
        let entry = |proxy: &Proxy| {
            let description = proxy.description().filter(|it| it.kind() != SIDECAR && serves_own_workload(proxy))?;
            let uid = &catalog.workload(description.workload())?.uid;
            Some((uid.clone(), mark(uid, proxy.id(), proxy.address())))
        };
        let mut listed = StandaloneProxies::new();
        for (uid, mark) in proxies.iter().filter_map(|proxy| entry(proxy)).take(MAX_LISTED) {
            listed.entry(uid).or_default().insert(mark);
        }
        listed
    }

    /// The catalog, told of this replica's streams and of those in the others' Leases. No replica is asked.
    pub(crate) fn catalog_with_listed_streams(&self) -> Catalog {
        let (catalog, proxies) = (self.index.catalog(), self.index.read().proxies(None));
        let own =
            proxies.iter().filter(|proxy| serves_own_workload(proxy)).filter_map(|proxy| proxy.workload().cloned());
        let uids = self.replicas.serving().into_iter().flat_map(|member| member.standalone.into_keys()).collect();
        let others = workloads_with(&catalog, &uids);
        catalog.with_streams(own.chain(others))
    }
}

impl Replicas {
    /// The workloads of which a departed replica had a standalone proxy.
    pub fn orphaned_workloads(&self, catalog: &Catalog) -> BTreeSet<Name> {
        let uids = self.departed.borrow().iter().flat_map(|it| it.member.standalone.keys().cloned()).collect();
        workloads_with(catalog, &uids)
    }

    /// Adds each proxy of `workloads` that a departed replica had and no other has, as disconnected. `proxies` are
    /// sorted by workload, and stay so.
    pub fn add_orphans<'a>(
        &self,
        catalog: &Catalog,
        workloads: impl IntoIterator<Item = &'a Name>,
        proxies: &mut Vec<ProxyStatus>,
    ) {
        let (departed, mut orphans) = (self.departed.borrow().clone(), Vec::new());
        for workload in workloads.into_iter().filter_map(|name| catalog.workload(name)) {
            let first = proxies.partition_point(|proxy| proxy.workload.as_ref() < Some(&workload.name));
            let own = proxies[first..].iter().take_while(|proxy| proxy.workload.as_ref() == Some(&workload.name));
            let mut found: HashSet<String> = own.map(|proxy| mark(&workload.uid, &proxy.id, proxy.address)).collect();
            for replica in &departed {
                let marks = replica.member.standalone.get(&workload.uid).into_iter().flatten();
                let lost = marks.filter(|mark| found.insert((*mark).clone()));
                orphans.extend(lost.map(|_| orphan(&workload.name, replica)));
            }
        }
        if !orphans.is_empty() {
            proxies.append(&mut orphans);
            proxies.sort_by(|a, b| a.workload.cmp(&b.workload));
        }
    }
}

fn serves_own_workload(proxy: &Proxy) -> bool {
    proxy.target().is_some() && proxy.node().is_none()
}

/// The same on any replica. Without the uid nobody can test a guess of the id.
fn mark(uid: &str, id: &str, address: Option<SocketAddr>) -> String {
    let host = address.map(|address| address.ip().to_canonical().to_string()).unwrap_or_default();
    fingerprint(&format!("{uid} {host} {id}"))[..MARK_LENGTH].to_owned()
}

fn workloads_with(catalog: &Catalog, uids: &HashSet<String>) -> BTreeSet<Name> {
    if uids.is_empty() {
        return BTreeSet::new();
    }
    catalog.workloads().filter(|it| uids.contains(&it.uid)).map(|workload| workload.name.clone()).collect()
}

fn orphan(workload: &Name, Departed { member, noticed }: &Departed) -> ProxyStatus {
    ProxyStatus {
        owner: None,
        id: workload.to_string(),
        workload: Some(workload.clone()),
        state: ProxyState::Disconnected,
        message: Some(format!("replica {} has gone, and this proxy of it has reached no other", member.name)),
        kind: None,
        address: None,
        envoy_version: None,
        agent_version: None,
        protocol: String::new(),
        connected_since: *noticed,
        disconnected_at: Some(*noticed),
        assigned: true,
        current: false,
        policies: None,
        pending_policies: BTreeSet::new(),
        draining: BTreeSet::new(),
        drain_time_seconds: None,
        streams_checked_by: None,
        types: Default::default(),
    }
}
