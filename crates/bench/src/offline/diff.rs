//! `rbacd diff` after one edit among 1,000 policies and 500 workloads, with a file for each workload.

use std::{collections::HashSet, fs, path::Path, time::Duration};

use anyhow::Result;
use serde_json::{Value, json};

use super::{Case, policy, write_yaml};

const WORKLOADS: usize = 500;
const NAMESPACES: usize = 50;
const ADMIN: &str = "/admin*";
const DEBUG: &str = "/debug*";

pub(super) fn prepare(folder: &Path) -> Result<[Case; 2]> {
    write_mesh(&folder.join("old"), ADMIN, DEBUG)?;
    write_mesh(&folder.join("one-edited"), "/admin/*", DEBUG)?;
    write_mesh(&folder.join("root-edited"), ADMIN, "/debug/*")?;
    let goal = Some(Duration::from_secs(2));
    Ok([
        Case {
            measure: "diff: 1,000 policies, 500 workloads, an edit for one",
            goal,
            goal_mb: None,
            args: vec!["diff", "old", "one-edited"],
            is_right: |diff| changes_exactly(diff, 1),
        },
        Case {
            measure: "diff: 1,000 policies, 500 workloads, an edit for all",
            goal,
            goal_mb: None,
            args: vec!["diff", "old", "root-edited"],
            is_right: |diff| changes_exactly(diff, WORKLOADS),
        },
    ])
}

fn changes_exactly(diff: &Value, workloads: usize) -> bool {
    let changed: HashSet<_> = diff["changes"].as_array().into_iter().flatten().map(|it| &it["workload"]).collect();
    changed.len() == workloads && diff["compared"] == WORKLOADS && diff["unknown"] == json!([])
}

/// Each workload has an ALLOW and a DENY policy, except that the last DENY is mesh-wide.
fn write_mesh(folder: &Path, denied_on_first: &str, denied_everywhere: &str) -> Result<()> {
    fs::create_dir(folder)?;
    let root = policy("istio-system", "debug", json!({"action": "DENY", "rules": on_path(denied_everywhere)}));
    write_yaml(&folder.join("root.yaml"), &[root])?;
    for index in 0..WORKLOADS {
        let denied = (index + 1 < WORKLOADS).then_some(if index == 0 { denied_on_first } else { ADMIN });
        write_yaml(&folder.join(format!("app-{index}.yaml")), &application(index, denied))?;
    }
    Ok(())
}

fn on_path(path: &str) -> Value {
    json!([{"to": [{"operation": {"ports": ["8080"], "paths": [path]}}]}])
}

fn application(index: usize, denied: Option<&str>) -> Vec<Value> {
    let names = |index: usize| (format!("team-{}", index % NAMESPACES), format!("app-{}", index % WORKLOADS));
    let (namespace, name) = names(index);
    let (metadata, labels) = (json!({"namespace": namespace, "name": name}), json!({"app": name}));
    let pod = json!({"metadata": {"labels": labels}, "spec": {"serviceAccountName": name, "containers": []}});
    let ports = json!([{"name": "http", "port": 8080}, {"name": "tcp-admin", "port": 9000}]);
    let callers = [1, 2, 3].map(|step| names(index + step)).map(|(ns, sa)| format!("cluster.local/ns/{ns}/sa/{sa}"));
    let api = json!({"methods": ["GET", "POST"], "paths": [format!("/api/{name}/*"), "/items/{*}"]});
    let allowed = json!([
        {"from": [{"source": {"principals": callers}}], "to": [{"operation": api}]},
        {"from": [{"source": {"namespaces": [namespace]}}]},
    ]);
    let own_policy = |action: &str, rules: Value| {
        let spec = json!({"selector": {"matchLabels": labels}, "action": action, "rules": rules});
        policy(&namespace, &format!("{name}-{}", action.to_lowercase()), spec)
    };
    let mut documents = vec![
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": {"template": pod}}),
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"selector": labels, "ports": ports}}),
        own_policy("ALLOW", allowed),
    ];
    documents.extend(denied.map(|path| own_policy("DENY", on_path(path))));
    documents
}
