//! What proxies should hold, compiled on first use and shared by all that need the same.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use rbacd_compile::{Encoded, Epochs, Layout, Ports, TcpChain};
use rbacd_policy::{Keys, Profile};
use rbacd_xds::Resource;

use crate::PolicyRevision;

#[derive(Clone)]
pub(crate) struct Target {
    pub plan: Arc<Plan>,
    pub frame: Arc<Frame>,
}

impl PartialEq for Target {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.plan, &other.plan) && Arc::ptr_eq(&self.frame, &other.frame)
    }
}

pub(crate) fn resource(encoded: Encoded) -> Resource {
    Resource::new(&encoded.name, encoded.body)
}

/// The filters of one set of policies.
pub(crate) struct Plan {
    pub profile: Profile,
    pub policies: Arc<[PolicyRevision]>,
    pub authorizer_cluster: Option<Resource>,
    http: Memo<Ports, Resource>,
    tcp_chains: Memo<Ports, Arc<TcpChain>>,
    tcp: Memo<(Ports, u32), [Resource; 4]>,
}

impl Plan {
    pub fn new(profile: Profile) -> Self {
        let authorizer = profile.authorizer.iter().flatten().next();
        Self {
            policies: profile.resources().map(|(kind, meta)| PolicyRevision::new(kind, meta)).collect(),
            authorizer_cluster: authorizer.map(rbacd_compile::authorizer_cluster).map(resource),
            profile,
            http: Memo::default(),
            tcp_chains: Memo::default(),
            tcp: Memo::default(),
        }
    }

    /// Served now, its HTTP filters would refuse good tokens.
    pub fn awaits_keys(&self) -> bool {
        self.profile.token_rules.iter().any(|token| token.keys == Keys::Pending)
    }

    pub fn http(&self, ports: &Ports) -> Resource {
        self.http.get(ports, || resource(rbacd_compile::http_resource(&self.profile, ports)))
    }

    pub fn tcp_chain(&self, ports: &Ports) -> Arc<TcpChain> {
        self.tcp_chains.get(ports, || Arc::new(TcpChain::new(&self.profile, ports)))
    }

    pub fn tcp(&self, ports: &Ports, epoch: u32) -> [Resource; 4] {
        self.tcp.get(&(ports.clone(), epoch), || self.tcp_chain(ports).resources(epoch).map(resource))
    }
}

/// The listeners, clusters and secrets of one layout.
pub(crate) struct Frame {
    pub layout: Layout,
    pub clusters: Vec<Resource>,
    pub secrets: Vec<Resource>,
    listeners: Mutex<Interner<Epochs, Vec<Resource>>>,
}

impl Frame {
    pub fn new(layout: Layout) -> Self {
        let all = |encoded: Vec<Encoded>| encoded.into_iter().map(resource).collect();
        Self { clusters: all(layout.clusters()), secrets: all(layout.secrets()), layout, listeners: Mutex::default() }
    }

    pub fn listeners(&self, epochs: Epochs) -> Arc<Vec<Resource>> {
        self.listeners.lock().get(epochs, |epochs| self.layout.listeners(&epochs).into_iter().map(resource).collect())
    }
}

struct Memo<K, V>(Mutex<HashMap<K, V>>);

impl<K, V> Default for Memo<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Clone + Eq + Hash, V: Clone> Memo<K, V> {
    fn get(&self, key: &K, make: impl FnOnce() -> V) -> V {
        self.0.lock().entry(key.clone()).or_insert_with(make).clone()
    }
}

/// Hands out one value for equal keys, for as long as anyone holds it.
pub(crate) struct Interner<K, V> {
    values: HashMap<K, Weak<V>>,
    sweep_at: usize,
}

impl<K, V> Default for Interner<K, V> {
    fn default() -> Self {
        Self { values: HashMap::new(), sweep_at: 0 }
    }
}

impl<K: Clone + Eq + Hash, V> Interner<K, V> {
    pub fn get(&mut self, key: K, make: impl FnOnce(K) -> V) -> Arc<V> {
        if let Some(value) = self.values.get(&key).and_then(Weak::upgrade) {
            return value;
        }
        if self.values.len() >= self.sweep_at {
            self.values.retain(|_, value| value.strong_count() > 0);
            self.sweep_at = 2 * self.values.len() + 8;
        }
        let value = Arc::new(make(key.clone()));
        self.values.insert(key, Arc::downgrade(&value));
        value
    }
}
