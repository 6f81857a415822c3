//! The admission webhooks: `/inject` for Pods and `/validate` for policies.

mod validate;

use std::{io, sync::Arc};

use axum::{
    Json, Router,
    extract::{ConnectInfo, DefaultBodyLimit, rejection::JsonRejection},
    http::StatusCode,
    routing::post,
};
use kube::{
    api::DynamicObject,
    core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
};
use prometheus_client::metrics::{counter::Counter, family::Family};
use rbacd_identity::{TlsListener, TlsPeer};
use rbacd_sidecar::inject::Injector;
use serde_json::json;

use crate::Backend;

/// An update carries two objects, and the API server accepts 3 MiB for one.
const LARGEST_REVIEW: usize = 8 << 20;

type Request = AdmissionRequest<DynamicObject>;
type Calls = Family<[(&'static str, &'static str); 2], Counter>;
type Review = Json<AdmissionReview<DynamicObject>>;

pub async fn serve_webhooks(backend: Arc<Backend>, listener: TlsListener, injector: Injector) -> io::Result<()> {
    let (stop, calls) = (backend.stop.clone(), Calls::default());
    backend.metrics.registry().register("webhook_requests", "Calls of the admission webhooks", calls.clone());
    for outcome in ["allowed", "denied", "too_large", "malformed"] {
        count(&calls, "inject", outcome, 0);
        count(&calls, "validate", outcome, 0);
    }
    let (injector, injections) = (Arc::new(injector), calls.clone());
    let inject =
        move |review| async move { answer(&injections, "inject", review, async |it| inject(&injector, &it)).await };
    let validate = move |ConnectInfo(peer): ConnectInfo<TlsPeer>, review| async move {
        answer(&calls, "validate", review, async |it| validate::review(&backend, &it, peer.address.ip()).await).await
    };
    let routes = Router::new().route("/inject", post(inject)).route("/validate", post(validate));
    let routes = routes.layer(DefaultBodyLimit::max(LARGEST_REVIEW)).into_make_service_with_connect_info::<TlsPeer>();
    axum::serve(listener, routes).with_graceful_shutdown(stop.cancelled_owned()).await
}

fn count(calls: &Calls, webhook: &'static str, outcome: &'static str, more: u64) {
    calls.get_or_create(&[("webhook", webhook), ("outcome", outcome)]).inc_by(more);
}

async fn answer(
    calls: &Calls,
    webhook: &'static str,
    review: Result<Review, JsonRejection>,
    decide: impl AsyncFnOnce(Request) -> AdmissionResponse,
) -> Result<Review, (StatusCode, String)> {
    let request = match review.map(|Json(review)| review.try_into()) {
        Ok(request) => request.map_err(|error| format!("{error}")),
        Err(rejection) if rejection.status() == StatusCode::PAYLOAD_TOO_LARGE => {
            count(calls, webhook, "too_large", 1);
            return Err((rejection.status(), format!("an AdmissionReview has at most {LARGEST_REVIEW} bytes\n")));
        }
        Err(rejection) => Err(rejection.body_text()),
    };
    let request = request.map_err(|cause| {
        count(calls, webhook, "malformed", 1);
        (StatusCode::BAD_REQUEST, format!("this is no AdmissionReview: {cause}\n"))
    })?;
    let response = decide(request).await;
    count(calls, webhook, if response.allowed { "allowed" } else { "denied" }, 1);
    Ok(Json(response.into_review()))
}

fn inject(injector: &Injector, request: &Request) -> AdmissionResponse {
    let mut response = AdmissionResponse::from(request);
    let pod = json!(request.object);
    match injector.inject(&pod) {
        Ok(injection) => {
            response.warnings = Some(injection.warnings);
            let patched = response.clone().with_patch(json_patch::diff(&pod, &injection.pod));
            patched.unwrap_or_else(|error| response.deny(error))
        }
        Err(refusal) => response.deny(refusal),
    }
}
