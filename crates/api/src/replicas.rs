//! What replicas ask of each other. Each answers for itself alone, and hides nothing.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use rbacd_index::RefusedStream;
use rbacd_policy::Name;
use rbacd_status::{PolicyRevision, ProxyStatus};
use serde::{Deserialize, Serialize};

/// Names the replica that a request is for.
pub const ADDRESSEE_HEADER: &str = "x-rbacd-replica";
/// The asking replica's secret. Its Lease holds the fingerprint.
pub const KEY_HEADER: &str = "x-rbacd-replica-key";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OwnProxiesQuestion {
    /// The namespaces in which to catch up with the source first. None listed means all.
    pub catch_up: Option<Vec<String>>,
    pub namespace: Option<String>,
    /// Only the namespaces that sort after the first of these, and not after the second.
    pub between: (Option<String>, Option<String>),
    /// Otherwise only a proxy with a message has its `types`, which are most of a status.
    pub with_types: bool,
    /// The leader's: waits for a change after this page of the journal, and asks for only what changed.
    pub since_page: Option<u64>,
}

impl OwnProxiesQuestion {
    pub fn covers(&self, namespace: &str) -> bool {
        let (after, last) = &self.between;
        self.namespace.as_deref().is_none_or(|asked| asked == namespace)
            && after.as_deref().is_none_or(|after| namespace > after)
            && last.as_deref().is_none_or(|last| namespace <= last)
    }
}

/// Each set of policies is written once.
#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OwnProxies {
    sets: Vec<Arc<[PolicyRevision]>>,
    proxies: Vec<(ProxyStatus, Option<usize>)>,
    /// The workloads that it is about. `None` is all.
    pub workloads: Option<Vec<Name>>,
    pub next_page: u64,
}

impl OwnProxies {
    pub fn pack(proxies: Vec<ProxyStatus>) -> Self {
        let (mut packed, mut places) = (Self::default(), HashMap::new());
        for mut proxy in proxies {
            let place = proxy.policies.take().map(|set| {
                *places.entry(set.as_ptr()).or_insert_with(|| {
                    packed.sets.push(set);
                    packed.sets.len() - 1
                })
            });
            packed.proxies.push((proxy, place));
        }
        packed
    }

    pub fn unpack(self) -> Vec<ProxyStatus> {
        let set = |place: Option<usize>| self.sets.get(place?).cloned();
        self.proxies.into_iter().map(|(proxy, place)| ProxyStatus { policies: set(place), ..proxy }).collect()
    }
}

/// Whether a replica's sidecars have address ranges that cover some addresses.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum OwnRanges {
    /// Its own do not yet.
    Uncovered,
    /// This Pod's sidecar has yet to acknowledge them.
    Awaited(Name),
    /// These running Pods have no sidecar that is connected to it.
    HeldByAllBut(BTreeSet<Name>),
}

/// The proxy that sent a report.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sender {
    pub workload: Name,
    pub id: String,
    pub host: Option<IpAddr>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Refusals {
    pub sender: Sender,
    pub streams: Vec<RefusedStream>,
}
