//! The tallies of a cluster, kept current one workload at a time.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use rbacd_policy::{Catalog, Key, Name};

use crate::{
    ProxyState, ProxyStatus, Survey, Tallies, Tally,
    guard::{Enforcements, Guard},
};

#[derive(Default)]
pub struct Ledger {
    shares: HashMap<Name, Vec<Share>>,
    tallies: Tallies,
}

/// What one guard adds to the tallies.
#[derive(PartialEq)]
struct Share {
    state: ProxyState,
    enforcements: Arc<Enforcements>,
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
        let survey = Survey::new(catalog, workloads, proxies);
        let mut shares = HashMap::<&Name, Vec<Share>>::new();
        for alike in survey.guards.chunk_by(Guard::is_like) {
            let enforcements = Arc::new(alike[0].enforcements(&survey.catalog));
            for guard in alike.iter().filter(|_| !enforcements.is_empty()) {
                // No tally tells a synced proxy from a stale one.
                let state = guard.state().max(ProxyState::Stale);
                shares.entry(guard.name).or_default().push(Share { state, enforcements: enforcements.clone() });
            }
        }
        for workload in workloads {
            let old = self.shares.remove(workload).unwrap_or_default();
            let new = shares.remove(workload).unwrap_or_default();
            if old != new {
                old.iter().for_each(|share| self.tallies.subtract(workload, &share.enforcements));
                new.iter().for_each(|share| self.tallies.add(&[(workload, share.state)], &share.enforcements));
                changed.extend(old.iter().chain(&new).flat_map(|share| share.enforcements.keys()).cloned());
            }
            if !new.is_empty() {
                self.shares.insert(workload.clone(), new);
            }
        }
    }
}
