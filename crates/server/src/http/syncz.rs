//! `GET /debug/syncz`, in the form that Istio's tools read.

use std::collections::BTreeMap;

use axum::{
    Json,
    extract::Query,
    response::{AppendHeaders, IntoResponse, Response},
};
use rbacd_api::{ProxyFilter, SyncFilter, SyncResource, SyncStatus};
use rbacd_status::{ProxyState, ProxyStatus, ZTUNNEL};

use crate::{background::off_thread, error::ApiError, view::View};

const UNASKED_HEADER: &str = "x-rbacd-unasked-replica";
/// Our name of a type, its URL, and Istio's name if it has fields of its own.
const TYPES: [(&str, &str, Option<&str>); 6] = [
    ("cds", "type.googleapis.com/envoy.config.cluster.v3.Cluster", Some("cluster")),
    ("lds", "type.googleapis.com/envoy.config.listener.v3.Listener", Some("listener")),
    ("ecds", "type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig", Some("extensionconfig")),
    ("sds", "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.Secret", None),
    ("wds", "type.googleapis.com/istio.workload.Address", None),
    ("wads", "type.googleapis.com/istio.security.Authorization", None),
];

pub(super) async fn get(view: View, Query(filter): Query<SyncFilter>) -> Result<Response, ApiError> {
    let namespace = filter.namespace.filter(|namespace| !namespace.is_empty());
    let list = view.proxies(ProxyFilter { namespace, ..ProxyFilter::default() }).await?;
    off_thread(move || {
        let connected =
            list.proxies.into_iter().filter(|proxy| proxy.state != ProxyState::Disconnected && proxy.ward().is_none());
        // Istio's form has no place for this in the body.
        let unasked = list.unasked.into_iter().map(|unasked| (UNASKED_HEADER, unasked.replica));
        (AppendHeaders(unasked), Json(connected.map(entry).collect::<Vec<_>>())).into_response()
    })
    .await
}

fn entry(mut proxy: ProxyStatus) -> SyncStatus {
    let (mut nonces, mut resources) = (BTreeMap::new(), BTreeMap::new());
    for (service, url, stem) in TYPES {
        let Some(status) = proxy.types.remove(service) else { continue };
        // Istio's tools call a type synced if the two nonces are equal, but our last response is not always the
        // only one outstanding, nor the last to be acknowledged.
        let (sent, acked) = (status.sent_nonce, status.acked_nonce);
        let acked = if status.state == ProxyState::Synced {
            sent.clone()
        } else {
            acked.filter(|it| Some(it) != sent.as_ref())
        };
        for (word, nonce) in [("sent", &sent), ("acked", &acked)] {
            nonces.extend(stem.map(|stem| format!("{stem}_{word}")).zip(nonce.clone()));
        }
        resources.insert(url, SyncResource { sent, acked, sent_time: status.sent_at, last_error: status.error });
    }
    SyncStatus {
        cluster_id: "Kubernetes",
        proxy: proxy.workload.map_or(proxy.id, |workload| format!("{}.{}", workload.name, workload.namespace)),
        proxy_type: if proxy.kind.as_deref() == Some(ZTUNNEL) { ZTUNNEL } else { "sidecar" },
        istio_version: proxy.envoy_version,
        nonces,
        resources,
    }
}
