//! The workloads without a proxy. A rule that only one of them needs will be used once it has one.

use std::collections::{BTreeSet, HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use rbacd_counts::is_counted;
use rbacd_policy::{AuthorizationPolicy, Catalog, Enforcer, Name, Workload};

/// For a standalone proxy to reach another replica, and for that one to list it.
const RECONNECTION: SignedDuration = SignedDuration::from_secs(45);

#[derive(Default)]
pub(super) struct Unprotected {
    /// As the last census found them.
    workloads: Mutex<HashMap<Name, Gap>>,
}

struct Gap {
    noticed: Timestamp,
    policies: Vec<Name>,
}

impl Unprotected {
    /// The policies whose uses have gone unseen. A standalone proxy that was only between two replicas kept its counts.
    pub fn missed_policies(&self, catalog: &Catalog, now: Timestamp) -> BTreeSet<Name> {
        let (mut found, mut missed) = (find(catalog, now), BTreeSet::new());
        let mut workloads = self.workloads.lock();
        for (name, before) in workloads.drain() {
            let is_missed = match found.get_mut(&name) {
                Some(gap) => {
                    gap.noticed = before.noticed;
                    now.duration_since(gap.noticed) > RECONNECTION
                }
                None => !catalog.has_stream(&name),
            };
            if is_missed {
                missed.extend(before.policies);
            }
        }
        *workloads = found;
        missed
    }
}

/// One workload stands for those of its owner that have the same labels.
fn find(catalog: &Catalog, now: Timestamp) -> HashMap<Name, Gap> {
    let (mut owners, mut found) = (HashSet::new(), HashMap::new());
    let counts = |it: &Workload| !it.terminating && !it.marks.has_finished && !it.marks.accepts_gaps;
    let bare = catalog.workloads().filter(|it| counts(it) && matches!(catalog.enforcer(it), Enforcer::None(_)));
    for workload in bare.filter(|workload| owners.insert((workload.owner_name(), &workload.labels))) {
        let has_gap = |it: &AuthorizationPolicy| {
            is_counted(it) && catalog.unprotected(workload, &it.meta, &it.attachment).is_some()
        };
        let profile = catalog.profile(workload);
        let policies = profile.policies.iter().filter(|it| has_gap(it)).map(|it| it.meta.name.clone()).collect();
        found.insert(workload.name.clone(), Gap { noticed: now, policies });
    }
    found
}
