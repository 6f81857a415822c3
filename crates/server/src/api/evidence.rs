//! `GET /v1/decisions`, `/v1/dry-run` and `/v1/suggest`: the evidence of all replicas, read in three ways.

use std::{collections::BTreeSet, sync::Arc};

use axum::{
    Json,
    extract::{Query, State},
    http::{Method, StatusCode},
    response::{IntoResponse, Response},
};
use jiff::Timestamp;
use rbacd_evidence::{CallOutcome, Coverage, Cursor, Decided, Evidence, Impact, Selection, Suggestion};
use rbacd_policy::{Action, Name};
use serde::{Deserialize, Serialize};

use super::{ApiError, Viewer, off_thread, proxies::readable_namespaces, redact::redact_unasked};
use crate::{Control, Unasked};

/// Between replicas only.
pub(super) const PART_ROUTE: &str = "/internal/v1/evidence";
const DEFAULT_LIMIT: usize = 100;
pub const MAX_DECISIONS: usize = 10_000;
const HIDDEN_RULE: &str = "a rule of another namespace";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DecisionFilter {
    pub namespace: Option<String>,
    pub workload: Option<Name>,
    pub outcome: Option<CallOutcome>,
    pub since_seconds: Option<u32>,
    pub limit: Option<usize>,
    /// The `cursor` of an earlier answer.
    pub after: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DryRunQuestion {
    pub policy: Name,
    pub since_seconds: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SuggestQuestion {
    pub namespace: Option<String>,
    pub workload: Option<Name>,
    pub since_seconds: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DecisionList {
    pub decisions: Vec<Decided>,
    pub truncated: bool,
    pub cursor: String,
    #[serde(flatten)]
    pub coverage: Coverage,
}

/// An answer, and the replicas whose evidence is missing from it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gathered<T> {
    #[serde(flatten)]
    pub answer: T,
    pub unasked: Vec<Unasked>,
}

pub(super) async fn decisions(
    State(control): State<Arc<Control>>,
    viewer: Viewer,
    Query(filter): Query<DecisionFilter>,
) -> Result<Response, ApiError> {
    let limit = filter.limit.unwrap_or(DEFAULT_LIMIT);
    if !(1..=MAX_DECISIONS).contains(&limit) {
        return Err(ApiError(StatusCode::BAD_REQUEST, format!("the limit must be from 1 to {MAX_DECISIONS}")));
    }
    let after = filter.after.as_deref().map(read_cursor).transpose()?;
    let selection = Selection {
        outcome: filter.outcome,
        since_seconds: filter.since_seconds,
        limit: Some(limit),
        after: after.clone(),
        ..scope(&control, &viewer, filter.namespace, filter.workload).await?
    };
    let Gathered { answer: evidence, unasked } = gather(&control, &viewer, selection).await?;
    let root = control.index.read().catalog().mesh().root_namespace.clone();
    let (sees_all, readable_root) = (viewer.sees_all(), viewer.may_read(&root).await?.then_some(root));
    off_thread(move || {
        let mut decisions = rbacd_evidence::decisions(&evidence);
        let truncated = evidence.truncated || decisions.len() > limit;
        decisions.truncate(limit);
        for row in decisions.iter_mut().filter(|_| !sees_all) {
            // Kept decisions can be older than the present root namespace.
            let is_readable =
                |namespace: &str| *row.workload.namespace == *namespace || readable_root.as_deref() == Some(namespace);
            for rule in [&mut row.rule, &mut row.audit_rule].into_iter().flatten() {
                if namespace_of(rule).is_some_and(|namespace| !is_readable(namespace)) {
                    *rule = HIDDEN_RULE.into();
                }
            }
        }
        // A replica that did not answer is asked from the same place next time.
        let mut cursor = after.filter(|_| !unasked.is_empty()).unwrap_or_default();
        cursor.extend(evidence.cursor.clone());
        let cursor = cursor.iter().map(|(store, position)| format!("{store}-{position}")).collect::<Vec<_>>().join(".");
        let answer = DecisionList { decisions, truncated, cursor, coverage: evidence.coverage() };
        Json(Gathered { answer, unasked }).into_response()
    })
    .await
}

pub(super) async fn dry_run(
    State(control): State<Arc<Control>>,
    viewer: Viewer,
    Query(DryRunQuestion { policy: name, since_seconds }): Query<DryRunQuestion>,
) -> Result<Json<Gathered<Impact>>, ApiError> {
    viewer.require(&name.namespace).await?;
    require_loaded(&control)?;
    let catalog = control.index.read().catalog().clone();
    let missing = || ApiError(StatusCode::NOT_FOUND, format!("there is no AuthorizationPolicy {name}"));
    let policy = catalog.policy(&name).ok_or_else(missing)?.clone();
    if !policy.dry_run || !matches!(policy.action, Action::Allow | Action::Deny) {
        let message = format!("{name} is not an ALLOW or DENY policy with the annotation istio.io/dry-run: \"true\"");
        return Err(ApiError(StatusCode::BAD_REQUEST, message));
    }
    let namespace = Some(name.namespace.to_string()).filter(|own| *own != catalog.mesh().root_namespace);
    let selection = Selection { since_seconds, ..scope(&control, &viewer, namespace, None).await? };
    let in_view = selection.namespaces.clone();
    let Gathered { answer: evidence, unasked } = gather(&control, &viewer, selection).await?;
    let is_in_view = move |namespace: &str| in_view.as_ref().is_none_or(|names| names.contains(namespace));
    let answer = off_thread(move || rbacd_evidence::impact(&catalog, &policy, &evidence, is_in_view)).await?;
    Ok(Json(Gathered { answer, unasked }))
}

pub(super) async fn suggest(
    State(control): State<Arc<Control>>,
    viewer: Viewer,
    Query(SuggestQuestion { namespace, workload, since_seconds }): Query<SuggestQuestion>,
) -> Result<Json<Gathered<Suggestion>>, ApiError> {
    require_loaded(&control)?;
    let selection = Selection { since_seconds, ..scope(&control, &viewer, namespace, workload).await? };
    let Gathered { answer: evidence, unasked } = gather(&control, &viewer, selection).await?;
    let catalog = control.index.read().catalog().clone();
    let answer = off_thread(move || rbacd_evidence::suggest(&catalog, &evidence)).await?;
    Ok(Json(Gathered { answer, unasked }))
}

pub(super) async fn post_part(
    State(control): State<Arc<Control>>,
    viewer: Viewer,
    Json(selection): Json<Selection>,
) -> Result<Response, ApiError> {
    viewer.require_replica()?;
    off_thread(move || {
        let evidence = control.evidence.lock().read(&selection, Timestamp::now());
        Json(evidence).into_response()
    })
    .await
}

pub(super) fn require_loaded(control: &Control) -> Result<(), ApiError> {
    let loading = || ApiError(StatusCode::SERVICE_UNAVAILABLE, "rbacd has not loaded its policies yet".to_owned());
    control.is_ready().then_some(()).ok_or_else(loading)
}

/// What was asked for, or else all that the viewer may read.
async fn scope(
    control: &Control,
    viewer: &Viewer,
    namespace: Option<String>,
    workload: Option<Name>,
) -> Result<Selection, ApiError> {
    let namespaces = match namespace.or(workload.as_ref().map(|workload| workload.namespace.to_string())) {
        Some(namespace) => viewer.require(&namespace).await.map(|()| Some(BTreeSet::from([namespace])))?,
        None if viewer.sees_all() => None,
        None => Some(readable_namespaces(control, viewer, None, &[]).await?),
    };
    Ok(Selection { namespaces, workload, ..Selection::default() })
}

async fn gather(control: &Arc<Control>, viewer: &Viewer, selection: Selection) -> Result<Gathered<Evidence>, ApiError> {
    let mut others = control.replicas.ask::<Evidence>(Method::POST, PART_ROUTE, |ask| ask.json(&selection)).await;
    let reader = control.clone();
    let mut answer = off_thread(move || reader.evidence.lock().read(&selection, Timestamp::now())).await?;
    others.answers.into_iter().for_each(|(_, other)| answer.merge(other));
    if !viewer.sees_all() {
        redact_unasked(&mut others.unasked);
    }
    Ok(Gathered { answer, unasked: others.unasked })
}

/// Of a rule, as Envoy names it.
fn namespace_of(rule: &str) -> Option<&str> {
    Some(rule.split_once("ns[")?.1.split_once(']')?.0)
}

fn read_cursor(text: &str) -> Result<Cursor, ApiError> {
    let position = |part: &str| part.split_once('-').and_then(|(store, at)| Some((store.to_owned(), at.parse().ok()?)));
    let cursor: Option<Cursor> = text.split('.').map(position).collect();
    cursor.ok_or_else(|| ApiError(StatusCode::BAD_REQUEST, "`after` is not the cursor of an earlier answer".to_owned()))
}
