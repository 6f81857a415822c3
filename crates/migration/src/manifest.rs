//! Resources as they were written.

use rbacd_policy::{Labels, Name, Node, is_of_use, is_security_resource};
use serde_json::Value;

use crate::{Effect, Finding};

pub(crate) const GATEWAY_API: &str = "gateway.networking.k8s.io";

/// By API group: what configures Istio's sidecars, from whichever namespace.
pub const ISTIO_KINDS: [(&str, &[&str]); 4] = [
    (
        "networking.istio.io",
        &["VirtualService", "DestinationRule", "Sidecar", "EnvoyFilter", "ServiceEntry", "ProxyConfig"],
    ),
    ("extensions.istio.io", &["WasmPlugin", "TrafficExtension"]),
    ("telemetry.istio.io", &["Telemetry"]),
    (GATEWAY_API, &["Gateway", "HTTPRoute", "GRPCRoute", "TCPRoute", "TLSRoute"]),
];
/// By API group: the Pods, and what makes more of them.
pub const OWNER_KINDS: [(&str, &[&str]); 3] =
    [("", &["Pod"]), ("apps", &["Deployment", "StatefulSet", "DaemonSet"]), ("batch", &["CronJob"])];

/// Whether the check needs a resource as it was written.
pub fn is_wanted(resource: &Node) -> bool {
    let [api_version, kind] = ["apiVersion", "kind"].map(|key| resource.get(key).text().unwrap_or_default());
    is_istios(api_version, kind) || (is_of_use(resource) && !is_security_resource(resource))
}

fn is_istios(api_version: &str, kind: &str) -> bool {
    ISTIO_KINDS.iter().any(|(group, kinds)| api_version.split('/').next() == Some(group) && kinds.contains(&kind))
}

pub struct Manifest {
    pub(crate) kind: String,
    pub(crate) name: Name,
    json: Value,
}

impl Manifest {
    /// `namespace` is for one that names none.
    pub fn new(json: Value, namespace: &str) -> Self {
        let own = Some(text(&json["metadata"]["namespace"])).filter(|own| !own.is_empty());
        let name = Name::new(own.unwrap_or(namespace), text(&json["metadata"]["name"]));
        Self { kind: text(&json["kind"]).to_owned(), name, json }
    }

    /// Other products have kinds of the same names.
    pub(crate) fn is_istios(&self) -> bool {
        is_istios(text(&self.json["apiVersion"]), &self.kind)
    }

    /// It is one of those that `rbacd telemetry` prints. rbacd's sidecars report without them.
    pub(crate) fn reports_to_rbacd(&self) -> bool {
        match self.kind.as_str() {
            "DestinationRule" => *self.name.name == *"rbacd" && text(&self.spec()["host"]).starts_with("rbacd."),
            "Telemetry" => *self.name.name == *"rbacd",
            _ => false,
        }
    }

    pub(crate) fn spec(&self) -> &Value {
        &self.json["spec"]
    }

    pub(crate) fn label(&self, key: &str) -> Option<&str> {
        self.json["metadata"]["labels"][key].as_str()
    }

    pub(crate) fn annotation(&self, key: &str) -> Option<&str> {
        self.json["metadata"]["annotations"][key].as_str()
    }

    /// Empty if it selects every Pod.
    pub(crate) fn selector(&self) -> Labels {
        let spec = self.spec();
        let places = [
            &spec["workloadSelector"]["labels"],
            &spec["workloadSelector"]["matchLabels"],
            &spec["selector"]["matchLabels"],
        ];
        let pairs = places.into_iter().filter_map(Value::as_object).flatten();
        // Unquoted, the API would refuse a number; but what its author meant is plain.
        pairs.map(|(key, value)| (key.clone(), value.as_str().map_or(value.to_string(), str::to_owned))).collect()
    }

    /// Sorts oldest first, as Istio does to break ties. What has not been created yet is newest.
    pub(crate) fn age_order(&self) -> impl Ord + '_ {
        let created = self.json["metadata"]["creationTimestamp"].as_str();
        (created.is_none(), created, &self.name)
    }

    /// Itself if it is a Pod, or else its template.
    pub(crate) fn pod(&self) -> Option<&Value> {
        let (spec, json) = (self.spec(), &self.json);
        let places = [&spec["template"], &spec["jobTemplate"]["spec"]["template"], &json["template"]];
        if self.kind == "Pod" { Some(json) } else { places.into_iter().find(|it| it["spec"].is_object()) }
    }

    pub(crate) fn finding(&self, effect: Effect, message: impl ToString) -> Finding {
        Finding::new(effect, &self.kind, &self.name, message)
    }
}

pub(crate) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(crate) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(crate) fn texts(value: &Value) -> impl Iterator<Item = &str> {
    items(value).iter().filter_map(Value::as_str)
}

pub(crate) fn keys(value: &Value) -> impl Iterator<Item = &str> {
    value.as_object().into_iter().flatten().map(|(key, _)| key.as_str())
}
