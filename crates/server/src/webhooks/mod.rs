//! The admission webhooks: `/inject` for Pods and `/validate` for policies.

mod intake;
mod moving;
mod validate;

use std::{net::IpAddr, sync::Arc};

use axum::{
    Json, Router,
    extract::{ConnectInfo, DefaultBodyLimit, rejection::BytesRejection},
    http::StatusCode,
    routing::post,
};
use bytes::Bytes;
use intake::{Fault, Intake, LARGEST_REVIEW, Parsed};
use kube::{
    api::DynamicObject,
    core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
};
pub use moving::Move;
use prometheus_client::metrics::{counter::Counter, family::Family};
use rbacd_identity::{TlsHandshake, TlsPeer};
use rbacd_policy::{Labels, well_known::SIDECAR_STATUS};
use rbacd_ports::Limits;
use rbacd_sidecar::inject::{Injector, has_istios_sidecar};
use serde::Deserialize;
use serde_json::json;
use tokio::net::TcpListener;

use crate::{Backend, ports};

type Request = AdmissionRequest<DynamicObject>;
type Calls = Family<[(&'static str, &'static str); 2], Counter>;
type Review = Json<AdmissionReview<DynamicObject>>;

pub async fn serve_webhooks(
    backend: Arc<Backend>,
    listener: TcpListener,
    tls: TlsHandshake,
    injector: Injector,
    moving: Option<Move>,
) {
    let port = ports::open(listener, Limits::HTTP, &backend.metrics);
    let (stop, calls) = (backend.stop.clone(), Calls::default());
    backend.metrics.registry().register("webhook_requests", "Calls of the admission webhooks", calls.clone());
    for outcome in ["allowed", "denied", "too_large", "malformed"] {
        count(&calls, "inject", outcome, 0);
        count(&calls, "validate", outcome, 0);
    }
    let (injector, injections) = (Arc::new((injector, moving)), calls.clone());
    // One for each webhook, so that no Pod waits for the lints of a policy.
    let (pods, policies) = (Arc::new(Intake::new()), Arc::new(Intake::new()));
    let inject = move |ConnectInfo(peer): ConnectInfo<TlsPeer>, body| async move {
        answer(&injections, "inject", &pods, peer.address.ip(), body, async |it| inject(&injector, &it.request)).await
    };
    let validate = move |ConnectInfo(peer): ConnectInfo<TlsPeer>, body| async move {
        let caller = peer.address.ip();
        answer(&calls, "validate", &policies, caller, body, async |it| validate::review(&backend, it, caller).await)
            .await
    };
    let routes = Router::new().route("/inject", post(inject)).route("/validate", post(validate));
    port.serve(tls, routes.layer(DefaultBodyLimit::max(LARGEST_REVIEW)), stop).await;
}

fn count(calls: &Calls, webhook: &'static str, outcome: &'static str, more: u64) {
    calls.get_or_create(&[("webhook", webhook), ("outcome", outcome)]).inc_by(more);
}

async fn answer(
    calls: &Calls,
    webhook: &'static str,
    intake: &Intake,
    caller: IpAddr,
    body: Result<Bytes, BytesRejection>,
    decide: impl AsyncFnOnce(Parsed) -> AdmissionResponse,
) -> Result<Review, (StatusCode, String)> {
    let review = intake.read(body, caller).await.map_err(|fault| {
        let (outcome, status) = match fault {
            Fault::TooLarge => ("too_large", StatusCode::PAYLOAD_TOO_LARGE),
            Fault::Malformed(_) => ("malformed", StatusCode::BAD_REQUEST),
        };
        count(calls, webhook, outcome, 1);
        (status, format!("{fault}\n"))
    })?;
    let response = decide(review).await;
    count(calls, webhook, if response.allowed { "allowed" } else { "denied" }, 1);
    Ok(Json(response.into_review()))
}

fn inject((injector, moving): &(Injector, Option<Move>), request: &Request) -> AdmissionResponse {
    let mut response = AdmissionResponse::from(request);
    let pod = json!(request.object);
    if moving.is_some() && has_istios_sidecar(&pod) {
        response.warnings = Some(vec!["this Pod comes with Istio's sidecar, and so stays Istio's".to_owned()]);
        return response;
    }
    match injector.inject(&pod) {
        Ok(injection) => {
            let gets_sidecar = !injection.pod["metadata"]["annotations"][SIDECAR_STATUS].is_null();
            let labels = || Labels::deserialize(&injection.pod["metadata"]["labels"]).unwrap_or_default();
            if let Some(moving) = moving.as_ref().filter(|_| gets_sidecar)
                && let Some(obstacle) = moving.obstacle(request.namespace.as_deref().unwrap_or_default(), labels())
            {
                return response.deny(obstacle);
            }
            response.warnings = Some(injection.warnings);
            let patched = response.clone().with_patch(json_patch::diff(&pod, &injection.pod));
            patched.unwrap_or_else(|error| response.deny(error))
        }
        Err(refusal) => response.deny(refusal),
    }
}
