//! The one definition of "enforced".

use std::collections::{BTreeMap, HashMap};

use rbacd_policy::{
    Action, Catalog, Enforcer, Key, Kind, Meta, Name, Object, Profile, Unprotected, Workload,
    well_known::{IGNORE, UNPROTECTED},
};

use crate::{PolicyRevision, ProxyState, ProxyStatus};

pub(crate) const POLICY_KINDS: [Kind; 3] =
    [Kind::AuthorizationPolicy, Kind::PeerAuthentication, Kind::RequestAuthentication];

/// What stands in front of a workload. One with an excluded port has two: its proxy, and nobody.
#[derive(Clone, Copy)]
pub(crate) struct Guard<'a> {
    pub name: &'a Name,
    /// `None` if only its proxy describes it.
    pub workload: Option<&'a Workload>,
    pub post: Post<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Post<'a> {
    Proxy(&'a ProxyStatus),
    /// It should have a proxy of ours, and no replica knows of one.
    MissingProxy,
    /// Istio's proxy or ztunnel, whose acknowledgements rbacd does not see.
    OtherProxy,
    /// On the ports that this enforcer does not see.
    Nobody(Enforcer),
}

/// How one policy stands with one guard.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Standing {
    Enforced,
    Lagging,
    Unconfirmable,
    Unprotected(Unprotected),
}

pub(crate) type Standings = BTreeMap<Key, Standing>;

impl ProxyStatus {
    /// It enforces the whole current configuration. What a disconnected proxy does now, nobody can confirm.
    pub fn is_confirmed(&self) -> bool {
        self.current && self.disconnected_at.is_none()
    }

    /// It is the sidecar of a Pod that has finished or is being deleted, so nothing is left for it to guard.
    pub fn has_ended(&self, catalog: &Catalog) -> bool {
        let workload = self.disconnected_at.and(self.workload.as_ref()).and_then(|name| catalog.workload(name));
        workload.is_some_and(|it| it.is_live() && it.marks.sidecar.is_some() && !it.running)
    }

    /// The workload that its stream shows to have a proxy of ours.
    pub fn served_workload(&self) -> Option<&Name> {
        self.workload.as_ref().filter(|_| self.assigned)
    }
}

impl<'a> Guard<'a> {
    pub fn proxy(&self) -> Option<&'a ProxyStatus> {
        if let Post::Proxy(proxy) = self.post { Some(proxy) } else { None }
    }

    pub fn state(&self) -> ProxyState {
        self.proxy().map_or(ProxyState::Disconnected, |proxy| proxy.state)
    }

    /// It may hold anything from an earlier stream.
    pub fn is_unknown(&self) -> bool {
        self.proxy().is_none_or(|proxy| proxy.policies.is_none())
    }

    /// A Pod's injection shows that its sidecar exists. Any other proxy is missed only if a policy needs it.
    pub fn is_awaited(&self, standings: &Standings) -> bool {
        match self.post {
            Post::Proxy(_) => true,
            Post::MissingProxy => self.workload.is_some_and(Workload::is_live) || !standings.is_empty(),
            Post::OtherProxy | Post::Nobody(_) => false,
        }
    }

    /// Of each policy that it should or may hold.
    pub fn standings(&self, catalog: &Catalog) -> Standings {
        match (self.post, self.workload) {
            (Post::Proxy(proxy), workload) => of_proxy(catalog, workload, proxy),
            (Post::MissingProxy, Some(workload)) => of_missing_proxy(catalog, workload),
            (Post::OtherProxy, Some(workload)) => {
                keys(&catalog.effective_profile(workload)).map(|key| (key, Standing::Unconfirmable)).collect()
            }
            (Post::Nobody(_), Some(workload)) => of_nobody(catalog, workload),
            (_, None) => Standings::new(),
        }
    }

    /// Then both have the same `standings`. The Pods of one ReplicaSet come in a row, and mostly are.
    pub fn is_like(&self, other: &Self) -> bool {
        fn holding(proxy: &ProxyStatus) -> impl PartialEq {
            (proxy.disconnected_at.is_some(), &proxy.pending_policies, &proxy.policies)
        }
        fn enrolment(workload: &Workload) -> impl PartialEq {
            (workload.is_live(), &workload.marks, &workload.uncaptured_ports)
        }
        let Some((own, others)) = self.workload.zip(other.workload) else { return false };
        let is_posted_alike = match (self.post, other.post) {
            (Post::Proxy(a), Post::Proxy(b)) => holding(a) == holding(b),
            (Post::Nobody(a), Post::Nobody(b)) => a == b && enrolment(own) == enrolment(others),
            (Post::MissingProxy, Post::MissingProxy) | (Post::OtherProxy, Post::OtherProxy) => {
                enrolment(own) == enrolment(others)
            }
            _ => false,
        };
        is_posted_alike && own.is_selected_like(others)
    }
}

/// A proxy enforces a policy if it is connected, and has acknowledged the catalog's revision and been sent no other
/// since. It may be behind on other policies.
fn of_proxy(catalog: &Catalog, workload: Option<&Workload>, proxy: &ProxyStatus) -> Standings {
    let held: HashMap<Key, &PolicyRevision> = proxy.held().iter().filter_map(|it| Some((key_of(it)?, it))).collect();
    // An edit that takes a policy off a workload is not live while its proxy holds the old revision.
    let mut standings: Standings = held.keys().map(|key| (key.clone(), Standing::Lagging)).collect();

    let selecting: Vec<Key> = match workload {
        Some(workload) => keys(&catalog.profile(workload)).collect(),
        None => held.keys().cloned().collect(),
    };
    for key in selecting {
        let is_settled = proxy.disconnected_at.is_none() && !proxy.pending_policies.contains(&key.name);
        let object = catalog.object(&key);
        let revisions = object.as_ref().and_then(Object::meta).zip(held.get(&key));
        let is_held =
            revisions.is_some_and(|(it, held)| (&it.digest, it.generation) == (&held.digest, held.generation));
        standings.insert(key, if is_held && is_settled { Standing::Enforced } else { Standing::Lagging });
    }
    for name in &proxy.pending_policies {
        let keys = POLICY_KINDS.map(|kind| Key { kind, name: name.clone() });
        if !keys.iter().any(|key| standings.contains_key(key)) {
            standings.extend(keys.map(|key| (key, Standing::Lagging)));
        }
    }
    standings
}

/// A manifest or a WorkloadEntry may never get a proxy, which can be accepted like any other gap.
fn of_missing_proxy(catalog: &Catalog, workload: &Workload) -> Standings {
    let accepts = |meta: &Meta| {
        meta.annotations.get(IGNORE).is_some_and(|codes| codes.split(',').any(|code| code.trim() == UNPROTECTED))
    };
    let is_needed = |meta: &Meta| workload.is_live() || !(workload.marks.accepts_gaps || accepts(meta));
    let profile = catalog.profile(workload);
    let needed = profile.resources().filter(|(_, meta)| is_needed(meta));
    needed.map(|(kind, meta)| (Key { kind, name: meta.name.clone() }, Standing::Lagging)).collect()
}

fn of_nobody(catalog: &Catalog, workload: &Workload) -> Standings {
    let standing = |key: Key| {
        let object = catalog.object(&key).filter(can_refuse)?;
        let unprotected = catalog.unprotected(workload, object.meta()?, object.attachment()?)?;
        Some((key, Standing::Unprotected(unprotected)))
    };
    keys(&catalog.effective_profile(workload)).filter_map(standing).collect()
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
