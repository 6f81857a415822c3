//! What proxies should hold, compiled on first use and shared by all that need the same.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use rbacd_index::Target;
use rbacd_policy::{Excess, Keys, MAX_COMPILED_BYTES, MtlsMode, Name, Profile, ServedProfiles};
use rbacd_status::PolicyRevision;
use rbacd_xds::Resource;

use super::chain::{Chain, Chains};
use crate::{
    Epochs, FilterName, Layout, Ports, Role,
    cache::{Interner, Memo, WeakSet},
    outbound::authorizer_cluster,
};

/// Compiling this much takes some milliseconds.
const HEAVY_BYTES: usize = 1 << 20;
const MAX_CHAINS: usize = 6_000;

#[derive(Default)]
pub(crate) struct Targets {
    /// By the addresses of its two parts, which no others can get while it lives.
    targets: Interner<[usize; 2], EnvoyTarget>,
    plans: WeakSet<Plan>,
    layouts: Interner<Layout, CompiledLayout>,
    chains: Arc<Chains>,
}

impl Targets {
    pub fn get(&mut self, profiles: ServedProfiles, layout: Layout) -> Arc<EnvoyTarget> {
        let plan = self.plans.get(profiles, |plan| &plan.profiles, |profiles| Plan::new(profiles, self.chains.clone()));
        let layout = self.layouts.get(layout, CompiledLayout::new);
        self.targets.get([Arc::as_ptr(&plan).addr(), Arc::as_ptr(&layout).addr()], |_| EnvoyTarget { plan, layout })
    }
}

pub(crate) struct EnvoyTarget {
    pub plan: Arc<Plan>,
    pub layout: Arc<CompiledLayout>,
}

impl Target for EnvoyTarget {
    fn policies(&self) -> &Arc<[PolicyRevision]> {
        &self.plan.policies
    }

    fn excess(&self) -> Option<&Excess> {
        self.plan.excess.as_deref()
    }

    fn kept_from_guests(&self) -> Option<&BTreeSet<Name>> {
        Some(&self.plan.profiles.kept_from_guests)
    }

    fn caveat(&self) -> Option<String> {
        let (profiles, layout) = (&self.plan.profiles, &self.layout.spec);
        if layout.is_waypoint() && profiles.own.hop != rbacd_policy::Hop::Waypoint {
            return Some(
                "its workload is no Pod of a waypoint that this rbacd serves, so it refuses everyone".to_owned(),
            );
        }
        if let Some(first) = &profiles.crowded_out {
            return Some(format!("it has too much behind it, so calls to {first} and perhaps others fail"));
        }
        if let Some(first) = profiles.kept_from_guests.first() {
            return Some(format!("a namespace that uses it is past a limit, so it lacks {first} and perhaps others"));
        }
        if let Some((kind, meta)) = profiles.all().flat_map(Profile::resources).find(|(_, meta)| !meta.is_valid()) {
            return Some(format!("{kind} {} is invalid and fails closed", meta.name));
        }
        if let Some(reason) = profiles.all().find_map(|profile| profile.authorizer.as_ref()?.as_ref().err()) {
            return Some(format!("its CUSTOM rules deny because {reason}"));
        }
        let (Role::Standalone { listen, .. }, None) = (&layout.role, &layout.cert_dir) else { return None };
        let mut ports = listen.iter().map(|exposure| exposure.workload_port);
        let strict = ports.find(|port| profiles.own.mtls_mode(Some(*port)) == MtlsMode::Strict)?;
        Some(format!("port {strict} is STRICT, so without --cert-dir it refuses everyone"))
    }

    fn is_heavy(&self) -> bool {
        self.plan.chain_bytes.saturating_mul(self.layout.chains.max(1)) > HEAVY_BYTES
    }
}

/// The filters of one set of policies, or at a waypoint of one for each destination.
pub(crate) struct Plan {
    profiles: ServedProfiles,
    excess: Option<Box<Excess>>,
    policies: Arc<[PolicyRevision]>,
    pub authorizer_clusters: Vec<Resource>,
    /// How many chains one proxy may have compiled: those of its workload, and as many again that are draining.
    pub most_chains: usize,
    chain_bytes: usize,
    all_chains: Arc<Chains>,
    chains: Memo<Ports, Arc<Chain>>,
    later_epochs: Memo<FilterName, Resource>,
    /// By the address of the old chain, which no other can get while the `Weak` lives.
    widens: Memo<usize, (bool, Weak<Chain>)>,
}

impl Plan {
    fn new(profiles: ServedProfiles, all_chains: Arc<Chains>) -> Self {
        let authorizers = profiles.all().flat_map(|profile| profile.authorizer.iter().flatten());
        let authorizers = BTreeMap::from_iter(authorizers.map(authorizer_cluster).map(|it| (it.name.clone(), it)));
        let resources = profiles.all().flat_map(Profile::resources).map(|(kind, meta)| PolicyRevision::new(kind, meta));
        let chain_bytes = profiles.all().map(Profile::chain_bytes).max().unwrap_or_default();
        // Each destination of a waypoint is within the limit by itself.
        let fronted_chains: usize = profiles.fronted.values().map(|profile| profile.ports.len() + 1).sum();
        let most_chains = (2 * MAX_COMPILED_BYTES / chain_bytes.max(1) + 2 * fronted_chains).min(MAX_CHAINS);
        Self {
            policies: match profiles.fronted.is_empty() {
                true => resources.collect(),
                false => BTreeSet::from_iter(resources).into_iter().collect(),
            },
            authorizer_clusters: authorizers.into_values().collect(),
            excess: profiles.excess().map(Box::new),
            profiles,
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
        self.profiles.all().flat_map(|profile| &profile.token_rules).any(|token| token.keys == Keys::Pending)
    }

    pub fn http(&self, ports: &Ports, epoch: u32) -> Resource {
        if epoch == 0 {
            return self.chain(ports).http();
        }
        let name = FilterName::Http { ports: ports.clone(), epoch };
        self.later_epochs.get(&name, || self.chain(ports).http_named(name.clone()))
    }

    pub fn tcp(&self, ports: &Ports, epoch: u32) -> [Resource; 5] {
        self.chain(ports).tcp_resources(epoch)
    }

    /// `old` is a chain for the same `ports`.
    pub fn only_widens(&self, ports: &Ports, old: &Arc<Chain>) -> bool {
        let compare = || (self.chain(ports).only_widens_tcp(old), Arc::downgrade(old));
        self.widens.get(&Arc::as_ptr(old).addr(), compare).0
    }

    pub fn chain(&self, ports: &Ports) -> Arc<Chain> {
        self.chains.get(ports, || match self.profiles.of(ports.fronted()) {
            Some(profile) => self.all_chains.get(profile, ports),
            // It has left the waypoint, and its chain is draining.
            None => self.all_chains.get(&self.profiles.own.clone().denying_all(), ports),
        })
    }
}

/// The listeners, clusters and secrets of one layout.
pub(crate) struct CompiledLayout {
    pub spec: Layout,
    pub chains: usize,
    pub clusters: Vec<Resource>,
    pub secrets: Vec<Resource>,
    listeners: Mutex<Interner<Epochs, Vec<Resource>>>,
}

impl CompiledLayout {
    fn new(spec: Layout) -> Self {
        let chains = spec.http_ports().count().max(spec.tcp_ports().count());
        Self { chains, clusters: spec.clusters(), secrets: spec.secrets(), spec, listeners: Mutex::default() }
    }

    pub fn listeners(&self, epochs: Epochs) -> Arc<Vec<Resource>> {
        self.listeners.lock().get(epochs, |epochs| self.spec.listeners(&epochs))
    }
}
