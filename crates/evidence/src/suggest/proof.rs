//! Takes a suggested policy only once it is proved to admit nothing that the enforced ones refuse.
//!
//! The proof is for adding it beside them. In place of their ALLOW policies it admits no more than that.

use rbacd_analysis::diff::{DEFAULT_BUDGET, find_opening};
use rbacd_policy::{Catalog, Change, Enforcer, Name, Object, Shared, read_document};
use serde_json::Value;

use crate::Evidence;

#[derive(Debug, thiserror::Error)]
pub(super) enum Unproved {
    #[error("it would admit requests to {0} that the enforced policies refuse")]
    Opens(Name),
    #[error("it cannot be proved to admit nothing that the enforced policies refuse: {0}")]
    Unknown(String),
    #[error("it would not be a valid policy")]
    Invalid,
}

pub(super) struct Prover {
    enforced: Catalog,
    /// With the policies that it has taken.
    taken: Catalog,
}

impl Prover {
    pub fn new(catalog: &Catalog, evidence: &Evidence) -> Self {
        let gone = evidence.files.iter().filter(|file| catalog.workload(&file.workload).is_none());
        let all = catalog.with(gone.map(|file| Change::Put(Object::Workload(Shared::new(file.workload(catalog))))));
        // Nothing opens on a workload without a proxy, until it gets one.
        let ours = all.workloads().filter(|it| matches!(all.enforcer(it), Enforcer::Rbacd | Enforcer::None(_)));
        let ours = Vec::from_iter(ours.map(|workload| &workload.name).chain(evidence.workloads()).cloned());
        let enforced = all.with_streams(ours);
        Self { taken: enforced.clone(), enforced }
    }

    /// Applying a policy of this name would replace one that counts.
    pub fn is_taken(&self, name: &Name) -> bool {
        self.taken.policy(name).is_some_and(|policy| !policy.dry_run)
    }

    pub fn take(&mut self, document: &Value) -> Result<(), Unproved> {
        let policy = match read_document(&document.clone().into(), None).objects.pop() {
            Some((Object::AuthorizationPolicy(policy), _)) if policy.meta.is_valid() => policy,
            _ => return Err(Unproved::Invalid),
        };
        let (namespace, put) = (&*policy.meta.name.namespace, Change::Put(Object::AuthorizationPolicy(policy.clone())));
        let enforced = self.enforced.reached_from(namespace);
        let mut selected = enforced.workloads().filter(|workload| policy.attachment.selects(namespace, workload));
        // Where no ALLOW policy is enforced, the first one can only refuse.
        if selected.any(|workload| enforced.effective_profile(workload).denies_by_default()) {
            let before = self.taken.reached_from(namespace);
            match find_opening(&before.with([put.clone()]), &before, &enforced, DEFAULT_BUDGET) {
                Ok(None) => {}
                Ok(Some(opening)) => return Err(Unproved::Opens(opening.workload)),
                Err(unknown) => return Err(Unproved::Unknown(unknown.reason)),
            }
        }
        self.taken.apply(put);
        Ok(())
    }
}
