//! Finds a MeshConfig in the documents that people keep it in.
//!
//! Unknown keys of a MeshConfig are ignored, so a wrapper that went unrecognised would stand for the defaults.

use serde_json::json;

use crate::{Code, Node, diagnostic::Diagnostics, document::only_document, parse_manifests};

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
    let documents = parse_manifests(text).map_err(|fault| report.0.push(*fault)).ok()?;
    let resources: Vec<&Node> = documents.iter().flat_map(Node::resources).collect();
    // An installation may be left with one document, if the others were passed over.
    let is_installation = resources.iter().any(|resource| is_mesh_config_map(resource))
        || (resources.len() > 1 && resources.iter().all(|resource| resource.entry("kind").is_some()));
    let document = if is_installation { pick(&resources, report)? } else { read_alone(text, report)? };
    unwrap_document(document, report)
}

fn is_mesh_config_map(resource: &Node) -> bool {
    resource.get("kind").text() == Some("ConfigMap") && resource.get("data").entry("mesh").is_some()
}

/// istiod reads the ConfigMap, so an IstioOperator beside one is only a record of how that was made.
fn pick(resources: &[&Node], report: &mut Diagnostics) -> Option<Node> {
    let name = |resource: &Node| resource.get("metadata").get("name").string();
    let is_istiods = |resource: &Node| name(resource) == "istio" || name(resource).starts_with("istio-");
    let is_recipe = |resource: &Node| matches!(resource.get("kind").text(), Some("IstioOperator" | "MeshConfig"));
    let all =
        |test: &dyn Fn(&Node) -> bool| -> Vec<&Node> { resources.iter().copied().filter(|it| test(it)).collect() };
    let choices = [all(&|it| is_mesh_config_map(it) && is_istiods(it)), all(&is_recipe), all(&is_mesh_config_map)];
    let Some((first, others)) = choices.iter().find_map(|found| found.split_first()) else {
        let message = "none of these resources is a mesh configuration";
        let remedy = "render istiod's chart too, which holds the ConfigMap `istio`";
        report.error(None, Code::NotMeshConfig, message, remedy);
        return None;
    };
    let is_copy =
        |other: &Node| is_mesh_config_map(other) && other.get("data").to_json() == first.get("data").to_json();
    if let Some(other) = others.iter().find(|other| !is_copy(other)) {
        let message = format!("{:?} and {:?} are both mesh configurations", name(first), name(other));
        report.error(other.position, Code::NotMeshConfig, message, "give only that of the revision in question");
        return None;
    }
    Some((*first).clone())
}

fn read_alone(text: &str, report: &mut Diagnostics) -> Option<Node> {
    let (document, is_clean) = report.clean(|report| only_document(text, report));
    if document.is_none() && is_clean {
        let remedy = "restore it, or write `{}` for the defaults";
        report.error(None, Code::NotMeshConfig, "the mesh configuration is empty", remedy);
    }
    document
}

/// Positions within the text of `data.mesh` are none of the file's, so all that it holds is placed at that key.
fn from_config_map(config_map: &Node, report: &mut Diagnostics) -> Option<Node> {
    let (data, mut inner) = (config_map.get("data"), Diagnostics::default());
    let position = data.position_of("mesh");
    let document = read_alone(&data.get("mesh").string(), &mut inner);
    report.0.extend(inner.0.into_iter().map(|found| found.at(position)));
    let mut document = document?;
    document.place_at(position);
    unwrap_document(document, report)
}

fn unwrap_document(document: Node, report: &mut Diagnostics) -> Option<Node> {
    let config = match document.get("kind").text() {
        None if document.entry("meshConfig").or(document.entry("global")).is_some() => {
            from_helm_values(&document, report)
        }
        None | Some("MeshConfig") => document,
        Some("IstioOperator") => from_operator(&document, report),
        Some(_) if is_mesh_config_map(&document) => return from_config_map(&document, report),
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
