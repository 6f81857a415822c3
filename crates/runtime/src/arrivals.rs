//! Holds a starting Pod's sidecar back until every other sidecar would ask before calling it. Without listeners the
//! Pod refuses all connections, so nothing can reach it in plaintext meanwhile.

use std::{collections::HashMap, net::IpAddr, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use rbacd_index::{Index, SharedIndex, block_of};
use rbacd_policy::{Change, Key, Kind, Name, Object, Workload, WorkloadKind};
use rbacd_server::Fleet;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

/// How long a sidecar that does not answer can hold a Pod up.
pub const PATIENCE: Duration = Duration::from_secs(20);
const LEAST_PAUSE: Duration = Duration::from_millis(100);
const POD: Kind = Kind::Workload(WorkloadKind::Pod);

#[derive(Default)]
pub struct Arrivals {
    /// Lock it before the index.
    held: Mutex<HashMap<Name, Arrival>>,
    added: Notify,
}

#[derive(Clone, PartialEq)]
struct Arrival {
    /// Empty until the kubelet reports them.
    addresses: Vec<IpAddr>,
    since: Instant,
}

impl Arrivals {
    /// Applies `changes`. Every sidecar has long had the blocks that `is_settled`.
    pub fn apply(&self, index: &SharedIndex, changes: Vec<Change>, is_settled: impl Fn(IpAddr) -> bool) {
        let (mut held, mut freed) = (self.held.lock(), Vec::new());
        let mut locked = index.write();
        for change in &changes {
            let (name, pod) = match change {
                Change::Put(Object::Workload(pod)) if pod.kind == WorkloadKind::Pod => (&pod.name, Some(&**pod)),
                Change::Remove(Key { kind: POD, name }) => (name, None),
                _ => continue,
            };
            let starting = pod.filter(|pod| !pod.running && !pod.marks.has_finished && locked.serves_sidecar_of(pod));
            let is_same = |old: &Workload, new: &Workload| (&old.uid, &old.addresses) == (&new.uid, &new.addresses);
            let old = locked.catalog().workload(name).filter(|old| old.node.is_some() || !old.addresses.is_empty());
            if old.zip(starting).is_some_and(|(old, new)| is_same(old, new)) {
                continue;
            }
            match starting.filter(|pod| must_wait(&locked, pod, &is_settled)) {
                Some(pod) => {
                    held.insert(name.clone(), Arrival { addresses: pod.addresses.clone(), since: Instant::now() });
                    locked.hold(name.clone());
                    self.added.notify_one();
                }
                None => freed.extend(held.remove(name).map(|_| name.clone())),
            }
        }
        drop(locked);
        index.apply(changes);
        if !freed.is_empty() {
            index.write().release(&freed, Timestamp::now());
        }
    }

    pub async fn run(self: Arc<Self>, fleet: Arc<Fleet>) {
        loop {
            let (mut waiting, started) = (self.held.lock().clone(), Instant::now());
            waiting.retain(|_, arrival| !arrival.addresses.is_empty());
            if waiting.is_empty() {
                self.added.notified().await;
                continue;
            }
            let addresses = waiting.values().flat_map(|arrival| &arrival.addresses).copied().collect();
            if let Err(laggard) = fleet.confirm_ranges(addresses).await {
                waiting.retain(|_, arrival| started.duration_since(arrival.since) >= PATIENCE);
                for pod in waiting.keys() {
                    tracing::warn!(
                        "starting {pod}, although {laggard}; a sidecar without its block calls it in plaintext"
                    );
                }
            }
            self.release(&fleet.index, waiting);
            // In a large fleet, asking takes a fifth of one core at most.
            sleep((4 * started.elapsed()).clamp(LEAST_PAUSE, PATIENCE / 4)).await;
        }
    }

    fn release(&self, index: &SharedIndex, mut done: HashMap<Name, Arrival>) {
        let mut held = self.held.lock();
        done.retain(|name, arrival| held.get(name) == Some(&*arrival));
        held.retain(|name, _| !done.contains_key(name));
        index.write().release(&Vec::from_iter(done.into_keys()), Timestamp::now());
    }
}

/// A block in which one of our sidecars runs has been waited for already.
fn must_wait(index: &Index, pod: &Workload, is_settled: impl Fn(IpAddr) -> bool) -> bool {
    if pod.terminating {
        return false;
    }
    // Until Kubernetes has its address, a lookup would take it for a host outside the mesh.
    if pod.addresses.is_empty() {
        return pod.node.is_some();
    }
    let has_started = |other: &Workload| other.running && index.serves_sidecar_of(other);
    let is_in_use = |address| index.addresses().workloads_within(block_of(address)).any(has_started);
    pod.addresses.iter().any(|address| !is_settled(*address) && !is_in_use(*address))
}
