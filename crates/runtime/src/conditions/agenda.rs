//! The workloads to count and the statuses to review, a little of each namespace at a time.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque},
    sync::Arc,
};

use rbacd_policy::{Catalog, Key, Name};
use rbacd_turns::FairQueue;

const JOBS_IN_A_TURN: usize = 100;
/// Counting a workload takes the longer, the more policies may select it.
const WORKLOADS_TIMES_POLICIES_IN_A_TURN: usize = 2_000;

enum Job {
    Count(Name),
    Review(Key),
    /// It stands in each line that these policies wait for, and the last one frees them.
    Release(Arc<Vec<Key>>),
}

#[derive(Default)]
pub(super) struct Agenda {
    jobs: FairQueue<VecDeque<Job>>,
    to_count: HashSet<Name>,
    to_review: HashSet<Key>,
    /// How many releases each policy waits for.
    holds: HashMap<Key, usize>,
}

/// Count first, and before any status is made.
#[derive(Debug, Default)]
pub(super) struct Turn {
    pub to_count: Vec<Name>,
    pub to_review: Vec<Key>,
}

impl Agenda {
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn count(&mut self, workloads: BTreeSet<Name>) {
        for workload in workloads {
            if self.to_count.insert(workload.clone()) {
                self.jobs.push(&workload.namespace.clone(), Job::Count(workload));
            }
        }
    }

    pub fn review(&mut self, policies: impl IntoIterator<Item = Key>) {
        for policy in policies {
            if self.to_review.insert(policy.clone()) {
                self.jobs.push(&policy.name.namespace.clone(), Job::Review(policy));
            }
        }
    }

    /// Holds `policies` until the workloads in their reach that now wait have been counted, and then reviews them.
    pub fn hold(&mut self, policies: BTreeSet<Key>, catalog: &Catalog) {
        let mut by_namespace = BTreeMap::<Arc<str>, Vec<Key>>::new();
        for policy in policies {
            *self.holds.entry(policy.clone()).or_default() += 1;
            by_namespace.entry(policy.name.namespace.clone()).or_default().push(policy);
        }
        for (namespace, policies) in by_namespace {
            let mut reach = BTreeSet::from([namespace.clone()]);
            reach.extend(catalog.waypoint_namespaces(&namespace).cloned());
            if *namespace == *catalog.mesh().root_namespace {
                reach.extend(self.jobs.lines().map(|(other, _)| other.clone()));
            }
            let policies = Arc::new(policies);
            reach.iter().for_each(|namespace| self.jobs.push(namespace, Job::Release(policies.clone())));
        }
    }

    /// Its tally may be that of an earlier revision, or lack a replica's proxies.
    pub fn is_held(&self, policy: &Key) -> bool {
        self.holds.contains_key(policy)
    }

    pub fn next_turn(&mut self, policies_in: impl Fn(&str) -> usize) -> Option<Turn> {
        let namespace = self.jobs.next_turn(|_, _| true)?;
        let most_workloads = WORKLOADS_TIMES_POLICIES_IN_A_TURN.div_ceil(policies_in(&namespace).max(1));
        let mut turn = Turn::default();
        for _ in 0..JOBS_IN_A_TURN {
            match self.jobs.edit(&namespace, VecDeque::pop_front) {
                Some(Job::Count(workload)) => {
                    self.to_count.remove(&workload);
                    turn.to_count.push(workload);
                }
                Some(Job::Review(policy)) => {
                    self.to_review.remove(&policy);
                    turn.to_review.push(policy);
                }
                Some(Job::Release(policies)) => self.release(Arc::into_inner(policies).unwrap_or_default()),
                None => break,
            }
            if turn.to_count.len() == most_workloads {
                break;
            }
        }
        Some(turn)
    }

    fn release(&mut self, policies: Vec<Key>) {
        for policy in policies {
            match self.holds.get_mut(&policy) {
                Some(holds) if *holds > 1 => *holds -= 1,
                _ => {
                    self.holds.remove(&policy);
                    self.review([policy]);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rbacd_policy::{Change, Kind, read_document};
    use serde_json::json;

    use super::*;

    fn key(namespace: &str) -> Key {
        Key { kind: Kind::AuthorizationPolicy, name: Name::new(namespace, "policy") }
    }

    fn edit(agenda: &mut Agenda, namespace: &str, workloads: usize) {
        agenda.count((0..workloads).map(|number| Name::new(namespace, &number.to_string())).collect());
        let labels = json!({"istio.io/use-waypoint": "shared", "istio.io/use-waypoint-namespace": "host"});
        let guest = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "guest", "labels": labels}});
        let objects = read_document(&guest.into(), None).objects.into_iter().map(|(object, _)| Change::Put(object));
        agenda.hold([key(namespace)].into(), &Catalog::new("").with(objects));
    }

    /// How many workloads are counted until the policy of `namespace` is reviewed.
    fn counted_before(agenda: &mut Agenda, namespace: &str) -> usize {
        let mut counted = 0;
        loop {
            let turn = agenda.next_turn(|namespace| if namespace == "busy" { 3_000 } else { 1 }).unwrap();
            counted += turn.to_count.len();
            if turn.to_review.contains(&key(namespace)) && !agenda.is_held(&key(namespace)) {
                return counted;
            }
        }
    }

    #[test]
    fn a_namespace_with_thousands_of_policies_costs_another_one_workloads_count() {
        let mut agenda = Agenda::default();
        edit(&mut agenda, "busy", 500);
        edit(&mut agenda, "quiet", 3);
        assert_eq!(counted_before(&mut agenda, "quiet"), 1 + 3);
        assert!(agenda.is_held(&key("busy")));
        assert_eq!(counted_before(&mut agenda, "busy"), 499);
        assert!(agenda.is_empty());
    }

    #[test]
    fn a_root_policy_is_held_until_every_namespace_is_counted() {
        let mut agenda = Agenda::default();
        edit(&mut agenda, "busy", 20);
        edit(&mut agenda, "quiet", 3);
        edit(&mut agenda, "istio-system", 0);
        agenda.review([key("istio-system")]);
        assert_eq!(counted_before(&mut agenda, "istio-system"), 23);
    }

    #[test]
    fn a_policy_is_held_until_the_waypoints_that_its_namespace_uses_are_counted() {
        let mut agenda = Agenda::default();
        edit(&mut agenda, "host", 250);
        edit(&mut agenda, "guest", 1);
        assert_eq!(counted_before(&mut agenda, "guest"), 251);
    }

    #[test]
    fn a_second_edit_holds_a_policy_until_its_own_workloads_are_counted() {
        let mut agenda = Agenda::default();
        edit(&mut agenda, "busy", 2);
        edit(&mut agenda, "busy", 5);
        assert_eq!(counted_before(&mut agenda, "busy"), 5);
    }
}
