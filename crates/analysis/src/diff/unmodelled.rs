//! What bears on access, but is beyond the model. Each such edit makes the answer unknown.

use std::collections::BTreeSet;

use rbacd_policy::{Action, Binding, Catalog, Enforcer, Key, Kind, Name, Object, Via, Workload, well_known::REVISION};

use super::{Unknown, edits::Edits, stand_ins::ANY, subjects::Subject, variants::ports_in_rules};
use crate::hops::{IS_WAYPOINT, doubts_about_all};

/// Why an answer about the calls to `workload` may be wrong.
pub fn blind_spots(catalog: &Catalog, workload: &Workload) -> Vec<String> {
    let mut reasons = BTreeSet::from_iter(catalog.waypoint_run_by(workload).map(|_| IS_WAYPOINT.to_owned()));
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
        reasons.extend(moved_ports([old, new], [was.as_ref().unwrap_or(is), is], subject));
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
        let renamed =
            || old.services_in(&is.name.namespace).find(|it| it.selects(was) && new.service(&it.name).is_none());
        let Some(earlier) = old.service(&service.name).or_else(renamed).filter(|it| it.selects(was)) else { continue };
        for port in &service.ports {
            let by_number = earlier.ports.iter().find(|it| it.port == port.port);
            let same = by_number.or_else(|| earlier.ports.iter().find(|it| it.name == port.name));
            if let (Some(from), Some(to)) = (same.and_then(|it| it.target_on(was)), port.target_on(is))
                && from != to
                && !ports_in_rules(subject).is_disjoint(&BTreeSet::from([from, to]))
            {
                let name = &service.name;
                reasons
                    .push(format!("Service {name} leads to port {to} instead of {from}, and a rule names one of them"));
            }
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
