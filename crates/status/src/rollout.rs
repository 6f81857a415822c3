//! Whether policies are live: the question behind `rbacd wait`.

use std::{collections::BTreeSet, fmt};

use jiff::Timestamp;
use rbacd_policy::{Catalog, Key, Kind, Meta, Name, Object, Verdicts};
use serde::{Deserialize, Serialize};

use crate::{
    Drain, MissingProxy, OWN_LISTENERS, ProxyState, ProxyStatus, Survey, UnprotectedWorkload,
    guard::{Enforcement, Enforcements, Guard, POLICY_KINDS, Presence},
    unguarded_targets,
};

const MAX_LAGGARDS: usize = 50;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Rollout {
    pub done: bool,
    /// Faults that waiting will not mend.
    pub errors: Vec<String>,
    pub policies: Vec<PolicyRollout>,
    /// The first few affected proxies that still drain connections which earlier policies admitted.
    pub draining: Vec<DrainingProxy>,
    /// How many affected proxies may yet report an open stream that is refused now.
    pub checking_streams: usize,
    /// How many affected proxies have listeners of their own, which rbacd cannot drain.
    pub undrainable: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DrainingProxy {
    pub id: String,
    pub workload: Option<Name>,
    pub draining: BTreeSet<Drain>,
    pub drain_time_seconds: Option<u32>,
}

impl DrainingProxy {
    /// `None` unless it is draining. One that has disconnected cannot tell when that ends, but it does end.
    pub fn new(proxy: &ProxyStatus, now: Timestamp) -> Option<Self> {
        let away = proxy.disconnected_at.map(|since| now.duration_since(since).as_secs());
        let has_ended = away.zip(proxy.drain_time_seconds).is_some_and(|(away, drain)| away > i64::from(drain));
        (!proxy.draining.is_empty() && !has_ended).then(|| Self {
            id: proxy.id.clone(),
            workload: proxy.workload.clone(),
            draining: proxy.draining.clone(),
            drain_time_seconds: proxy.drain_time_seconds,
        })
    }
}

impl fmt::Display for DrainingProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let drains: Vec<String> = self.draining.iter().map(Drain::to_string).collect();
        write!(f, "{} is still draining {}; a refused caller keeps its connection ", self.id, drains.join(", "))?;
        match self.drain_time_seconds {
            Some(seconds) => write!(f, "for up to {seconds} s"),
            None => f.write_str("for Envoy's --drain-time-s, 600 s by default (`rbacd proxy` sets 10 s)"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PolicyRollout {
    /// `None` stands for all policies.
    pub name: Option<Name>,
    pub deleted: bool,
    /// The proxies that count as enforcing it refuse nothing by it.
    pub dry_run: bool,
    pub done: bool,
    pub affected: usize,
    pub enforced: usize,
    /// The first few.
    pub laggards: Vec<Laggard>,
    /// The first few.
    pub unprotected: Vec<UnprotectedWorkload>,
    pub unprotected_count: usize,
    /// How many workloads have Istio's proxy or ztunnel. They are not among the affected.
    pub unconfirmable: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Laggard {
    pub id: String,
    pub workload: Option<Name>,
    pub state: ProxyState,
    pub message: Option<String>,
}

/// What is known about a policy that the catalog lacks.
#[derive(Clone, Copy, PartialEq)]
pub enum Deletion {
    /// The asker says that it should be gone. A restarted rbacd cannot tell that from a misspelt name.
    Expected,
    Seen,
    Unseen,
}

/// What a rollout is about.
#[derive(Clone, Debug)]
pub struct Subject {
    /// Of resources of any kind.
    name: Option<Name>,
    deleted: bool,
    /// Those whose proxies it can affect, or `None` for all.
    reach: Option<BTreeSet<String>>,
    errors: Vec<String>,
}

impl Subject {
    pub fn everything(catalog: &Catalog) -> Self {
        let mut errors = first_errors(catalog, catalog.security_resources());
        let hosts = BTreeSet::from_iter(catalog.namespaces().flat_map(|it| catalog.waypoint_namespaces(it)));
        for host in hosts.iter().filter(|host| catalog.hides(host) && catalog.ambient_owner() == Verdicts::Rbacd) {
            errors.push(format!("a waypoint is in {host}, which you may not read; name the policies to wait for"));
        }
        Self { name: None, deleted: false, reach: None, errors }
    }

    pub fn named(catalog: &Catalog, name: &Name, deletion: Deletion) -> Self {
        let resources = || catalog.security_resources_in(&name.namespace).filter(|(_, it)| it.name == *name);
        let (mut errors, deleted) = (first_errors(catalog, resources()), resources().next().is_none());
        let is_named = |object: &Object| object.meta().is_some_and(|meta| meta.name == *name);
        match deletion {
            _ if deleted && catalog.of_other_revisions().any(is_named) => {
                errors.push(format!("{name} is labelled for another revision, so this rbacd does not enforce it"));
            }
            Deletion::Expected if !deleted => errors.push(format!("{name} has not been deleted")),
            Deletion::Unseen if deleted => {
                errors.push(format!("there is no policy {name}; if you have deleted it, add --deleted"));
            }
            _ => {}
        }
        let of_waypoints = catalog.waypoint_namespaces(&name.namespace).map(|it| it.to_string());
        let is_local = *name.namespace != *catalog.mesh().root_namespace;
        let reach = is_local.then(|| of_waypoints.chain([name.namespace.to_string()]).collect());
        Self { name: Some(name.clone()), deleted, reach, errors }
    }

    /// The one namespace whose proxies it can affect, or `None` for several.
    pub fn namespace(&self) -> Option<&str> {
        self.reach.as_ref().filter(|reach| reach.len() == 1)?.first().map(String::as_str)
    }

    fn reaches(&self, namespace: &str) -> bool {
        self.reach.as_ref().is_none_or(|reach| reach.contains(namespace))
    }

    /// Each of `alike` has these `enforcements`.
    fn count(&self, alike: &[Guard<'_>], enforcements: &Enforcements, progress: &mut PolicyRollout) {
        let own: Vec<(&Key, &Enforcement)> = match &self.name {
            None => enforcements.iter().collect(),
            Some(name) => {
                let of_kind = |kind| enforcements.get_key_value(&Key { kind, name: name.clone() });
                POLICY_KINDS.into_iter().filter_map(of_kind).collect()
            }
        };
        match alike[0].presence {
            Presence::Proxy(_) | Presence::MissingProxy if alike[0].is_awaited(enforcements) => {
                let is_enforced = (!own.is_empty()).then(|| own.iter().all(|(_, it)| it.is_enforced()));
                alike.iter().for_each(|guard| self.count_proxy(guard, is_enforced, progress));
            }
            // Any of them may still hold a deleted policy.
            Presence::OtherProxy if self.deleted || !own.is_empty() => progress.unconfirmable += alike.len(),
            Presence::Nobody(_) if !own.is_empty() => {
                progress.unprotected_count += alike.len();
                let named = alike.iter().take(MAX_LAGGARDS - progress.unprotected.len());
                progress.unprotected.extend(named.filter_map(|guard| UnprotectedWorkload::of(guard.name, &own)));
            }
            _ => {}
        }
    }

    /// `is_enforced` is `None` if the proxy has nothing to do with the named policy.
    fn count_proxy(&self, guard: &Guard<'_>, is_enforced: Option<bool>, progress: &mut PolicyRollout) {
        let proxy = guard.proxy();
        let is_confirmed = proxy.is_some_and(ProxyStatus::is_confirmed);
        let is_enforced = match &self.name {
            None => Some(is_confirmed && proxy.is_some_and(|it| it.pending_policies.is_empty())),
            Some(_) if self.deleted && guard.is_unknown() => Some(false),
            Some(_) => is_enforced,
        };
        progress.affected += usize::from(is_enforced.is_some());
        progress.enforced += usize::from(is_enforced == Some(true));
        // A policy means what it should only with the ports, keys and other policies that go with it.
        let lags = match is_enforced {
            Some(is_enforced) => !is_enforced || !is_confirmed,
            None => proxy.is_some() && guard.is_unknown(),
        };
        if lags && progress.laggards.len() < MAX_LAGGARDS {
            progress.laggards.push(Laggard {
                id: proxy.map_or_else(|| guard.name.to_string(), |proxy| proxy.id.clone()),
                workload: Some(guard.name.clone()),
                state: guard.state(),
                message: proxy.map_or_else(|| Some(MissingProxy::new(guard).message), |proxy| proxy.message.clone()),
            });
        }
    }
}

fn first_errors<'a>(catalog: &Catalog, resources: impl Iterator<Item = (Kind, &'a Meta)>) -> Vec<String> {
    let error = |(kind, meta): (Kind, &Meta)| match meta.diagnostics.iter().find(|found| found.is_error()) {
        Some(error) => Some(error.to_string()),
        None => unguarded_targets(catalog, &catalog.object(&Key { kind, name: meta.name.clone() })?).into_iter().next(),
    };
    resources.filter_map(error).take(MAX_LAGGARDS).collect()
}

impl Rollout {
    pub fn new(subjects: &[Subject], survey: &Survey<'_>) -> Self {
        let start = |Subject { name, deleted, .. }: &Subject| {
            let dry_run = name.as_ref().and_then(|name| survey.catalog.policy(name)).is_some_and(|it| it.dry_run);
            PolicyRollout { name: name.clone(), deleted: *deleted, dry_run, ..Default::default() }
        };
        let mut policies: Vec<PolicyRollout> = subjects.iter().map(start).collect();
        let has_names = subjects.iter().any(|subject| subject.name.is_some());
        // Whether a proxy is current tells all that a question without names needs.
        let is_told = |guard: &Guard<'_>| !has_names && guard.proxy().is_some();
        for alike in survey.guards.chunk_by(|a, b| (is_told(a) && is_told(b)) || a.is_like(b)) {
            let enforcements =
                if is_told(&alike[0]) { Enforcements::new() } else { alike[0].enforcements(&survey.catalog) };
            for (subject, progress) in subjects.iter().zip(&mut policies) {
                if subject.reaches(&alike[0].name.namespace) {
                    subject.count(alike, &enforcements, progress);
                }
            }
        }
        for policy in &mut policies {
            let is_held_up = !policy.laggards.is_empty() || policy.unprotected_count > 0;
            policy.done = !is_held_up && (policy.deleted || policy.enforced > 0);
        }
        let errors: Vec<String> = subjects.iter().flat_map(|subject| subject.errors.iter().cloned()).collect();
        Self { done: errors.is_empty() && policies.iter().all(|it| it.done), errors, policies, ..Self::default() }
    }

    /// Adds what is still open on those of `proxies` that `subjects` can reach. A deleted policy leaves no trace on a
    /// proxy, yet its deletion may have refused someone.
    pub fn note_open_connections<'a>(
        &mut self,
        subjects: &[Subject],
        proxies: impl Iterator<Item = &'a ProxyStatus>,
        now: Timestamp,
    ) {
        for proxy in proxies.filter(|proxy| subjects.iter().any(|subject| subject.reaches(proxy.namespace()))) {
            if self.draining.len() < MAX_LAGGARDS {
                self.draining.extend(DrainingProxy::new(proxy, now));
            }
            let heard_until = proxy.disconnected_at.unwrap_or(now);
            self.checking_streams += usize::from(proxy.streams_checked_by.is_some_and(|due| due > heard_until));
            let has_own_listeners = proxy.kind.as_deref() == Some(OWN_LISTENERS);
            self.undrainable += usize::from(has_own_listeners && proxy.disconnected_at.is_none());
        }
    }

    /// No connection or stream that the policies refuse is open any more.
    pub fn is_drained(&self) -> bool {
        self.done && self.draining.is_empty() && self.checking_streams == 0 && self.undrainable == 0
    }
}
