//! The admission webhooks: `/inject` for Pods and `/validate` for policies.

mod outcomes;
mod validate;

use std::{io, sync::Arc};

use axum::{
    Json, Router,
    extract::{ConnectInfo, DefaultBodyLimit, State, rejection::JsonRejection},
    http::StatusCode,
    routing::post,
};
use kube::{
    api::DynamicObject,
    core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
};
use rbacd_identity::{TlsListener, TlsPeer};
use rbacd_sidecar::inject::Injector;
use serde_json::json;

use crate::Backend;
use outcomes::Outcomes;
use validate::Validator;

/// An update carries two objects, and the API server accepts 3 MiB for one.
const LARGEST_REVIEW: usize = 8 << 20;

type Request = AdmissionRequest<DynamicObject>;
type Review = Json<AdmissionReview<DynamicObject>>;

pub async fn serve_webhooks(backend: Arc<Backend>, listener: TlsListener, injector: Injector) -> io::Result<()> {
    let stop = backend.stop.clone();
    let [injections, validations] = Outcomes::register(&backend.metrics, ["inject", "validate"]);
    let inject = async |State((injector, injections)): State<(Arc<Injector>, Outcomes)>, review| {
        answer(&injections, review, async |request| inject(&injector, &request)).await
    };
    let validate = async |State((validator, validations)): State<(Arc<Validator>, Outcomes)>,
                          ConnectInfo(peer): ConnectInfo<TlsPeer>,
                          review| {
        answer(&validations, review, async |request| validator.review(&request, peer.address.ip()).await).await
    };
    let routes = Router::new()
        .route("/inject", post(inject).with_state((Arc::new(injector), injections)))
        .route("/validate", post(validate).with_state((Arc::new(Validator::new(backend)), validations)))
        .layer(DefaultBodyLimit::max(LARGEST_REVIEW))
        .into_make_service_with_connect_info::<TlsPeer>();
    axum::serve(listener, routes).with_graceful_shutdown(stop.cancelled_owned()).await
}

async fn answer(
    outcomes: &Outcomes,
    review: Result<Review, JsonRejection>,
    decide: impl AsyncFnOnce(Request) -> AdmissionResponse,
) -> Result<Review, (StatusCode, String)> {
    let request = match review.map(|Json(review)| review.try_into()) {
        Ok(request) => request.map_err(|error| format!("{error}")),
        Err(rejection) if rejection.status() == StatusCode::PAYLOAD_TOO_LARGE => {
            outcomes.too_large.inc();
            return Err((rejection.status(), format!("an AdmissionReview has at most {LARGEST_REVIEW} bytes\n")));
        }
        Err(rejection) => Err(rejection.body_text()),
    };
    let request = request.map_err(|cause| {
        outcomes.malformed.inc();
        (StatusCode::BAD_REQUEST, format!("this is no AdmissionReview: {cause}\n"))
    })?;
    let response = decide(request).await;
    if response.allowed { &outcomes.allowed } else { &outcomes.denied }.inc();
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
