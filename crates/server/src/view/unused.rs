//! Which ALLOW rules traffic uses, by the counts of all replicas.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join;
use jiff::{SignedDuration, Timestamp};
use rbacd_api::{Gathered, OwnCounts, UnusedAnswer, UnusedQuestion, routes::OWN_COUNTS};
use rbacd_counts::{BlindSpots, Review, Usage, is_counted};
use rbacd_policy::Name;

use super::{Scope, View};
use crate::{background::off_thread, counts::ShelfError, error::ApiError, replicas::ANSWER_TIMEOUT};

const UNASKED: &str = "a replica could not be asked for its counts";
const UNREAD: &str = "the stored counts could not be read";
const UNSHARED: &str = "the counts cannot be stored, so those of a replica that has ended are missing";
const STALE: &str = "rbacd is behind its source, so the rule may have changed";

/// By policy and index.
pub type RulesInUse = BTreeMap<(Name, usize), RuleInUse>;

#[derive(Clone, Copy)]
pub struct RuleInUse {
    pub last_used: Timestamp,
    /// Its policy selects the Pods of several owners, and any of them may have had the traffic.
    pub is_shared: bool,
}

impl View {
    /// The rules of `policies` that traffic is known to have used. That one is missing proves nothing.
    pub async fn rules_in_use(&self, policies: BTreeSet<Name>) -> Result<RulesInUse, ApiError> {
        let Some((first, last)) = policies.first().zip(policies.last()) else { return Ok(RulesInUse::new()) };
        let only = (first.namespace == last.namespace).then(|| first.namespace.to_string());
        let (fleet, scope) = (self.fleet().clone(), self.scope(None, &[]).await?);
        let (others, _) = fleet.replicas.ask_all(&OWN_COUNTS, &only, ANSWER_TIMEOUT).await;
        off_thread(move || {
            let own = OwnCounts { ledgers: fleet.counts.ledgers(only.as_deref()), ..OwnCounts::default() };
            let (ledgers, catalog) = (others.into_iter().fold(own, merged).ledgers, fleet.index.catalog());
            let mut rules = RulesInUse::new();
            for name in policies.iter().filter(|name| scope.shows(&name.namespace)) {
                let Some((policy, ledger)) = catalog.policy(name).zip(ledgers.get(&*name.namespace)) else { continue };
                let workloads = catalog.workloads_in(&name.namespace);
                let selected = workloads.filter(|workload| policy.attachment.selects(&name.namespace, workload));
                let owners = BTreeSet::from_iter(selected.map(|workload| workload.owner_name()));
                let is_shared = owners.len() > 1 || *name.namespace == *catalog.mesh().root_namespace;
                for (index, count) in ledger.counts(policy).into_iter().enumerate() {
                    let in_use = count.last_used.map(|last_used| RuleInUse { last_used, is_shared });
                    rules.extend(in_use.map(|in_use| ((name.clone(), index), in_use)));
                }
            }
            rules
        })
        .await
    }

    pub async fn unused(&self, question: UnusedQuestion) -> Result<Gathered<UnusedAnswer>, ApiError> {
        let UnusedQuestion { namespace, for_seconds, tighten } = question;
        if let Some(namespace) = &namespace {
            self.require(namespace).await?;
            self.require_known(Some(namespace), None).await?;
        }
        self.require_ready()?;
        // A policy of the root namespace is counted in all of them.
        let reach = namespace
            .clone()
            .filter(|namespace| *namespace != self.root_namespace() && !self.uses_waypoint_elsewhere(namespace));
        let (fleet, scope) = (self.fleet().clone(), self.scope(reach.as_deref(), &[]).await?);
        let lag = self.catch_up_with(reach.as_ref()).await.err();

        // The replicas first, so that the counts of one that ends meanwhile are found in the store.
        let ((others, unasked), served) = join(
            fleet.replicas.ask_all(&OWN_COUNTS, &namespace, ANSWER_TIMEOUT),
            self.catalog_and_proxies(fleet.index.catalog(), reach.clone(), &Scope::Everything),
        )
        .await;
        let (catalog, proxies) = served?;
        let (unreadable, store_fault) = match fleet.counts.refresh(namespace.as_deref()).await {
            Ok(unreadable) => (unreadable, None),
            Err(fault) => (BTreeMap::new(), Some(fault)),
        };
        fleet.counts.istio.hear(others.iter().flat_map(|other| other.heard.clone()));
        let own = fleet.clone().own_counts(namespace.clone()).await?;
        let unasked = scope.unasked(if unasked.is_empty() { proxies.unasked } else { unasked });
        let common_fault = (lag.is_some().then_some(STALE))
            .or((!unasked.is_empty()).then_some(UNASKED))
            .or(store_fault.as_ref().filter(|fault| !fault.is_refusal()).map(|_| UNREAD));

        let answer = off_thread(move || {
            let has_others = !others.is_empty();
            let OwnCounts { ledgers, mut counting, .. } = others.into_iter().fold(own, merged);
            let workloads =
                || catalog.workloads().filter(|it| reach.as_ref().is_none_or(|only| **only == *it.name.namespace));
            for workload in workloads() {
                let of_istio = fleet.counts.istio.counting(&catalog, workload, Timestamp::now());
                counting.extend(of_istio.map(|counted| (workload.name.clone(), counted)));
            }
            let spots = BlindSpots::new(&catalog, workloads().map(|workload| &**workload), &proxies.answer, &counting);
            let period = for_seconds.map(|seconds| SignedDuration::from_secs(seconds.into()));
            let review = Review { spots: &spots, period, now: Timestamp::now(), shows: &|it| scope.shows(it) };

            let is_asked = |it: &str| scope.shows(it) && namespace.as_ref().is_none_or(|only| only == it);
            let mut policies =
                Vec::from_iter(catalog.policies().filter(|it| is_counted(it) && is_asked(&it.meta.name.namespace)));
            policies.sort_by_key(|policy| &policy.meta.name);
            let (mut usage, mut warnings, empty) = (Usage::default(), Vec::new(), Default::default());
            let detail =
                |reason: String| if scope.namespaces().is_none() { reason } else { "rbacd's log says why".to_owned() };
            for group in policies.chunk_by(|one, other| one.meta.name.namespace == other.meta.name.namespace) {
                let namespace = &*group[0].meta.name.namespace;
                let (unread, unsaved) = (unreadable.get(namespace), fleet.counts.unsaved(namespace));
                let fault = common_fault
                    .or(unread.map(|_| UNREAD))
                    .or(unsaved.as_ref().filter(|_| has_others).map(|_| UNSHARED));
                if let Some(reason) = unread.or(store_fault.as_ref()).map(ShelfError::to_string).or(unsaved) {
                    warnings.push(format!("the counts of {namespace} are not being stored: {}", detail(reason)));
                }
                let ledger = ledgers.get(namespace).unwrap_or(&empty);
                group.iter().for_each(|policy| usage.add(&review, policy, &ledger.counts(policy), fault));
            }
            let tightened = policies.iter().filter(|_| tighten).filter_map(|policy| usage.tightened(policy)).collect();
            UnusedAnswer { usage, tightened, warnings }
        });
        Ok(Gathered { answer: answer.await?, unasked })
    }
}

fn merged(mut all: OwnCounts, other: OwnCounts) -> OwnCounts {
    for (namespace, ledger) in other.ledgers {
        all.ledgers.entry(namespace).or_default().merge(&ledger);
    }
    for (workload, counting) in other.counting {
        let least = all.counting.entry(workload).or_insert(counting);
        *least = counting.min(*least);
    }
    all
}
