//! `POST /v1/rollout`: catches up with the source, then waits for the proxies.

use std::{sync::Arc, time::Duration};

use axum::{Json, extract::State, http::StatusCode};
use rbacd_index::{Rollout, Subject};
use rbacd_policy::Name;
use rbacd_sources::SourceState;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{ApiError, off_thread};
use crate::Control;

const MAX_POLICIES: usize = 1_000;
const MAX_WAIT: Duration = Duration::from_secs(60);
/// Catching up takes a round trip even when the caller does not want to wait for proxies.
const MIN_CATCH_UP_TIME: Duration = Duration::from_secs(2);
const MIN_PAUSE: Duration = Duration::from_millis(5);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct RolloutQuestion {
    /// None asks about all.
    pub policies: Vec<Name>,
    /// The policies are expected to be gone.
    pub deleted: bool,
    /// How long to wait for the proxies before answering "not done". At most a minute is used.
    pub timeout_ms: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RolloutAnswer {
    #[serde(flatten)]
    pub rollout: Rollout,
    /// Why the current state cannot be known for now. Asking again may help.
    pub unavailable: Option<String>,
}

pub(super) async fn post(
    State(control): State<Arc<Control>>,
    Json(question): Json<RolloutQuestion>,
) -> Result<Json<RolloutAnswer>, ApiError> {
    if question.policies.len() > MAX_POLICIES {
        return Err(ApiError(
            StatusCode::BAD_REQUEST,
            format!("name at most {MAX_POLICIES} policies, or none for all"),
        ));
    }
    let patience = Duration::from_millis(question.timeout_ms).min(MAX_WAIT);
    let deadline = Instant::now() + patience;
    if let Err(reason) = catch_up(&control, &question, patience).await {
        let is_invalid = control.source.get().is_some_and(|source| source.health().state == SourceState::Invalid);
        let (errors, unavailable) = if is_invalid { (vec![reason], None) } else { (Vec::new(), Some(reason)) };
        return Ok(Json(RolloutAnswer { rollout: Rollout { errors, ..Rollout::default() }, unavailable }));
    }
    let question = Arc::new(question);
    loop {
        let started = Instant::now();
        let (reader, asked) = (control.clone(), question.clone());
        let rollout = off_thread(move || rollout(&reader, &asked)).await?;
        if rollout.done || !rollout.errors.is_empty() || Instant::now() >= deadline || control.stop.is_cancelled() {
            return Ok(Json(RolloutAnswer { rollout, unavailable: None }));
        }
        // Watching a large fleet takes at most a tenth of one core.
        sleep_until(deadline.min(Instant::now() + MIN_PAUSE.max(9 * started.elapsed()))).await;
    }
}

async fn catch_up(control: &Control, question: &RolloutQuestion, patience: Duration) -> Result<(), String> {
    let source = control.source.get().ok_or("rbacd is starting")?;
    let root = control.index.read().catalog().mesh().root_namespace.clone();
    let mut namespaces: Vec<String> = question.policies.iter().map(|name| name.namespace.to_string()).collect();
    if namespaces.contains(&root) {
        namespaces.clear();
    } else if !namespaces.is_empty() {
        namespaces.push(root);
    }
    let caught_up = timeout_at(Instant::now() + patience.max(MIN_CATCH_UP_TIME), source.catch_up(&namespaces)).await;
    caught_up.map_err(|_| "rbacd could not catch up with its source in time".to_owned())?
}

fn rollout(control: &Control, question: &RolloutQuestion) -> Rollout {
    let subjects: Vec<Subject> = {
        let index = control.index.read();
        match question.policies.as_slice() {
            [] => vec![index.subject(None, false)],
            names => names.iter().map(|name| index.subject(Some(name), question.deleted)).collect(),
        }
    };
    let first = subjects.first().and_then(Subject::namespace);
    let namespace = first.filter(|_| subjects.iter().all(|subject| subject.namespace() == first));
    Rollout::new(&subjects, &control.statuses(namespace))
}
