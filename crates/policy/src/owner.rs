//! The name by which people know a Pod: that of its Deployment or other controller.

use std::sync::Arc;

use crate::Node;

/// The labels in which a ReplicaSet's maker leaves the end of its name.
const TEMPLATE_HASHES: [(&str, &str); 2] =
    [("pod-template-hash", "Deployment"), ("rollouts-pod-template-hash", "Rollout")];
/// A CronJob ends its Jobs' names with the minutes since 1970.
const SCHEDULE_DIGITS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Owner {
    pub kind: Box<str>,
    pub name: Arc<str>,
}

impl Owner {
    /// A manifest with a Pod template owns the Pods that it will make.
    pub(crate) fn of_template(document: &Node) -> Self {
        Self { kind: document.get("kind").string().into(), name: document.get("metadata").get("name").string().into() }
    }

    /// Told from the Pod alone, so that rbacd need not watch ReplicaSets and Jobs.
    pub fn of_pod(metadata: &Node) -> Option<Self> {
        let owners = metadata.get("ownerReferences").items();
        let Some(controller) = owners.iter().find(|it| it.get("controller").is_true()) else {
            // A program that makes bare Pods gives them the same stem.
            let stem = metadata.get("generateName").text()?.trim_end_matches(['-', '.']);
            return (!stem.is_empty()).then(|| Self { kind: "Pod".into(), name: stem.into() });
        };
        let (kind, name) = (controller.get("kind").text()?, controller.get("name").text()?);
        let (kind, name) = match kind {
            // A static Pod.
            "Node" => return None,
            "ReplicaSet" => maker_of_replica_set(name, metadata.get("labels")).unwrap_or((kind, name)),
            "Job" => maker_of_job(name).unwrap_or((kind, name)),
            _ => (kind, name),
        };
        Some(Self { kind: kind.into(), name: name.into() })
    }
}

fn maker_of_replica_set<'a>(name: &'a str, labels: &Node) -> Option<(&'a str, &'a str)> {
    let (maker, hash) = name.rsplit_once('-')?;
    let (_, kind) = TEMPLATE_HASHES.iter().find(|(label, _)| labels.get(label).text() == Some(hash))?;
    Some((kind, maker))
}

fn maker_of_job(name: &str) -> Option<(&str, &str)> {
    let (maker, minutes) = name.rsplit_once('-')?;
    let is_schedule = minutes.len() == SCHEDULE_DIGITS && minutes.bytes().all(|byte| byte.is_ascii_digit());
    is_schedule.then_some(("CronJob", maker))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_is_known_by_the_controller_that_people_wrote() {
        for (kind, name, expected) in [
            ("ReplicaSet", "orders-v2-5d8f7c", Some("Deployment orders-v2")),
            ("ReplicaSet", "orders-v2", Some("ReplicaSet orders-v2")),
            ("StatefulSet", "db", Some("StatefulSet db")),
            ("Job", "report-29976480", Some("CronJob report")),
            ("Job", "migrate-42", Some("Job migrate-42")),
            ("Node", "node-1", None),
        ] {
            let owners = json!([{"kind": "ConfigMap", "name": "x"}, {"kind": kind, "name": name, "controller": true}]);
            let metadata = json!({"labels": {"pod-template-hash": "5d8f7c"}, "ownerReferences": owners});
            let owner = Owner::of_pod(&Node::from(metadata)).map(|it| format!("{} {}", it.kind, it.name));
            assert_eq!(owner.as_deref(), expected, "{kind} {name}");
        }
    }

    #[test]
    fn bare_pods_share_only_a_generated_name() {
        let owner = |metadata| Owner::of_pod(&Node::from(metadata)).map(|it| it.name);
        assert_eq!(owner(json!({"name": "runner-x7k2p", "generateName": "runner-"})), Some("runner".into()));
        assert_eq!(owner(json!({"name": "runner-x7k2p"})), None);
    }
}
