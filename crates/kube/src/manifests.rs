//! Whole resources of any kind, read once, for `rbacd migrate`. No server watches them.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api,
    api::{ApiResource, DynamicObject},
    discovery,
    error::DiscoveryError,
};
use rbacd_policy::Name;
use serde_json::{Value, json};

use crate::cluster::{Cluster, Error, PATIENT, list_all, within};

pub struct Wanted<'a> {
    /// Empty for the core group.
    pub group: &'a str,
    pub kinds: &'a [&'a str],
    /// `None` is all.
    pub namespace: Option<&'a str>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read {what}, and a partial check would mislead")]
pub struct ManifestError {
    what: String,
    source: Error,
}

/// Each kind in the best version that the cluster serves. Without its CRD there are none.
pub async fn read_manifests(cluster: &Cluster, wanted: Wanted<'_>) -> Result<Vec<Value>, ManifestError> {
    let Wanted { group, kinds, namespace } = wanted;
    let served = within(PATIENT, served_in(cluster, group)).await;
    let served = served.map_err(|source| ManifestError { what: format!("the API group {group:?}"), source })?;
    let mut manifests = Vec::new();
    for resource in served.iter().filter(|resource| kinds.contains(&resource.kind.as_str())) {
        let api: Api<DynamicObject> = match namespace {
            Some(namespace) => Api::namespaced_with(cluster.client.clone(), namespace, resource),
            None => Api::all_with(cluster.client.clone(), resource),
        };
        let what = format!("{} in {}", resource.plural, namespace.unwrap_or("every namespace"));
        for mut object in list_all(&api).await.map_err(|source| ManifestError { what, source })? {
            object.metadata.managed_fields = None;
            // Items of a list of a built-in kind do not say what they are.
            let (api_version, kind, spec) = (&resource.api_version, &resource.kind, &object.data["spec"]);
            manifests.push(json!({"apiVersion": api_version, "kind": kind, "metadata": object.metadata, "spec": spec}));
        }
    }
    Ok(manifests)
}

async fn served_in(cluster: &Cluster, group: &str) -> kube::Result<Vec<ApiResource>> {
    match discovery::group(&cluster.client, group).await {
        Ok(group) => Ok(group.resources_by_stability().into_iter().map(|(resource, _)| resource).collect()),
        Err(kube::Error::Discovery(DiscoveryError::MissingApiGroup(_))) => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

/// The text under `key`, if there is such a ConfigMap.
pub async fn read_config_map(cluster: &Cluster, name: &Name, key: &str) -> Result<Option<String>, ManifestError> {
    let api = cluster.namespaced::<ConfigMap>(&name.namespace);
    let found = within(PATIENT, api.get_opt(&name.name)).await;
    let found = found.map_err(|source| ManifestError { what: format!("the ConfigMap {name}"), source })?;
    Ok(found.and_then(|config_map| config_map.data?.remove(key)))
}
