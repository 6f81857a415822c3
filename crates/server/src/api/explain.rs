//! `POST /v1/explain`: the verdict of the policies that this process serves.

use std::{collections::BTreeSet, sync::Arc};

use axum::{
    Json,
    extract::{State, rejection::JsonRejection},
    http::StatusCode,
};
use rbacd_analysis::{Explanation, Question, explain};
use rbacd_policy::{Labels, Name, Workload};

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
    let readable = if sees_all { None } else { Some(needed_namespaces(&control, &viewer, &question).await?) };
    let answer = off_thread(move || {
        // A copy shares the objects, and a slow question then holds up no push.
        let catalog = match &readable {
            Some(namespaces) => {
                control.index.read().catalog().within(&Vec::from_iter(namespaces.iter().map(|it| &**it)))
            }
            None => control.index.read().catalog().clone(),
        };
        let health = control.source.get().map(|source| source.health());
        explain(&catalog, &question).map(|mut answer| {
            let trouble = health.and_then(|health| health.message);
            let trouble = trouble.map(|reason| if sees_all { reason } else { SOURCE_FAULT.to_owned() });
            answer.notes.extend(trouble.map(|reason| format!("the server's source reports: {reason}")));
            answer
        })
    });
    answer.await?.map(Json).map_err(|refusal| ApiError(StatusCode::BAD_REQUEST, refusal.to_string()))
}

/// Those that an explanation would quote. It is refused unless the viewer may read them all.
async fn needed_namespaces(
    control: &Control,
    viewer: &Viewer,
    question: &Question,
) -> Result<BTreeSet<Arc<str>>, ApiError> {
    let caller: Option<Name> = question.from.as_ref().and_then(|from| from.parse().ok());
    let mut needed = BTreeSet::from_iter(caller.iter().chain([&question.workload]).map(|name| name.namespace.clone()));
    // First, so that no answer depends on what another namespace holds.
    for namespace in &needed {
        viewer.require(namespace).await?;
    }
    let mut authors: BTreeSet<Arc<str>> = {
        let index = control.index.read();
        let known = index.catalog().workload(&question.workload).map(|known| Workload::clone(known));
        let mut workload = known.unwrap_or_else(|| Workload::described(question.workload.clone(), Labels::new()));
        workload.labels = question.labels.clone().unwrap_or(workload.labels);
        index.catalog().profile(&workload).resources().map(|(_, meta)| meta.name.namespace.clone()).collect()
    };
    for namespace in &authors {
        viewer.require(namespace).await?;
    }
    needed.append(&mut authors);
    Ok(needed)
}
