//! Revisions, and the plan of a rollback. Neither writes a policy: a rollback is the caller's own act.

use std::{sync::LazyLock, time::Duration};

use axum::http::StatusCode;
use jiff::Timestamp;
use rbacd_analysis::{
    diff::{self, Diff},
    is_abandoned,
};
use rbacd_api::{ComparisonQuestion, HistoryAnswer, HistoryQuestion, RevisionComparison, RollbackPlan};
use rbacd_history::{Log, OthersRules, Plan, PolicySet, compare_sets};
use rbacd_policy::{Catalog, Name};
use rbacd_turns::FairPermits;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::View;
use crate::{background::in_turn, error::ApiError};

const CATCH_UP_TIME: Duration = Duration::from_secs(20);
/// For the leader, which may be another replica, to record the present set.
const RECORDING_TIME: Duration = Duration::from_secs(5);
const RECORDING_PAUSE: Duration = Duration::from_millis(100);
const PLANNING_TIME: Duration = Duration::from_secs(30);
/// Apart from other analyses, which would otherwise wait out a plan of their own namespace.
static PLANNERS: LazyLock<FairPermits> = LazyLock::new(|| FairPermits::new(1, 2));

/// A namespace's history, with every edit that was made before the request.
struct Reading {
    log: Log,
    current: Option<u64>,
    warnings: Vec<String>,
}

impl View {
    pub async fn history(&self, question: HistoryQuestion) -> Result<HistoryAnswer, ApiError> {
        let HistoryQuestion { namespace, revision } = question;
        self.require_history(&namespace).await?;
        let Reading { log, current, warnings } = self.read_history(&namespace).await?;
        self.analyse(Some(&namespace.clone()), move || {
            let manifests = |set: PolicySet| set.resources().map(|resource| resource.manifest(&namespace)).collect();
            let manifests = revision.map(|number| find(&log, &namespace, number)).transpose()?.map(manifests);
            Ok(HistoryAnswer { namespace, current, revisions: log.revisions(), warnings, manifests })
        })
        .await?
    }

    pub async fn compare_revisions(&self, question: ComparisonQuestion) -> Result<RevisionComparison, ApiError> {
        let ComparisonQuestion { namespace, from, to } = question;
        self.require_history(&namespace).await?;
        let Reading { log, current, .. } = self.read_history(&namespace).await?;
        self.require_whole_mesh_for(Some(&namespace))?;
        let (now, others_rules) = self.reached_from(&namespace).await?;
        let drains = self.fleet().index.read().plane().drained_ports();
        self.analyse(Some(&namespace.clone()), move || {
            let old = find(&log, &namespace, from)?;
            let new = to.map_or_else(|| Ok(PolicySet::of(&now, &namespace)), |to| find(&log, &namespace, to))?;
            let (changes, diff) = compare_sets(&now, &namespace, [&old, &new], others_rules, drains);
            let (diff, diff_text) = (json!(diff), diff::text(&diff));
            Ok(RevisionComparison { namespace, from, to: to.or(current), changes, diff, diff_text })
        })
        .await?
    }

    async fn reached_from(&self, namespace: &str) -> Result<(Catalog, OthersRules), ApiError> {
        let (now, root) = (self.catalog_with_streams().await?.reached_from(namespace), self.root_namespace());
        for other in Vec::from_iter(now.sharing_waypoints_with(namespace).chain([&*root])) {
            if !self.may_read(other).await? {
                return Ok((now, OthersRules::Hidden));
            }
        }
        Ok((now, OthersRules::Shown))
    }

    pub async fn rollback_plan(&self, question: HistoryQuestion) -> Result<RollbackPlan<Diff>, ApiError> {
        let HistoryQuestion { namespace, revision } = question;
        self.require_history(&namespace).await?;
        // Before anything is read, so that the plan starts from the state after the wait.
        let turn = PLANNERS.acquire(&namespace).await;
        let Reading { log, current, mut warnings } = self.read_history(&namespace).await?;
        let drains = self.fleet().index.read().plane().drained_ports();
        let (now, others_rules) = self.reached_from(&namespace).await?;
        let is_root_namespace = now.mesh().root_namespace == namespace;
        self.require_whole_mesh_for(Some(&namespace))?;
        let deadline = Instant::now() + PLANNING_TIME;
        in_turn(turn, move || {
            let present = PolicySet::of(&now, &namespace);
            let (to, target) = match revision {
                Some(number) => (number, find(&log, &namespace, number)?),
                None => (log.sets().find(|(_, set)| !set.means_the_same(&present)))
                    .ok_or_else(|| ApiError(StatusCode::NOT_FOUND, format!("{namespace} has no earlier revision")))?,
            };
            let must_stop = || is_abandoned() || Instant::now() >= deadline;
            let plan = Plan::new(&now, &namespace, &target, others_rules, drains, &must_stop);
            warnings.extend(plan.warnings);
            let (diff_text, diff, steps, refusal) = (diff::text(&plan.diff), plan.diff, plan.steps, plan.refusal);
            Ok(RollbackPlan { from: current, to, is_root_namespace, diff, diff_text, steps, warnings, refusal })
        })
        .await?
    }

    async fn require_history(&self, namespace: &str) -> Result<(), ApiError> {
        if format!("{namespace}/a").parse::<Name>().is_err() {
            return Err(ApiError(StatusCode::BAD_REQUEST, format!("{namespace:?} is not the name of a namespace")));
        }
        self.require(namespace).await
    }

    async fn read_history(&self, namespace: &str) -> Result<Reading, ApiError> {
        let absent = || "this rbacd keeps no history: it reads files, or runs with --no-history".to_owned();
        let history = self.backend.history.as_ref().ok_or_else(|| ApiError(StatusCode::NOT_FOUND, absent()))?;
        let unavailable = |message| ApiError(StatusCode::SERVICE_UNAVAILABLE, message);
        if let Err(reason) = self.fleet().catch_up(&self.governing(vec![namespace.to_owned()]), CATCH_UP_TIME).await {
            return Err(unavailable(self.scope(Some(namespace), &[]).await?.source_fault(reason)));
        }
        let deadline = Instant::now() + RECORDING_TIME;
        let unreadable = |error| unavailable(format!("cannot read the history of {namespace}: {error}"));
        let unrecorded = |log, reason: String| {
            let warnings = vec![format!("the present state of {namespace} is not recorded; {reason}")];
            Ok(Reading { log, current: None, warnings })
        };
        loop {
            let log = history.read(namespace).await.map_err(unreadable)?;
            self.require_known(log.is_empty().then_some(namespace), None).await?;
            let catalog = self.fleet().index.catalog();
            if let Err(error) = Log::check_size(&catalog, namespace) {
                return unrecorded(log, error.to_string());
            }
            let present = PolicySet::of(&catalog, namespace);
            if log.ends_with(&present) {
                let current = log.sets().next().map(|(number, _)| number);
                return Ok(Reading { log, current, warnings: Vec::new() });
            }
            if Instant::now() >= deadline {
                let mut trial = Log::default();
                trial.record(present, Timestamp::now());
                let reason = trial.encode().map_or_else(|error| error.to_string(), |_| "see rbacd's log".to_owned());
                return unrecorded(log, reason);
            }
            sleep(RECORDING_PAUSE).await;
        }
    }
}

fn find(log: &Log, namespace: &str, number: u64) -> Result<PolicySet, ApiError> {
    let missing = || format!("{namespace} has no revision {number}; `rbacd history -n {namespace}` lists those it has");
    let found = log.sets().find(|(own, _)| *own == number);
    found.map(|(_, set)| set).ok_or_else(|| ApiError(StatusCode::NOT_FOUND, missing()))
}
