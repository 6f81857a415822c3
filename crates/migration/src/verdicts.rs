//! The requests that rbacd would decide otherwise than Istio does now.

use std::collections::BTreeSet;

use rbacd_analysis::diff::{self, Diff, Notice};
use rbacd_policy::{
    Attachment, Catalog, Change, Code, Meta, Name, Object, Shared, Sidecar, Verdicts, Workload, well_known::REVISION,
};

use crate::{Effect, Finding, Scene, report::CUT_SHORT};

/// They would be said of every move.
const IDLE_NOTICES: [&str; 2] = ["enforcer", "drain"];

/// The security resources that only Istio reads. What ends with them shows among the verdicts.
pub fn pinned(scene: &Scene) -> Vec<Finding> {
    let about = |object: &Object| {
        let (key, meta) = (object.key(), object.meta()?);
        let revision = meta.labels.get(REVISION)?;
        let (effect, which) = match scene.revisions.contains(revision) {
            true if meta.ignores(Code::OtherRevision) => (Effect::Loses, ""),
            true => (Effect::Blocks, ", and so injects no Pod that it selects"),
            false if scene.knows_revisions() => return None,
            false => (Effect::Unknown, ", which may be that of these Pods"),
        };
        let message = format!("rbacd does not read it, since it is pinned to the revision {revision}{which}");
        let finding = Finding::new(effect, key.kind, key.name, format!("{message}; remove its label {REVISION}"));
        // Its Pods may be missing for now.
        finding.clone().on(selected(scene, meta, object.attachment()?)).or(Some(finding))
    };
    scene.catalog.of_other_revisions().filter(|object| bears_on_move(scene, object)).filter_map(about).collect()
}

/// Of a security resource. One for gateways, or for Pods that stay, does not.
fn bears_on_move(scene: &Scene, object: &Object) -> bool {
    let Some((meta, attachment)) = object.meta().zip(object.attachment()) else { return false };
    let is_own = *meta.name.namespace == *scene.namespace && attachment.targets.is_empty();
    let lacks_pods = || !scene.catalog.workloads_in(scene.namespace).any(|pod| pod.has_labels(&attachment.selector));
    scene.is_own_or_root(&meta.name) && (selected(scene, meta, attachment).next().is_some() || (is_own && lacks_pods()))
}

fn selected<'a>(scene: &'a Scene, meta: &'a Meta, attachment: &'a Attachment) -> impl Iterator<Item = &'a Workload> {
    scene.moving.iter().filter(|pod| {
        attachment.selects(&meta.name.namespace, pod) || (scene.is_stand_in(pod) && attachment.targets.is_empty())
    })
}

pub fn compare(scene: &Scene, budget: u64) -> Diff {
    let pods = Vec::from_iter(scene.moving.iter().filter(|pod| !scene.is_stand_in(pod)).cloned());
    let own = scene.catalog.under_root(&[scene.namespace]);
    let (security, mut surroundings): (Vec<Object>, Vec<Object>) = own.objects().partition(|it| it.meta().is_some());
    surroundings.retain(|object| !matches!(object, Object::Workload(_) | Object::Gateway(_)));
    let security = Vec::from_iter(security.into_iter().filter(|object| bears_on_move(scene, object)));
    let read_by = |revision: &str| -> Vec<&Object> {
        security.iter().filter(|object| object.meta().is_some_and(|meta| meta.is_seen_by(revision))).collect()
    };
    // Each side holds only what its control plane reads, so that a pinned policy counts as one that is removed.
    let side = |verdicts: Verdicts, security: Vec<&Object>, pods: Vec<Workload>| {
        let pods = pods.into_iter().map(|pod| Object::Workload(Shared::new(pod)));
        let objects = security.into_iter().chain(&surroundings).cloned().chain(pods);
        let mesh = Change::Mesh((**own.mesh()).clone());
        Catalog::new("").with(objects.map(Change::Put).chain([mesh])).with_verdicts(Some(verdicts))
    };
    let after = side(Verdicts::Rbacd, read_by(scene.catalog.revision()), pods.iter().map(injected).collect());

    let (mut whole, mut compared) = (Diff::default(), BTreeSet::new());
    for read in scene.revisions.iter().map(|revision| read_by(revision)) {
        if compared.insert(Vec::from_iter(read.iter().map(|object| object.key()))) {
            let before = side(Verdicts::Istio, read, pods.clone());
            let mut part = diff::compare(&before, &after, budget, |_, _| BTreeSet::new());
            settle_doubts(&mut part, &before, &after, budget);
            add_part(&mut whole, part, scene.namespace);
        }
    }
    Diff { compared: pods.len(), ..whole }
}

fn injected(pod: &Workload) -> Workload {
    let mut pod = Workload { speaks_mtls: true, ..pod.clone() };
    pod.marks.sidecar = Some(Sidecar { is_istio: false, revision: None });
    pod
}

/// A doubt about a workload that is proved to gain nothing concerns only its list of losses.
fn settle_doubts(part: &mut Diff, before: &Catalog, after: &Catalog, budget: u64) {
    if part.unknown.is_empty() || !matches!(diff::find_opening(after, before, before, budget), Ok(None)) {
        return;
    }
    // The proof covers stand-ins only where there is no workload.
    let is_covered = |name: &Name| after.workload(name).is_some() || after.workloads().next().is_none();
    let settled = part.unknown.extract_if(.., |unknown| is_covered(&unknown.workload)).map(|unknown| unknown.workload);
    let message = "nobody gains access, but more odd requests than those listed may be refused".to_owned();
    let workloads = BTreeSet::from_iter(settled).into_iter().collect();
    part.notices.push(Notice { code: CUT_SHORT, message, workloads });
}

fn add_part(whole: &mut Diff, part: Diff, namespace: &str) {
    let is_own = |name: &Name| *name.namespace == *namespace;
    whole.changes.extend(part.changes.into_iter().filter(|change| is_own(&change.workload)));
    whole.caller_changes.extend(part.caller_changes.into_iter().filter(|change| is_own(&change.workload)));
    whole.unknown.extend(part.unknown.into_iter().filter(|unknown| is_own(&unknown.workload)));
    for mut notice in part.notices.into_iter().filter(|notice| !IDLE_NOTICES.contains(&notice.code)) {
        notice.workloads.retain(is_own);
        if !notice.workloads.is_empty() {
            whole.notices.push(notice);
        }
    }
    whole.owners = part.owners;
}
