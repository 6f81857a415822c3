//! Which workloads are the same thing, by their labels.

use rbacd_policy::{
    Labels, Name, Workload,
    well_known::{CANONICAL_NAME, CANONICAL_REVISION, TLS_MODE},
};

/// Each of these sets names an application, the first that a workload has counting.
const APPLICATION_LABELS: [&[&str]; 3] =
    [&["app.kubernetes.io/name", "app.kubernetes.io/instance", "app.kubernetes.io/component"], &["app"], &["k8s-app"]];
/// They differ between Pods of one application, or say nothing about it.
const CONTROLLER_LABELS: [&str; 7] = [
    "pod-template-hash",
    "pod-template-generation",
    "controller-revision-hash",
    "controller-uid",
    "job-name",
    "statefulset.kubernetes.io/pod-name",
    "apps.kubernetes.io/pod-index",
];
const INJECTED_LABELS: [&str; 3] = [TLS_MODE, CANONICAL_NAME, CANONICAL_REVISION];

/// The labels that all Pods of an application share, and go on sharing when it is upgraded.
pub fn application_labels(labels: &Labels) -> Labels {
    match APPLICATION_LABELS.into_iter().find(|keys| labels.contains_key(keys[0])) {
        Some(keys) => only(labels, |key| keys.contains(&key)),
        None => written_labels(labels),
    }
}

/// Those of the Pod's template.
pub(crate) fn written_labels(labels: &Labels) -> Labels {
    only(labels, |key| !is_controllers(key) && !INJECTED_LABELS.contains(&key))
}

fn is_controllers(key: &str) -> bool {
    CONTROLLER_LABELS.contains(&key) || key.starts_with("batch.kubernetes.io/")
}

fn only(labels: &Labels, is_wanted: impl Fn(&str) -> bool) -> Labels {
    labels.iter().filter(|(key, _)| is_wanted(key)).map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// A controller's Pods take turns at the same traffic, so that of one speaks for all. Any other workload is by itself.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Peers {
    Replicas { namespace: String, labels: Labels },
    Alone(Name),
}

impl Peers {
    pub fn of(workload: &Workload) -> Self {
        let labels = written_labels(&workload.labels);
        let has_controller = workload.labels.keys().any(|key| is_controllers(key));
        match has_controller && !labels.is_empty() {
            true => Self::Replicas { namespace: workload.name.namespace.to_string(), labels },
            false => Self::Alone(workload.name.clone()),
        }
    }
}
