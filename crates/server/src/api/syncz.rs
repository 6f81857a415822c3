//! `GET /debug/syncz`, in the form that Istio's tools read.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Query, State},
    response::{AppendHeaders, IntoResponse, Response},
};
use rbacd_index::{ProxyState, ProxyStatus};
use rbacd_xds::ResourceType;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{
    ApiError, Viewer,
    proxies::{ProxyFilter, gather},
};
use crate::Control;

const UNASKED_HEADER: &str = "x-rbacd-unasked-replica";

#[derive(Deserialize)]
pub(super) struct Filter {
    namespace: Option<String>,
}

pub(super) async fn get(
    State(control): State<Arc<Control>>,
    viewer: Viewer,
    Query(filter): Query<Filter>,
) -> Result<Response, ApiError> {
    let namespace = filter.namespace.filter(|namespace| !namespace.is_empty());
    let list = gather(&control, &viewer, ProxyFilter { namespace, ..ProxyFilter::default() }).await?;
    let types = control.index.read().plane().resource_types();
    super::off_thread(move || {
        let connected = list.proxies.iter().filter(|proxy| proxy.state != ProxyState::Disconnected);
        // Istio's form has no place for this in the body.
        let unasked = list.unasked.iter().map(|unasked| (UNASKED_HEADER, unasked.replica.clone()));
        (AppendHeaders(unasked), Json(connected.map(|proxy| entry(proxy, types)).collect::<Vec<_>>())).into_response()
    })
    .await
}

fn entry(proxy: &ProxyStatus, types: &[&ResourceType]) -> Value {
    let name = proxy
        .workload
        .as_ref()
        .map_or(proxy.id.clone(), |workload| format!("{}.{}", workload.name, workload.namespace));
    let mut entry = json!({"cluster_id": "Kubernetes", "proxy": name, "proxy_type": "sidecar", "istio_version": proxy.envoy_version});
    let mut resources = Map::new();
    for (kind, status) in types.iter().filter_map(|kind| Some((kind, proxy.types.get(kind.service)?))) {
        // Istio's tools call a type synced if the two nonces are equal, but our last response is not always the
        // only one outstanding, nor the last to be acknowledged.
        let acked = match status.state {
            ProxyState::Synced => status.sent_nonce.as_ref(),
            _ => status.acked_nonce.as_ref().filter(|acked| Some(*acked) != status.sent_nonce.as_ref()),
        };
        let resource =
            json!({"sent": status.sent_nonce, "acked": acked, "sentTime": status.sent_at, "lastError": status.error});
        resources.insert(kind.url.to_owned(), without_nulls(resource));
        let stem = match kind.service {
            "cds" => "cluster",
            "lds" => "listener",
            "ecds" => "extensionconfig",
            _ => continue,
        };
        entry[format!("{stem}_sent")] = json!(status.sent_nonce);
        entry[format!("{stem}_acked")] = json!(acked);
    }
    entry["resources"] = resources.into();
    without_nulls(entry)
}

fn without_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}
