//! What policies cost a real Envoy.

pub mod capacity;
pub mod filters;
mod load;
pub mod overhead;
pub mod sidecars;
mod statics;
mod tcp_load;

use serde_json::{Value, json};

const WORKLOAD: &str = "shop/orders";
const PORT: u16 = 8080;
const TCP_PORT: u16 = 9100;
const SERVER: &str = "cluster.local/ns/shop/sa/orders";
const CALLER: &str = "cluster.local/ns/web/sa/front";

fn resource(kind: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({"namespace": "shop", "name": name});
    json!({"apiVersion": "security.istio.io/v1", "kind": kind, "metadata": metadata, "spec": spec})
}

/// ALLOW policies of one rule each. `rule` is told the number of each but the last, which alone may match.
fn allow_policies(count: usize, rule: impl Fn(Option<usize>) -> Value) -> Vec<Value> {
    let policy = |number: usize| {
        let spec = json!({"rules": [rule(Some(number).filter(|number| *number < count))]});
        resource("AuthorizationPolicy", &format!("allow-{number:04}"), spec)
    };
    (1..=count).map(policy).collect()
}

/// The caller's namespace, or another.
fn namespace(other: Option<usize>) -> String {
    other.map_or_else(|| "web".to_owned(), |number| format!("team-{number}"))
}

/// A file that holds the workload and `resources`.
fn manifests(resources: &[Value]) -> String {
    let metadata = json!({"name": "orders", "namespace": "shop", "labels": {"app": "orders"}});
    let ports = json!([{"name": "http", "port": PORT}, {"name": "tcp", "port": TCP_PORT}]);
    let service = json!({"selector": {"app": "orders"}, "ports": ports});
    let workload = [
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [{"name": "app"}]}}),
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service}),
    ];
    json!({"apiVersion": "v1", "kind": "List", "items": ([&workload, resources].concat())}).to_string()
}
