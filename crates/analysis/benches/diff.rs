//! Times reading, comparing and linting 1,000 policies and 500 workloads after one edit.

use std::{collections::BTreeSet, time::Instant};

use rbacd_analysis::diff::{DEFAULT_BUDGET, compare};
use rbacd_policy::{Catalog, Change, parse_documents, read_document};
use serde_json::{Value, json};

const WORKLOADS: usize = 500;
const NAMESPACES: usize = 50;

fn policy(namespace: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({"namespace": namespace, "name": name});
    json!({"apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy", "metadata": metadata, "spec": spec})
}

fn deny_paths(path: &str) -> Value {
    json!([{"to": [{"operation": {"ports": ["8080"], "paths": [path]}}]}])
}

/// Each workload has a Service, an ALLOW and a DENY policy, except that the last DENY is mesh-wide.
fn documents(own_path: &str, root_path: &str) -> Vec<Value> {
    let mut documents =
        vec![policy("istio-system", "debug", json!({"action": "DENY", "rules": deny_paths(root_path)}))];
    for index in 0..WORKLOADS {
        let (namespace, name) = (format!("team-{}", index % NAMESPACES), format!("app-{index}"));
        let (metadata, labels) = (json!({"namespace": namespace, "name": name}), json!({"app": name}));
        let pod = json!({"metadata": {"labels": labels}, "spec": {"serviceAccountName": name, "containers": []}});
        documents.push(
            json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": {"template": pod}}),
        );
        let ports = json!([{"name": "http", "port": 8080}, {"name": "tcp-admin", "port": 9000}]);
        documents.push(json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"selector": labels, "ports": ports}}));

        let caller = |step: usize| {
            format!("cluster.local/ns/team-{}/sa/app-{}", (index + step) % NAMESPACES, (index + step) % WORKLOADS)
        };
        let api =
            json!([{"operation": {"methods": ["GET", "POST"], "paths": [format!("/api/{name}/*"), "/items/{*}"]}}]);
        let rules = json!([
            {"from": [{"source": {"principals": [caller(1), caller(2), caller(3)]}}], "to": api},
            {"from": [{"source": {"namespaces": [namespace]}}]},
        ]);
        let selector = json!({"matchLabels": labels});
        documents.push(policy(&namespace, &format!("{name}-allow"), json!({"selector": selector, "rules": rules})));
        if index + 1 < WORKLOADS {
            let rules = deny_paths(if index == 0 { own_path } else { "/admin*" });
            documents.push(policy(
                &namespace,
                &format!("{name}-deny"),
                json!({"selector": selector, "action": "DENY", "rules": rules}),
            ));
        }
    }
    documents
}

fn read(texts: &[String]) -> Catalog {
    let mut catalog = Catalog::new("");
    for document in texts.iter().flat_map(|text| parse_documents(text).expect("a well-formed document")) {
        for (object, _) in read_document(&document, None).objects {
            catalog.apply(Change::Put(object));
        }
    }
    catalog
}

fn main() {
    let texts = |own_path, root_path| Vec::from_iter(documents(own_path, root_path).iter().map(Value::to_string));
    let old = texts("/admin*", "/debug*");
    for (edit, new) in [
        ("one workload's policy", texts("/admin/*", "/debug*")),
        ("the mesh-wide policy", texts("/admin*", "/debug/*")),
    ] {
        let start = Instant::now();
        let (old, new) = (read(&old), read(&new));
        let reading = start.elapsed();
        let diff = compare(&old, &new, DEFAULT_BUDGET, |_, _| BTreeSet::new());
        let comparing = start.elapsed() - reading;
        assert!(!diff.changes.is_empty() && diff.unknown.is_empty());
        println!("editing {edit}: reading {reading:.2?}, comparing {comparing:.2?}, {} changes", diff.changes.len());
    }
    let catalog = read(&old);
    let start = Instant::now();
    let codes = BTreeSet::from_iter(rbacd_analysis::lint(&catalog).into_iter().map(|warning| warning.code));
    println!("linting {} policies: {:.2?}, warning of {codes:?}", catalog.policies().count(), start.elapsed());
}
