mod ambient;
mod cases;
mod coverage;
mod estate;
mod large;
mod properties;
mod universe;

use std::{env, ops::Range};

use rbacd_analysis::diff::{self, DEFAULT_BUDGET, Diff};
use rbacd_policy::{Catalog, Change, Diagnostic, MeshConfig, Node, read_document};
use serde_json::{Value, json};

fn compare(old: &Catalog, new: &Catalog) -> Diff {
    diff::compare(old, new, DEFAULT_BUDGET, |_, _| [].into())
}

/// The lints that come from the engine.
fn idle_rules(catalog: &Catalog) -> Vec<Diagnostic> {
    rbacd_analysis::lint(catalog).into_iter().filter(|found| found.message.contains("rule[")).collect()
}

fn resource(kind: &str, name: &str, spec: Value) -> Value {
    let (namespace, name) = name.split_once('/').unwrap_or(("shop", name));
    json!({"apiVersion": "security.istio.io/v1", "kind": kind, "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

fn policy(name: &str, action: &str, rules: Value) -> Value {
    resource("AuthorizationPolicy", name, json!({"action": action, "rules": rules}))
}

/// A Pod whose account and `app` label are its name.
fn pod(name: &str) -> Value {
    let (namespace, name) = name.split_once('/').unwrap_or(("shop", name));
    let metadata = json!({"namespace": namespace, "name": name, "labels": {"app": name}});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"serviceAccountName": name}})
}

/// The Service of `shop/orders`: port 8080 with the given name, and TCP on 9000.
fn service(protocol: &str) -> Value {
    let ports = json!([{"name": protocol, "port": 8080}, {"name": "tcp-db", "port": 9000}]);
    let spec = json!({"selector": {"app": "orders"}, "ports": ports});
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "shop", "name": "orders"}, "spec": spec})
}

fn catalog<'a>(mesh: &Value, documents: impl IntoIterator<Item = &'a Value>) -> Catalog {
    let mut catalog = Catalog::new("default");
    catalog.apply(Change::Mesh(MeshConfig::parse(&mesh.to_string(), None).0.expect("a valid mesh configuration")));
    for document in documents {
        for (object, _) in read_document(&Node::from(document.clone()), None).objects {
            catalog.apply(Change::Put(object));
        }
    }
    catalog
}

fn bare(documents: &[Value]) -> Catalog {
    catalog(&json!({}), documents)
}

fn allow(rule: Value) -> Value {
    policy("allow", "ALLOW", json!([rule]))
}

fn from(field: &str, values: Value) -> Value {
    json!({"from": [{"source": {field: values}}]})
}

fn to(field: &str, values: Value) -> Value {
    json!({"to": [{"operation": {field: values}}]})
}

fn selecting(app: &str, mut policy: Value) -> Value {
    policy["spec"]["selector"] = json!({"matchLabels": {"app": app}});
    policy
}

fn notice<'a>(diff: &'a Diff, code: &str) -> &'a str {
    let notice = diff.notices.iter().find(|notice| notice.code == code);
    &notice.unwrap_or_else(|| panic!("no {code} in {:?}", diff.notices)).message
}

#[track_caller]
fn assert_same(diff: &Diff) {
    assert!(diff.changes.is_empty() && diff.unknown.is_empty(), "{diff:#?}");
}

fn seeds(usual: u64) -> Range<u64> {
    0..env::var("RBACD_SEEDS").map_or(usual, |count| count.parse().expect("a number of seeds"))
}
