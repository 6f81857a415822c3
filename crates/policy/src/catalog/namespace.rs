//! The objects of one namespace.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use super::policies::Policies;
use crate::{
    BudgetState, Enrolment, Key, KeySource, Object, PeerAuthentication, RequestAuthentication, Service, ServiceEntry,
    Shared, Workload, WorkloadKind,
};

pub const MAX_KEY_SOURCES_PER_NAMESPACE: usize = 256;
/// Only a namespace's oldest key sets may be large. That bounds its memory in a way on which all replicas agree.
const LARGE_KEY_SETS_PER_NAMESPACE: usize = 4;
const LARGE_KEY_SET_BYTES: usize = 1 << 20;
const KEY_SET_BYTES: usize = 64 << 10;

type ByName<T> = BTreeMap<Arc<str>, Shared<T>>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Namespace {
    pub policies: Policies,
    pub peer_authentications: ByName<PeerAuthentication>,
    pub request_authentications: ByName<RequestAuthentication>,
    pub services: ByName<Service>,
    pub service_entries: ByName<ServiceEntry>,
    pub workloads: BTreeMap<(Arc<str>, WorkloadKind), Shared<Workload>>,
    /// At most one.
    pub enrolment: ByName<Enrolment>,
    /// The security resources that the catalog's revision does not read.
    pub(super) of_other_revisions: BTreeMap<Key, Object>,
    /// With the most bytes that each may have.
    pub(super) key_sources: OnceLock<Arc<BTreeMap<KeySource, usize>>>,
    pub budget_state: OnceLock<BudgetState>,
}

impl Namespace {
    /// The oldest come first, so that a new rule takes no keys from one that works.
    pub(super) fn key_sources(&self) -> &BTreeMap<KeySource, usize> {
        self.key_sources.get_or_init(|| {
            let mut owners: Vec<_> = self.request_authentications.values().collect();
            owners.sort_by(|a, b| a.meta.age_order().cmp(&b.meta.age_order()));
            let mut named = owners.iter().flat_map(|policy| &policy.rules).filter_map(|rule| rule.key_source.as_ref());
            let mut sources = BTreeMap::new();
            while sources.len() < MAX_KEY_SOURCES_PER_NAMESPACE
                && let Some(source) = named.next()
            {
                let may_be_large = sources.len() < LARGE_KEY_SETS_PER_NAMESPACE;
                sources.entry(source.clone()).or_insert(if may_be_large { LARGE_KEY_SET_BYTES } else { KEY_SET_BYTES });
            }
            sources.into()
        })
    }

    pub(crate) fn security_objects(&self) -> impl Iterator<Item = Object> {
        (self.policies.values().cloned().map(Object::AuthorizationPolicy))
            .chain(self.peer_authentications.values().cloned().map(Object::PeerAuthentication))
            .chain(self.request_authentications.values().cloned().map(Object::RequestAuthentication))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.policies.is_empty()
            && self.enrolment.is_empty()
            && self.of_other_revisions.is_empty()
            && self.peer_authentications.is_empty()
            && self.request_authentications.is_empty()
            && self.services.is_empty()
            && self.service_entries.is_empty()
            && self.workloads.is_empty()
    }
}

/// Whether it is a change.
pub(super) fn put<K: Ord, T: PartialEq>(map: &mut BTreeMap<K, Shared<T>>, key: K, new: Shared<T>) -> bool {
    let changed = map.get(&key).is_none_or(|old| *old != new && **old != *new);
    if changed {
        map.insert(key, new);
    }
    changed
}
