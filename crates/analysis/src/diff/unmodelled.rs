//! What bears on access, but is beyond the model. Each such edit makes the answer unknown.

use std::collections::BTreeSet;

use rbacd_policy::{
    Action, Catalog, Enforcer, Gateway, GatewayApi, Key, Kind, Name, Object, Target, Workload,
    well_known::{REVISION, USE_WAYPOINT},
};

use super::{Unknown, edits::Edits, stand_ins::ANY, subjects::Subject, variants::ports_in_rules};

pub const ZTUNNEL: &str =
    "ztunnel and any waypoint enforce its policies, and only what a sidecar would decide is modelled";

/// Why an answer about the calls to `workload` may be wrong.
pub fn blind_spots(catalog: &Catalog, workload: &Workload) -> Vec<String> {
    let mut reasons = Vec::from_iter((catalog.enforcer(workload) == Enforcer::Ztunnel).then(|| ZTUNNEL.to_owned()));
    if catalog.gateways().any(|gateway| is_waypoint(gateway) && gateway.selects(workload)) {
        reasons.push("it is a waypoint, and only what a gateway would decide is modelled".to_owned());
    }
    reasons
}

/// The doubts about one workload. `differs` tells whether its profiles do.
pub fn about_subject(catalogs: &[Catalog], subject: &Subject, edits: &Edits, differs: bool) -> Vec<String> {
    let mut reasons = Vec::new();
    let [before, after] = &subject.profiles[..] else { return reasons };
    if subject.enforcers.contains(&Enforcer::Ztunnel) {
        let is_moved = subject.enforcers.iter().any(|enforcer| *enforcer != Enforcer::Ztunnel);
        if differs || is_moved || (edits.reach_all && after.resources().next().is_some()) {
            reasons.push(ZTUNNEL.to_owned());
        }
    }
    if let ([old, new], [Some(was), Some(is)]) = (catalogs, &subject.workloads[..])
        && old.revision_of(was).is_some()
        && new.revision_of(is).is_none()
        && new.enforcer(is) == Enforcer::Rbacd
        && is.marks.sidecar.is_none()
    {
        reasons.push("no label asks for its sidecar any more; add its Namespace, if that does".to_owned());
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

/// The doubts about security resources: those that a waypoint enforces, and those that reached no subject.
pub fn about_resources(catalogs: &[Catalog], edits: &Edits, subjects: &[Subject]) -> Vec<Unknown> {
    let reached: BTreeSet<&Key> = subjects.iter().flat_map(|subject| subject.causes(edits)).collect();
    let mut doubts = BTreeSet::new();
    for catalog in catalogs {
        let resources = Vec::from_iter(catalog.objects().filter(can_refuse));
        let for_waypoints = resources.iter().filter(|object| targets(object).any(|target| !target.is_gateway()));
        let with_waypoints: BTreeSet<_> = for_waypoints.map(|object| object.key().name.namespace).collect();
        for object in &resources {
            let key = object.key();
            let (namespace, is_edited) = (&key.name.namespace, edits.keys.contains(&key));
            let may_be_waypoint = with_waypoints.contains(namespace);
            let reason = match targets(object).find(|it| needs_waypoint(catalog, namespace, it, may_be_waypoint)) {
                Some(target) if is_edited => format!("{key} changes, and targets {target}; waypoints are not modelled"),
                Some(target) if may_change_calls(catalogs, edits, subjects, namespace, target) => format!(
                    "the calls that reach {target} may change, and {key} targets it; waypoints are not modelled"
                ),
                None if is_edited && !reached.contains(&key) => match unreached(catalog, object) {
                    Some(why) => format!("{key} changes, but was compared on no workload: {why}"),
                    None => continue,
                },
                _ => continue,
            };
            doubts.insert((Name::new(namespace, ANY), reason));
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

fn targets(object: &Object) -> impl Iterator<Item = &Target> {
    object.attachment().into_iter().flat_map(|attachment| &attachment.targets)
}

fn is_waypoint(gateway: &Gateway) -> bool {
    gateway.class.contains("waypoint")
}

fn needs_waypoint(catalog: &Catalog, namespace: &str, target: &Target, if_absent: bool) -> bool {
    let key = Key { kind: Kind::Gateway(GatewayApi::Kubernetes), name: Name::new(namespace, &target.name) };
    match catalog.object(&key) {
        _ if !target.is_gateway() => true,
        Some(Object::Gateway(gateway)) => is_waypoint(&gateway),
        _ => if_absent,
    }
}

/// Whether an edit may send other calls through the waypoint of `target`, or send calls round it.
fn may_change_calls(
    catalogs: &[Catalog],
    edits: &Edits,
    subjects: &[Subject],
    namespace: &str,
    target: &Target,
) -> bool {
    let is_mesh_wide = catalogs.iter().any(|catalog| catalog.mesh().root_namespace == namespace);
    let is_in_reach = |name: &Name| is_mesh_wide || *name.namespace == *namespace;
    let names_service = matches!(target.kind.as_str(), "Service" | "ServiceEntry");
    let is_rerouted = edits.keys.iter().any(|key| match key.kind {
        Kind::Gateway(GatewayApi::Kubernetes) => true,
        Kind::Namespace => is_in_reach(&key.name),
        Kind::Service | Kind::ServiceEntry => {
            is_in_reach(&key.name) && (!names_service || *key.name.name == target.name)
        }
        _ => false,
    });
    let is_relabelled = |subject: &Subject| match &subject.workloads[..] {
        [Some(old), Some(new)] => {
            is_in_reach(&new.name) && old.labels.get(USE_WAYPOINT) != new.labels.get(USE_WAYPOINT)
        }
        _ => false,
    };
    edits.reach_all || is_rerouted || subjects.iter().any(is_relabelled)
}

/// `None` if it is rightly so: a PeerAuthentication gives way to an older one, and means nothing to a gateway.
fn unreached(catalog: &Catalog, object: &Object) -> Option<String> {
    let meta = object.meta()?;
    match meta.labels.get(REVISION) {
        _ if object.key().kind == Kind::PeerAuthentication && meta.is_seen_by(catalog.revision()) => None,
        Some(revision) => {
            Some(format!("those in its reach name another revision than {revision:?}, which may be a tag"))
        }
        None => Some("add the manifests of those that it selects".to_owned()),
    }
}
