//! What else a workload may be, where the input does not say.

use std::collections::BTreeSet;

use rbacd_policy::{
    Attachment, Catalog, Change, Condition, Enforcer, GatewayApi, Key, Kind, Meta, Name, Object, PortSet, Profile,
    Protocol, Rule, Verdicts, well_known::REVISION,
};

use super::{edits::Edits, subjects::Subject};

pub fn add_variants(subjects: &mut Vec<Subject>, catalogs: &[Catalog], edits: &Edits) {
    let others = catalogs.iter().flat_map(Catalog::of_other_revisions).filter_map(Object::meta);
    let revisions: BTreeSet<&String> = others.filter_map(|meta| meta.labels.get(REVISION)).collect();
    let unstated = Vec::from_iter(subjects.iter().filter(|subject| !states_revision(subject, catalogs)).cloned());
    for revision in revisions {
        let catalogs = Vec::from_iter(catalogs.iter().map(|catalog| as_read_by(catalog, revision)));
        subjects.extend(unstated.iter().filter_map(|subject| of_revision(subject, &catalogs, revision, edits)));
    }
    let mut add = |make: &dyn Fn(&Subject) -> Option<Subject>| {
        let variants = Vec::from_iter(subjects.iter().filter_map(make));
        subjects.extend(variants);
    };
    add(&with_proxy);
    add(&|subject| as_waypoint(subject, catalogs));
    add(&with_tcp_ports);
}

fn variant(subject: &Subject, what: &str, edit: impl Fn(&mut Profile)) -> Subject {
    let name = Name::new(&subject.name.namespace, &format!("{} [{what}]", subject.name.name));
    let mut variant = Subject { name, is_guess: true, ..subject.clone() };
    variant.profiles.iter_mut().for_each(edit);
    variant
}

fn states_revision(subject: &Subject, catalogs: &[Catalog]) -> bool {
    let sides = catalogs.iter().zip(&subject.workloads);
    sides.filter_map(|(catalog, workload)| Some(catalog.revision_of(workload.as_ref()?))).all(|it| it.is_some())
}

/// Another revision is Istio's.
fn as_read_by(catalog: &Catalog, revision: &str) -> Catalog {
    let mesh = Change::Mesh((**catalog.mesh()).clone());
    let read = Catalog::new(revision).with([mesh].into_iter().chain(catalog.objects().map(Change::Put)));
    read.with_verdicts(catalog.stated_verdicts().or(Some(Verdicts::Istio)))
}

/// A workload that names no revision may belong to any.
fn of_revision(subject: &Subject, catalogs: &[Catalog], revision: &str, edits: &Edits) -> Option<Subject> {
    let Subject { profiles, .. } = Subject::new(catalogs, subject.workloads.clone())?;
    let is_its = |(_, meta): &(Kind, &Meta)| meta.labels.get(REVISION).is_some_and(|label| label == revision);
    let labelled = Vec::from_iter(profiles.iter().flat_map(Profile::resources).filter(is_its));
    if labelled.is_empty() {
        return None;
    }
    let is_guess = subject.is_guess || labelled.iter().all(|(kind, meta)| edits.get(*kind, &meta.name).is_none());
    let mut variant = Subject { profiles, is_guess, ..variant(subject, &format!("revision {revision}"), |_| {}) };
    for enforcer in variant.enforcers.iter_mut().filter(|enforcer| **enforcer == Enforcer::Rbacd) {
        *enforcer = Enforcer::Istio;
    }
    Some(variant)
}

/// A restart may bring it a sidecar, and a standalone proxy leaves no mark on it.
fn with_proxy(subject: &Subject) -> Option<Subject> {
    let has_none = subject.enforcers.iter().all(|enforcer| matches!(enforcer, Enforcer::None(_)));
    let guarded = || variant(subject, "with a proxy", |profile| profile.unguarded = PortSet::default());
    has_none.then(|| Subject { enforcers: vec![Enforcer::Rbacd; subject.enforcers.len()], ..guarded() })
}

/// A Gateway that the input does not hold may be a waypoint, which takes only the policies that target it.
fn as_waypoint(subject: &Subject, catalogs: &[Catalog]) -> Option<Subject> {
    let gateway = subject.workloads.iter().flatten().find_map(|it| it.gateway()).filter(|_| !subject.is_known)?;
    let key = Key { kind: Kind::Gateway(GatewayApi::Kubernetes), name: Name::new(&subject.name.namespace, gateway) };
    let has_targets = |attachment: &Attachment| !attachment.targets.is_empty();
    let keep_targeted = |profile: &mut Profile| {
        profile.policies.retain(|policy| has_targets(&policy.attachment));
        profile.request_authentications.retain(|policy| has_targets(&policy.attachment));
        profile.token_rules.retain(|rule| has_targets(&rule.owner.attachment));
        profile.peer_authentications.clear();
    };
    let is_absent = catalogs.iter().all(|catalog| catalog.object(&key).is_none());
    is_absent.then(|| variant(subject, "as a waypoint", keep_targeted))
}

/// A stand-in's ports are sniffed, which covers both protocols, unless a sniffed port takes only HTTP.
fn with_tcp_ports(subject: &Subject) -> Option<Subject> {
    if subject.is_known || subject.profiles.iter().all(|profile| profile.http_only_ports().is_empty()) {
        return None;
    }
    let mut ports = ports_in_rules(subject);
    ports.extend(subject.profiles.iter().flat_map(Profile::configured_ports));
    let spare = (1..=u16::MAX).rev().find(|port| !ports.contains(port));
    let declare = |profile: &mut Profile| {
        for port in ports.iter().copied().chain(spare) {
            profile.ports.entry(port).or_insert(Protocol::Tcp);
        }
    };
    Some(variant(subject, "with TCP ports", declare))
}

/// The ports that its policies or mTLS modes single out.
pub fn ports_in_rules(subject: &Subject) -> BTreeSet<u16> {
    let rules = subject.profiles.iter().flat_map(|profile| &profile.policies).flat_map(|policy| &policy.rules);
    let peers = subject.profiles.iter().flat_map(|profile| &profile.peer_authentications);
    let with_mode = peers.flat_map(|peer| peer.port_modes.keys().copied());
    rules.flat_map(Rule::conditions).flat_map(Condition::ports).chain(with_mode).collect()
}
