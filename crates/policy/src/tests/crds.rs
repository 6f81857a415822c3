//! `deploy/crds.yaml`, generated from the shapes that the readers check.

use std::{env, fs};

use serde_json::{Map, Value, json};

use crate::{
    authentication, authorization,
    document::Shape::{self, Integer, List, Open, Text},
    object::{SECURITY_GROUP, SECURITY_VERSIONS},
};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/crds.yaml");
const HEADER: &str = "\
# For clusters that do not have Istio's own CRDs. Generated; to write it again:
#   UPDATE_CRDS=1 cargo test --workspace --lib crds
";

const WORKLOAD_ENTRY: Shape = Open(&[
    ("address", Text),
    ("labels", Shape::Map(&Text)),
    ("ports", Shape::Map(&Integer)),
    ("serviceAccount", Text),
]);

const SERVICE_ENTRY: Shape = Open(&[
    ("hosts", List(&Text)),
    ("ports", List(&Open(&[("name", Text), ("number", Integer), ("targetPort", Integer)]))),
    ("resolution", Text),
    ("endpoints", List(&WORKLOAD_ENTRY)),
    ("workloadSelector", Open(&[("labels", Shape::Map(&Text))])),
    ("subjectAltNames", List(&Text)),
]);

/// The definitions for a cluster that does not have Istio's.
fn custom_resource_definitions() -> Vec<Value> {
    let security =
        |kind, plural, short, spec| definition(SECURITY_GROUP, &SECURITY_VERSIONS, [kind, plural, short], spec);
    let networking = |names, spec| definition("networking.istio.io", &["v1", "v1beta1", "v1alpha3"], names, spec);
    vec![
        security("AuthorizationPolicy", "authorizationpolicies", "ap", &authorization::SPEC),
        security("PeerAuthentication", "peerauthentications", "pa", &authentication::peer::SPEC),
        security("RequestAuthentication", "requestauthentications", "ra", &authentication::request::SPEC),
        networking(["WorkloadEntry", "workloadentries", "we"], &WORKLOAD_ENTRY),
        networking(["ServiceEntry", "serviceentries", "se"], &SERVICE_ENTRY),
    ]
}

fn definition(group: &str, versions: &[&str], [kind, plural, short]: [&str; 3], spec: &Shape) -> Value {
    let mut columns = vec![json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"})];
    if kind == "AuthorizationPolicy" {
        columns.insert(0, json!({"name": "Action", "type": "string", "jsonPath": ".spec.action"}));
    }
    let properties = json!({"spec": schema(spec), "status": schema(&Open(&[]))});
    let version = |name: &&str| {
        json!({
            "name": name,
            "served": true,
            "storage": *name == "v1",
            "subresources": {"status": {}},
            "additionalPrinterColumns": columns,
            "schema": {"openAPIV3Schema": {"type": "object", "properties": properties}},
        })
    };
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural, "singular": kind.to_lowercase(), "shortNames": [short]},
            "versions": versions.iter().map(version).collect::<Vec<_>>(),
        },
    })
}

fn schema(shape: &Shape) -> Value {
    match shape {
        Shape::Any => json!({"x-kubernetes-preserve-unknown-fields": true}),
        Shape::Text => json!({"type": "string"}),
        Shape::Bool => json!({"type": "boolean"}),
        Shape::Integer => json!({"type": "integer"}),
        Shape::OneOf(names) => json!({"type": "string", "enum": names}),
        Shape::List(item) => json!({"type": "array", "items": schema(item)}),
        Shape::Map(member) => json!({"type": "object", "additionalProperties": schema(member)}),
        // Kubernetes drops an empty `properties`, which a GitOps tool would take for drift.
        Shape::Open([]) => json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}),
        // The API server would prune a misspelt `from`, leaving a rule that allows everyone. Kept, it fails closed.
        Shape::Closed(fields) | Shape::Open(fields) => json!({
            "type": "object",
            "x-kubernetes-preserve-unknown-fields": true,
            "properties": fields.iter().map(|(name, shape)| ((*name).to_owned(), schema(shape))).collect::<Map<_, _>>(),
        }),
    }
}

#[test]
fn the_shipped_crds_are_those_of_the_readers() {
    if env::var_os("UPDATE_CRDS").is_some() {
        let documents = serde_saphyr::to_string_multiple(&custom_resource_definitions()).unwrap();
        fs::write(PATH, format!("{HEADER}{documents}")).unwrap();
    }
    let shipped: Vec<Value> = serde_saphyr::from_multiple(&fs::read_to_string(PATH).unwrap()).unwrap();
    assert!(shipped == custom_resource_definitions(), "deploy/crds.yaml is out of date; see its first lines");
}
