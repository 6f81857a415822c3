//! The HTTP routes. A handler has no state but its caller's `View`.

mod admission;
mod aggregation;
mod page;
mod syncz;

use std::sync::{Arc, LazyLock};

use admission::Port;
use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, Query, Request, State, rejection::JsonRejection},
    http::{StatusCode, header::CONTENT_TYPE, request::Parts},
    middleware::{Next, from_fn, from_fn_with_state, map_response_with_state},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use rbacd_analysis::Question;
use rbacd_api::routes::*;
use rbacd_identity::TlsHandshake;
use rbacd_kube::Aggregation;
use rbacd_ports::{Limits, Plaintext, Shares};
use serde::Serialize;
use tokio::net::TcpListener;

use crate::{Backend, background::off_thread, error::ApiError, metrics::Limit, ports, view::View};

const MAX_BODY_BYTES: usize = 2 << 20;
/// Envoy itself refuses a request with more than 60 KiB of headers.
const MAX_EXPLAIN_BYTES: usize = 64 * 1024;

/// Anyone may ask for the metrics, and making them reads the whole fleet.
static SCRAPES: LazyLock<Shares> = LazyLock::new(|| Shares::new(1, 2));

/// Serves until the backend stops.
pub async fn serve_api(backend: Arc<Backend>, listener: TcpListener) {
    let (port, stop) = (ports::open(listener, Limits::HTTP, &backend.metrics), backend.stop.clone());
    port.serve(Plaintext, routes(backend, Port::Plaintext), stop).await;
}

/// Only the routes that are open to everyone.
pub async fn serve_health(backend: Arc<Backend>, listener: TcpListener) {
    let (port, stop) = (ports::open(listener, Limits::HTTP, &backend.metrics), backend.stop.clone());
    port.serve(Plaintext, health(backend, false), stop).await;
}

/// The routes of [`serve_api`] for callers who show a token, also on loopback, and for those whom the API server relays.
pub async fn serve_tls_api(backend: Arc<Backend>, listener: TcpListener, tls: TlsHandshake, aggregation: Aggregation) {
    let port = ports::open(listener, Limits::HTTP, &backend.metrics);
    let (stop, aggregation) = (backend.stop.clone(), Arc::new(aggregation));
    let front_proxy = aggregation.front_proxy.clone();
    let routes = routes(backend.clone(), Port::Tls)
        .nest(AGGREGATED_PREFIX, routes(backend, Port::Aggregated(front_proxy.clone())))
        .route(DISCOVERY, get(aggregation::get_discovery))
        .route(REGISTRATION, post(aggregation::post_registration).with_state(aggregation.clone()));
    tokio::join!(port.serve(tls.recognising(front_proxy), routes, stop.clone()), aggregation.run(&stop));
}

fn routes(backend: Arc<Backend>, port: Port) -> Router {
    // A browser must load the page before it can be asked for a token.
    let (guarded_page, open_page) = match port {
        Port::Plaintext => (page::assets(), Router::new()),
        Port::Tls => (Router::new(), page::assets()),
        Port::Aggregated(_) => (Router::new(), Router::new()),
    };
    let health = health(backend.clone(), matches!(port, Port::Plaintext));
    (views().merge(guarded_page).route_layer(from_fn_with_state((backend.clone(), port), admission::admit)))
        .merge(health.merge(open_page))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(map_response_with_state(backend, count_too_large))
}

fn health(backend: Arc<Backend>, trusts_loopback: bool) -> Router {
    let ready = move |State(backend): State<Arc<Backend>>, request: Parts| async move {
        ready(&backend, trusts_loopback && admission::is_local(&request))
    };
    Router::new().route(READY, get(ready)).route(METRICS, get(metrics)).with_state(backend)
}

fn views() -> Router {
    Router::new()
        .route(PROXIES.path, get(async |view: View, Query(it)| json(view.proxies(it).await?).await))
        .route(SYNCZ.path, get(syncz::get))
        .route(ROLLOUT.path, post(async |view: View, Json(it)| json(view.rollout(it).await?).await))
        .route(EXPLAIN.path, post(explain).layer(DefaultBodyLimit::max(MAX_EXPLAIN_BYTES)))
        .route(WHO_CAN.path, get(async |view: View, Query(it)| json(view.callers(it).await?).await))
        .route(VALIDATE.path, get(async |view: View, Query(it)| json(view.validate(it).await?).await))
        .route(DIFF.path, post(async |view: View, Json(it)| json(view.diff(it).await?).await))
        .route(WORKLOAD_NAME.path, get(async |view: View, Query(it)| json(view.workload_name(it).await?).await))
        .route(DECISIONS.path, get(async |view: View, Query(it)| json(view.decisions(it).await?).await))
        .route(EXPLAIN_DECISION.path, post(async |view: View, Json(it)| json(view.explain_decision(it).await?).await))
        .route(DRY_RUN.path, get(async |view: View, Query(it)| json(view.dry_run(it).await?).await))
        .route(SUGGEST.path, get(async |view: View, Query(it)| json(view.suggest(it).await?).await))
        .route(UNUSED.path, get(async |view: View, Query(it)| json(view.unused(it).await?).await))
        .route(HISTORY.path, get(async |view: View, Query(it)| json(view.history(it).await?).await))
        .route(HISTORY_DIFF.path, get(async |view: View, Query(it)| json(view.compare_revisions(it).await?).await))
        .route(ROLLBACK_PLAN.path, get(async |view: View, Query(it)| json(view.rollback_plan(it).await?).await))
        .route(VERSIONS.path, get(async |view: View| json(view.versions().await?).await))
        .merge(page::parts())
        .route(OWN_PROXIES.path, post(async |view: View, Json(it)| json(view.uncut()?.answer(it).await?).await))
        .route(OWN_EVIDENCE.path, post(async |view: View, Json(it)| json(view.uncut()?.own_evidence(it).await?).await))
        .route(OWN_COUNTS.path, post(async |view: View, Json(it)| json(view.uncut()?.own_counts(it).await?).await))
        .route(OWN_SENDERS.path, post(async |view: View, Json(it)| json(view.uncut()?.has_senders(it).await?).await))
        .route(OWN_RANGES.path, post(async |view: View, Json(it)| json(view.uncut()?.own_ranges(it).await?).await))
        .route(
            REFUSED_STREAMS.path,
            post(async |view: View, Json(it)| json(view.uncut()?.end_own_streams(it).await?).await),
        )
        .route_layer(from_fn(take_turn))
}

async fn take_turn(view: View, request: Request, next: Next) -> Response {
    view.serve(request.uri().path() == ROLLOUT.path, next.run(request)).await
}

/// A large answer takes long to write out.
async fn json(answer: impl Serialize + Send + 'static) -> Result<Response, ApiError> {
    off_thread(move || Json(answer).into_response()).await
}

async fn explain(view: View, question: Result<Json<Question>, JsonRejection>) -> Result<Response, ApiError> {
    let Json(question) = question.map_err(|refusal| ApiError(refusal.status(), refusal.body_text()))?;
    json(view.explain(question).await?).await
}

async fn count_too_large(State(backend): State<Arc<Backend>>, response: Response) -> Response {
    if response.status() != StatusCode::PAYLOAD_TOO_LARGE {
        return response;
    }
    backend.metrics.refusals(Limit::HttpRequestSize).inc();
    let (most, most_to_explain) = (MAX_BODY_BYTES >> 10, MAX_EXPLAIN_BYTES >> 10);
    let reason = format!("a request's body may have at most {most} KiB, or {most_to_explain} KiB for /v1/explain");
    ApiError(response.status(), reason).into_response()
}

/// The source's fault can name files, objects and addresses, so only an operator is told it.
fn ready(backend: &Backend, is_operator: bool) -> (StatusCode, String) {
    if backend.is_ready() {
        return (StatusCode::OK, "ready\n".to_owned());
    }
    let reason = backend.fleet.source.health().message.filter(|_| is_operator);
    let reason = reason.as_deref().unwrap_or("starting or stopping; rbacd's log says more");
    (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {reason}\n"))
}

async fn metrics(State(backend): State<Arc<Backend>>, request: Parts) -> Result<Response, ApiError> {
    let share = SCRAPES.take(admission::source(&request), 1).await;
    let lost = backend.metrics.departures.lost_proxies(&backend.fleet).await?;
    let write = move || {
        let _share = share;
        backend.metrics.text(&backend.fleet, &backend.keys, lost)
    };
    let text = off_thread(write).await?.map_err(ApiError::internal)?;
    Ok(([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text).into_response())
}
