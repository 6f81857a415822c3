//! Sidecar resources and `REGISTRY_ONLY`: what Istio lets a Pod call.

use std::collections::BTreeMap;

use rbacd_policy::{Labels, Workload};

use crate::{
    Effect, Finding, Manifest, Scene, hosts,
    manifest::{items, text, texts},
};

const REGISTRY_ONLY: &str = "REGISTRY_ONLY ends, so the Pods can call any address";
const EXPORT_TO: &str = "networking.istio.io/exportTo";
const DEFAULT_EXPORT: &str = "defaultServiceExportTo";

/// The Pods that one Sidecar resource governs, or that none does.
pub struct Scope<'a> {
    sidecar: Option<&'a Manifest>,
    pub pods: Vec<&'a Workload>,
}

impl Scope<'_> {
    /// Each as `NAMESPACE/HOST`. None stands for all.
    fn hosts(&self) -> Vec<&str> {
        let listeners = self.sidecar.into_iter().flat_map(|sidecar| items(&sidecar.spec()["egress"]));
        listeners.flat_map(|listener| texts(&listener["hosts"])).collect()
    }

    /// Whether its Pods are told of `host`, if that is defined in `namespace`. `None` may be any.
    pub fn imports(&self, namespace: Option<&str>, host: &str) -> bool {
        let is_own = |namespace: &str| self.pods.first().is_some_and(|pod| *pod.name.namespace == *namespace);
        let fits = |(from, pattern): (&str, &str)| {
            let has_namespace = |it: &str| from == "*" || from == it || (from == "." && is_own(it));
            from != "~" && namespace.is_none_or(has_namespace) && hosts::overlap(&pattern.to_ascii_lowercase(), host)
        };
        let listed = self.hosts();
        listed.is_empty() || listed.iter().filter_map(|entry| entry.split_once('/')).any(fits)
    }

    fn is_registry_only(&self) -> Option<bool> {
        let policy = &self.sidecar?.spec()["outboundTrafficPolicy"];
        // REGISTRY_ONLY is the enum's zero, and so the mode of a policy that names none.
        policy.is_object().then(|| !text(&policy["mode"]).starts_with("ALLOW_ANY"))
    }
}

/// One Sidecar counts for a Pod: the oldest that selects it, else its namespace's, else the root namespace's.
pub fn scopes<'a>(scene: &'a Scene<'a>) -> Vec<Scope<'a>> {
    let is_own = |sidecar: &Manifest| *sidecar.name.namespace == *scene.namespace;
    let in_reach = scene.istios().filter(|it| it.kind == "Sidecar" && scene.is_own_or_root(&it.name));
    let mut sidecars: Vec<(&Manifest, Labels)> = in_reach.map(|it| (it, it.selector())).collect();
    sidecars.retain(|(sidecar, selector)| is_own(sidecar) || selector.is_empty());
    sidecars.sort_by_key(|&(it, ref selector)| (!is_own(it), selector.is_empty(), it.age_order()));

    let mut pods_by_place = BTreeMap::<Option<usize>, Vec<&Workload>>::new();
    for pod in &scene.moving {
        let place = sidecars.iter().position(|(_, selector)| pod.has_labels(selector));
        pods_by_place.entry(place).or_default().push(pod);
        if scene.is_stand_in(pod) {
            let with_selectors = sidecars.iter().take_while(|(_, selector)| !selector.is_empty()).count();
            pods_by_place.extend((0..with_selectors).map(|place| (Some(place), vec![pod])));
        }
    }
    let scope = |(place, pods): (Option<usize>, _)| Scope { sidecar: place.map(|place| sidecars[place].0), pods };
    pods_by_place.into_iter().map(scope).collect()
}

pub fn findings(scene: &Scene, scopes: &[Scope]) -> Vec<Finding> {
    let mut findings = Vec::from_iter(scopes.iter().filter_map(about_sidecar));
    let mode = &scene.mesh_setting("outboundTrafficPolicy")["mode"];
    if mode == "REGISTRY_ONLY" || mode == 0 {
        let bound = scopes.iter().filter(|scope| scope.is_registry_only().is_none());
        let finding = Finding::new(Effect::Opens, "MeshConfig", "outboundTrafficPolicy", REGISTRY_ONLY);
        findings.extend(finding.on(bound.flat_map(|scope| scope.pods.iter().copied())));
    }
    findings.extend(about_hidden_services(scene));
    findings
}

/// Istio calls a Service that it hides from a Pod without the Pod's identity.
fn about_hidden_services(scene: &Scene) -> Vec<Finding> {
    let hides = |list: Vec<&str>| !list.is_empty() && !list.iter().any(|to| *to == "*" || *to == scene.namespace);
    let mut findings = Vec::new();
    if hides(texts(scene.mesh_setting(DEFAULT_EXPORT)).collect()) {
        let message = "the Pods can call the Services of other namespaces that it hides, and with their identity";
        findings.extend(Finding::new(Effect::Opens, "MeshConfig", DEFAULT_EXPORT, message).on(&scene.moving));
    }
    for service in scene.manifests.iter().filter(|it| it.kind == "Service" && *it.name.namespace != *scene.namespace) {
        let exported_to = service.annotation(EXPORT_TO).unwrap_or_default().split(',').map(str::trim);
        if hides(exported_to.filter(|to| !to.is_empty()).collect()) {
            let message = "it is not exported to these Pods, which can then call it with their identity";
            findings.extend(service.finding(Effect::Opens, message).on(&scene.moving));
        }
    }
    findings
}

fn about_sidecar(scope: &Scope) -> Option<Finding> {
    let (sidecar, hosts) = (scope.sidecar?, scope.hosts());
    let spec = sidecar.spec();
    let is_for_any_port = |listener: &&serde_json::Value| listener["port"].is_null();
    let mut on_any_port = items(&spec["egress"]).iter().filter(is_for_any_port).flat_map(|it| texts(&it["hosts"]));
    let excludes_some = hosts.iter().any(|host| host.starts_with('~'));
    let hides_hosts = excludes_some || (!hosts.is_empty() && !on_any_port.any(|host| host == "*/*"));
    let (effect, message) = if scope.is_registry_only() == Some(true) {
        (Effect::Opens, REGISTRY_ONLY)
    } else if !spec["outboundTrafficPolicy"]["egressProxy"].is_null() {
        (Effect::Opens, "calls to unknown hosts go round its egressProxy")
    } else if hides_hosts {
        (Effect::Opens, "the Pods can call the Services that its egress hosts leave out, and with their identity")
    } else if !items(&spec["ingress"]).is_empty() {
        (
            Effect::Unknown,
            "its ingress listeners end, so calls reach the port that they dial, as its Service declares it",
        )
    } else {
        (Effect::Loses, "its settings end")
    };
    sidecar.finding(effect, message).on(scope.pods.iter().copied())
}
