//! The admission webhooks: `/inject` for Pods and `/validate` for policies.

mod ca_bundle;
mod validate;

use std::{io, sync::Arc};

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    routing::post,
};
use kube::{
    Client,
    api::DynamicObject,
    core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
};
use rbacd_identity::TlsListener;
use rbacd_mesh::inject::Injector;
use serde_json::json;
use tokio::sync::watch;

use crate::Control;
use validate::Validator;

/// An update carries two objects, and the API server accepts 3 MiB for one.
const LARGEST_REVIEW: usize = 8 << 20;

type Request = AdmissionRequest<DynamicObject>;
type Review = Json<AdmissionReview<DynamicObject>>;

/// Also keeps `trust_bundle` in the two webhook configurations.
pub async fn serve_webhooks(
    control: Arc<Control>,
    listener: TlsListener,
    injector: Injector,
    client: Client,
    trust_bundle: watch::Receiver<String>,
) -> io::Result<()> {
    let stop = control.stop.clone();
    tokio::spawn(stop.clone().run_until_cancelled_owned(ca_bundle::keep_current(client, trust_bundle)));
    let inject = async |State(injector): State<Arc<Injector>>, review| {
        answer(review, async |request| inject(&injector, &request)).await
    };
    let validate = async |State(validator): State<Arc<Validator>>, review| {
        answer(review, async |request| validator.review(&request).await).await
    };
    let routes = Router::new()
        .route("/inject", post(inject).with_state(Arc::new(injector)))
        .route("/validate", post(validate).with_state(Arc::new(Validator::new(control))))
        .layer(DefaultBodyLimit::max(LARGEST_REVIEW));
    axum::serve(listener, routes).with_graceful_shutdown(stop.cancelled_owned()).await
}

async fn answer(Json(review): Review, decide: impl AsyncFnOnce(Request) -> AdmissionResponse) -> Review {
    let response = match review.try_into() {
        Ok(request) => decide(request).await,
        Err(error) => AdmissionResponse::invalid(error),
    };
    Json(response.into_review())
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
