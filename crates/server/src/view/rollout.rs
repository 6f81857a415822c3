//! Catches up with the source, then waits for the proxies of all replicas.

use std::time::Duration;

use axum::http::StatusCode;
use jiff::Timestamp;
use rbacd_api::{OwnProxiesQuestion, RolloutAnswer, RolloutQuestion};
use rbacd_policy::{Catalog, Name};
use rbacd_sources::SourceState;
use rbacd_status::{Deletion, ProxyStatus, Rollout, Subject, Survey};
use tokio::time::{Instant, sleep_until};

use super::{Scope, View};
use crate::{background::off_thread, error::ApiError, fleet::LONGEST_WAIT};

const MAX_POLICIES: usize = 1_000;
/// Catching up takes a round trip even when the caller does not want to wait for proxies.
const MIN_CATCH_UP_TIME: Duration = Duration::from_secs(2);
const MIN_PAUSE: Duration = Duration::from_millis(5);
const PAUSE_WHILE_UNASKED: Duration = Duration::from_millis(250);

impl View {
    pub async fn rollout(&self, question: RolloutQuestion) -> Result<RolloutAnswer, ApiError> {
        if question.policies.len() > MAX_POLICIES {
            let message = format!("name at most {MAX_POLICIES} policies, or none for all");
            return Err(ApiError(StatusCode::BAD_REQUEST, message));
        }
        for name in &question.policies {
            self.require(&name.namespace).await?;
        }
        let (fleet, deadline) =
            (self.fleet(), Instant::now() + Duration::from_millis(question.timeout_ms).min(LONGEST_WAIT));
        let patience = || deadline.saturating_duration_since(Instant::now()).max(MIN_CATCH_UP_TIME);
        let namespaces = self.governing(question.policies.iter().map(|name| name.namespace.to_string()).collect());
        let caught_up = fleet.catch_up(&namespaces, patience()).await;
        let scope = self.scope(None, &[]).await?;
        if let Err(reason) = caught_up.map_err(|reason| scope.source_fault(reason)) {
            let is_invalid = fleet.source.health().state == SourceState::Invalid;
            let (errors, unavailable) = if is_invalid { (vec![reason], None) } else { (Vec::new(), Some(reason)) };
            return Ok(RolloutAnswer { rollout: Rollout { errors, ..Rollout::default() }, unavailable });
        }
        let mut catch_up = Some(namespaces);
        loop {
            let (inquiry, started) = (self.inquiry(&question, &scope), Instant::now());
            let part =
                OwnProxiesQuestion { catch_up: catch_up.clone(), namespace: inquiry.namespace(), ..Default::default() };
            let proxies = fleet.proxies(part, patience()).await?;
            let mut rollout = off_thread(move || inquiry.answer(proxies.answer)).await?;
            let unavailable = scope.unasked(proxies.unasked).first().map(ToString::to_string);
            let pause = if unavailable.is_some() {
                rollout.done = false;
                rollout.policies.iter_mut().for_each(|policy| policy.done = false);
                PAUSE_WHILE_UNASKED
            } else if catch_up.take().is_some() {
                MIN_PAUSE
            } else {
                // Watching a large fleet takes at most a tenth of one core.
                MIN_PAUSE.max(9 * started.elapsed())
            };
            let is_over = Instant::now() + if unavailable.is_some() { pause } else { Duration::ZERO } >= deadline;
            if rollout.done || !rollout.errors.is_empty() || is_over || self.backend.stop.is_cancelled() {
                return Ok(RolloutAnswer { rollout, unavailable });
            }
            sleep_until(deadline.min(Instant::now() + pause)).await;
        }
    }

    /// The namespaces whose edits bear on policies of `namespaces`. None means all.
    pub(super) fn governing(&self, mut namespaces: Vec<String>) -> Vec<String> {
        let root = self.root_namespace();
        if namespaces.contains(&root) {
            namespaces.clear();
        } else if !namespaces.is_empty() {
            namespaces.push(root);
        }
        namespaces
    }

    fn inquiry(&self, question: &RolloutQuestion, scope: &Scope) -> Inquiry {
        let index = self.fleet().index.read();
        let deletion = |name: &Name| match question.deleted {
            true => Deletion::Expected,
            false if index.was_deleted(name) => Deletion::Seen,
            false => Deletion::Unseen,
        };
        let mut catalog = index.catalog().clone();
        let mut subjects: Vec<_> =
            question.policies.iter().map(|it| Subject::named(&catalog, it, deletion(it))).collect();
        drop(index);
        // A named policy counts wherever it applies, even if its laggards cannot be named.
        let counted = if subjects.is_empty() { scope.clone() } else { Scope::Everything };
        if subjects.is_empty() {
            subjects.push(Subject::everything(&scope.catalog(catalog.clone())));
            catalog = scope.governing_catalog(catalog);
        }
        Inquiry { catalog, subjects, counted, shown: scope.clone() }
    }
}

struct Inquiry {
    catalog: Catalog,
    subjects: Vec<Subject>,
    counted: Scope,
    shown: Scope,
}

impl Inquiry {
    /// `None` unless it is about only one.
    fn namespace(&self) -> Option<String> {
        let first = self.subjects.first()?.namespace()?;
        self.subjects.iter().all(|subject| subject.namespace() == Some(first)).then(|| first.to_owned())
    }

    fn answer(&self, proxies: Vec<ProxyStatus>) -> Rollout {
        let Self { catalog, subjects, counted, shown } = self;
        let proxies = proxies.into_iter().filter(|proxy| counted.shows(proxy.namespace()));
        let proxies: Vec<_> = proxies.map(|proxy| shown.redact(proxy)).collect();
        let workloads: Vec<_> = match self.namespace() {
            Some(namespace) => catalog.workloads_in(&namespace).collect(),
            None => catalog.workloads().collect(),
        };
        let survey = Survey::new(catalog, workloads.iter().map(|workload| &workload.name), &proxies);
        let mut rollout = Rollout::new(subjects, &survey);
        let open = proxies.iter().filter(|proxy| shown.shows(proxy.namespace()) && !proxy.has_ended(catalog));
        rollout.note_open_connections(subjects, open, Timestamp::now());
        for policy in &mut rollout.policies {
            policy.laggards.retain(|laggard| laggard.workload.as_ref().is_some_and(|it| shown.shows(&it.namespace)));
            shown.cut_unprotected(&mut policy.unprotected);
        }
        rollout
    }
}
