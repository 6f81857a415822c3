//! Finds a MeshConfig in the documents that people keep it in.
//!
//! Unknown keys of a MeshConfig are ignored, so a wrapper that went unrecognised would stand for the defaults.

use serde_json::json;

use crate::{Code, Node, diagnostic::Diagnostics, document::only_document};

pub(super) const DEFAULT_ROOT_NAMESPACE: &str = "istio-system";
/// Where rbacd does not read them, these show that it is looking in the wrong place.
const TELLING_KEYS: [&str; 7] = [
    "meshConfig",
    "istioNamespace",
    "rootNamespace",
    "trustDomain",
    "trustDomainAliases",
    "pathNormalization",
    "extensionProviders",
];

pub(super) fn unwrap(text: &str, report: &mut Diagnostics) -> Option<Node> {
    let (document, is_clean) = report.clean(|report| only_document(text, report));
    let Some(document) = document else {
        if is_clean {
            let remedy = "restore it, or write `{}` for the defaults";
            report.error(None, Code::NotMeshConfig, "the mesh configuration is empty", remedy);
        }
        return None;
    };
    let config = match document.get("kind").text() {
        None if document.entry("meshConfig").or(document.entry("global")).is_some() => {
            from_helm_values(&document, report)
        }
        None | Some("MeshConfig") => document,
        Some("IstioOperator") => from_operator(&document, report),
        Some("ConfigMap") if document.get("data").entry("mesh").is_some() => {
            return unwrap(&document.get("data").get("mesh").string(), report);
        }
        Some(kind) => {
            let remedy = "give a MeshConfig, or the ConfigMap that has one under data.mesh";
            let message = format!("this {kind} is no mesh configuration");
            report.error(document.position, Code::NotMeshConfig, message, remedy);
            return None;
        }
    };
    for entry in config.entries() {
        refuse_unread(&entry.value, &[], report);
    }
    let mut heads = ["apiVersion", "data", "mesh", "meshConfig"].into_iter().filter_map(|key| config.entry(key));
    if let Some(head) = heads.find(|_| config.entry("kind").is_none()) {
        let message = format!("a MeshConfig has no key `{}`", head.key);
        report.error(head.position, Code::NotMeshConfig, message, "give the MeshConfig alone, or its whole resource");
    }
    Some(config)
}

/// istiod's chart takes the root namespace from `global.istioNamespace`, unless `meshConfig` names one.
fn from_helm_values(values: &Node, report: &mut Diagnostics) -> Node {
    let global = values.get("global");
    refuse_unread(values, &["meshConfig", "global"], report);
    refuse_unread(global, &["istioNamespace"], report);
    Node::from(json!({"rootNamespace": global.get("istioNamespace").to_json()})).overlaid(values.get("meshConfig"))
}

fn from_operator(operator: &Node, report: &mut Diagnostics) -> Node {
    let (spec, values) = (operator.get("spec"), operator.get("spec").get("values"));
    if spec.entries().is_empty() {
        report.error(operator.position, Code::NotMeshConfig, "this IstioOperator has no `spec`", "restore it");
    }
    refuse_unread(operator, &["metadata", "spec"], report);
    refuse_unread(spec, &["meshConfig", "values"], report);
    // Releases of istioctl differ in which of the two wins, and in whether `spec.namespace` moves the root namespace.
    let (own, of_values) = (spec.get("meshConfig"), values.get("meshConfig"));
    let (one_way, other_way) = (own.overlaid(of_values), of_values.overlaid(own));
    let differs = |key: &&str| one_way.get(key).to_json() != other_way.get(key).to_json();
    if let Some(key) = own.entries().iter().map(|entry| entry.key.as_str()).find(differs) {
        let message = format!("spec.meshConfig and spec.values.meshConfig disagree about `{key}`");
        report.error(own.position_of(key), Code::NotMeshConfig, message, "keep one of them");
    }
    let config = from_helm_values(values, report).overlaid(own);
    let is_moved = spec.get("namespace").text().is_some_and(|name| name != DEFAULT_ROOT_NAMESPACE);
    if is_moved && config.get("rootNamespace").is_null() {
        let message = "spec.namespace leaves open which namespace is the root";
        report.error(spec.position_of("namespace"), Code::NotMeshConfig, message, "set spec.meshConfig.rootNamespace");
    }
    config
}

/// Reports the telling keys in and below `node`, apart from those under the keys that are `read`.
fn refuse_unread(node: &Node, read: &[&str], report: &mut Diagnostics) {
    for entry in node.entries().iter().filter(|entry| !read.contains(&entry.key.as_str())) {
        let is_set = !entry.value.is_null() && entry.value.text() != Some("");
        if is_set && TELLING_KEYS.contains(&entry.key.as_str()) {
            let message = format!("`{}` is not read in this place", entry.key);
            let remedy = "check its indentation, or give the ConfigMap that this file installs";
            report.error(entry.position, Code::NotMeshConfig, message, remedy);
        } else {
            refuse_unread(&entry.value, &[], report);
        }
    }
}
