//! Limits that only several resources together can pass.

use std::collections::HashSet;

use rbacd_policy::{Code, Diagnostic, Kind, MAX_KEY_SOURCES_PER_NAMESPACE, RequestAuthentication};

use super::{findings::Findings, world::World};

/// An error of the workload and not of a policy, or one tenant could have the webhook refuse every mesh-wide edit.
/// A namespace that is past its budget gets one.
pub(super) fn closed_workloads(world: &World<'_>) -> Vec<Diagnostic> {
    let mut told = HashSet::new();
    let closed = world.groups.iter().filter_map(|group| {
        let excess = group.profile.excess.as_ref().filter(|excess| excess.denies_all)?;
        if excess.is_of_namespace {
            let namespace = &group.workload.name.namespace;
            let message = format!("on each workload of {namespace} {}", excess.reason);
            let error = Diagnostic::error(Code::LimitExceeded, message, excess.remedy);
            return told.insert(namespace).then(|| error.about(format!("{} {namespace}", Kind::Namespace)));
        }
        let error = Diagnostic::error(Code::LimitExceeded, format!("on {group} {}", excess.reason), excess.remedy);
        Some(error.about(format!("{} {}", Kind::Workload(group.workload.kind), group.workload.name)))
    });
    closed.collect()
}

pub(super) fn left_out(world: &World<'_>, out: &mut Findings<'_>) {
    for group in world.selected_by(&out.key) {
        let Some(excess) = &group.profile.excess else { continue };
        if excess.left_out().any(|(kind, meta)| kind == out.key.kind && meta.name == out.key.name) {
            out.warn(out.meta.position, Code::LimitExceeded, format!("on {group} {}", excess.reason), excess.remedy);
            return;
        }
    }
}

pub(super) fn key_sources(world: &World<'_>, policy: &RequestAuthentication, out: &mut Findings<'_>) {
    let namespace = &policy.meta.name.namespace;
    for rule in &policy.rules {
        if rule.key_source.as_ref().is_some_and(|source| !world.catalog.is_fetched_for(namespace, source)) {
            let message = format!(
                "{namespace} has over {MAX_KEY_SOURCES_PER_NAMESPACE} key sets to fetch, so this rule gets no keys and \
                 refuses every token"
            );
            out.warn(rule.position, Code::LimitExceeded, message, "put the keys in `jwks`, or use fewer issuers");
        }
    }
}
