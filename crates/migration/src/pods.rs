//! What the Pods themselves, and their Namespace, ask of Istio's injection.

use std::collections::{BTreeMap, HashMap};

use rbacd_policy::{
    Enforcer, Name, Workload, parse_documents,
    well_known::{EXCLUDE_INBOUND_PORTS, INJECT, MERGE_METRICS, PROXY_CONTAINER, REVISION, SIDECAR_STATUS},
};
use serde_json::Value;

use crate::{
    Effect, Finding, Manifest, Scene,
    manifest::{items, keys, text},
};

const PROXY_CONFIG: &str = "proxy.istio.io/config";
/// Istio notes here what a Pod's own container `istio-proxy` said.
const OVERRIDES: &str = "proxy.istio.io/overrides";
const TEMPLATES: &str = "inject.istio.io/templates";
/// rbacd honours these, or they only record an injection.
const KEPT: [&str; 14] = [
    INJECT,
    SIDECAR_STATUS,
    REVISION,
    OVERRIDES,
    PROXY_CONFIG,
    EXCLUDE_INBOUND_PORTS,
    "traffic.sidecar.istio.io/excludeOutboundPorts",
    "traffic.sidecar.istio.io/excludeOutboundIPRanges",
    "sidecar.istio.io/proxyCPU",
    "sidecar.istio.io/proxyCPULimit",
    "sidecar.istio.io/proxyMemory",
    "sidecar.istio.io/proxyMemoryLimit",
    "sidecar.istio.io/rewriteAppHTTPProbers",
    MERGE_METRICS,
];
/// With these values, they ask for what rbacd does anyway.
const KEPT_VALUES: [(&str, &str); 5] = [
    ("traffic.sidecar.istio.io/includeInboundPorts", "*"),
    ("traffic.sidecar.istio.io/includeOutboundIPRanges", "*"),
    ("sidecar.istio.io/interceptionMode", "REDIRECT"),
    ("sidecar.istio.io/nativeSidecar", "true"),
    (TEMPLATES, "sidecar"),
];
const KEPT_PROXY_SETTINGS: [&str; 4] = [
    "gatewayTopology.numTrustedProxies",
    "proxyMetadata.ISTIO_META_IDLE_TIMEOUT",
    "connectionSettings.httpIdleTimeout",
    "holdApplicationUntilProxyStarts",
];

pub fn findings(scene: &Scene) -> Vec<Finding> {
    let mut by_name = HashMap::new();
    for pod in &scene.moving {
        by_name.extend([(pod.owner_name(), pod), (pod.name.clone(), pod)]);
    }
    let mut pods_by_finding = BTreeMap::<Finding, Vec<&Workload>>::new();
    for manifest in scene.manifests {
        let Some((written, pod)) = manifest.pod().zip(by_name.get(&manifest.name).copied()) else { continue };
        let annotations = &written["metadata"]["annotations"];
        let ignored = keys(annotations).filter_map(|key| about_annotation(key, text(&annotations[key])));
        for finding in ignored.chain(about_own_proxy(manifest, written, pod)) {
            pods_by_finding.entry(finding).or_default().push(pod);
        }
    }
    for pod in scene.catalog.workloads_in(scene.namespace).filter(|pod| !pod.marks.has_finished) {
        if let Some(finding) = about_other_proxy(scene, pod) {
            pods_by_finding.entry(finding).or_default().push(pod);
        }
    }
    let about_pods = pods_by_finding.into_iter().filter_map(|(finding, pods)| finding.on(pods));
    let about_surroundings = scene.manifests.iter().filter_map(|manifest| about_surroundings(scene, manifest));
    about_pods.chain(about_surroundings).chain(about_ambient_peers(scene)).collect()
}

/// Nothing tells whether they call each other.
fn about_ambient_peers(scene: &Scene) -> impl Iterator<Item = Finding> {
    let catalog = scene.catalog;
    let is_ambient = |namespace: &&str| {
        catalog.enrolment(namespace).is_some_and(|it| it.is_ambient)
            || catalog.workloads_in(namespace).any(|pod| catalog.enforcer(pod) == Enforcer::Ztunnel)
    };
    let message = "calls to and from its ambient Pods become plaintext, and escape any DENY of the caller's identity";
    let namespaces = catalog.namespaces().filter(is_ambient);
    namespaces.filter_map(move |name| Finding::new(Effect::Unknown, "Namespace", name, message).on(&scene.moving))
}

fn about_annotation(key: &str, value: &str) -> Option<Finding> {
    let (domain, _) = key.split_once('/')?;
    let is_istios = domain == "istio.io" || domain.ends_with(".istio.io");
    let (effect, message) = match key {
        PROXY_CONFIG => (Effect::Loses, format!("rbacd ignores its {}", ignored_proxy_settings(value)?)),
        _ if !is_istios || KEPT.contains(&key) || KEPT_VALUES.contains(&(key, value.trim())) => return None,
        TEMPLATES | "sidecar.istio.io/bootstrapOverride" | "sidecar.istio.io/proxyImage" => {
            (Effect::Unknown, "rbacd ignores it, and what it adds to the sidecar may refuse calls".to_owned())
        }
        _ => (Effect::Loses, "rbacd ignores it".to_owned()),
    };
    Some(Finding::new(effect, "Annotation", key, message))
}

fn ignored_proxy_settings(yaml: &str) -> Option<String> {
    let Ok(documents) = parse_documents(yaml) else { return Some("text, which is not YAML".to_owned()) };
    let config = documents.first()?.to_json();
    let paths = keys(&config).flat_map(|key| match config[key].is_object() {
        true => keys(&config[key]).map(|inner| format!("{key}.{inner}")).collect(),
        false => vec![key.to_owned()],
    });
    let ignored = Vec::from_iter(paths.filter(|path| !KEPT_PROXY_SETTINGS.contains(&path.as_str())));
    (!ignored.is_empty()).then(|| ignored.join(", "))
}

fn about_own_proxy(manifest: &Manifest, written: &Value, pod: &Workload) -> Option<Finding> {
    let mut containers = ["containers", "initContainers"].into_iter().flat_map(|list| items(&written["spec"][list]));
    let has_own = match manifest.kind == "Pod" && pod.marks.sidecar.is_some() {
        true => !written["metadata"]["annotations"][OVERRIDES].is_null(),
        false => containers.any(|container| container["name"] == PROXY_CONTAINER),
    };
    let message = format!("it has a container {PROXY_CONTAINER} of its own, which rbacd does not fill in; remove it");
    has_own.then(|| about_owner(Effect::Blocks, pod, &message))
}

fn about_other_proxy(scene: &Scene, pod: &Workload) -> Option<Finding> {
    if scene.catalog.is_istio_gateway(pod) {
        let message = "Istio would no longer inject this gateway; give it a namespace of its own";
        return (!pod.marks.opts_out).then(|| about_owner(Effect::Blocks, pod, message));
    }
    let message = "ztunnel and any waypoint enforce its policies, and only a move from a sidecar is compared";
    let stays = pod.marks.opts_out || scene.catalog.enforcer(pod) != Enforcer::Ztunnel;
    (!stays).then(|| about_owner(Effect::Unknown, pod, message))
}

fn about_owner(effect: Effect, pod: &Workload, message: &str) -> Finding {
    Finding::new(effect, pod.owner.as_ref().map_or("Pod", |owner| &owner.kind), pod.owner_name(), message)
}

fn about_surroundings(scene: &Scene, manifest: &Manifest) -> Option<Finding> {
    let Name { namespace, name } = &manifest.name;
    match manifest.kind.as_str() {
        "Namespace" if **name == *scene.namespace => {
            let level = manifest.label("pod-security.kubernetes.io/enforce").filter(|level| *level != "privileged")?;
            let message = format!("it enforces Pod Security's {level} level, which refuses rbacd's capture container");
            Finding::new(Effect::Blocks, &manifest.kind, name, message).on(&scene.moving)
        }
        "Gateway" if **namespace == *scene.namespace && manifest.label(REVISION).is_none() => {
            let message = format!("istiod would no longer manage it; label it with Istio's {REVISION}");
            let is_istios = text(&manifest.spec()["gatewayClassName"]).starts_with("istio");
            is_istios.then(|| manifest.finding(Effect::Blocks, message))
        }
        _ => None,
    }
}
