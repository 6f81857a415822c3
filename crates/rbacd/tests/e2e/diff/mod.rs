//! `rbacd diff` and `rbacd who-can`.

mod cli;
mod cluster;
mod replay;

use rbacd_testkit::{Folder, Rbacd};
use serde_json::{Value, json};

const WORKLOAD: &str = "
apiVersion: v1
kind: Pod
metadata: {namespace: shop, name: orders, labels: {app: orders}}
---
apiVersion: v1
kind: Service
metadata: {namespace: shop, name: orders}
spec:
  selector: {app: orders}
  ports: [{name: http, port: 8080}, {name: tcp-db, port: 9000}]
";

fn rbacd() -> Rbacd {
    Rbacd::new(env!("CARGO_BIN_EXE_rbacd"))
}

fn resource(kind: &str, name: &str, spec: Value) -> Value {
    let (namespace, name) = name.split_once('/').unwrap_or(("shop", name));
    json!({"apiVersion": "security.istio.io/v1", "kind": kind, "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

fn policy(name: &str, action: &str, rules: Value) -> Value {
    resource("AuthorizationPolicy", name, json!({"action": action, "rules": rules}))
}

fn shop(resources: &[Value]) -> Folder {
    let folder = Folder::new();
    folder.write("workload.yaml", WORKLOAD);
    for (index, resource) in resources.iter().enumerate() {
        folder.write(&format!("{index}.json"), resource.to_string());
    }
    folder
}

fn allow_namespaces(namespaces: &[&str]) -> Value {
    policy("allow", "ALLOW", json!([{"from": [{"source": {"namespaces": namespaces}}]}]))
}
