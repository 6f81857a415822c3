//! The one definition of "enforced".

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rbacd_policy::{Catalog, Key, Kind, Name, Workload, WorkloadKind};

use crate::{PolicyRevision, ProxyState, ProxyStatus};

const POLICY_KINDS: [Kind; 3] = [Kind::AuthorizationPolicy, Kind::PeerAuthentication, Kind::RequestAuthentication];

/// Whether the catalog knows which Pods run. Files do not say.
#[derive(Clone, Copy, PartialEq)]
pub enum Pods {
    Live,
    Manifests,
}

/// A proxy that is served a workload, or the missing sidecar of a running Pod.
#[derive(Clone, Copy)]
pub struct Enforcer<'a> {
    pub name: &'a Name,
    /// `None` if only its proxy describes it.
    workload: Option<&'a Workload>,
    pub proxy: Option<&'a ProxyStatus>,
}

/// Those of `workloads`, and of whatever `proxies` serve.
pub fn enforcers<'a>(
    catalog: &'a Catalog,
    workloads: impl Iterator<Item = &'a Name>,
    proxies: impl IntoIterator<Item = &'a ProxyStatus>,
    pods: Pods,
) -> Vec<Enforcer<'a>> {
    let find = |name| catalog.workload(name).map(|workload| &**workload);
    let mut all = Vec::new();
    for proxy in proxies.into_iter().filter(|proxy| proxy.assigned && !proxy.has_ended(catalog, pods)) {
        all.extend(proxy.workload.as_ref().map(|name| Enforcer { name, workload: find(name), proxy: Some(proxy) }));
    }
    let mut served: BTreeSet<&Name> = all.iter().map(|enforcer| enforcer.name).collect();
    for name in workloads.filter(|name| pods == Pods::Live && served.insert(name)) {
        let workload = find(name).filter(|workload| workload.marks.sidecar.is_some() && workload.running);
        all.extend(workload.map(|_| Enforcer { name, workload, proxy: None }));
    }
    all
}

impl ProxyStatus {
    /// It enforces the whole current configuration. What a disconnected proxy does now, nobody can confirm.
    pub fn is_confirmed(&self) -> bool {
        self.current && self.disconnected_at.is_none()
    }

    /// It is the sidecar of a Pod that has finished or is being deleted, so nothing is left for it to guard.
    pub fn has_ended(&self, catalog: &Catalog, pods: Pods) -> bool {
        let workload = self.disconnected_at.and(self.workload.as_ref()).and_then(|name| catalog.workload(name));
        pods == Pods::Live
            && workload.is_some_and(|it| it.kind == WorkloadKind::Pod && it.marks.sidecar.is_some() && !it.running)
    }
}

impl Enforcer<'_> {
    pub fn state(&self) -> ProxyState {
        self.proxy.map_or(ProxyState::Disconnected, |proxy| proxy.state)
    }

    /// It may hold anything from an earlier stream.
    pub(crate) fn is_unknown(&self) -> bool {
        self.proxy.is_none_or(|proxy| proxy.policies.is_none())
    }

    /// Each policy that it should or may hold, and whether it enforces it: it is connected, and has acknowledged the
    /// catalog's revision and been sent no other since. It may be behind on other policies.
    pub(crate) fn policies(&self, catalog: &Catalog) -> BTreeMap<Key, bool> {
        let held = self.proxy.map_or(&[][..], ProxyStatus::held);
        let held: HashMap<Key, &PolicyRevision> = held.iter().filter_map(|it| Some((key_of(it)?, it))).collect();
        let pending = self.proxy.into_iter().flat_map(|proxy| &proxy.pending_policies);
        // An edit that takes a policy off a workload is not live while its proxy holds the old revision.
        let mut policies: BTreeMap<Key, bool> = held.keys().map(|key| (key.clone(), false)).collect();

        let selecting: Vec<Key> = match self.workload.map(|workload| catalog.profile(workload)) {
            Some(profile) => profile.resources().map(|(kind, meta)| Key { kind, name: meta.name.clone() }).collect(),
            None => held.keys().cloned().collect(),
        };
        for key in selecting {
            let is_settled =
                |it: &ProxyStatus| it.disconnected_at.is_none() && !it.pending_policies.contains(&key.name);
            let object = catalog.object(&key);
            let is_held = object.as_ref().and_then(|it| it.meta()).zip(held.get(&key));
            let is_held =
                is_held.is_some_and(|(it, held)| (&it.digest, it.generation) == (&held.digest, held.generation));
            let is_enforced = is_held && self.proxy.is_some_and(is_settled);
            policies.insert(key, is_enforced);
        }
        for name in pending {
            let keys = POLICY_KINDS.map(|kind| Key { kind, name: name.clone() });
            if !keys.iter().any(|key| policies.contains_key(key)) {
                policies.extend(keys.map(|key| (key, false)));
            }
        }
        policies
    }

    /// Then both have the same `policies`. The Pods of one ReplicaSet come in a row, and mostly are.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        fn holding(proxy: &ProxyStatus) -> impl PartialEq {
            (proxy.disconnected_at.is_some(), &proxy.pending_policies, &proxy.policies)
        }
        self.workload.zip(other.workload).is_some_and(|(own, other)| own.is_selected_like(other))
            && self.proxy.map(holding) == other.proxy.map(holding)
    }
}

fn key_of(policy: &PolicyRevision) -> Option<Key> {
    let kind = POLICY_KINDS.into_iter().find(|kind| kind.to_string() == policy.kind)?;
    Some(Key { kind, name: policy.name.clone() })
}
