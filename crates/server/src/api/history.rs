//! `GET /v1/history` and `GET /v1/rollback-plan`. Neither writes a policy: a rollback is the caller's own act.

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    extract::{Query, State},
    http::StatusCode,
};
use jiff::Timestamp;
use rbacd_history::{Log, Plan, PolicySet, Revision, RootRules, Step};
use rbacd_policy::Name;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{ApiError, Viewer, off_thread, rollout::catch_up};
use crate::{Control, history::History};

const CATCH_UP_TIME: Duration = Duration::from_secs(20);
/// For the leader, which may be another replica, to record the present set.
const RECORDING_TIME: Duration = Duration::from_secs(5);
const RECORDING_PAUSE: Duration = Duration::from_millis(100);
const PLANNING_TIME: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HistoryQuestion {
    pub namespace: String,
    /// Of a history, asks for this revision's manifests too. Of a plan, the default is the set before the present one.
    pub revision: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HistoryAnswer {
    pub namespace: String,
    /// The revision that the cluster holds. `None` if that is not recorded.
    pub current: Option<u64>,
    /// The oldest first.
    pub revisions: Vec<Revision>,
    pub warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub manifests: Option<Vec<Value>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RollbackPlan {
    /// The revision that the cluster holds. `None` if that is not recorded.
    pub from: Option<u64>,
    pub to: u64,
    /// Whether these policies reach every namespace.
    pub is_root_namespace: bool,
    /// As `rbacd diff` prints it, in JSON and as text.
    pub diff: Value,
    pub diff_text: String,
    pub steps: Vec<Step>,
    pub warnings: Vec<String>,
    /// Why the steps must not be taken.
    pub refusal: Option<String>,
}

pub(super) async fn get(
    State(control): State<Arc<Control>>,
    viewer: Viewer,
    Query(HistoryQuestion { namespace, revision }): Query<HistoryQuestion>,
) -> Result<Json<HistoryAnswer>, ApiError> {
    let Reading { log, current, warnings, .. } = Reading::take(&control, &viewer, &namespace).await?;
    off_thread(move || {
        let manifests = |set: PolicySet| set.resources().map(|resource| resource.manifest(&namespace)).collect();
        let manifests = revision.map(|number| find(&log, &namespace, number)).transpose()?.map(manifests);
        Ok(Json(HistoryAnswer { namespace, current, revisions: log.revisions(), warnings, manifests }))
    })
    .await?
}

pub(super) async fn get_plan(
    State(control): State<Arc<Control>>,
    viewer: Viewer,
    Query(HistoryQuestion { namespace, revision }): Query<HistoryQuestion>,
) -> Result<Json<RollbackPlan>, ApiError> {
    let Reading { history, log, current, mut warnings } = Reading::take(&control, &viewer, &namespace).await?;
    let now = control.index.read().catalog().reached_from(&namespace);
    let is_root_namespace = now.mesh().root_namespace == namespace;
    if is_root_namespace && !viewer.sees_all() {
        let message =
            format!("{namespace} governs the whole mesh, so its diff needs the right to read every namespace");
        return Err(ApiError(StatusCode::FORBIDDEN, message));
    }
    let root_rules =
        if viewer.may_read(&now.mesh().root_namespace).await? { RootRules::Shown } else { RootRules::Hidden };
    let busy = |_| ApiError(StatusCode::TOO_MANY_REQUESTS, "other rollbacks are being planned; try again".to_owned());
    let turn = history.plans.clone().try_acquire_owned().map_err(busy)?;
    let deadline = Instant::now() + PLANNING_TIME;
    let drained_ports = control.index.read().plane().drained_ports();
    off_thread(move || {
        let _turn = turn;
        let present = PolicySet::of(&now, &namespace);
        let (to, target) = match revision {
            Some(number) => (number, find(&log, &namespace, number)?),
            None => (log.sets().find(|(_, set)| !set.means_the_same(&present)))
                .ok_or_else(|| ApiError(StatusCode::NOT_FOUND, format!("{namespace} has no earlier revision")))?,
        };
        let plan = Plan::new(&now, &namespace, &target, root_rules, drained_ports, &|| Instant::now() >= deadline);
        warnings.extend(plan.warnings);
        Ok(Json(RollbackPlan {
            from: current,
            to,
            is_root_namespace,
            diff: json!(plan.diff),
            diff_text: (history.describe)(&plan.diff),
            steps: plan.steps,
            warnings,
            refusal: plan.refusal,
        }))
    })
    .await?
}

fn find(log: &Log, namespace: &str, number: u64) -> Result<PolicySet, ApiError> {
    let missing = || format!("{namespace} has no revision {number}; `rbacd history -n {namespace}` lists those it has");
    let found = log.sets().find(|(own, _)| *own == number);
    found.map(|(_, set)| set).ok_or_else(|| ApiError(StatusCode::NOT_FOUND, missing()))
}

/// A namespace's history, with every edit that was made before the request.
struct Reading {
    history: Arc<History>,
    log: Log,
    current: Option<u64>,
    warnings: Vec<String>,
}

impl Reading {
    async fn take(control: &Control, viewer: &Viewer, namespace: &str) -> Result<Self, ApiError> {
        if format!("{namespace}/a").parse::<Name>().is_err() {
            return Err(ApiError(StatusCode::BAD_REQUEST, format!("{namespace:?} is not the name of a namespace")));
        }
        viewer.require(namespace).await?;
        let absent = || "this rbacd keeps no history: it reads files, or runs with --no-history".to_owned();
        let history = control.history.get().cloned().ok_or_else(|| ApiError(StatusCode::NOT_FOUND, absent()))?;
        let unavailable = |message| ApiError(StatusCode::SERVICE_UNAVAILABLE, message);
        let root = control.index.read().catalog().mesh().root_namespace.clone();
        let namespaces = if namespace == root { Vec::new() } else { vec![namespace.to_owned(), root] };
        catch_up(control, &namespaces, CATCH_UP_TIME).await.map_err(|reason| {
            unavailable(if viewer.sees_all() { reason } else { "rbacd is behind its source".to_owned() })
        })?;

        let deadline = Instant::now() + RECORDING_TIME;
        let unreadable =
            |error: rbacd_kube::HistoryError| unavailable(format!("cannot read the history of {namespace}: {error}"));
        loop {
            let log = history.store.read(namespace).await.map_err(unreadable)?;
            let present = PolicySet::of(control.index.read().catalog(), namespace);
            if log.ends_with(&present) {
                let current = log.sets().next().map(|(number, _)| number);
                return Ok(Self { history, log, current, warnings: Vec::new() });
            }
            if Instant::now() >= deadline {
                let mut trial = Log::default();
                trial.record(present, Timestamp::now());
                let reason = trial.encode().map_or_else(|error| error.to_string(), |_| "see rbacd's log".to_owned());
                let warnings = vec![format!("the present state of {namespace} is not recorded; {reason}")];
                return Ok(Self { history, log, current: None, warnings });
            }
            sleep(RECORDING_PAUSE).await;
        }
    }
}
