//! The proxies of several replicas as one list.

use jiff::SignedDuration;
use rbacd_policy::{Catalog, WorkloadKind};

use crate::ProxyStatus;

/// A replica can take this long to notice that a stream is dead, and clocks differ.
const NOTICE: SignedDuration = SignedDuration::from_secs(60);

/// Sorted by workload. A proxy that has moved is listed where it is now.
pub fn merge(own: Vec<ProxyStatus>, others: impl IntoIterator<Item = Vec<ProxyStatus>>) -> Vec<ProxyStatus> {
    let lists = [own].into_iter().chain(others).enumerate();
    let mut all: Vec<_> = lists.flat_map(|(replica, list)| list.into_iter().map(move |one| (replica, one))).collect();
    all.sort_by(|(_, a), (_, b)| (&a.workload, &a.id, a.connected_since).cmp(&(&b.workload, &b.id, b.connected_since)));
    let namesakes = all.chunk_by(|(_, a), (_, b)| (&a.workload, &a.id) == (&b.workload, &b.id));
    let moved = namesakes.flat_map(|group| {
        group.iter().map(|(here, old)| group.iter().any(|(there, new)| here != there && new.succeeds(old)))
    });
    let moved: Vec<bool> = moved.collect();
    all.into_iter().zip(moved).filter(|(_, moved)| !moved).map(|((_, proxy), _)| proxy).collect()
}

impl ProxyStatus {
    /// It is the sidecar of a Pod that has finished or is being deleted, so nothing is left for it to guard.
    pub fn ended_with_its_pod(&self, catalog: &Catalog) -> bool {
        let workload = self.disconnected_at.and(self.workload.as_ref()).and_then(|name| catalog.workload(name));
        workload.is_some_and(|pod| pod.kind == WorkloadKind::Pod && pod.has_our_sidecar && !pod.running)
    }

    /// Several Envoys may share an id, so one that was connected all along succeeds nobody.
    fn succeeds(&self, old: &Self) -> bool {
        let Some(left) = old.disconnected_at else { return false };
        let host = |proxy: &Self| proxy.address.map(|address| address.ip().to_canonical());
        host(self) == host(old)
            && self.connected_since > old.connected_since
            && left.duration_since(self.connected_since) < NOTICE
    }
}
