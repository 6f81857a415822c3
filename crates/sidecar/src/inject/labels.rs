//! The labels that a Pod gets with Istio's sidecar too. A policy that selects by one must go on applying.

use rbacd_policy::{Labels, Node, Owner, injected_labels};
use serde::Deserialize;
use serde_json::Value;

pub(super) fn add(metadata: &mut Value) {
    let owner = Owner::of_pod(&Node::from(metadata.clone()));
    let owner = owner.as_ref().map(|owner| &*owner.name).or(metadata["name"].as_str()).unwrap_or_default();
    let written = Labels::deserialize(&metadata["labels"]).unwrap_or_default();
    for (key, value) in injected_labels(&written, owner) {
        metadata["labels"][key] = value.into();
    }
}
