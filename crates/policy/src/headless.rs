//! Tells a resource that has lost its head from the unrelated YAML and JSON that a repository also holds.

use crate::Node;

/// Of all three security kinds.
const SPEC_KEYS: [&str; 9] =
    ["selector", "targetRef", "targetRefs", "action", "rules", "provider", "jwtRules", "mtls", "portLevelMtls"];
const ACTIONS: [&str; 4] = ["ALLOW", "DENY", "AUDIT", "CUSTOM"];

/// Whether a document without a `kind` is a resource all the same, or the start of one.
pub(crate) fn is_resource(document: &Node) -> bool {
    let (metadata, spec) = (document.get("metadata"), document.get("spec"));
    let has = |key| document.entry(key).is_some();
    let is_alone = document.entries().len() == 1;
    let has_name = metadata.get("name").text().is_some();
    // An empty spec is the policy that allows nothing.
    let has_only_policy_fields = spec.entries().iter().all(|entry| SPEC_KEYS.contains(&entry.key.as_str()));
    let has_policy_spec = has("spec") && (spec.is_mapping() || spec.is_null()) && has_only_policy_fields;
    is_policy_body(spec)
        || is_workload_or_service(spec)
        || (has_name && has_policy_spec)
        || (is_alone && has("apiVersion"))
        || ((is_alone || has("spec")) && has_name && metadata.get("namespace").text().is_some())
}

/// What a stray `---` leaves below it.
pub(crate) fn is_policy_fragment(document: &Node) -> bool {
    is_policy_body(document) || is_rule(document)
}

fn is_workload_or_service(spec: &Node) -> bool {
    let has_containers = |spec: &Node| !spec.get("containers").items().is_empty();
    has_containers(spec)
        || has_containers(spec.get("template").get("spec"))
        || has_containers(spec.get("jobTemplate").get("spec").get("template").get("spec"))
        || spec.get("ports").items().iter().any(|port| port.entry("port").is_some())
}

/// One telling field is not enough, since a chart's values may have it among many others.
fn is_policy_body(body: &Node) -> bool {
    let is_empty_rule = |rule: &Node| rule.is_mapping() && rule.entries().is_empty();
    let is_telling = body.get("action").text().is_some_and(|action| ACTIONS.contains(&action))
        || body.get("rules").items().iter().any(|rule| is_rule(rule) || is_empty_rule(rule))
        || body.get("jwtRules").items().iter().any(|rule| rule.entry("issuer").is_some())
        || body.get("selector").entry("matchLabels").is_some()
        || body.get("mtls").entry("mode").is_some()
        || ["portLevelMtls", "targetRefs"].iter().any(|key| body.entry(key).is_some());
    let known = body.entries().iter().filter(|entry| SPEC_KEYS.contains(&entry.key.as_str())).count();
    is_telling && 2 * known >= body.entries().len()
}

fn is_rule(rule: &Node) -> bool {
    [("from", "source"), ("to", "operation"), ("when", "key")].iter().any(|(list, member)| {
        let list = rule.get(list);
        list.items().iter().chain([list]).any(|item| item.entry(member).is_some())
    })
}
