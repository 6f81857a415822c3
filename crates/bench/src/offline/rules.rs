//! `rbacd diff`, `who-can` and `validate` on thousands of mixed rules for one workload.

use std::{path::Path, time::Duration};

use anyhow::Result;
use serde_json::{Value, json};

use super::{Case, policy, write_yaml};

const ALLOWED: usize = 4_000;
const DENIED: usize = 1_000;
const VALIDATED: usize = 10_000;

pub(super) fn prepare(folder: &Path) -> Result<[Case; 3]> {
    let mut allowed = Vec::from_iter((0..ALLOWED).map(rule));
    write_workload(&folder.join("mixed.yaml"), &allowed, DENIED)?;
    allowed[ALLOWED / 2]["to"][0]["operation"]["paths"] = json!(["/api/*"]);
    write_workload(&folder.join("mixed-edited.yaml"), &allowed, DENIED)?;
    // Rules are checked from the last, so this warning shows that none was left out.
    let mut many = Vec::from_iter((0..VALIDATED).map(rule));
    many[0] = json!({"to": [{"operation": {"ports": ["80"], "notPorts": ["80"]}}]});
    write_workload(&folder.join("many.yaml"), &many, 0)?;
    Ok([
        Case {
            measure: "diff: one edited rule among 5,000 mixed rules on one workload",
            goal: Some(Duration::from_secs(2)),
            goal_mb: Some(300),
            args: vec!["diff", "mixed.yaml", "mixed-edited.yaml"],
            is_right: |diff| diff["changes"][0]["effect"] == "gain" && diff["unknown"] == json!([]),
        },
        Case {
            measure: "who-can: that workload",
            goal: Some(Duration::from_secs(5)),
            goal_mb: None,
            args: vec!["who-can", "-f", "mixed.yaml", "--workload", "shop/api"],
            is_right: |answer| answer["callers"][ALLOWED / 4].is_object() && answer["unknown"] == json!([]),
        },
        Case {
            measure: "validate: 10,000 rules in one policy",
            goal: Some(Duration::from_secs(3)),
            goal_mb: None,
            args: vec!["validate", "-f", "many.yaml"],
            is_right: |report| {
                let mut found = report["diagnostics"].as_array().into_iter().flatten();
                found.any(|found| found["code"] == "unreachable-rule")
            },
        },
    ])
}

/// The moduli share no factor, so every kind of source meets every kind of path, host and condition.
fn rule(index: usize) -> Value {
    let source = match index % 4 {
        0 | 1 => json!({"principals": [format!("cluster.local/ns/team-{}/sa/client-{index}", index % 97)]}),
        2 => json!({"namespaces": [format!("team-{}", index % 97)]}),
        _ => json!({"ipBlocks": [format!("10.{}.{}.0/24", index / 256, index % 256)]}),
    };
    let path = match index % 5 {
        0 => format!("/api/v1/items-{index}"),
        1 | 2 => format!("/api/area-{index}/*"),
        3 => format!("/api/{{*}}/part-{index}/{{**}}"),
        _ => format!("*.type-{index}"),
    };
    let method = ["GET", "POST", "DELETE"][index % 3];
    let mut operation = json!({"ports": ["8080"], "methods": [method], "paths": [path]});
    match index % 7 {
        0 => operation["hosts"] = json!([format!("site-{}.example.com:8080", index % 89)]),
        1 => operation["hosts"] = json!([format!("*.zone-{}.example.com:8080", index % 89)]),
        _ => {}
    }
    let when = match index % 11 {
        0..3 => json!([{"key": format!("request.headers[x-key-{}]", index % 13), "values": [format!("v{index}")]}]),
        3..6 => json!([{"key": "request.auth.claims[groups]", "values": [format!("group-{}", index % 83)]}]),
        _ => json!([]),
    };
    json!({"from": [{"source": source}], "to": [{"operation": operation}], "when": when})
}

fn write_workload(file: &Path, allowed: &[Value], denied: usize) -> Result<()> {
    let (metadata, labels) = (json!({"namespace": "shop", "name": "api"}), json!({"app": "api"}));
    let pod = json!({"namespace": "shop", "name": "api", "labels": labels});
    let service = json!({"selector": labels, "ports": [{"name": "http", "port": 8080}]});
    let jwt =
        json!({"jwtRules": [{"issuer": "https://login.example.com", "jwksUri": "https://login.example.com/keys"}]});
    let mut documents = vec![
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": pod}),
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service}),
        json!({"apiVersion": "security.istio.io/v1", "kind": "RequestAuthentication", "metadata": metadata, "spec": jwt}),
        policy("shop", "allow", json!({"selector": {"matchLabels": labels}, "rules": allowed})),
    ];
    if denied > 0 {
        let rules = Value::from_iter((allowed.len()..allowed.len() + denied).map(rule));
        documents.push(policy("shop", "deny", json!({"action": "DENY", "rules": rules})));
    }
    write_yaml(file, &documents)
}
