//! How many proxies enforce each policy.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use rbacd_policy::{Catalog, Key, Name};

use crate::{Enforcer, Pods, ProxyState, ProxyStatus, enforcers};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally {
    pub enforcing: usize,
    pub lagging: usize,
    /// The workloads of those that lag. Only a `Ledger` names them.
    pub laggards: BTreeMap<Name, ProxyState>,
}

impl Tally {
    fn count(&mut self, is_enforced: bool) -> &mut usize {
        if is_enforced { &mut self.enforcing } else { &mut self.lagging }
    }
}

pub fn tallies(catalog: &Catalog, enforcers: &[Enforcer<'_>]) -> HashMap<Key, Tally> {
    let mut tallies = HashMap::<Key, Tally>::new();
    for alike in enforcers.chunk_by(Enforcer::is_like) {
        for (policy, is_enforced) in alike[0].policies(catalog) {
            *tallies.entry(policy).or_default().count(is_enforced) += alike.len();
        }
    }
    tallies
}

/// The tallies of a cluster, kept current one workload at a time.
#[derive(Default)]
pub struct Ledger {
    shares: HashMap<Name, Vec<Share>>,
    tallies: HashMap<Key, Tally>,
}

/// What one proxy adds to the tallies.
#[derive(PartialEq)]
struct Share {
    state: ProxyState,
    policies: Arc<BTreeMap<Key, bool>>,
}

impl Ledger {
    pub fn tally(&self, policy: &Key) -> Option<&Tally> {
        self.tallies.get(policy)
    }

    pub fn workloads(&self) -> impl Iterator<Item = &Name> {
        self.shares.keys()
    }

    /// `proxies` are all that `workloads` have. Adds the policies whose tallies may have changed to `changed`.
    pub fn recount(
        &mut self,
        catalog: &Catalog,
        workloads: &[Name],
        proxies: &[ProxyStatus],
        changed: &mut BTreeSet<Key>,
    ) {
        let mut shares = HashMap::<&Name, Vec<Share>>::new();
        for alike in enforcers(catalog, workloads.iter(), proxies, Pods::Live).chunk_by(Enforcer::is_like) {
            let policies = Arc::new(alike[0].policies(catalog));
            for enforcer in alike {
                // Its own replica calls it synced until that replica sees the edit.
                let state = enforcer.state().max(ProxyState::Stale);
                shares.entry(enforcer.name).or_default().push(Share { state, policies: policies.clone() });
            }
        }
        for workload in workloads {
            let old = self.shares.remove(workload).unwrap_or_default();
            let new = shares.remove(workload).unwrap_or_default();
            if old != new {
                old.iter().for_each(|share| self.subtract(workload, share));
                new.iter().for_each(|share| self.add(workload, share));
                changed.extend(old.iter().chain(&new).flat_map(|share| share.policies.keys()).cloned());
            }
            if !new.is_empty() {
                self.shares.insert(workload.clone(), new);
            }
        }
    }

    fn add(&mut self, workload: &Name, share: &Share) {
        for (policy, is_enforced) in &*share.policies {
            let tally = self.tallies.entry(policy.clone()).or_default();
            *tally.count(*is_enforced) += 1;
            if !is_enforced {
                let worst = tally.laggards.entry(workload.clone()).or_insert(share.state);
                *worst = share.state.max(*worst);
            }
        }
    }

    fn subtract(&mut self, workload: &Name, share: &Share) {
        for (policy, is_enforced) in &*share.policies {
            let Some(tally) = self.tallies.get_mut(policy) else { continue };
            *tally.count(*is_enforced) -= 1;
            tally.laggards.remove(workload);
            if tally.enforcing + tally.lagging == 0 {
                self.tallies.remove(policy);
            }
        }
    }
}
