//! How many proxies enforce each policy, kept current one workload at a time.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use rbacd_policy::{Catalog, Key, Kind, Meta, Name, Profile, Workload};

use crate::{Index, PolicyRevision, Proxy, ProxyState, ProxyStatus};

#[derive(Default)]
pub struct Ledger {
    shares: HashMap<Name, Box<[Share]>>,
    tallies: HashMap<Key, Tally>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally {
    pub enforcing: usize,
    pub lagging: usize,
    /// The workloads of those that lag.
    pub laggards: BTreeMap<Name, ProxyState>,
}

/// What the proxies of one workload add to the tally of one policy.
#[derive(PartialEq)]
struct Share {
    policy: Key,
    enforcing: u32,
    lagging: u32,
    /// Of one that lags.
    state: Option<ProxyState>,
}

impl Ledger {
    pub fn tally(&self, policy: &Key) -> Option<&Tally> {
        self.tallies.get(policy)
    }

    pub fn workloads(&self) -> impl Iterator<Item = &Name> {
        self.shares.keys()
    }

    /// Takes all the proxies that each of these workloads has, and adds the policies whose tallies changed to `changed`.
    pub fn recount(
        &mut self,
        catalog: &Catalog,
        workloads: Vec<(Name, Vec<ProxyStatus>)>,
        changed: &mut BTreeSet<Key>,
    ) {
        let mut previous: Option<(&Workload, Profile)> = None;
        for (name, mut proxies) in workloads {
            proxies.retain(|proxy| proxy.assigned && !proxy.ended_with_its_pod(catalog));
            let expects_proxy = |workload: &Workload| workload.has_our_sidecar && workload.running;
            let new = match catalog.workload(&name).filter(|workload| expects_proxy(workload) || !proxies.is_empty()) {
                Some(workload) => {
                    previous.take_if(|(other, _)| !other.is_selected_like(workload));
                    shares(&previous.get_or_insert_with(|| (workload, catalog.profile(workload))).1, &proxies)
                }
                None => Box::default(),
            };
            let old = self.shares.remove(&name).unwrap_or_default();
            for share in old.iter().filter(|share| !new.contains(share)) {
                self.subtract(&name, share);
                changed.insert(share.policy.clone());
            }
            for share in new.iter().filter(|share| !old.contains(share)) {
                self.add(&name, share);
                changed.insert(share.policy.clone());
            }
            if !new.is_empty() {
                self.shares.insert(name, new);
            }
        }
    }

    fn add(&mut self, workload: &Name, share: &Share) {
        let tally = self.tallies.entry(share.policy.clone()).or_default();
        tally.enforcing += share.enforcing as usize;
        tally.lagging += share.lagging as usize;
        tally.laggards.extend(share.state.map(|state| (workload.clone(), state)));
    }

    fn subtract(&mut self, workload: &Name, share: &Share) {
        let Some(tally) = self.tallies.get_mut(&share.policy) else { return };
        tally.enforcing -= share.enforcing as usize;
        tally.lagging -= share.lagging as usize;
        tally.laggards.remove(workload);
        if tally.enforcing + tally.lagging == 0 {
            self.tallies.remove(&share.policy);
        }
    }
}

fn shares(profile: &Profile, proxies: &[ProxyStatus]) -> Box<[Share]> {
    let is_cut_off = proxies.iter().all(|proxy| proxy.disconnected_at.is_some());
    let of_selecting = |(kind, meta): (Kind, &Meta)| {
        let mut share = Share::new(kind, &meta.name);
        for proxy in proxies {
            if !is_cut_off && proxy.enforces(kind, meta) {
                share.enforcing += 1;
            } else {
                share.count_laggard(proxy.state);
            }
        }
        if proxies.is_empty() {
            share.count_laggard(ProxyState::Disconnected);
        }
        share
    };
    let mut shares: Vec<Share> = profile.resources().map(of_selecting).collect();
    // An edit that takes a policy off a workload is not live while its proxy holds the old revision.
    let selecting = shares.len();
    for proxy in proxies {
        for (kind, name) in proxy.held().iter().filter_map(|held| Some((held.known_kind()?, &held.name))) {
            match shares.iter().position(|share| share.policy.kind == kind && share.policy.name == *name) {
                Some(index) if index < selecting => {}
                Some(index) => shares[index].count_laggard(proxy.state),
                None => shares.push_mut(Share::new(kind, name)).count_laggard(proxy.state),
            }
        }
    }
    shares.into()
}

impl Share {
    fn new(kind: Kind, name: &Name) -> Self {
        Self { policy: Key { kind, name: name.clone() }, enforcing: 0, lagging: 0, state: None }
    }

    fn count_laggard(&mut self, state: ProxyState) {
        self.lagging += 1;
        // Its own replica calls it synced until that replica sees the edit.
        self.state = self.state.max(Some(state.max(ProxyState::Stale)));
    }
}

impl ProxyStatus {
    fn held(&self) -> &[PolicyRevision] {
        self.policies.as_deref().unwrap_or_default()
    }

    /// It may be behind on other policies.
    fn enforces(&self, kind: Kind, meta: &Meta) -> bool {
        let is_it = |held: &PolicyRevision| {
            (&held.digest, held.generation, &held.name) == (&meta.digest, meta.generation, &meta.name)
                && held.known_kind() == Some(kind)
        };
        self.held().iter().any(is_it) && !self.pending_policies.contains(&meta.name)
    }
}

impl PolicyRevision {
    fn known_kind(&self) -> Option<Kind> {
        match self.kind.as_str() {
            "AuthorizationPolicy" => Some(Kind::AuthorizationPolicy),
            "PeerAuthentication" => Some(Kind::PeerAuthentication),
            "RequestAuthentication" => Some(Kind::RequestAuthentication),
            _ => None,
        }
    }
}

impl Index {
    /// Those that claim `workload`. Read them after releasing the index.
    pub fn proxies_of(&self, workload: &Name) -> Vec<Arc<Proxy>> {
        self.claimants(workload).cloned().collect()
    }
}
