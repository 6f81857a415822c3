//! Questions about all requests at once: what a change does, who can reach a port, and which rules do nothing.
//!
//! Each answer is a proof, or a request that `rbacd_policy::evaluate` has confirmed, or "unknown".

mod access;
mod changes;
mod engine;
mod idle_rules;
mod meaning;
mod notices;
mod opening;
mod render;
mod report;
mod stand_ins;
mod subjects;
mod summary;

use std::collections::{BTreeSet, HashMap};

pub use access::{Access, Caller, Query, who_can};
pub(crate) use idle_rules::{IdleRules, idle_rules};
pub use opening::{Opening, find_closing, find_opening};
use rbacd_policy::{Catalog, Profile};
pub use render::{markdown, text};
pub use report::{Change, Diff, Effect, Example, Notice, Unknown};
pub use summary::explain_flags;

use self::{changes::Findings, engine::Budget, notices::Notices, subjects::Subjects};

/// The steps that the question about one workload may take: about a second, and 100 MB.
pub const DEFAULT_BUDGET: u64 = 2_000_000;

/// The ports whose open TCP connections an edit closes, with `None` for undeclared ones. Only the compiler knows.
pub type DrainedPorts = fn(&Profile, &Profile) -> BTreeSet<Option<u16>>;

/// Every way in which `new` decides requests otherwise than `old`.
pub fn compare(old: &Catalog, new: &Catalog, budget: u64, drained_ports: DrainedPorts) -> Diff {
    let subjects = Subjects::of(&[old, new]);
    let mut notices = Notices::about_policies(old, new, &subjects);
    let mut diff = Diff { compared: subjects.list.len(), unknown: subjects.doubts.clone(), ..Diff::default() };
    let mut known: HashMap<&[Profile], _> = HashMap::new();
    for subject in &subjects.list {
        notices.add_presence(subject);
        let ([before, after], [was, Some(is)]) = (&subject.profiles[..], &subject.workloads[..]) else { continue };
        let existed = was.is_some();
        if let Some(was) = was {
            let reasons = meaning::changes_of_capture(was, is);
            diff.unknown.extend(reasons.map(|reason| Unknown { workload: subject.name.clone(), reason }));
        }
        if meaning::same_profile(before, after) {
            continue;
        }
        let (findings, drained) = known.entry(&subject.profiles).or_insert_with(|| {
            let mut findings = Findings::of(&subject.name, before, after, Budget(budget));
            findings.widens_under_istio = new.stated_verdicts().is_none()
                && findings.changes.iter().all(|change| change.effect != Effect::Gain)
                && opening::widens_under_istio(before, after, Budget(budget));
            (findings, drained_ports(before, after))
        });
        // Nobody can lose access to a workload that did not exist.
        let changes = findings.changes.iter().filter(|change| existed || change.effect == Effect::Gain);
        diff.changes.extend(changes.map(|change| Change { workload: subject.name.clone(), ..change.clone() }));
        diff.unknown.extend(
            findings.doubts.iter().map(|reason| Unknown { workload: subject.name.clone(), reason: reason.clone() }),
        );
        if existed {
            notices.add_workload(&subject.name, before, after, findings);
            notices.add_drain(&subject.name, drained);
        }
    }
    Diff { notices: notices.into_list(), ..diff }
}
