//! The Telemetry resources that add rbacd to a mesh's access logs, and keep the logs that it has.
//!
//! istiod reads the oldest resource without a selector in each namespace, and one that names providers replaces all that
//! it inherits. So existing resources are amended, and inherited providers are named again.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

pub const HTTP: &str = "rbacd-http";
pub const TCP: &str = "rbacd-tcp";

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn is_own(provider: &Value) -> bool {
    provider["name"] == HTTP || provider["name"] == TCP
}

/// `existing` is oldest first. Without `only`, the whole mesh reports.
pub fn telemetries(mesh: &Value, existing: &[Value], only: Option<&str>) -> Result<Vec<Value>> {
    let root = mesh["rootNamespace"].as_str().unwrap_or("istio-system");
    let namespace = only.unwrap_or(root);
    let is_in = |telemetry: &Value, namespace: &str| telemetry["metadata"]["namespace"] == namespace;
    let widest = |namespace| existing.iter().find(|it| is_in(it, namespace) && has_no_selector(it));
    let inherited = |from: Option<&Value>| match from.map(entries).filter(|entries| names_providers(entries)) {
        Some(entries) => Ok(entries),
        None => defaults(mesh),
    };

    let new = json!({"metadata": {"name": "rbacd", "namespace": namespace}, "spec": {}});
    let (main, parent) = (widest(namespace).unwrap_or(&new), widest(root).filter(|_| namespace != root));
    let mut amended = vec![amend(main, || inherited(parent))?];
    for telemetry in existing.iter().filter(|it| *it != main && (namespace == root || is_in(it, namespace))) {
        if names_providers(&entries(telemetry)) {
            amended.push(amend(telemetry, || inherited(widest(root)))?);
        }
    }
    Ok(amended)
}

fn has_no_selector(telemetry: &Value) -> bool {
    let spec = &telemetry["spec"];
    let has_labels = spec["selector"]["matchLabels"].as_object().is_some_and(|labels| !labels.is_empty());
    !has_labels && spec["targetRef"].is_null() && items(&spec["targetRefs"]).is_empty()
}

/// All but those of an earlier run.
fn entries(telemetry: &Value) -> Vec<Value> {
    let all = items(&telemetry["spec"]["accessLogging"]).iter();
    all.filter(|entry| !items(&entry["providers"]).iter().any(is_own)).cloned().collect()
}

fn names_providers(entries: &[Value]) -> bool {
    entries.iter().any(|entry| !items(&entry["providers"]).is_empty())
}

/// What sidecars log without any Telemetry.
fn defaults(mesh: &Value) -> Result<Vec<Value>> {
    let providers =
        Vec::from_iter(items(&mesh["defaultProviders"]["accessLogging"]).iter().map(|it| json!({"name": it})));
    if !providers.is_empty() {
        return Ok(vec![json!({"providers": providers})]);
    }
    let file = mesh["accessLogFile"].as_str().unwrap_or_default();
    ensure!(
        ["", "/dev/stdout"].contains(&file) && mesh["enableEnvoyAccessLogService"] != true,
        "a Telemetry would end the logs of accessLogFile and enableEnvoyAccessLogService; first make a provider of each, \
         and list it in the MeshConfig's defaultProviders.accessLogging"
    );
    // istiod's own provider, which writes there in the MeshConfig's format.
    Ok(Vec::from_iter((!file.is_empty()).then(|| json!({"providers": [{"name": "envoy"}]}))))
}

fn amend(telemetry: &Value, inherited: impl Fn() -> Result<Vec<Value>>) -> Result<Value> {
    let mut others = entries(telemetry);
    // An entry that names no provider is about those of the entry before it, which must not become rbacd's.
    if others.first().is_none_or(|first| items(&first["providers"]).is_empty()) {
        others.splice(0..0, inherited()?);
    }
    let others = others.into_iter().skip_while(|entry| items(&entry["providers"]).is_empty());
    // istiod gives each provider to HTTP and TCP alike, and by default to the Pod's own calls too.
    let own = [(HTTP, "has(request.method)"), (TCP, "!has(request.method)")].map(|(name, expression)| {
        json!({"providers": [{"name": name}], "match": {"mode": "SERVER"}, "filter": {"expression": expression}})
    });
    let mut spec = json!(telemetry["spec"].as_object().cloned().unwrap_or_default());
    spec["accessLogging"] = own.into_iter().chain(others).collect();
    // `kubectl apply` would take away the labels and annotations that an earlier one set.
    let mut metadata = telemetry["metadata"].as_object().cloned().unwrap_or_default();
    metadata.retain(|key, _| ["name", "namespace", "labels", "annotations"].contains(&key.as_str()));
    if let Some(Value::Object(annotations)) = metadata.get_mut("annotations") {
        annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
    }
    Ok(json!({"apiVersion": "telemetry.istio.io/v1", "kind": "Telemetry", "metadata": metadata, "spec": spec}))
}
