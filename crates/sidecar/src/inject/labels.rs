//! The labels that a Pod gets with Istio's sidecar too. A policy that selects by one must go on applying.

use rbacd_policy::{
    Node, Owner,
    well_known::{CANONICAL_NAME, CANONICAL_REVISION, MESH_TLS, TLS_MODE},
};
use serde_json::Value;

const MAX_VALUE_CHARACTERS: usize = 63;

pub(super) fn add(metadata: &mut Value) {
    let first_of = |keys: [&str; 3]| keys.iter().find_map(|key| metadata["labels"][key].as_str().map(str::to_owned));
    let name = first_of([CANONICAL_NAME, "app.kubernetes.io/name", "app"]).unwrap_or_else(|| name_of_owner(metadata));
    let revision = first_of([CANONICAL_REVISION, "app.kubernetes.io/version", "version"]);
    let labels = &mut metadata["labels"];
    labels[CANONICAL_NAME] = name.into();
    labels[CANONICAL_REVISION] = revision.as_deref().unwrap_or("latest").into();
    labels[TLS_MODE] = MESH_TLS.into();
}

/// Cut to what a label may hold.
fn name_of_owner(metadata: &Value) -> String {
    let owner = Owner::of_pod(&Node::from(metadata.clone())).filter(|owner| *owner.kind != *"Pod");
    let own = || metadata["name"].as_str().or(metadata["generateName"].as_str()).unwrap_or_default();
    let name: String = owner.as_ref().map_or_else(own, |it| &it.name).chars().take(MAX_VALUE_CHARACTERS).collect();
    name.trim_end_matches(['-', '.']).to_owned()
}
