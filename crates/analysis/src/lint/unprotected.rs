//! Resources that select a workload, or a port of one, that no proxy guards.

use std::collections::{BTreeMap, BTreeSet};

use rbacd_policy::{Attachment, Code, Gap, Unprotected};

use super::{
    findings::{Findings, listed},
    ports::port_list,
    world::World,
};

pub(super) fn check(world: &World<'_>, attachment: &Attachment, out: &mut Findings<'_>) {
    let mut by_gap: BTreeMap<Gap, BTreeSet<String>> = BTreeMap::new();
    let groups = world.selected_by(&out.key).into_iter().filter(|group| !group.profile.unguarded.is_empty());
    for workload in groups.flat_map(|group| &group.members) {
        let Some(Unprotected { gap, ports }) = world.catalog.unprotected(workload, out.meta, attachment) else {
            continue;
        };
        let place = match (gap, ports.is_empty()) {
            (_, false) => format!("{} of {}", port_list(&ports), workload.name),
            (Gap::ExcludedPort, true) => format!("most ports of {}", workload.name),
            (_, true) => workload.name.to_string(),
        };
        by_gap.entry(gap).or_default().insert(place);
    }
    if by_gap.is_empty() {
        return;
    }
    let places = Vec::from_iter(by_gap.iter().map(|(gap, places)| format!("{} ({})", listed(places), gap.cause())));
    let remedies: BTreeSet<&str> = by_gap.keys().map(|gap| gap.remedy()).collect();
    let message = format!("nothing enforces this policy on {}", places.join(", nor on "));
    let remedy = format!(
        "{}; to accept the gap, annotate the Pod or the policy with rbacd.io/ignore: unprotected",
        Vec::from_iter(remedies).join("; ")
    );
    out.warn(attachment.position, Code::Unprotected, message, remedy);
}
