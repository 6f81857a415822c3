//! The evidence of all replicas, read in three ways.

use std::collections::BTreeSet;

use axum::http::StatusCode;
use rbacd_api::{DecisionFilter, DecisionList, DryRunQuestion, Gathered, MAX_DECISIONS, SuggestQuestion};
use rbacd_evidence::{Cursor, Evidence, Impact, Selection, Suggestion};
use rbacd_policy::Action;

use super::{Scope, View};
use crate::{background::off_thread, error::ApiError};

const DEFAULT_LIMIT: usize = 100;
const HIDDEN_RULE: &str = "a rule of another namespace";

impl View {
    pub async fn decisions(&self, filter: DecisionFilter) -> Result<Gathered<DecisionList>, ApiError> {
        let DecisionFilter { namespace, workload, outcome, since_seconds, limit, after } = filter;
        let limit = limit.unwrap_or(DEFAULT_LIMIT);
        if !(1..=MAX_DECISIONS).contains(&limit) {
            return Err(ApiError(StatusCode::BAD_REQUEST, format!("the limit must be from 1 to {MAX_DECISIONS}")));
        }
        let after = after.as_deref().map(read_cursor).transpose()?;
        let selection = Selection {
            workload,
            outcome,
            since_seconds,
            limit: Some(limit),
            after: after.clone(),
            ..Selection::default()
        };
        let (Gathered { answer: evidence, unasked }, scope) = self.evidence(namespace, selection).await?;
        off_thread(move || {
            let mut decisions = rbacd_evidence::decisions(&evidence);
            let truncated = evidence.truncated || decisions.len() > limit;
            decisions.truncate(limit);
            for rule in decisions.iter_mut().flat_map(|row| [&mut row.rule, &mut row.audit_rule]).flatten() {
                if namespace_of(rule).is_some_and(|namespace| !scope.shows(namespace)) {
                    *rule = HIDDEN_RULE.into();
                }
            }
            // A replica that did not answer is asked from the same place next time.
            let mut cursor = after.filter(|_| !unasked.is_empty()).unwrap_or_default();
            cursor.extend(evidence.cursor.clone());
            let cursor = Vec::from_iter(cursor.iter().map(|(store, position)| format!("{store}-{position}"))).join(".");
            Gathered { answer: DecisionList { decisions, truncated, cursor, coverage: evidence.coverage() }, unasked }
        })
        .await
    }

    pub async fn dry_run(&self, question: DryRunQuestion) -> Result<Gathered<Impact>, ApiError> {
        let DryRunQuestion { policy: name, since_seconds } = question;
        self.require(&name.namespace).await?;
        self.require_ready()?;
        let catalog = self.fleet().index.catalog();
        let missing = || ApiError(StatusCode::NOT_FOUND, format!("there is no AuthorizationPolicy {name}"));
        let policy = catalog.policy(&name).ok_or_else(missing)?.clone();
        if !policy.dry_run || !matches!(policy.action, Action::Allow | Action::Deny) {
            let message =
                format!("{name} is not an ALLOW or DENY policy with the annotation istio.io/dry-run: \"true\"");
            return Err(ApiError(StatusCode::BAD_REQUEST, message));
        }
        let namespace = Some(name.namespace.to_string()).filter(|own| *own != catalog.mesh().root_namespace);
        let selection = Selection { since_seconds, ..Selection::default() };
        let (Gathered { answer: evidence, unasked }, scope) = self.evidence(namespace, selection).await?;
        let impact =
            move || rbacd_evidence::impact(&scope.governing_catalog(catalog), &policy, &evidence, |it| scope.shows(it));
        Ok(Gathered { answer: off_thread(impact).await?, unasked })
    }

    pub async fn suggest(&self, question: SuggestQuestion) -> Result<Gathered<Suggestion>, ApiError> {
        let SuggestQuestion { namespace, workload, since_seconds } = question;
        self.require_ready()?;
        let selection = Selection { workload, since_seconds, ..Selection::default() };
        let (Gathered { answer: evidence, unasked }, scope) = self.evidence(namespace, selection).await?;
        let catalog = scope.governing_catalog(self.fleet().index.catalog());
        Ok(Gathered { answer: off_thread(move || rbacd_evidence::suggest(&catalog, &evidence)).await?, unasked })
    }

    /// Of the namespace that was asked for, or else of all that the viewer may read.
    async fn evidence(
        &self,
        namespace: Option<String>,
        selection: Selection,
    ) -> Result<(Gathered<Evidence>, Scope), ApiError> {
        let only = namespace.or(selection.workload.as_ref().map(|workload| workload.namespace.to_string()));
        if let Some(namespace) = &only {
            self.require(namespace).await?;
        }
        let scope = self.scope(only.as_deref(), &[]).await?;
        let namespaces = only.map(|only| BTreeSet::from([only])).or(scope.namespaces().cloned());
        let Gathered { answer, unasked } = self.fleet().evidence(Selection { namespaces, ..selection }).await?;
        Ok((Gathered { answer, unasked: scope.unasked(unasked) }, scope))
    }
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
