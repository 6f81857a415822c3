//! Whether policies are live: the question behind `rbacd wait`.

use rbacd_policy::Name;
use serde::{Deserialize, Serialize};

use crate::{Index, PolicyRevision, ProxyState, ProxyStatus};

const MAX_LAGGARDS: usize = 50;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rollout {
    pub done: bool,
    /// Faults that waiting will not mend.
    pub errors: Vec<String>,
    pub policies: Vec<PolicyRollout>,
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

impl Index {
    /// No name asks about everything. `expect_deleted` accepts a name that was never seen, as after a restart.
    pub fn subject(&self, name: Option<&Name>, expect_deleted: bool) -> Subject {
        let resources =
            || self.catalog().security_resources().filter(|(_, meta)| name.is_none_or(|name| meta.name == *name));
        let first_errors = resources().filter_map(|(_, meta)| meta.diagnostics.iter().find(|found| found.is_error()));
        let mut errors: Vec<String> = first_errors.take(MAX_LAGGARDS).map(ToString::to_string).collect();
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

impl Subject {
    /// The one namespace whose proxies it can affect, or `None` for all.
    pub fn namespace(&self) -> Option<&str> {
        self.name.as_ref().filter(|_| !self.reaches_all_namespaces).map(|name| &*name.namespace)
    }

    fn affects(&self, proxy: &ProxyStatus) -> bool {
        let in_reach = self
            .namespace()
            .is_none_or(|own| proxy.workload.as_ref().is_some_and(|workload| *workload.namespace == *own));
        let concerns = |name: &Name| match &proxy.policies {
            Some(held) => proxy.pending_policies.contains(name) || held.iter().any(|policy| policy.name == *name),
            // What it holds from an earlier stream is unknown.
            None => true,
        };
        proxy.assigned && in_reach && self.name.as_ref().is_none_or(concerns)
    }

    fn is_enforced_by(&self, proxy: &ProxyStatus) -> bool {
        let held = proxy.policies.as_deref().unwrap_or_default().iter();
        proxy.current
            && held
                .filter(|policy| Some(&policy.name) == self.name.as_ref())
                .all(|policy| self.revisions.contains(policy))
    }

    fn progress(&self, proxies: &[ProxyStatus]) -> PolicyRollout {
        let (enforcing, lagging): (Vec<_>, Vec<_>) =
            proxies.iter().filter(|proxy| self.affects(proxy)).partition(|proxy| self.is_enforced_by(proxy));
        let deleted = self.name.is_some() && self.revisions.is_empty();
        let laggard = |proxy: &&ProxyStatus| Laggard {
            id: proxy.id.clone(),
            workload: proxy.workload.clone(),
            state: proxy.state,
            message: proxy.message.clone(),
        };
        PolicyRollout {
            name: self.name.clone(),
            deleted,
            done: lagging.is_empty() && (deleted || !enforcing.is_empty()),
            affected: enforcing.len() + lagging.len(),
            enforced: enforcing.len(),
            laggards: lagging.iter().take(MAX_LAGGARDS).map(laggard).collect(),
        }
    }
}

impl Rollout {
    pub fn new(subjects: &[Subject], proxies: &[ProxyStatus]) -> Self {
        let errors: Vec<String> = subjects.iter().flat_map(|subject| subject.errors.iter().cloned()).collect();
        let policies: Vec<PolicyRollout> = subjects.iter().map(|subject| subject.progress(proxies)).collect();
        Self { done: errors.is_empty() && policies.iter().all(|policy| policy.done), errors, policies }
    }
}
