//! Adds the sidecar and traffic capture to a Pod.
//!
//! The Pod stays JSON throughout, so that fields of newer Kubernetes versions pass through untouched.

mod annotations;
mod containers;
mod labels;
mod probes;
mod resources;
mod scrape;
mod waypoint;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use containers::{PROBES_FLAG, VOLUMES};
use rbacd_policy::well_known::{CAPTURE_CONTAINER, INJECT, PROXY_CONTAINER, PROXY_UID, SCRAPE_FLAG, SIDECAR_STATUS};
pub use resources::Resources;

/// The same for every Pod of a cluster.
#[derive(Clone, Debug)]
pub struct Injector {
    pub image: String,
    pub image_pull_policy: String,
    pub image_pull_secrets: Vec<String>,
    /// The DNS name in rbacd's certificate.
    pub server_name: String,
    pub xds_port: u16,
    pub revision: String,
    pub resources: Resources,
}

#[derive(Debug)]
pub struct Injection {
    pub pod: Value,
    /// For whoever creates the Pod.
    pub warnings: Vec<String>,
}

impl Injector {
    /// Which Pods come here is for the webhook's selectors to say. This honours only a Pod's own opting out.
    ///
    /// No mark of an earlier injection is believed, since a Pod's author could have written it: what an injection
    /// adds is taken out and made anew. An error says why the Pod must not be created, with the remedy.
    pub fn inject(&self, original: &Value) -> Result<Injection> {
        ensure!(is_pod(original), "the object is not a Pod");
        let mut pod = original.clone();
        let metadata = &original["metadata"];
        if metadata["labels"].get(INJECT).unwrap_or(&metadata["annotations"][INJECT]) == "false" {
            return Ok(Injection { pod, warnings: Vec::new() });
        }
        if original["spec"]["hostNetwork"] == true {
            let warning = "a Pod on the host's network gets no sidecar, so no policy protects it";
            return Ok(Injection { pod, warnings: vec![warning.to_owned()] });
        }
        ensure!(
            !has_istios_sidecar(original),
            "this Pod comes with Istio's sidecar, which rbacd never replaces; take it out of the manifest, or label the \
             Pod {INJECT}=false"
        );
        if items(&original["spec"]["containers"])
            .iter()
            .any(|container| is_named(container, &[PROXY_CONTAINER, CAPTURE_CONTAINER]))
        {
            bail!(
                "the container names {PROXY_CONTAINER} and {CAPTURE_CONTAINER} belong to the sidecar; remove or rename that container, \
                 or label the Pod {INJECT}=false. Istio's gateways need a namespace that Istio injects"
            );
        }
        let (settings, mut warnings) = annotations::read(&metadata["annotations"], &self.resources)?;

        let spec = &mut pod["spec"];
        let earlier = containers::earlier_argument(spec, PROBES_FLAG);
        let earlier_scrape = containers::earlier_argument(spec, SCRAPE_FLAG);
        remove_named(&mut spec["initContainers"], &[PROXY_CONTAINER, CAPTURE_CONTAINER]);
        remove_named(&mut spec["volumes"], &VOLUMES);
        warnings.extend(uncaptured_containers(spec));
        let probes = probes::reroute(spec, earlier, settings.rewrite_probes);
        let scrape =
            scrape::reroute(&mut pod, earlier_scrape, &settings.exclusions.inbound_ports).unwrap_or_else(|cause| {
                warnings.push(format!("scrapes of this Pod meet policy like any other call, because {cause}"));
                None
            });
        let (spec, proxy) = (&mut pod["spec"], self.proxy(&settings, Some(&probes), scrape.as_ref()));
        // First, so that the Pod's own init containers are protected and can reach the mesh.
        list(&mut spec["initContainers"]).splice(0..0, [self.capture(&settings), proxy]);
        list(&mut spec["volumes"]).extend(containers::volumes());
        for name in &self.image_pull_secrets {
            if !items(&spec["imagePullSecrets"]).iter().any(|secret| is_named(secret, &[name])) {
                list(&mut spec["imagePullSecrets"]).push(json!({ "name": name }));
            }
        }

        let status = json!({ "initContainers": [CAPTURE_CONTAINER, PROXY_CONTAINER], "volumes": VOLUMES, "revision": self.revision });
        pod["metadata"]["annotations"][SIDECAR_STATUS] = status.to_string().into();
        labels::add(&mut pod["metadata"]);
        Ok(Injection { pod, warnings })
    }
}

/// As a native sidecar or an ordinary container.
pub fn has_istios_sidecar(pod: &Value) -> bool {
    let has = |list: &str, name| items(&pod["spec"][list]).iter().any(|item| is_named(item, &[name]));
    has("volumes", "istio-envoy") && (has("initContainers", PROXY_CONTAINER) || has("containers", PROXY_CONTAINER))
}

/// Writing a key into JSON that is no object panics.
fn is_pod(pod: &Value) -> bool {
    let metadata = &pod["metadata"];
    let maps = [metadata, &metadata["labels"], &metadata["annotations"]];
    pod["spec"].is_object() && maps.iter().all(|map| map.is_object() || map.is_null())
}

fn uncaptured_containers(spec: &Value) -> Vec<String> {
    let containers = items(&spec["initContainers"]).iter().chain(items(&spec["containers"]));
    let user = |container: &Value| {
        container["securityContext"]["runAsUser"].as_u64().or(spec["securityContext"]["runAsUser"].as_u64())
    };
    containers
        .filter(|container| user(container) == Some(PROXY_UID.into()))
        .map(|container| {
            let name = &container["name"];
            format!("container {name} runs as the sidecar's user {PROXY_UID}, so its calls get no mTLS; choose another")
        })
        .collect()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The list at `value`, which is made if there is none.
fn list(value: &mut Value) -> &mut Vec<Value> {
    match value {
        Value::Array(items) => items,
        other => {
            *other = Value::Array(Vec::new());
            list(other)
        }
    }
}

fn is_named(item: &Value, names: &[&str]) -> bool {
    item["name"].as_str().is_some_and(|name| names.contains(&name))
}

fn remove_named(items: &mut Value, names: &[&str]) {
    list(items).retain(|item| !is_named(item, names));
}
