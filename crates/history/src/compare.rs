//! What changes from one recorded set to another.

use rbacd_analysis::diff::{Diff, DrainedPorts};
use rbacd_policy::{Catalog, Change, Key};

use crate::{OthersRules, PolicySet, Step, plan::put};

/// The resources that differ, and what that does to the workloads that `now` holds.
pub fn compare_sets(
    now: &Catalog,
    namespace: &str,
    [from, to]: [&PolicySet; 2],
    others_rules: OthersRules,
    drained_ports: DrainedPorts,
) -> (Vec<Step>, Diff) {
    let present = now.security_resources_in(namespace);
    let emptied = now.with(present.map(|(kind, meta)| Change::Remove(Key { kind, name: meta.name.clone() })));
    let [old, new] =
        [from, to].map(|set| emptied.with(set.resources().filter_map(|it| put(namespace, it, it.created))));
    (from.steps_to(to), others_rules.diff(&old, &new, namespace, drained_ports))
}
