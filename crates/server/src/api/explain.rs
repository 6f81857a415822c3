//! `POST /v1/explain`: the verdict of the policies that this process serves.

use std::sync::Arc;

use axum::{
    Json,
    extract::{State, rejection::JsonRejection},
    http::StatusCode,
};
use rbacd_analysis::{Explanation, Question, explain};
use rbacd_policy::Name;

use super::{ApiError, Viewer, off_thread, proxies::SOURCE_FAULT};
use crate::Control;

/// Envoy itself refuses a request with more than 60 KiB of headers.
pub(super) const MAX_BODY_BYTES: usize = 64 * 1024;

pub(super) async fn post(
    State(control): State<Arc<Control>>,
    viewer: Viewer,
    question: Result<Json<Question>, JsonRejection>,
) -> Result<Json<Explanation>, ApiError> {
    let Json(question) = question.map_err(|refusal| ApiError(refusal.status(), refusal.body_text()))?;
    if !control.is_ready() {
        return Err(ApiError(StatusCode::SERVICE_UNAVAILABLE, "rbacd has not loaded its policies yet".to_owned()));
    }
    let sees_all = viewer.sees_all();
    if !sees_all {
        check_names(&control, &viewer, &question).await?;
    }
    let answer = off_thread(move || {
        // A copy shares the objects, and a slow question then holds up no push.
        let catalog = control.index.read().catalog().clone();
        let health = control.source.get().map(|source| source.health());
        explain(&catalog, &question).map(|mut answer| {
            let trouble = health.and_then(|health| health.message);
            let trouble = trouble.map(|reason| if sees_all { reason } else { SOURCE_FAULT.to_owned() });
            answer.notes.extend(trouble.map(|reason| format!("the server's source reports: {reason}")));
            answer
        })
    });
    let answer = answer.await?.map_err(|refusal| ApiError(StatusCode::BAD_REQUEST, refusal.to_string()))?;
    // An explanation quotes the policies that apply, those of the root namespace too.
    for policy in &answer.policies {
        viewer.require(policy.name.split('/').next().unwrap_or_default()).await?;
    }
    Ok(Json(answer))
}

/// `explain` itself would answer an unknown name with a similar one from any namespace.
async fn check_names(control: &Control, viewer: &Viewer, question: &Question) -> Result<(), ApiError> {
    let caller: Option<Name> = question.from.as_ref().and_then(|from| from.parse().ok());
    let named = [(question.workload.clone(), question.labels.is_some())];
    for (name, is_described) in named.into_iter().chain(caller.map(|name| (name, false))) {
        viewer.require(&name.namespace).await?;
        if !is_described && control.index.read().catalog().workload(&name).is_none() {
            return Err(ApiError(StatusCode::BAD_REQUEST, format!("there is no workload {name}")));
        }
    }
    Ok(())
}
