//! The resources that add to Istio's sidecar itself.

use crate::{Effect, Finding, Manifest, Scene, manifest::items};

pub fn findings(scene: &Scene) -> Vec<Finding> {
    let about = |manifest: &Manifest| {
        let (effect, message) = match manifest.kind.as_str() {
            "EnvoyFilter" => (Effect::Unknown, "its patches end, and one of them may refuse calls"),
            "WasmPlugin" | "TrafficExtension" => (Effect::Unknown, "its code no longer runs, and it may refuse calls"),
            "Telemetry" => (Effect::Loses, "the metrics, traces and logs that it sets up end"),
            "ProxyConfig" => (Effect::Loses, "its settings end"),
            _ => return None,
        };
        let selector = manifest.selector();
        manifest.finding(effect, message).on(scene.moving.iter().filter(|pod| scene.selects(&selector, pod)))
    };
    scene.istios().filter(|it| scene.is_own_or_root(&it.name) && is_for_sidecars(it)).filter_map(about).collect()
}

fn is_for_sidecars(manifest: &Manifest) -> bool {
    let spec = manifest.spec();
    let patches = items(&spec["configPatches"]);
    let is_for_gateways = !patches.is_empty() && patches.iter().all(|patch| patch["match"]["context"] == "GATEWAY");
    !is_for_gateways && spec["targetRef"].is_null() && items(&spec["targetRefs"]).is_empty()
}
