//! `rbacd migrate`.

mod cluster;
mod files;

use rbacd_testkit::Output;
use serde_json::{Value, json};

/// `name` is `NAMESPACE/NAME`.
fn resource(kind: &str, name: &str, spec: Value) -> Value {
    let api_version = match kind {
        "AuthorizationPolicy" | "PeerAuthentication" => "security.istio.io/v1",
        "EnvoyFilter" => "networking.istio.io/v1alpha3",
        "WasmPlugin" => "extensions.istio.io/v1alpha1",
        "Telemetry" => "telemetry.istio.io/v1",
        "HTTPRoute" | "Gateway" => "gateway.networking.k8s.io/v1",
        "Deployment" => "apps/v1",
        "Pod" | "Service" => "v1",
        _ => "networking.istio.io/v1",
    };
    let (namespace, name) = name.split_once('/').unwrap();
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

fn pinned(mut resource: Value, revision: &str) -> Value {
    resource["metadata"]["labels"]["istio.io/rev"] = revision.into();
    resource
}

fn namespace(name: &str, labels: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
}

fn deployment(name: &str, annotations: Value) -> Value {
    let labels = json!({"app": name.split_once('/').unwrap().1});
    let spec = json!({"containers": [{"name": "app", "image": "app"}]});
    let template = json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": spec});
    resource("Deployment", name, json!({"selector": {"matchLabels": labels}, "template": template}))
}

fn deny(name: &str, app: &str, rule: Value) -> Value {
    resource(
        "AuthorizationPolicy",
        name,
        json!({"selector": {"matchLabels": {"app": app}}, "action": "DENY", "rules": [rule]}),
    )
}

fn mesh_config_map(name: &str, mesh: &str) -> Value {
    let metadata = json!({"name": name, "namespace": "istio-system"});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"mesh": mesh}})
}

fn list(items: &[Value]) -> String {
    json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()
}

/// Each as `EFFECT KIND NAME WORKLOAD...`.
fn findings(output: &Output) -> Vec<String> {
    let line = |finding: &Value| {
        let head = ["effect", "kind", "name"].map(|key| &finding[key]);
        let words = head.into_iter().chain(finding["workloads"].as_array().unwrap());
        Vec::from_iter(words.map(|word| word.as_str().unwrap())).join(" ")
    };
    output.json()["findings"].as_array().unwrap().iter().map(line).collect()
}

/// The workloads on which some caller has this `effect`.
fn changed(output: &Output, effect: &str) -> Vec<String> {
    let verdicts = &output.json()["verdicts"];
    let changes = ["changes", "callerChanges"].into_iter().flat_map(|key| verdicts[key].as_array().unwrap());
    let changes = changes.filter(|change| change["effect"] == effect);
    let mut workloads = Vec::from_iter(changes.map(|change| change["workload"].as_str().unwrap().to_owned()));
    workloads.sort();
    workloads.dedup();
    workloads
}
