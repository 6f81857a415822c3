//! How Istio's sidecars log now, which reporting to rbacd must not undo.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams},
};
use rbacd_policy::Name;
use serde_json::{Value, json};

use crate::cluster::{BULK, Cluster, Error, ROUTINE, within};

/// With the fields that rbacd has no use for.
pub async fn read_mesh_config_text(cluster: &Cluster, map: &Name) -> Result<String, Error> {
    let found = within(ROUTINE, cluster.namespaced::<ConfigMap>(&map.namespace).get(&map.name)).await?;
    Ok(found.data.and_then(|mut data| data.remove("mesh")).unwrap_or_default())
}

/// Of every namespace, oldest first.
pub async fn read_telemetries(cluster: &Cluster) -> Result<Vec<Value>, Error> {
    let kind = GroupVersionKind::gvk("telemetry.istio.io", "v1", "Telemetry");
    let resource = ApiResource::from_gvk_with_plural(&kind, "telemetries");
    let api: Api<DynamicObject> = Api::all_with(cluster.client.clone(), &resource);
    let mut all = within(BULK, api.list(&ListParams::default())).await?.items;
    all.sort_by_key(|telemetry| telemetry.metadata.creation_timestamp.clone());
    Ok(all.iter().map(|telemetry| json!(telemetry)).collect())
}
