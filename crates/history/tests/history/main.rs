mod log;
mod plan;

use rbacd_history::PolicySet;
use rbacd_policy::{Catalog, Change, Node, read_document};
use serde_json::{Value, json};

fn resource(kind: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({"namespace": "shop", "name": name});
    json!({"apiVersion": "security.istio.io/v1", "kind": kind, "metadata": metadata, "spec": spec})
}

/// A policy about paths of one port, with no rule if there are none.
fn policy(name: &str, action: &str, paths: &[&str]) -> Value {
    let rules = paths.iter().map(|path| json!({"to": [{"operation": {"ports": ["80"], "paths": [path]}}]}));
    resource("AuthorizationPolicy", name, json!({"action": action, "rules": Vec::from_iter(rules)}))
}

/// With the Pod `shop/orders`.
fn catalog(documents: &[Value]) -> Catalog {
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"name": "app"}]},
        "metadata": {"namespace": "shop", "name": "orders", "labels": {"app": "orders"}}});
    let mut catalog = Catalog::new("");
    for (object, _) in read_document(&Node::from(json!([documents, [pod]])), None).objects {
        catalog.apply(Change::Put(object));
    }
    catalog
}

fn set(documents: &[Value]) -> PolicySet {
    PolicySet::of(&catalog(documents), "shop")
}
