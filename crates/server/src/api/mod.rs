//! The HTTP routes.

mod aggregation;
mod background;
mod evidence;
mod explain;
mod history;
mod page;
mod proxies;
mod redact;
mod rollout;
mod streams;
mod syncz;
mod viewer;

use std::{io, net::SocketAddr, sync::Arc};

pub use aggregation::{AGGREGATED_PREFIX, REGISTRATION_ROUTE};
use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    http::{StatusCode, header::CONTENT_TYPE},
    middleware::{from_fn_with_state, map_response_with_state},
    response::{IntoResponse, Response},
    routing::{get, post},
};
pub(crate) use background::off_thread;
pub use evidence::{DecisionFilter, DecisionList, DryRunQuestion, Gathered, MAX_DECISIONS, SuggestQuestion};
pub use history::{HistoryAnswer, HistoryQuestion, RollbackPlan};
pub use proxies::{ProxyFilter, ProxyList};
use rbacd_identity::{TlsListener, TlsPeer};
use rbacd_kube::Aggregation;
pub use rollout::{RolloutAnswer, RolloutQuestion};
use serde_json::json;
pub(crate) use streams::{Sender, end_streams, may_reach};
use tokio::net::TcpListener;
use viewer::Port;
pub(crate) use viewer::Viewer;
pub use viewer::{Access, TOKEN_HEADER};

use crate::{
    Control,
    metrics::Limit,
    policy_status::{FEED_ROUTE, post_feed},
};

const MAX_BODY_BYTES: usize = 2 << 20;

/// Serves until the control plane stops.
pub async fn serve_api(control: Arc<Control>, listener: TcpListener) -> io::Result<()> {
    let stopped = control.stop.clone().cancelled_owned();
    let routes = routes(control, Port::Plaintext).into_make_service_with_connect_info::<SocketAddr>();
    axum::serve(listener, routes).with_graceful_shutdown(stopped).await
}

/// The same routes for callers who show a token, also on loopback, and for those whom the API server relays.
pub async fn serve_tls_api(control: Arc<Control>, listener: TlsListener, aggregation: Aggregation) -> io::Result<()> {
    let (stop, aggregation) = (control.stop.clone(), Arc::new(aggregation));
    let front_proxy = aggregation.front_proxy.clone();
    let routes = routes(control.clone(), Port::Tls)
        .nest(AGGREGATED_PREFIX, routes(control, Port::Aggregated(front_proxy.clone())))
        .route(aggregation::DISCOVERY_ROUTE, get(aggregation::get_discovery))
        .route(REGISTRATION_ROUTE, post(aggregation::post_registration).with_state(aggregation.clone()));
    let serving =
        axum::serve(listener.recognising(front_proxy), routes.into_make_service_with_connect_info::<TlsPeer>());
    let serving = serving.with_graceful_shutdown(stop.clone().cancelled_owned());
    tokio::join!(serving, aggregation.run(&stop)).0
}

fn routes(control: Arc<Control>, port: Port) -> Router {
    // A browser must load the page before it can be asked for a token.
    let (guarded_page, open_page) = match port {
        Port::Plaintext => (page::assets(), Router::new()),
        Port::Tls => (Router::new(), page::assets()),
        Port::Aggregated(_) => (Router::new(), Router::new()),
    };
    Router::new()
        .route("/debug/syncz", get(syncz::get))
        .route("/v1/explain", post(explain::post).layer(DefaultBodyLimit::max(explain::MAX_BODY_BYTES)))
        .route("/v1/history", get(history::get))
        .route("/v1/rollback-plan", get(history::get_plan))
        .route("/v1/proxies", get(proxies::get))
        .route("/v1/rollout", post(rollout::post))
        .route(rollout::PART_ROUTE, post(rollout::post_part))
        .route(streams::PART_ROUTE, post(streams::post_part))
        .route(FEED_ROUTE, post(post_feed))
        .route("/v1/decisions", get(evidence::decisions))
        .route("/v1/dry-run", get(evidence::dry_run))
        .route("/v1/suggest", get(evidence::suggest))
        .route(evidence::PART_ROUTE, post(evidence::post_part))
        .merge(page::data())
        .merge(guarded_page)
        // The routes above know their `Viewer`. Those below are open to anyone.
        .route_layer(from_fn_with_state((control.clone(), port), viewer::admit))
        .merge(open_page)
        .route("/ready", get(ready))
        .route("/metrics", get(metrics))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(map_response_with_state(control.clone(), count_too_large))
        .with_state(control)
}

async fn count_too_large(State(control): State<Arc<Control>>, response: Response) -> Response {
    if response.status() != StatusCode::PAYLOAD_TOO_LARGE {
        return response;
    }
    control.metrics.refusals(Limit::HttpRequestSize).inc();
    let (most, most_to_explain) = (MAX_BODY_BYTES >> 10, explain::MAX_BODY_BYTES >> 10);
    let reason = format!("a request's body may have at most {most} KiB, or {most_to_explain} KiB for /v1/explain");
    ApiError(response.status(), reason).into_response()
}

/// Answered as `{"error": ...}`.
#[derive(Debug)]
pub(crate) struct ApiError(pub StatusCode, pub String);

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, Json(json!({"error": self.1}))).into_response()
    }
}

impl ApiError {
    fn internal(error: impl ToString) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
    }
}

async fn ready(State(control): State<Arc<Control>>) -> (StatusCode, String) {
    if control.is_ready() {
        return (StatusCode::OK, "ready\n".to_owned());
    }
    let reason = control.source.get().and_then(|source| source.health().message);
    (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {}\n", reason.as_deref().unwrap_or("starting or stopping")))
}

async fn metrics(State(control): State<Arc<Control>>) -> Result<Response, ApiError> {
    let text = off_thread(move || control.metrics_text()).await?.map_err(ApiError::internal)?;
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response())
}
