//! Whether policies are live: the question behind `rbacd wait`.

use std::{collections::BTreeSet, fmt};

use jiff::Timestamp;
use rbacd_envoy::Role;
use rbacd_policy::{Catalog, Meta, Name, Workload};
use serde::{Deserialize, Serialize};

use crate::{Drain, Index, PolicyRevision, ProxyState, ProxyStatus};

const MAX_LAGGARDS: usize = 50;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    pub done: bool,
    /// Faults that waiting will not mend.
    pub errors: Vec<String>,
    pub policies: Vec<PolicyRollout>,
    /// The first few affected proxies that still drain connections which earlier policies admitted.
    #[serde(default)]
    pub draining: Vec<DrainingProxy>,
    /// How many affected proxies may yet report an open stream that is refused now.
    #[serde(default)]
    pub checking_streams: usize,
    /// How many affected proxies have listeners of their own, which rbacd cannot drain.
    #[serde(default)]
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
    /// `None` unless it is draining.
    pub fn new(proxy: &ProxyStatus) -> Option<Self> {
        (!proxy.draining.is_empty()).then(|| Self {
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyRollout {
    /// `None` stands for all policies.
    pub name: Option<Name>,
    pub deleted: bool,
    pub done: bool,
    pub affected: usize,
    pub enforced: usize,
    /// The first few.
    pub laggards: Vec<Laggard>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Laggard {
    pub id: String,
    pub workload: Option<Name>,
    pub state: ProxyState,
    pub message: Option<String>,
}

/// What a rollout is about, copied out of the index so that proxies are read without its lock.
#[derive(Clone, Debug)]
pub struct Subject {
    name: Option<Name>,
    /// The resources of that name, of any kind.
    revisions: Vec<PolicyRevision>,
    reaches_all_namespaces: bool,
    errors: Vec<String>,
}

/// A Pod that runs with a sidecar which no replica knows. What it enforces is unknown.
#[derive(Clone, Debug)]
pub struct AbsentPod {
    pub name: Name,
    /// Those that select it.
    policies: Vec<Name>,
}

impl AbsentPod {
    /// `None` unless a proxy is expected of `workload`.
    pub fn new(catalog: &Catalog, workload: &Workload) -> Option<Self> {
        let policies = || catalog.profile(workload).resources().map(|(_, meta)| meta.name.clone()).collect();
        (workload.has_our_sidecar && workload.running)
            .then(|| Self { name: workload.name.clone(), policies: policies() })
    }
}

impl Index {
    /// Asks about everything, but reports only the faults of policies in `namespaces`.
    pub fn subject_within(&self, namespaces: &BTreeSet<String>) -> Subject {
        let resources = self.catalog().security_resources().map(|(_, meta)| meta);
        let within = resources.filter(|meta| namespaces.contains(&*meta.name.namespace));
        Subject { name: None, revisions: Vec::new(), reaches_all_namespaces: true, errors: first_errors(within) }
    }

    /// No name asks about everything. `expect_deleted` accepts a name that was never seen, as after a restart.
    pub fn subject(&self, name: Option<&Name>, expect_deleted: bool) -> Subject {
        let resources =
            || self.catalog().security_resources().filter(|(_, meta)| name.is_none_or(|name| meta.name == *name));
        let mut errors = first_errors(resources().map(|(_, meta)| meta));
        let revisions: Vec<_> =
            resources().filter(|_| name.is_some()).map(|(kind, meta)| PolicyRevision::new(kind, meta)).collect();
        match name {
            Some(name) if expect_deleted && !revisions.is_empty() => {
                errors.push(format!("{name} has not been deleted"))
            }
            Some(name) if !expect_deleted && revisions.is_empty() && !self.was_deleted(name) => {
                errors.push(format!("there is no policy {name}; if you have deleted it, add --deleted"));
            }
            _ => {}
        }
        let reaches_all_namespaces = name.is_none_or(|name| *name.namespace == *self.catalog().mesh().root_namespace);
        Subject { name: name.cloned(), revisions, reaches_all_namespaces, errors }
    }
}

fn first_errors<'a>(resources: impl Iterator<Item = &'a Meta>) -> Vec<String> {
    let errors = resources.filter_map(|meta| meta.diagnostics.iter().find(|found| found.is_error()));
    errors.take(MAX_LAGGARDS).map(ToString::to_string).collect()
}

impl Subject {
    /// The one namespace whose proxies it can affect, or `None` for all.
    pub fn namespace(&self) -> Option<&str> {
        self.name.as_ref().filter(|_| !self.reaches_all_namespaces).map(|name| &*name.namespace)
    }

    fn reaches(&self, proxy: &ProxyStatus) -> bool {
        self.namespace().is_none_or(|own| proxy.workload.as_ref().is_some_and(|workload| *workload.namespace == *own))
    }

    fn affects(&self, proxy: &ProxyStatus) -> bool {
        let concerns = |name: &Name| match &proxy.policies {
            Some(held) => proxy.pending_policies.contains(name) || held.iter().any(|policy| policy.name == *name),
            // What it holds from an earlier stream is unknown.
            None => true,
        };
        proxy.assigned && self.reaches(proxy) && self.name.as_ref().is_none_or(concerns)
    }

    fn is_enforced_by(&self, proxy: &ProxyStatus) -> bool {
        let held = proxy.policies.as_deref().unwrap_or_default().iter();
        proxy.current
            && held
                .filter(|policy| Some(&policy.name) == self.name.as_ref())
                .all(|policy| self.revisions.contains(policy))
    }

    fn progress(&self, proxies: &[ProxyStatus], absent: &[AbsentPod]) -> PolicyRollout {
        let (enforcing, lagging): (Vec<_>, Vec<_>) =
            proxies.iter().filter(|proxy| self.affects(proxy)).partition(|proxy| self.is_enforced_by(proxy));
        let deleted = self.name.is_some() && self.revisions.is_empty();
        let laggard = |proxy: &&ProxyStatus| Laggard {
            id: proxy.id.clone(),
            workload: proxy.workload.clone(),
            state: proxy.state,
            message: proxy.message.clone(),
        };
        let may_hold_it = |pod: &&AbsentPod| {
            self.namespace().is_none_or(|own| *pod.name.namespace == *own)
                && self.name.as_ref().is_none_or(|name| deleted || pod.policies.contains(name))
        };
        let absent: Vec<&AbsentPod> = absent.iter().filter(may_hold_it).collect();
        let absentee = |pod: &&AbsentPod| Laggard {
            id: pod.name.to_string(),
            workload: Some(pod.name.clone()),
            state: ProxyState::Disconnected,
            message: Some("the Pod runs with a sidecar, which is connected to no replica".to_owned()),
        };
        PolicyRollout {
            name: self.name.clone(),
            deleted,
            done: lagging.is_empty() && absent.is_empty() && (deleted || !enforcing.is_empty()),
            affected: enforcing.len() + lagging.len() + absent.len(),
            enforced: enforcing.len(),
            laggards: lagging.iter().map(laggard).chain(absent.iter().map(absentee)).take(MAX_LAGGARDS).collect(),
        }
    }
}

impl Rollout {
    pub fn new(subjects: &[Subject], proxies: &[ProxyStatus]) -> Self {
        Self::with_absent(subjects, proxies, &[])
    }

    pub fn with_absent(subjects: &[Subject], proxies: &[ProxyStatus], absent: &[AbsentPod]) -> Self {
        let errors: Vec<String> = subjects.iter().flat_map(|subject| subject.errors.iter().cloned()).collect();
        let policies: Vec<PolicyRollout> = subjects.iter().map(|subject| subject.progress(proxies, absent)).collect();
        Self {
            done: errors.is_empty() && policies.iter().all(|policy| policy.done),
            errors,
            policies,
            ..Self::default()
        }
    }

    /// Adds what is still open on those of `proxies` that `subjects` can reach. A deleted policy leaves no trace on a
    /// proxy, yet its deletion may have refused someone.
    pub fn note_open_connections<'a>(
        &mut self,
        subjects: &[Subject],
        proxies: impl Iterator<Item = &'a ProxyStatus>,
        now: Timestamp,
    ) {
        for proxy in proxies.filter(|proxy| subjects.iter().any(|subject| subject.reaches(proxy))) {
            if self.draining.len() < MAX_LAGGARDS {
                self.draining.extend(DrainingProxy::new(proxy));
            }
            let heard_until = proxy.disconnected_at.unwrap_or(now);
            self.checking_streams += usize::from(proxy.streams_checked_by.is_some_and(|due| due > heard_until));
            let has_own_listeners = proxy.kind.as_deref() == Some(Role::OwnListeners.word());
            self.undrainable += usize::from(has_own_listeners && proxy.disconnected_at.is_none());
        }
    }

    /// No connection or stream that the policies refuse is open any more.
    pub fn is_drained(&self) -> bool {
        self.done && self.draining.is_empty() && self.checking_streams == 0 && self.undrainable == 0
    }
}
