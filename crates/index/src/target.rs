//! What proxies should hold, compiled on first use and shared by all that need the same.

use std::{
    hash::{Hash, Hasher},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use rbacd_envoy::{Encoded, Epochs, FilterName, Layout, Ports, TcpChain, refusing_resource, renamed_filter};
use rbacd_policy::{Keys, MAX_COMPILED_BYTES, Profile};
use rbacd_xds::Resource;

use crate::{
    PolicyRevision,
    cache::{Interner, Memo},
    chain::{Chain, Chains},
};

/// Compiling this much takes some milliseconds.
const HEAVY_BYTES: usize = 1 << 20;
const MAX_CHAINS: usize = 6_000;

#[derive(Clone)]
pub(crate) struct Target {
    pub plan: Arc<Plan>,
    pub frame: Arc<Frame>,
}

impl Target {
    pub fn is_heavy(&self) -> bool {
        self.plan.chain_bytes.saturating_mul(self.frame.chains.max(1)) > HEAVY_BYTES
    }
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
    /// How many chains one proxy may have compiled: those of its workload, and as many again that are draining.
    pub most_chains: usize,
    chain_bytes: usize,
    all_chains: Arc<Chains>,
    chains: Memo<Ports, Arc<Chain>>,
    later_epochs: Memo<FilterName, Resource>,
    widens: Memo<Address, bool>,
}

impl Plan {
    pub fn new(profile: Profile, all_chains: Arc<Chains>) -> Self {
        let authorizer = profile.authorizer.iter().flatten().next();
        let chain_bytes = profile.chain_bytes();
        let most_chains = (2 * MAX_COMPILED_BYTES / chain_bytes.max(1)).min(MAX_CHAINS);
        Self {
            policies: profile.resources().map(|(kind, meta)| PolicyRevision::new(kind, meta)).collect(),
            authorizer_cluster: authorizer.map(rbacd_envoy::authorizer_cluster).map(resource),
            profile,
            most_chains,
            chain_bytes,
            all_chains,
            chains: Memo::new(2 * most_chains),
            later_epochs: Memo::new(2 * most_chains),
            widens: Memo::new(MAX_CHAINS),
        }
    }

    /// Served now, its HTTP filters would refuse good tokens.
    pub fn awaits_keys(&self) -> bool {
        self.profile.token_rules.iter().any(|token| token.keys == Keys::Pending)
    }

    pub fn http(&self, ports: &Ports, epoch: u32) -> Resource {
        let first = self.chain(ports).http();
        if epoch == 0 {
            return first;
        }
        let name = FilterName::Http { ports: ports.clone(), epoch };
        let renamed = || renamed_filter(&first.body, &name).unwrap_or_else(|_| refusing_resource(&name));
        self.later_epochs.get(&name, || resource(renamed()))
    }

    pub fn tcp_chain(&self, ports: &Ports) -> Arc<TcpChain> {
        self.chain(ports).tcp().clone()
    }

    pub fn tcp(&self, ports: &Ports, epoch: u32) -> [Resource; 5] {
        self.chain(ports).tcp_resources(epoch)
    }

    /// `old` is a chain for the same `ports`.
    pub fn only_widens(&self, ports: &Ports, old: &Arc<TcpChain>) -> bool {
        self.widens.get(&Address(Arc::downgrade(old)), || self.tcp_chain(ports).only_widens(old))
    }

    fn chain(&self, ports: &Ports) -> Arc<Chain> {
        self.chains.get(ports, || self.all_chains.get(&self.profile, ports))
    }
}

/// A chain's identity. While this lives, no other chain can get that address.
#[derive(Clone)]
struct Address(Weak<TcpChain>);

impl PartialEq for Address {
    fn eq(&self, other: &Self) -> bool {
        self.0.ptr_eq(&other.0)
    }
}

impl Eq for Address {}

impl Hash for Address {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_ptr().hash(state);
    }
}

/// The listeners, clusters and secrets of one layout.
pub(crate) struct Frame {
    pub layout: Layout,
    pub chains: usize,
    pub clusters: Vec<Resource>,
    pub secrets: Vec<Resource>,
    listeners: Mutex<Interner<Epochs, Vec<Resource>>>,
}

impl Frame {
    pub fn new(layout: Layout) -> Self {
        let all = |encoded: Vec<Encoded>| encoded.into_iter().map(resource).collect();
        let chains = layout.http_ports().count().max(layout.tcp_ports().count());
        Self {
            chains,
            clusters: all(layout.clusters()),
            secrets: all(layout.secrets()),
            layout,
            listeners: Mutex::default(),
        }
    }

    pub fn listeners(&self, epochs: Epochs) -> Arc<Vec<Resource>> {
        self.listeners.lock().get(epochs, |epochs| self.layout.listeners(&epochs).into_iter().map(resource).collect())
    }
}
