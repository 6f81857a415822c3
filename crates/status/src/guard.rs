//! The one definition of "enforced".

use std::collections::{BTreeMap, HashMap};

use rbacd_policy::{
    Action, Catalog, Code, Enforcer, Key, Kind, Meta, Name, Object, Profile, Unprotected, Verdicts, Workload,
};

use crate::{AMBIENT, PolicyRevision, ProxyState, ProxyStatus, SIDECAR, ZTUNNEL};

pub(crate) const POLICY_KINDS: [Kind; 3] =
    [Kind::AuthorizationPolicy, Kind::PeerAuthentication, Kind::RequestAuthentication];

/// What stands in front of a workload. One with an excluded port has two: its proxy, and nobody.
#[derive(Clone, Copy)]
pub(crate) struct Guard<'a> {
    pub name: &'a Name,
    /// `None` if only its proxy describes it.
    pub workload: Option<&'a Workload>,
    pub presence: Presence<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Presence<'a> {
    Proxy(&'a ProxyStatus),
    /// It should have a proxy of ours, and no replica knows of one.
    MissingProxy,
    /// Istio's proxy or a ztunnel of istiod's, whose acknowledgements rbacd does not see.
    OtherProxy,
    /// On the ports that this enforcer does not see.
    Nobody(Enforcer),
}

/// How one policy stands with one guard.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Enforcement {
    Enforced,
    /// As far as ztunnel can, which refuses what it cannot check.
    EnforcedByZtunnel,
    Lagging,
    Unconfirmable,
    Unprotected(Unprotected),
}

impl Enforcement {
    pub fn is_enforced(&self) -> bool {
        matches!(self, Self::Enforced | Self::EnforcedByZtunnel)
    }
}

pub(crate) type Enforcements = BTreeMap<Key, Enforcement>;

impl ProxyStatus {
    /// It enforces the whole current configuration. What a disconnected proxy does now, nobody can confirm.
    pub fn is_confirmed(&self) -> bool {
        self.current && self.disconnected_at.is_none()
    }

    /// It is connected, and has acknowledged all that it was sent of the policy.
    pub fn is_settled_on(&self, policy: &Name) -> bool {
        self.disconnected_at.is_none() && self.policies.is_some() && !self.pending_policies.contains(policy)
    }

    /// It is the sidecar of a Pod that has finished, is being deleted or has been made anew, so it has nothing to guard.
    pub fn has_ended(&self, catalog: &Catalog) -> bool {
        let workload = self.disconnected_at.and(self.workload.as_ref()).and_then(|name| catalog.workload(name));
        let Some(pod) = workload.filter(|workload| workload.is_live()) else { return false };
        let is_older = pod.created.is_some_and(|created| self.connected_since < created);
        (pod.marks.sidecar.is_some() && !pod.running) || (is_older && self.kind.as_deref() == Some(SIDECAR))
    }

    /// The workload that its stream shows to have a proxy of ours.
    pub fn served_workload(&self) -> Option<&Name> {
        self.workload.as_ref().filter(|_| self.assigned && !matches!(self.kind.as_deref(), Some(ZTUNNEL | AMBIENT)))
    }

    /// The Pod that this is a ztunnel's status for.
    pub fn ward(&self) -> Option<&Name> {
        self.workload.as_ref().filter(|_| self.kind.as_deref() == Some(AMBIENT))
    }
}

impl<'a> Guard<'a> {
    pub fn proxy(&self) -> Option<&'a ProxyStatus> {
        if let Presence::Proxy(proxy) = self.presence { Some(proxy) } else { None }
    }

    pub fn state(&self) -> ProxyState {
        self.proxy().map_or(ProxyState::Disconnected, |proxy| proxy.state)
    }

    /// It may hold anything from an earlier stream.
    pub fn is_unknown(&self) -> bool {
        self.proxy().is_none_or(|proxy| proxy.policies.is_none())
    }

    /// A Pod's injection shows that its sidecar exists. Any other proxy is missed only if a policy needs it.
    pub fn is_awaited(&self, enforcements: &Enforcements) -> bool {
        match self.presence {
            Presence::Proxy(_) => true,
            Presence::MissingProxy => self.workload.is_some_and(Workload::is_live) || !enforcements.is_empty(),
            Presence::OtherProxy | Presence::Nobody(_) => false,
        }
    }

    /// Of each policy that it should or may hold.
    pub fn enforcements(&self, catalog: &Catalog) -> Enforcements {
        let mut enforcements = match (self.presence, self.workload) {
            (Presence::Proxy(proxy), workload) => of_proxy(catalog, workload, proxy),
            (Presence::MissingProxy, Some(workload)) => of_missing_proxy(catalog, workload),
            (Presence::OtherProxy, Some(workload)) => {
                keys(&catalog.effective_profile(workload)).map(|key| (key, Enforcement::Unconfirmable)).collect()
            }
            (Presence::Nobody(_), Some(workload)) => of_nobody(catalog, workload),
            (_, None) => Enforcements::new(),
        };
        if let Some(workload) = self.workload.filter(|_| self.may_leave_a_way_round()) {
            for key in catalog.enforced_at_waypoints(workload) {
                if let Some(way_round) = self.way_round(catalog, workload, &key) {
                    enforcements.entry(key).or_insert(way_round);
                }
            }
        }
        enforcements
    }

    fn may_leave_a_way_round(&self) -> bool {
        match self.presence {
            Presence::Proxy(proxy) => !proxy.is_confirmed(),
            // Every Pod of our ztunnel has this guard, for its tokens. No port of it is open.
            Presence::Nobody(enforcer) => enforcer != Enforcer::Ztunnel,
            Presence::MissingProxy | Presence::OtherProxy => true,
        }
    }

    /// Of a policy at the workload's waypoint, while no proxy is known to refuse the callers that go round it.
    fn way_round(&self, catalog: &Catalog, workload: &Workload, policy: &Key) -> Option<Enforcement> {
        let object = catalog.object(policy).filter(can_refuse)?;
        match self.presence {
            Presence::Proxy(_) => Some(Enforcement::Lagging),
            Presence::MissingProxy => workload.is_live().then_some(Enforcement::Lagging),
            Presence::OtherProxy => Some(Enforcement::Unconfirmable),
            Presence::Nobody(_) => catalog.way_round_waypoint(workload, object.meta()?).map(Enforcement::Unprotected),
        }
    }

    /// Then both have the same `enforcements`. The Pods of one ReplicaSet come in a row, and mostly are.
    pub fn is_like(&self, other: &Self) -> bool {
        fn holding(proxy: &ProxyStatus) -> impl PartialEq {
            (proxy.disconnected_at.is_some(), proxy.current, &proxy.kind, &proxy.pending_policies, &proxy.policies)
        }
        fn enrolment(workload: &Workload) -> impl PartialEq {
            (workload.is_live(), &workload.marks, &workload.uncaptured_ports)
        }
        let Some((own, others)) = self.workload.zip(other.workload) else { return false };
        let is_present_alike = match (self.presence, other.presence) {
            (Presence::Proxy(a), Presence::Proxy(b)) => holding(a) == holding(b),
            (Presence::Nobody(a), Presence::Nobody(b)) => a == b && enrolment(own) == enrolment(others),
            (Presence::MissingProxy, Presence::MissingProxy) | (Presence::OtherProxy, Presence::OtherProxy) => {
                enrolment(own) == enrolment(others)
            }
            _ => false,
        };
        is_present_alike && own.is_selected_like(others)
    }
}

/// A proxy enforces a policy if it is connected, and has acknowledged the catalog's revision and been sent no other
/// since. It may be behind on other policies.
fn of_proxy(catalog: &Catalog, workload: Option<&Workload>, proxy: &ProxyStatus) -> Enforcements {
    let is_ward = proxy.ward().is_some();
    let held = proxy.held().iter().filter_map(|it| Some((key_of(it)?, it)));
    let held: HashMap<Key, &PolicyRevision> = held.filter(|(key, _)| !is_ward || is_for_ztunnel(key)).collect();
    let enforced = if is_ward { Enforcement::EnforcedByZtunnel } else { Enforcement::Enforced };
    // An edit that takes a policy off a workload is not live while its proxy holds the old revision.
    let mut enforcements: Enforcements = held.keys().map(|key| (key.clone(), Enforcement::Lagging)).collect();

    let selecting: Vec<Key> = match workload {
        Some(workload) => to_enforce(catalog, workload, |_| true),
        None => held.keys().cloned().collect(),
    };
    for key in selecting {
        let is_settled = proxy.is_settled_on(&key.name);
        let object = catalog.object(&key);
        let revisions = object.as_ref().and_then(Object::meta).zip(held.get(&key));
        let is_held =
            revisions.is_some_and(|(it, held)| (&it.digest, it.generation) == (&held.digest, held.generation));
        enforcements.insert(key, if is_held && is_settled { enforced.clone() } else { Enforcement::Lagging });
    }
    for name in &proxy.pending_policies {
        let keys = POLICY_KINDS.map(|kind| Key { kind, name: name.clone() });
        if !keys.iter().any(|key| enforcements.contains_key(key)) {
            let keys = keys.into_iter().filter(|key| !is_ward || is_for_ztunnel(key));
            enforcements.extend(keys.map(|key| (key, Enforcement::Lagging)));
        }
    }
    enforcements
}

/// A manifest or a WorkloadEntry may never get a proxy, which can be accepted like any other gap.
fn of_missing_proxy(catalog: &Catalog, workload: &Workload) -> Enforcements {
    let is_needed =
        |meta: &Meta| workload.is_live() || !(workload.marks.accepts_gaps || meta.ignores(Code::Unprotected));
    to_enforce(catalog, workload, is_needed).into_iter().map(|key| (key, Enforcement::Lagging)).collect()
}

/// What the sidecar, waypoint or ztunnel of ours is to enforce for `workload`, as far as it `is_wanted`.
fn to_enforce(catalog: &Catalog, workload: &Workload, is_wanted: impl Fn(&Meta) -> bool) -> Vec<Key> {
    let key = |(kind, meta): (Kind, &Meta)| is_wanted(meta).then(|| Key { kind, name: meta.name.clone() });
    match catalog.waypoint_run_by(workload) {
        Some(gateway) if catalog.ambient_owner() == Verdicts::Rbacd => {
            catalog.waypoint_resources(gateway).into_iter().filter_map(key).collect()
        }
        _ if is_our_ztunnel(catalog, catalog.enforcer(workload)) => {
            catalog.ztunnel_profile(workload).resources().filter_map(key).filter(is_for_ztunnel).collect()
        }
        _ => catalog.profile(workload).resources().filter_map(key).collect(),
    }
}

pub(crate) fn is_our_ztunnel(catalog: &Catalog, enforcer: Enforcer) -> bool {
    enforcer == Enforcer::Ztunnel && catalog.ambient_owner() == Verdicts::Rbacd
}

fn is_for_ztunnel(policy: &Key) -> bool {
    policy.kind != Kind::RequestAuthentication
}

fn of_nobody(catalog: &Catalog, workload: &Workload) -> Enforcements {
    let enforcement = |key: Key| {
        let object = catalog.object(&key).filter(can_refuse)?;
        let unprotected = catalog.unprotected(workload, object.meta()?, object.attachment()?)?;
        Some((key, Enforcement::Unprotected(unprotected)))
    };
    keys(&catalog.effective_profile(workload)).filter_map(enforcement).collect()
}

fn can_refuse(object: &Object) -> bool {
    !matches!(object, Object::AuthorizationPolicy(policy) if policy.dry_run || policy.action == Action::Audit)
}

fn keys(profile: &Profile) -> impl Iterator<Item = Key> {
    profile.resources().map(|(kind, meta)| Key { kind, name: meta.name.clone() })
}

fn key_of(policy: &PolicyRevision) -> Option<Key> {
    let kind = POLICY_KINDS.into_iter().find(|kind| kind.to_string() == policy.kind)?;
    Some(Key { kind, name: policy.name.clone() })
}
