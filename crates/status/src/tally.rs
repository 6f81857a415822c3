//! How many proxies enforce each policy, and where it is not enforced.

use std::collections::{BTreeMap, HashMap};

use rbacd_policy::{Key, Name, Unprotected};

use crate::{
    ProxyState, Survey,
    guard::{Enforcement, Enforcements, Guard},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally {
    pub enforcing: usize,
    /// Those of them that are Pods of a ztunnel.
    pub by_ztunnel: usize,
    pub lagging: usize,
    /// The workloads of those that lag.
    pub laggards: BTreeMap<Name, ProxyState>,
    pub unprotected: BTreeMap<Name, Unprotected>,
    /// How many workloads have Istio's proxy or ztunnel.
    pub unconfirmable: usize,
}

#[derive(Default)]
pub struct Tallies(HashMap<Key, Tally>);

impl Tallies {
    pub fn of(survey: &Survey<'_>) -> Self {
        let mut tallies = Self::default();
        for alike in survey.guards.chunk_by(Guard::is_like) {
            let workloads: Vec<_> = alike.iter().map(|guard| (guard.name, guard.state())).collect();
            tallies.add(&workloads, &alike[0].enforcements(&survey.catalog));
        }
        tallies
    }

    pub fn get(&self, policy: &Key) -> Option<&Tally> {
        self.0.get(policy)
    }

    /// `workloads` has an item for each guard that has these `enforcements`.
    pub(crate) fn add(&mut self, workloads: &[(&Name, ProxyState)], enforcements: &Enforcements) {
        for (policy, enforcement) in enforcements {
            let tally = self.0.entry(policy.clone()).or_default();
            match enforcement {
                Enforcement::Enforced => tally.enforcing += workloads.len(),
                Enforcement::EnforcedByZtunnel => {
                    tally.enforcing += workloads.len();
                    tally.by_ztunnel += workloads.len();
                }
                Enforcement::Unconfirmable => tally.unconfirmable += workloads.len(),
                Enforcement::Unprotected(gap) => {
                    tally.unprotected.extend(workloads.iter().map(|(name, _)| ((*name).clone(), gap.clone())));
                }
                Enforcement::Lagging => {
                    tally.lagging += workloads.len();
                    for &(name, state) in workloads {
                        // Its own replica calls it synced until that replica sees the edit.
                        let worst = tally.laggards.entry(name.clone()).or_insert(ProxyState::Stale);
                        *worst = state.max(*worst);
                    }
                }
            }
        }
    }

    /// Takes one guard out. The workload's others must follow before any is added again.
    pub(crate) fn subtract(&mut self, workload: &Name, enforcements: &Enforcements) {
        for (policy, enforcement) in enforcements {
            let Some(tally) = self.0.get_mut(policy) else { continue };
            match enforcement {
                Enforcement::Enforced => tally.enforcing -= 1,
                Enforcement::EnforcedByZtunnel => {
                    tally.enforcing -= 1;
                    tally.by_ztunnel -= 1;
                }
                Enforcement::Unconfirmable => tally.unconfirmable -= 1,
                Enforcement::Unprotected(_) => _ = tally.unprotected.remove(workload),
                Enforcement::Lagging => {
                    tally.lagging -= 1;
                    tally.laggards.remove(workload);
                }
            }
            if *tally == Tally::default() {
                self.0.remove(policy);
            }
        }
    }
}
