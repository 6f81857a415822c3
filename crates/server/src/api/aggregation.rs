//! The status API as an aggregated API, through which the API server tells rbacd who is asking.

use std::sync::Arc;

use axum::{Json, extract::State, http::StatusCode};
use rbacd_kube::{API_GROUP, API_SERVICE, Aggregation};
use serde_json::{Value, json};

use super::ApiError;

/// A POST here has the aggregated API registered. It tells the caller nothing, so it needs no credential.
pub const REGISTRATION_ROUTE: &str = "/v1/aggregated-api";
pub(super) const DISCOVERY_ROUTE: &str = "/apis/status.rbacd.io/v1";
/// The routes follow this. The API server sets no time limit on a subresource named `proxy`.
pub const AGGREGATED_PREFIX: &str = "/apis/status.rbacd.io/v1/servers/rbacd/proxy";

pub(super) async fn post_registration(State(aggregation): State<Arc<Aggregation>>) -> Result<Json<Value>, ApiError> {
    aggregation.request().await.map_err(|cause| {
        ApiError(StatusCode::SERVICE_UNAVAILABLE, format!("cannot register APIService {API_SERVICE}: {cause}"))
    })?;
    Ok(Json(json!({"apiService": API_SERVICE})))
}

/// Nothing here can be listed, so no controller tries to watch or delete it.
pub(super) async fn get_discovery() -> Json<Value> {
    let resource = |name, verbs: &[&str]| json!({"name": name, "singularName": "server", "kind": "Server", "namespaced": false, "verbs": verbs});
    let resources = [resource("servers", &[]), resource("servers/proxy", &["get", "create"])];
    Json(
        json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": format!("{API_GROUP}/v1"), "resources": resources}),
    )
}
