//! What bears on access, but is beyond the model. Each such edit makes the answer unknown.

use std::collections::BTreeSet;

use rbacd_policy::{
    Action, Binding, Catalog, Enforcer, Key, Kind, Name, Object, Service, Via, Workload, canonical_labels,
    well_known::REVISION,
};

use super::{Unknown, edits::Edits, stand_ins::ANY, subjects::Subject, variants::ports_in_rules};
use crate::{
    hops::{IS_WAYPOINT, doubts_about_all},
    selector::doubt_about_injection,
};

/// Why an answer about the calls to `workload` may be wrong.
pub fn blind_spots(catalog: &Catalog, workload: &Workload) -> Vec<String> {
    let mut reasons = BTreeSet::from_iter(catalog.waypoint_run_by(workload).map(|_| IS_WAYPOINT.to_owned()));
    reasons.extend(doubt_about_injection(catalog, workload));
    for (front, binding) in catalog.detours(workload) {
        reasons.extend(doubts_about_all(catalog, &catalog.detour_profile(workload, front, &binding)));
    }
    Vec::from_iter(reasons)
}

/// The doubts about one workload. `differs` tells whether its profiles do.
pub fn about_subject(catalogs: &[Catalog], subject: &Subject, edits: &Edits, differs: bool) -> Vec<String> {
    let mut reasons = Vec::new();
    let [before, after] = &subject.profiles[..] else { return reasons };
    if differs {
        let sides = catalogs.iter().zip(&subject.profiles);
        reasons.extend(BTreeSet::from_iter(sides.flat_map(|(catalog, profile)| doubts_about_all(catalog, profile))));
    }
    if let (true, Some(Via::Direct), [_, new], [_, Some(is)]) =
        (differs, &subject.via, catalogs, &subject.workloads[..])
        && !is.is_live()
    {
        let missing = new.detours(is).into_iter().find(|(_, binding)| matches!(binding, Binding::Missing(_)));
        reasons.extend(missing.and_then(|(_, binding)| {
            Some(format!("the waypoint {} is not in the input, so all calls fail; add its manifest", binding.name()?))
        }));
    }
    if let ([old, new], [Some(was), Some(is)]) = (catalogs, &subject.workloads[..])
        && (old.revision_of(was).is_some() || old.enforcer(was) == Enforcer::Ztunnel)
        && new.revision_of(is).is_none()
        && new.enforcer(is) == Enforcer::Rbacd
        && is.marks.sidecar.is_none()
    {
        reasons.push("no label asks for its proxy any more; add its Namespace, if that does".to_owned());
    }
    if let ([old, new], [was, Some(is)], false) = (catalogs, &subject.workloads[..], subject.is_detour()) {
        let versions = [&**was.as_ref().unwrap_or(is), is];
        reasons.extend(moved_ports([old, new], versions, subject));
        reasons.extend(changed_injected_labels(catalogs, versions));
    }
    if let (Some(Ok(old)), Some(Ok(new))) = (&before.authorizer, &after.authorizer)
        && old == new
    {
        let entry = new.entry.as_ref().and_then(|name| edits.get(Kind::ServiceEntry, name));
        let place = entry.or_else(|| edits.get(Kind::Service, &new.service_name()?));
        reasons.extend(place.map(|key| format!("{key} changes, so another external authorizer may answer")));
    }
    if !subject.is_known && !ports_in_rules(subject).is_empty() {
        let has_named_port = subject.workloads.iter().flatten().any(|workload| !workload.ports.is_empty());
        let route = subject.edited_routes(edits).find(|object| has_named_port || matches!(object, Object::Gateway(_)));
        reasons.extend(route.map(|route| {
            format!(
                "{} changes, and which port of the workload it leads to is not known; add its manifest",
                route.key()
            )
        }));
    }
    reasons
}

/// Requests are compared port by port, so a call that lands on another port escapes the comparison.
fn moved_ports([old, new]: [&Catalog; 2], [was, is]: [&Workload; 2], subject: &Subject) -> Vec<String> {
    let mut reasons = Vec::new();
    for service in new.services_in(&is.name.namespace).filter(|service| service.selects(is)) {
        let is_forerunner = |it: &Service| match old.service(&service.name) {
            Some(_) => it.name == service.name,
            None => new.service(&it.name).is_none(),
        };
        let forerunners = old.services_in(&is.name.namespace).filter(|it| is_forerunner(it) && it.selects(was));
        let earlier = Vec::from_iter(forerunners.flat_map(|it| &it.ports));
        for port in &service.ports {
            let mut same = Vec::from_iter(earlier.iter().filter(|it| it.port == port.port));
            if same.is_empty() {
                same.extend(earlier.iter().filter(|it| it.name == port.name));
            }
            let before = BTreeSet::from_iter(same.iter().filter_map(|it| it.target_on(was)));
            let Some(to) = port.target_on(is).filter(|to| !before.is_empty() && !before.contains(to)) else { continue };
            let named = ports_in_rules(subject);
            reasons.extend(before.iter().find(|from| named.contains(from) || named.contains(&to)).map(|from| {
                format!("Service {} leads to port {to} instead of {from}, and a rule names one of them", service.name)
            }));
        }
    }
    reasons
}

/// A manifest does not show the labels that injection derives from its own.
fn changed_injected_labels(catalogs: &[Catalog], [was, is]: [&Workload; 2]) -> Vec<String> {
    let [before, after] = [was, is].map(|it| canonical_labels(&it.labels, &it.name.name));
    let mut reasons = Vec::new();
    for ((key, from), (_, to)) in before.iter().zip(&after).filter(|(old, new)| old != new) {
        let selects_by_it = |catalog: &Catalog| {
            let selects = |it: Object| it.attachment()?.selector.get(key).map(|value| value == from || value == to);
            catalog.under_root(&[&is.name.namespace]).objects().filter_map(selects).any(|selects| selects)
        };
        if !is.labels.contains_key(key) && catalogs.iter().any(selects_by_it) {
            reasons.push(format!("injection changes its label {key}, by which a policy selects"));
        }
    }
    reasons
}

/// The doubts about the edited security resources that reached no subject.
pub fn about_resources(catalogs: &[Catalog], edits: &Edits, subjects: &[Subject]) -> Vec<Unknown> {
    let reached: BTreeSet<&Key> = subjects.iter().flat_map(|subject| subject.causes(edits)).collect();
    let mut doubts = BTreeSet::new();
    for catalog in catalogs {
        for object in catalog.objects().filter(can_refuse) {
            let key = object.key();
            if edits.keys.contains(&key)
                && !reached.contains(&key)
                && let Some(why) = unreached(catalog, &object)
            {
                let reason = format!("{key} changes, but was compared on no workload: {why}");
                doubts.insert((Name::new(&key.name.namespace, ANY), reason));
            }
        }
    }
    doubts.into_iter().map(|(workload, reason)| Unknown { workload, reason }).collect()
}

fn can_refuse(object: &Object) -> bool {
    match object {
        Object::AuthorizationPolicy(policy) if policy.action == Action::Custom => true,
        Object::AuthorizationPolicy(policy) => !policy.dry_run && policy.action != Action::Audit,
        other => other.meta().is_some(),
    }
}

/// `None` if it is rightly so: a PeerAuthentication gives way to an older one, and means nothing to a gateway; a
/// target may have no waypoint; istiod gives ztunnel no policy with an empty selector.
fn unreached(catalog: &Catalog, object: &Object) -> Option<String> {
    let (meta, attachment) = (object.meta()?, object.attachment()?);
    let unenforced = catalog.unenforced_targets(&meta.name.namespace, attachment).len();
    let is_idle = object.key().kind == Kind::PeerAuthentication
        || attachment.has_empty_selector
        || (unenforced > 0 && unenforced == attachment.targets.len());
    match meta.labels.get(REVISION) {
        _ if is_idle && meta.is_seen_by(catalog.revision()) => None,
        Some(revision) => {
            Some(format!("those in its reach name another revision than {revision:?}, which may be a tag"))
        }
        None => Some("add the manifests of those that it selects".to_owned()),
    }
}
