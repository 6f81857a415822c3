//! Notes since when each rule has been counted, and when it was not.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use jiff::Timestamp;
use rbacd_api::OwnCounts;
use rbacd_counts::{Counting, is_counted};
use rbacd_evidence::has_istios_sidecar;
use rbacd_policy::{AuthorizationPolicy, Catalog, Enforcer, Kind, Name};
use rbacd_status::PolicyRevision;

use crate::{Fleet, background::off_thread, error::ApiError};

/// The proxies that share a set of policies, and count alike.
struct Holders {
    policies: Arc<[PolicyRevision]>,
    first_connected: Timestamp,
    last_seen: Timestamp,
}

impl Fleet {
    pub(crate) async fn own_counts(self: Arc<Self>, only: Option<String>) -> Result<OwnCounts, ApiError> {
        off_thread(move || {
            let counting = self.take_census();
            let heard = self.counts.istio.heard(Timestamp::now());
            OwnCounts { ledgers: self.counts.ledgers(only.as_deref()), counting, heard }
        })
        .await
    }

    /// Returns the workloads of which some proxy does not count everything.
    pub(super) fn take_census(&self) -> BTreeMap<Name, Counting> {
        let (catalog, now) = (self.catalog_with_listed_streams(), Timestamp::now());
        let proxies = self.index.read().proxies(None);
        let (mut groups, mut partial) = (HashMap::new(), BTreeMap::<Name, Counting>::new());
        let mut owners = HashSet::new();
        for proxy in &proxies {
            let Some((description, target)) = proxy.description().zip(proxy.target()) else { continue };
            let (counting, policies, left) = (description.counting(), target.policies(), proxy.disconnected_at());
            if counting != Counting::Everything && left.is_none() {
                let least = partial.entry(description.workload().clone()).or_insert(counting);
                *least = counting.min(*least);
            }
            if counting != Counting::Nothing {
                owners.extend(catalog.workload(description.workload()).map(|workload| workload.owner_name()));
            }
            let (first_connected, last_seen) = (proxy.connected_since(), left.unwrap_or(now));
            let new = || Holders { policies: policies.clone(), first_connected, last_seen };
            let group = groups.entry((policies.as_ptr(), counting as u8)).or_insert_with(|| (counting, new()));
            group.1.first_connected = group.1.first_connected.min(first_connected);
            group.1.last_seen = group.1.last_seen.max(last_seen);
        }
        self.counts.decisions.keep(owners, now);
        for (counting, holders) in groups.into_values() {
            self.note_holders(&catalog, counting, &holders);
        }
        self.note_istio(&catalog, now);
        self.note_unprotected(&catalog, now);
        self.counts.attend(now);
        partial
    }

    fn note_holders(&self, catalog: &Catalog, counting: Counting, holders: &Holders) {
        let kind = Kind::AuthorizationPolicy.to_string();
        let held = holders.policies.iter().filter(|it| it.kind == kind).filter_map(|it| catalog.policy(&it.name));
        for policy in held.filter(|policy| is_counted(policy)) {
            self.note_holding(policy, counting, holders.first_connected, holders.last_seen);
        }
    }

    fn note_holding(&self, policy: &AuthorizationPolicy, counting: Counting, since: Timestamp, until: Timestamp) {
        let Name { namespace, name } = &policy.meta.name;
        if counting != Counting::Nothing {
            self.counts.change(namespace, |ledger| ledger.begin(name, since));
        }
        if counting != Counting::Everything {
            self.counts.change(namespace, |ledger| ledger.interrupt(policy, |rule| counting.misses(rule), until));
        }
    }

    fn note_unprotected(&self, catalog: &Catalog, now: Timestamp) {
        let missed = self.counts.unprotected.missed_policies(catalog, now);
        for policy in missed.iter().filter_map(|name| catalog.policy(name)).filter(|policy| is_counted(policy)) {
            self.note_holding(policy, Counting::Nothing, now, now);
        }
    }

    fn note_istio(&self, catalog: &Catalog, now: Timestamp) {
        let (mut owners, mut seen) = (HashSet::new(), HashSet::new());
        for workload in catalog.workloads().filter(|workload| !workload.marks.has_finished) {
            let is_istio = matches!(catalog.enforcer(workload), Enforcer::Istio | Enforcer::Ztunnel);
            if !is_istio || !owners.insert((workload.owner_name(), &workload.labels)) {
                continue;
            }
            let counting = match self.counts.istio.counting(catalog, workload, now) {
                None if self.counts.istio.is_starting(now) && has_istios_sidecar(catalog, workload) => continue,
                counting => counting.unwrap_or(Counting::Nothing),
            };
            for policy in catalog.profile(workload).policies.iter().filter(|policy| is_counted(policy)) {
                if seen.insert((policy.meta.name.clone(), counting as u8)) {
                    self.note_holding(policy, counting, now, now);
                }
            }
        }
    }
}
