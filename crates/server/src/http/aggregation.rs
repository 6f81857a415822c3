//! The status API as an aggregated API, through which the API server tells rbacd who is asking.

use std::sync::Arc;

use axum::{Json, extract::State, http::StatusCode};
use rbacd_kube::{API_GROUP, API_SERVICE, Aggregation};
use serde_json::{Value, json};

use crate::error::ApiError;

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
