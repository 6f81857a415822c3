//! `POST /v1/explain`: the verdict of the policies that this process serves.

use std::sync::Arc;

use axum::{
    Json,
    extract::{State, rejection::JsonRejection},
    http::StatusCode,
};
use rbacd_analysis::{Explanation, Question, explain};

use super::{ApiError, off_thread};
use crate::Control;

/// Envoy itself refuses a request with more than 60 KiB of headers.
pub(super) const MAX_BODY_BYTES: usize = 64 * 1024;

pub(super) async fn post(
    State(control): State<Arc<Control>>,
    question: Result<Json<Question>, JsonRejection>,
) -> Result<Json<Explanation>, ApiError> {
    let Json(question) = question.map_err(|refusal| ApiError(refusal.status(), refusal.body_text()))?;
    if !control.is_ready() {
        return Err(ApiError(StatusCode::SERVICE_UNAVAILABLE, "rbacd has not loaded its policies yet".to_owned()));
    }
    let answer = off_thread(move || {
        // A copy shares the objects, and a slow question then holds up no push.
        let catalog = control.index.read().catalog().clone();
        let health = control.source.get().map(|source| source.health());
        explain(&catalog, &question).map(|mut answer| {
            let trouble = health.and_then(|health| health.message);
            answer.notes.extend(trouble.map(|reason| format!("the server's source reports: {reason}")));
            answer
        })
    });
    answer.await?.map(Json).map_err(|refusal| ApiError(StatusCode::BAD_REQUEST, refusal.to_string()))
}
