//! Workloads that anyone can call.

use std::collections::BTreeSet;

use rbacd_policy::{
    Catalog, Code, Enforcer, Name, Workload,
    well_known::{IGNORE, UNPROTECTED},
};
use rbacd_status::unprotected_workloads;

use crate::Finding;

const NAMED_POLICIES: usize = 3;

/// Those that escape a policy, and those of the mesh that have no ALLOW policy. Replicas make one finding.
pub fn check_workloads(catalog: &Catalog) -> Vec<Finding> {
    let (mut findings, mut escaped) = (BTreeSet::new(), BTreeSet::new());
    for found in unprotected_workloads(catalog) {
        let policies: Vec<String> = found.policies.iter().take(NAMED_POLICIES).map(Name::to_string).collect();
        let more = if found.policies.len() > policies.len() { " and more" } else { "" };
        let message = format!("it is selected by {}{more}, but {}", policies.join(", "), found.finding());
        findings.extend(catalog.workload(&found.workload).map(|it| finding(it, UNPROTECTED, message, found.remedy)));
        escaped.insert(found.workload);
    }
    for workload in catalog.workloads().filter(|it| !it.marks.accepts_gaps && !it.marks.has_finished) {
        if catalog.waypoint_run_by(workload).is_some() {
            continue;
        }
        findings.extend(open_waypoints(catalog, workload));
        let profile = catalog.effective_profile(workload);
        if profile.denies_by_default() || (profile.refuses_bypass() && profile.unguarded.is_empty()) {
            continue;
        }
        let accept = format!("or accept that with the annotation {IGNORE}: {UNPROTECTED} on the workload");
        if let Enforcer::None(gap) = catalog.enforcer(workload) {
            let is_accepted = profile.resources().any(|(_, meta)| meta.ignores(Code::Unprotected));
            if catalog.is_in_mesh(&workload.name.namespace) && !is_accepted && !escaped.contains(&workload.name) {
                let message = format!("no ALLOW policy selects it, and {}", gap.cause());
                findings.insert(finding(workload, UNPROTECTED, message, format!("{}; {accept}", gap.remedy())));
            }
        } else {
            let message = "no ALLOW policy selects it, so it admits every caller that nothing refuses".to_owned();
            let remedy = format!("add one, which `rbacd suggest` can draft, {accept}");
            findings.insert(finding(workload, "no-allow-policy", message, remedy));
        }
    }
    findings.into_iter().collect()
}

/// The workload's own ALLOW policies see only the waypoint.
fn open_waypoints(catalog: &Catalog, workload: &Workload) -> Vec<Finding> {
    let open = catalog.detours(workload).into_iter().filter_map(|(front, binding)| {
        let gateway = binding.gateway().filter(|it| !catalog.waypoint_profile(it, front).denies_by_default())?;
        let message = format!(
            "the waypoint {} has no ALLOW policy for {}, so it passes on every caller that nothing refuses",
            gateway.name,
            front.via()
        );
        Some(finding(
            workload,
            "no-allow-policy",
            message,
            "add one that targets the Service or the waypoint".to_owned(),
        ))
    });
    open.collect()
}

fn finding(workload: &Workload, code: &'static str, message: String, remedy: String) -> Finding {
    let (namespace, object) =
        (Some(workload.name.namespace.to_string()), format!("Workload {}", workload.owner_name()));
    Finding { namespace, object, code, message, remedy }
}
