//! ALLOW policies for the traffic that was seen under a dry-run ALLOW.

mod paths;
mod rules;

use std::collections::{BTreeMap, BTreeSet};

use rbacd_policy::{Catalog, Labels, Name, well_known::TLS_MODE};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Call, Coverage, DryRunAllow, Evidence, Verdict};

/// Each of these sets names an application, the first that a workload has counting.
const APPLICATION_LABELS: [&[&str]; 3] =
    [&["app.kubernetes.io/name", "app.kubernetes.io/instance", "app.kubernetes.io/component"], &["app"], &["k8s-app"]];
/// Controllers and injection add these. They differ between Pods of one application, or say nothing about it.
const GENERATED_LABELS: [&str; 8] = [
    "pod-template-hash",
    "pod-template-generation",
    "controller-revision-hash",
    "controller-uid",
    "job-name",
    "statefulset.kubernetes.io/pod-name",
    "apps.kubernetes.io/pod-index",
    TLS_MODE,
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Suggestion {
    /// AuthorizationPolicy resources, one for each application.
    pub policies: Vec<Value>,
    /// Where the policies admit more than was seen.
    pub notes: BTreeSet<String>,
    /// What was seen and is not admitted, because no policy can name it safely.
    pub omitted: BTreeSet<String>,
    #[serde(flatten)]
    pub coverage: Coverage,
}

/// The labels that all Pods of an application share, and go on sharing when it is upgraded.
pub fn application_labels(labels: &Labels) -> Labels {
    let wanted = APPLICATION_LABELS.into_iter().find(|keys| labels.contains_key(keys[0]));
    let is_wanted = |key: &str| match wanted {
        Some(keys) => keys.contains(&key),
        None => !GENERATED_LABELS.contains(&key) && !key.starts_with("batch.kubernetes.io/"),
    };
    labels.iter().filter(|(key, _)| is_wanted(key)).map(|(key, value)| (key.clone(), value.clone())).collect()
}

#[derive(Default)]
struct Application<'a> {
    workloads: BTreeSet<&'a Name>,
    calls: BTreeSet<&'a Call>,
}

pub fn suggest(catalog: &Catalog, evidence: &Evidence) -> Suggestion {
    let mut applications = BTreeMap::<(&str, Labels), Application<'_>>::new();
    let (policies, notes, omitted) = Default::default();
    let mut out = Suggestion { policies, notes, omitted, coverage: evidence.coverage() };
    for file in &evidence.files {
        let sightings = file.records.iter().map(|(sighting, _)| sighting);
        let observed =
            sightings.filter(|it| it.verdict == Verdict::Passed && it.dry_run_allow != DryRunAllow::NotAsked);
        let calls: Vec<&Call> = observed.map(|sighting| &sighting.call).collect();
        let selector = application_labels(&file.workload(catalog).labels);
        if calls.is_empty() {
            continue;
        } else if selector.is_empty() {
            out.omitted.insert(format!("{} has no label to select it by; give it one named app", file.workload));
            continue;
        }
        let application = applications.entry((&file.workload.namespace, selector)).or_default();
        application.workloads.insert(&file.workload);
        application.calls.extend(calls);
    }
    let mut names = BTreeSet::new();
    for ((namespace, selector), application) in applications {
        let name = unused_name(namespace, &selector, &mut names);
        note_bystanders(catalog, &name, &selector, &application, &mut out);
        let rules = rules::admitting(&name, &application.calls, &mut out);
        out.policies.extend((!rules.is_empty()).then(|| {
            json!({
                "apiVersion": "security.istio.io/v1",
                "kind": "AuthorizationPolicy",
                "metadata": {"name": name.name, "namespace": namespace},
                "spec": {"selector": {"matchLabels": selector}, "action": "ALLOW", "rules": rules},
            })
        }));
    }
    out
}

fn unused_name(namespace: &str, selector: &Labels, taken: &mut BTreeSet<Name>) -> Name {
    let values = selector.values().map(|value| value.to_ascii_lowercase()).collect::<Vec<_>>().join("-");
    let words = values.split(|character: char| !character.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut stem = ["allow-observed"].into_iter().chain(words).collect::<Vec<_>>().join("-");
    stem.truncate(200);
    let stem = stem.trim_end_matches('-');
    let mut name = Name::new(namespace, stem);
    for number in 2.. {
        if taken.insert(name.clone()) {
            break;
        }
        name = Name::new(namespace, &format!("{stem}-{number}"));
    }
    name
}

fn note_bystanders(catalog: &Catalog, policy: &Name, selector: &Labels, seen: &Application<'_>, out: &mut Suggestion) {
    if *policy.namespace == *catalog.mesh().root_namespace {
        out.notes.insert(format!("{policy} is in the root namespace, so it selects such labels in every namespace"));
    }
    let mut bystanders = catalog
        .workloads_in(&policy.namespace)
        .filter(|workload| !seen.workloads.contains(&workload.name) && workload.has_labels(selector));
    if let Some(first) = bystanders.next() {
        let more = Some(bystanders.count()).filter(|count| *count > 0).map(|count| format!(" and {count} more"));
        let more = more.unwrap_or_default();
        out.notes.insert(format!("{policy} also selects {}{more}, whose traffic it is not made from", first.name));
    }
}
