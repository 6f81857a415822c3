//! A cluster's Pods as they would be once a folder's workloads and Namespaces have taken effect.

use std::collections::BTreeSet;

use rbacd_policy::{
    Catalog, Name, Redirection, Shared, Workload, WorkloadKind, canonical_labels,
    well_known::{CANONICAL_NAME, DATAPLANE_MODE, INJECT, REVISION, TLS_MODE},
};

/// The labels with which controllers mark their Pods, and how many parts each adds to its own name for a Pod's.
const CONTROLLERS: [(&str, &[usize]); 3] =
    [("pod-template-hash", &[2]), ("controller-revision-hash", &[1]), ("job-name", &[1, 2])];
/// The starts of the other labels that a Pod has without its template.
const GENERATED_LABELS: [&str; 6] = [
    "rollouts-pod-template-hash",
    "pod-template-generation",
    "statefulset.kubernetes.io/",
    "apps.kubernetes.io/",
    "batch.kubernetes.io/",
    TLS_MODE,
];

/// The Pods that change, and the folder's workloads that have none. `applied` has the folder's Namespaces.
pub fn roll_out(cluster: &Catalog, applied: &Catalog, folder: &Catalog) -> Vec<Shared<Workload>> {
    let (mut workloads, mut running) = (Vec::new(), BTreeSet::new());
    for pod in cluster.workloads().filter(|workload| workload.kind == WorkloadKind::Pod) {
        let manifest = manifest_of(pod, folder);
        running.extend(manifest.map(|manifest| &manifest.name));
        let mut next = manifest.map_or_else(|| (**pod).clone(), |manifest| from_manifest(pod, manifest));
        // Without its marks and uid it is judged as a manifest, by what asks for its sidecar.
        if injection_inputs(cluster, pod) != injection_inputs(applied, &next) {
            (next.uid, next.marks.sidecar, next.marks.redirection) = (String::new(), None, Redirection::Absent);
        }
        workloads.push(Shared::new(next));
    }
    workloads.extend(folder.workloads().filter(|workload| !running.contains(&workload.name)).cloned());
    workloads
}

fn manifest_of<'a>(pod: &Workload, folder: &'a Catalog) -> Option<&'a Shared<Workload>> {
    let suffixes = CONTROLLERS.iter().filter(|(label, _)| pod.labels.contains_key(*label)).flat_map(|(_, it)| *it);
    let guessed = suffixes.filter_map(|parts| pod.name.name.rsplitn(parts + 1, '-').nth(*parts));
    let mut owners = pod.owner.iter().map(|owner| &*owner.name).chain(guessed);
    let of_kind =
        |name: &str, kind| folder.workload(&Name::new(&pod.name.namespace, name)).filter(|it| it.kind == kind);
    of_kind(&pod.name.name, WorkloadKind::Pod).or_else(|| owners.find_map(|name| of_kind(name, WorkloadKind::Template)))
}

fn from_manifest(pod: &Workload, manifest: &Workload) -> Workload {
    let mut next = Workload {
        name: pod.name.clone(),
        kind: pod.kind,
        uid: pod.uid.clone(),
        addresses: pod.addresses.clone(),
        ..manifest.clone()
    };
    next.marks.sidecar.clone_from(&pod.marks.sidecar);
    (next.marks.has_finished, next.marks.redirection) = (pod.marks.has_finished, pod.marks.redirection);
    if pod.labels.contains_key(CANONICAL_NAME) {
        next.labels.extend(canonical_labels(&manifest.labels, &manifest.name.name));
    }
    let generated = || CONTROLLERS.iter().map(|(label, _)| label).chain(&GENERATED_LABELS);
    for (key, value) in pod.labels.iter().filter(|(key, _)| generated().any(|start| key.starts_with(start))) {
        next.labels.entry(key.clone()).or_insert_with(|| value.clone());
    }
    next
}

fn injection_inputs<'a>(catalog: &'a Catalog, pod: &'a Workload) -> impl PartialEq + 'a {
    let namespace = catalog.enrolment(&pod.name.namespace).map(|it| (&it.injection, it.is_ambient));
    let labels = [INJECT, REVISION, DATAPLANE_MODE].map(|key| pod.labels.get(key));
    (namespace, labels, pod.marks.opts_out, pod.marks.host_network)
}
