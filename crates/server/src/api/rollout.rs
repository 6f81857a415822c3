//! `POST /v1/rollout`: catches up with the source, then waits for the proxies of all replicas.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use axum::{
    Json,
    extract::State,
    http::{Method, StatusCode},
};
use jiff::Timestamp;
use rbacd_index::{AbsentPod, Proxy, ProxyStatus, Rollout, Subject, merge};
use rbacd_policy::Name;
use rbacd_sources::{SourceKind, SourceState};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until, timeout};

use super::{
    ApiError, Viewer, off_thread,
    proxies::{SOURCE_FAULT, readable_namespaces},
    redact::redact_proxy,
};
use crate::Control;

const MAX_POLICIES: usize = 1_000;
const MAX_WAIT: Duration = Duration::from_secs(60);
/// Catching up takes a round trip even when the caller does not want to wait for proxies.
const MIN_CATCH_UP_TIME: Duration = Duration::from_secs(2);
const MIN_PAUSE: Duration = Duration::from_millis(5);
const PAUSE_WHILE_UNASKED: Duration = Duration::from_millis(250);
/// Bounds how long the index stays locked.
const PODS_AT_ONCE: usize = 100;
pub(super) const PART_ROUTE: &str = "/internal/v1/rollout";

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

/// What one replica asks of another, which answers with its own proxies.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct PartQuestion {
    /// The namespaces in which to catch up first. None listed means all.
    catch_up: Option<Vec<String>>,
    namespace: Option<String>,
}

pub(super) async fn post(
    State(control): State<Arc<Control>>,
    viewer: Viewer,
    Json(question): Json<RolloutQuestion>,
) -> Result<Json<RolloutAnswer>, ApiError> {
    if question.policies.len() > MAX_POLICIES {
        return Err(ApiError(
            StatusCode::BAD_REQUEST,
            format!("name at most {MAX_POLICIES} policies, or none for all"),
        ));
    }
    for name in &question.policies {
        viewer.require(&name.namespace).await?;
    }
    let deadline = Instant::now() + Duration::from_millis(question.timeout_ms).min(MAX_WAIT);
    let patience = || deadline.saturating_duration_since(Instant::now()).max(MIN_CATCH_UP_TIME);
    let shown = |reason: String| if viewer.sees_all() { reason } else { SOURCE_FAULT.to_owned() };
    let namespaces = namespaces_that_matter(&control, &question);
    if let Err(reason) = catch_up(&control, &namespaces, patience()).await.map_err(shown) {
        let is_invalid = control.source.get().is_some_and(|source| source.health().state == SourceState::Invalid);
        let (errors, unavailable) = if is_invalid { (vec![reason], None) } else { (Vec::new(), Some(reason)) };
        return Ok(Json(RolloutAnswer { rollout: Rollout { errors, ..Rollout::default() }, unavailable }));
    }
    let readable =
        if viewer.sees_all() { None } else { Some(readable_namespaces(&control, &viewer, None, &[]).await?) };
    let mut part = PartQuestion { catch_up: Some(namespaces), namespace: None };
    loop {
        let subjects = subjects(&control, &question, readable.as_ref());
        let first = subjects.first().and_then(Subject::namespace);
        part.namespace = first.filter(|_| subjects.iter().all(|one| one.namespace() == first)).map(str::to_owned);
        let mut started = Instant::now();
        let others = control.replicas.ask(Method::POST, PART_ROUTE, |ask| ask.json(&part).timeout(patience())).await;
        if part.catch_up.is_some() {
            started = Instant::now();
        }
        let scope = Scope { namespace: part.namespace.clone(), readable: readable.clone() };
        let (reader, is_about_all) = (control.clone(), question.policies.is_empty());
        let lists = others.answers.into_iter().map(|(_, proxies)| proxies);
        let mut rollout = off_thread(move || scope.rollout(&reader, &subjects, lists, is_about_all)).await?;
        let unavailable = others.unasked.into_iter().next().map(|mut unasked| {
            // It may quote that replica's source.
            if !viewer.sees_all() {
                unasked.reason = "it is down, or behind its source".to_owned();
            }
            unasked.to_string()
        });
        if unavailable.is_some() {
            rollout.done = false;
            rollout.policies.iter_mut().for_each(|policy| policy.done = false);
        } else {
            part.catch_up = None;
        }
        // Watching a large fleet takes at most a tenth of one core.
        let pause = if unavailable.is_some() { PAUSE_WHILE_UNASKED } else { MIN_PAUSE.max(9 * started.elapsed()) };
        let is_over = Instant::now() + if unavailable.is_some() { pause } else { Duration::ZERO } >= deadline;
        if rollout.done || !rollout.errors.is_empty() || is_over || control.stop.is_cancelled() {
            return Ok(Json(RolloutAnswer { rollout, unavailable }));
        }
        sleep_until(deadline.min(Instant::now() + pause)).await;
    }
}

pub(super) async fn post_part(
    State(control): State<Arc<Control>>,
    viewer: Viewer,
    Json(question): Json<PartQuestion>,
) -> Result<Json<Vec<ProxyStatus>>, ApiError> {
    viewer.require_replica()?;
    if let Some(namespaces) = &question.catch_up {
        let caught_up = catch_up(&control, namespaces, MAX_WAIT).await;
        caught_up.map_err(|reason| ApiError(StatusCode::SERVICE_UNAVAILABLE, reason))?;
    }
    off_thread(move || Json(own_proxies(&control, question.namespace.as_deref()))).await
}

/// None means all.
fn namespaces_that_matter(control: &Control, question: &RolloutQuestion) -> Vec<String> {
    let root = control.index.read().catalog().mesh().root_namespace.clone();
    let mut namespaces: Vec<String> = question.policies.iter().map(|name| name.namespace.to_string()).collect();
    if namespaces.contains(&root) {
        namespaces.clear();
    } else if !namespaces.is_empty() {
        namespaces.push(root);
    }
    namespaces
}

pub(super) async fn catch_up(control: &Control, namespaces: &[String], patience: Duration) -> Result<(), String> {
    let source = control.source.get().ok_or("rbacd is starting")?;
    let caught_up = timeout(patience, source.catch_up(namespaces)).await;
    let caught_up = caught_up.map(|result| result.map_err(|error| error.to_string()));
    caught_up.map_err(|_| "rbacd could not catch up with its source in time".to_owned())??;
    control.checkpoint(namespaces);
    Ok(())
}

fn subjects(control: &Control, question: &RolloutQuestion, readable: Option<&BTreeSet<String>>) -> Vec<Subject> {
    let index = control.index.read();
    match (question.policies.as_slice(), readable) {
        ([], None) => vec![index.subject(None, false)],
        ([], Some(namespaces)) => vec![index.subject_within(namespaces)],
        (names, _) => names.iter().map(|name| index.subject(Some(name), question.deleted)).collect(),
    }
}

fn own_proxies(control: &Control, namespace: Option<&str>) -> Vec<ProxyStatus> {
    let proxies = control.index.read().proxies(namespace);
    // Only its `types` tell whether a message is Envoy's.
    let status = |proxy: &Arc<Proxy>| {
        Some(proxy.brief_status()).filter(|it| it.message.is_none()).unwrap_or_else(|| proxy.status())
    };
    proxies.iter().map(status).collect()
}

/// Which workloads a question is about, and which of them its asker may see. `None` is all.
struct Scope {
    namespace: Option<String>,
    readable: Option<BTreeSet<String>>,
}

impl Scope {
    fn rollout(
        &self,
        control: &Control,
        subjects: &[Subject],
        others: impl Iterator<Item = Vec<ProxyStatus>>,
        is_about_all: bool,
    ) -> Rollout {
        let mut proxies = merge(own_proxies(control, self.namespace.as_deref()), others);
        let is_cluster = control.source.get().is_some_and(|source| source.health().kind == SourceKind::Kube);
        let mut absent = if is_cluster { self.match_with_pods(control, &mut proxies) } else { Vec::new() };
        // A named policy counts wherever it applies, even if its laggards cannot be named.
        if is_about_all {
            proxies.retain(|proxy| self.shows(proxy.workload.as_ref()));
            absent.retain(|pod| self.shows(Some(&pod.name)));
        }
        if let Some(readable) = &self.readable {
            proxies.iter_mut().for_each(|proxy| redact_proxy(proxy, readable));
        }
        let mut rollout = Rollout::with_absent(subjects, &proxies, &absent);
        let shown = proxies.iter().filter(|proxy| self.shows(proxy.workload.as_ref()));
        rollout.note_open_connections(subjects, shown, Timestamp::now());
        for policy in &mut rollout.policies {
            policy.laggards.retain(|laggard| self.shows(laggard.workload.as_ref()));
        }
        rollout
    }

    fn shows(&self, workload: Option<&Name>) -> bool {
        self.readable.as_ref().is_none_or(|readable| workload.is_some_and(|name| readable.contains(&*name.namespace)))
    }

    /// Drops the sidecars that ended with their Pods, and finds the Pods whose sidecars are missing.
    fn match_with_pods(&self, control: &Control, proxies: &mut Vec<ProxyStatus>) -> Vec<AbsentPod> {
        let workloads: Vec<_> = {
            let index = control.index.read();
            let catalog = index.catalog();
            proxies.retain(|proxy| !proxy.ended_with_its_pod(catalog));
            match &self.namespace {
                Some(namespace) => catalog.workloads_in(namespace).cloned().collect(),
                None => catalog.workloads().cloned().collect(),
            }
        };
        let assigned = proxies.iter().filter(|proxy| proxy.assigned);
        let known: BTreeSet<&Name> = assigned.filter_map(|proxy| proxy.workload.as_ref()).collect();
        let unknown: Vec<_> = workloads.iter().filter(|workload| !known.contains(&workload.name)).collect();
        let mut absent = Vec::new();
        for some in unknown.chunks(PODS_AT_ONCE) {
            let index = control.index.read();
            absent.extend(some.iter().filter_map(|workload| AbsentPod::new(index.catalog(), workload)));
        }
        absent
    }
}
