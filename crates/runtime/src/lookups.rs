//! Asks Kubernetes about each address in the cluster's ranges that no known Pod or Service has. The watches may be
//! behind, and only after this is such an address safe to call in plaintext.

use std::{collections::HashMap, sync::Arc, time::Duration};

use rbacd_index::{Lookup, SharedIndex, block_of};
use rbacd_kube::{ClusterWatch, Search};
use rbacd_policy::{Workload, WorkloadKind};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout_at},
};

/// After a lookup its namespace rests this many times as long as it took, and all others once as long.
const REST_FACTOR: u32 = 4;
const LEAST_REST: Duration = Duration::from_millis(50);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Makes one request at a time.
pub async fn run(index: Arc<SharedIndex>, source: Arc<ClusterWatch>, queued: Arc<Notify>) {
    let (mut resting, mut has_warned) = (HashMap::<Arc<str>, Instant>::new(), false);
    loop {
        let started = Instant::now();
        resting.retain(|_, until| *until > started);
        let next = index.write().next_lookup(|namespace| !resting.contains_key(namespace));
        let Some(lookup) = next else {
            match resting.values().min() {
                Some(until) => _ = timeout_at(*until, queued.notified()).await,
                None => queued.notified().await,
            }
            continue;
        };
        match source.catch_up_on(search_for(&index, &lookup)).await {
            Ok(()) => {
                let took = started.elapsed();
                index.write().finish_lookup(&lookup);
                resting.insert(lookup.namespace, Instant::now() + (REST_FACTOR * took).max(LEAST_REST));
                has_warned = false;
                sleep(took.min(RETRY_PAUSE)).await;
            }
            Err(fault) => {
                if !std::mem::replace(&mut has_warned, true) {
                    tracing::warn!("sidecars cannot call {} until its owner is known: {fault}", lookup.address);
                }
                sleep(RETRY_PAUSE).await;
            }
        }
    }
}

fn search_for(index: &SharedIndex, &Lookup { address, .. }: &Lookup) -> Search {
    let index = index.read();
    let is_pod = |workload: &Workload| workload.kind == WorkloadKind::Pod;
    let first_family = index.catalog().workloads().filter(|it| is_pod(it)).find_map(|pod| pod.addresses.first());
    Search {
        address,
        is_second_family: first_family.is_some_and(|first| first.is_ipv4() != address.is_ipv4()),
        may_be_a_service: !index.addresses().workloads_within(block_of(address)).any(is_pod),
    }
}
