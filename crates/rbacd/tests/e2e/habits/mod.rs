//! What someone on call types: owners' names, kubectl's flags, and the commands that look at an installation.

mod check;
mod owners;
mod proxy_config;
mod tenants;

use rbacd_testkit::{Output, Rbacd};
use serde_json::{Value, json};

async fn run(rbacd: &Rbacd, line: &str) -> Output {
    rbacd.run(&Vec::from_iter(line.split(' '))).await
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}

/// `orders-VERSION-0`, of the Deployment `shop/orders`.
fn replica(version: &str) -> Value {
    let name = format!("orders-{version}");
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": "1", "controller": true});
    let labels = json!({"app": "orders", "pod-template-hash": version});
    let metadata =
        json!({"name": format!("{name}-0"), "namespace": "shop", "labels": labels, "ownerReferences": [owner]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [{"name": "app", "image": "app"}]}})
}
