//! The page in headless Chromium.

mod cluster;
mod explain;
mod graph;
mod rollouts;
mod showcase;
mod views;

use rbacd_testkit::{Browser, Envoy, Loopback, Rbacd};
use serde_json::{Value, json};

use crate::site::{HTTP, resource};

fn pod(name: &str, app: &str) -> Value {
    let (namespace, name) = name.split_once('/').unwrap();
    let metadata = json!({"name": name, "namespace": namespace, "labels": {"app": app}});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"serviceAccountName": app}})
}

/// A Pod of the Deployment `app`.
fn replica(name: &str, app: &str) -> Value {
    let mut pod = pod(name, app);
    pod["metadata"]["labels"]["pod-template-hash"] = "6d4b9c7f5".into();
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": format!("{app}-6d4b9c7f5"), "uid": app, "controller": true});
    pod["metadata"]["ownerReferences"] = json!([owner]);
    pod
}

/// An empty `app` selects every workload.
fn guard(name: &str, app: &str, action: &str, rules: Value) -> Value {
    let (namespace, name) = name.split_once('/').unwrap();
    let mut policy = resource("AuthorizationPolicy", name, json!({"action": action, "rules": rules}));
    policy["metadata"]["namespace"] = namespace.into();
    if !app.is_empty() {
        policy["spec"]["selector"] = json!({"matchLabels": {"app": app}});
    }
    policy
}

fn rule(source: Value, operation: Value) -> Value {
    json!({"from": [{"source": source}], "to": [{"operation": operation}]})
}

async fn envoy_of(rbacd: &Rbacd, flags: &[&str]) -> Envoy {
    let listen = format!("--listen={}={HTTP}", Loopback::unique().port(18_080));
    Envoy::start(&rbacd.bootstrap(&[flags, &[&listen]].concat()).await).await
}

async fn open(browser: &Browser, rbacd: &Rbacd, query: &str) {
    browser.point_at(0, 0).await;
    browser.open(&format!("http://{}/{query}", rbacd.http_addr())).await;
}

/// Clicks a link, and takes the pointer away from any list, which it would hold.
async fn follow(browser: &Browser, selector: &str) {
    browser.click(selector).await;
    browser.point_at(0, 0).await;
}

async fn count_is(browser: &Browser, selector: &str, count: usize) {
    let script =
        format!("const {{length}} = document.querySelectorAll({selector:?}); return length === {count} || length");
    browser.until(&script).await;
}
