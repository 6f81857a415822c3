//! The evidence of all replicas, and what follows from it.

use std::{collections::BTreeSet, time::Duration};

use axum::http::StatusCode;
use rbacd_api::{
    DecisionFilter, DecisionList, DryRunQuestion, Gathered, MAX_DECISIONS, OwnProxiesQuestion, SuggestQuestion,
};
use rbacd_evidence::{
    Cursor, Decided, Enough, Evidence, Filter, Impact, Retraced, Selection, Suggestion, UnknownOutcome,
};
use rbacd_policy::{Action, AuthorizationPolicy, Catalog, Change, Enforcer, Name, Object, Shared, Workload};
use rbacd_sources::CatchUpError;

use super::{Scope, View};
use crate::{background::off_thread, error::ApiError, fleet::Proxies, replicas::ANSWER_TIMEOUT};

const DEFAULT_LIMIT: usize = 100;
const MAX_POLICIES: usize = 100;
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(20);

impl View {
    pub async fn decisions(&self, question: DecisionFilter) -> Result<Gathered<DecisionList>, ApiError> {
        let DecisionFilter {
            namespace,
            workload,
            outcome,
            cause,
            caller,
            port,
            path,
            rule,
            policy,
            search,
            group,
            since_seconds,
            limit,
            after,
        } = question;
        let limit = limit.unwrap_or(DEFAULT_LIMIT);
        if !(1..=MAX_DECISIONS).contains(&limit) {
            return Err(bad_request(format!("the limit must be from 1 to {MAX_DECISIONS}")));
        }
        let after = after.as_deref().map(read_cursor).transpose()?;
        let outcomes =
            outcome.iter().flat_map(|list| list.split(',')).map(str::parse).collect::<Result<BTreeSet<_>, _>>();
        let outcomes =
            outcomes.map_err(|fault: UnknownOutcome| bad_request(format!("`outcome` is unknown; {fault}")))?;
        let search = search.map(|text| text.to_lowercase());
        let mut selection = Selection {
            workload,
            filter: Filter { outcomes, cause, caller, port, path, rule, policy, search, rules_of: None },
            grouping: group.unwrap_or_default(),
            since_seconds,
            limit: Some(limit),
            after: after.clone(),
            ..Selection::default()
        };
        let (found, _) = self.evidence(namespace.clone(), &mut selection).await?;
        if after.is_none() {
            self.require_subject(namespace.as_deref(), selection.workload.as_ref(), &found).await?;
        }
        let (Gathered { answer: mut evidence, unasked }, catalog) = (found, self.fleet().index.catalog());
        off_thread(move || {
            evidence.add_owners(&catalog);
            let mut decisions = rbacd_evidence::decisions_by(&evidence, selection.grouping, &selection.filter);
            let truncated = evidence.truncated || decisions.len() > limit;
            decisions.truncate(limit);
            // A replica that did not answer is asked from the same place next time.
            let mut cursor = after.filter(|_| !unasked.is_empty()).unwrap_or_default();
            cursor.extend(evidence.cursor.clone());
            let cursor = Vec::from_iter(cursor.iter().map(|(store, position)| format!("{store}-{position}"))).join(".");
            Gathered { answer: DecisionList { decisions, truncated, cursor, coverage: evidence.coverage() }, unasked }
        })
        .await
    }

    pub async fn explain_decision(&self, row: Decided) -> Result<Retraced, ApiError> {
        self.require_ready()?;
        let namespace = &*row.workload.namespace;
        self.require(namespace).await?;
        let scope = self.scope(Some(namespace), &[]).await?;
        let catalog = scope.governing_catalog(self.fleet().index.catalog());
        let workload = match catalog.workload(&row.workload) {
            Some(known) => Workload::clone(known),
            None => self.stand_in(&catalog, &row).await?,
        };
        let answer =
            off_thread(move || rbacd_evidence::retrace(&catalog, &workload, &row, &|it| scope.shows(it))).await?;
        answer.map_err(|refusal| bad_request(refusal.to_string()))
    }

    /// For a Pod that is gone, or a workload that only its proxy describes.
    async fn stand_in(&self, catalog: &Catalog, row: &Decided) -> Result<Workload, ApiError> {
        let filter = Filter { outcomes: [row.outcome].into(), ..Filter::default() };
        let mut selection =
            Selection { workload: Some(row.workload.clone()), filter, limit: Some(1), ..Selection::default() };
        let reporter = self.evidence(None, &mut selection).await?.0.answer.reporter(&row.workload);
        let sibling = catalog.workloads_named(&row.owner).find(|it| it.name.namespace == row.workload.namespace);
        match (sibling.map(|sibling| Workload::clone(sibling)), reporter) {
            // The sibling has the ports, but may be of another version.
            (Some(sibling), Some(Workload { labels, .. })) => Ok(Workload { labels, ..sibling }),
            (sibling, reporter) => (sibling.or(reporter))
                .ok_or_else(|| ApiError(StatusCode::NOT_FOUND, format!("there is no workload {}", row.workload))),
        }
    }

    pub async fn dry_run(&self, question: DryRunQuestion) -> Result<Gathered<Impact>, ApiError> {
        let DryRunQuestion { policy: names, since_seconds, min_requests, min_seconds } = question;
        let names = read_names(&names)?;
        let namespaces = BTreeSet::from_iter(names.iter().map(|name| name.namespace.to_string()));
        for namespace in &namespaces {
            self.require(namespace).await?;
        }
        self.require_ready()?;
        let only = namespaces.first().filter(|only| namespaces.len() == 1 && **only != self.root_namespace()).cloned();
        let only = only.filter(|only| !self.uses_waypoint_elsewhere(only));
        let caught_up = self.catch_up_with(only.as_ref()).await;
        let catalog = self.fleet().index.catalog();
        let policies: Vec<_> = names.iter().map(|name| dry_run_policy(&catalog, name)).collect::<Result<_, _>>()?;

        let mut selection = Selection { since_seconds, with_routine: true, ..Selection::default() };
        let (Gathered { answer: evidence, unasked }, scope) = self.evidence(only.clone(), &mut selection).await?;
        let (catalog, proxies) = self.catalog_and_proxies(catalog, only.clone(), &scope).await?;
        let usual = Enough::default();
        let enough = Enough {
            min_requests: min_requests.unwrap_or(usual.min_requests),
            min_seconds: min_seconds.unwrap_or(usual.min_seconds),
        };
        let lag =
            caught_up.err().map(|reason| format!("the policies may have changed: {}", scope.source_fault(reason)));
        let impact = self.analyse(only.as_deref(), move || {
            let mut impact = rbacd_evidence::impact(&catalog, &policies, &evidence, enough, |it| scope.shows(it))?;
            let holding = proxies.answer.iter().filter(|proxy| names.iter().all(|name| proxy.is_settled_on(name)));
            let reporting = BTreeSet::from_iter(holding.filter_map(|proxy| proxy.served_workload()));
            let is_ours = |pod: &Workload| pod.is_live() && pod.running && catalog.enforcer(pod) == Enforcer::Rbacd;
            impact
                .doubt_those(|name| !reporting.contains(name) && catalog.workload(name).is_some_and(|it| is_ours(it)));
            Some(impact)
        });
        let mut answer = impact.await?.ok_or_else(|| bad_request("name a policy".to_owned()))?;
        answer.enough &= unasked.is_empty() && lag.is_none();
        answer.doubts.extend(lag);
        Ok(Gathered { answer, unasked })
    }

    pub async fn suggest(&self, question: SuggestQuestion) -> Result<Gathered<Suggestion>, ApiError> {
        let SuggestQuestion { namespace, workload, since_seconds } = question;
        self.require_ready()?;
        let only = namespace.or(workload.as_ref().map(|workload| workload.namespace.to_string()));
        let mut selection = Selection { workload, since_seconds, ..Selection::default() };
        let (found, scope) = self.evidence(only.clone(), &mut selection).await?;
        let caught_up = self.catch_up_with(only.as_ref()).await;
        caught_up.map_err(|reason| ApiError(StatusCode::SERVICE_UNAVAILABLE, scope.source_fault(reason)))?;
        self.require_subject(only.as_deref(), selection.workload.as_ref(), &found).await?;
        let Gathered { answer: evidence, unasked } = found;
        let catalog = self.with_proxies(self.fleet().index.catalog(), only.clone(), &scope).await?;
        let suggest = self.analyse(only.as_deref(), move || {
            rbacd_evidence::suggest(&catalog, &evidence, &selection, |it| scope.shows(it))
        });
        Ok(Gathered { answer: suggest.await?, unasked })
    }

    /// Some of the namespace's policies are then enforced, and reported on, in another.
    pub(super) fn uses_waypoint_elsewhere(&self, namespace: &str) -> bool {
        self.fleet().index.read().catalog().waypoint_namespaces(namespace).next().is_some()
    }

    /// Refuses a name that neither the catalog, the evidence nor a proxy knows, which would read as an all-clear.
    async fn require_subject(
        &self,
        namespace: Option<&str>,
        workload: Option<&Name>,
        found: &Gathered<Evidence>,
    ) -> Result<(), ApiError> {
        let Some(within) = workload.map(|workload| &*workload.namespace).or(namespace) else { return Ok(()) };
        if namespace.is_some_and(|namespace| namespace != within) {
            return Err(bad_request(format!("the workload is in {within}, and not in the namespace asked for")));
        }
        if found.answer.has_reporter {
            return Ok(());
        }
        let Err(unknown) = self.require_known(Some(within), workload).await else { return Ok(()) };
        let question = OwnProxiesQuestion { namespace: Some(within.to_owned()), ..OwnProxiesQuestion::default() };
        let proxies = self.fleet().proxies(question, ANSWER_TIMEOUT).await?.answer;
        let mut served = proxies.iter().filter_map(|proxy| proxy.served_workload());
        if served.any(|name| workload.is_none_or(|wanted| wanted == name)) { Ok(()) } else { Err(unknown) }
    }

    /// Or an edit that was just applied would be vouched for by what is known of the version before it.
    pub(super) async fn catch_up_with(&self, only: Option<&String>) -> Result<(), CatchUpError> {
        let namespaces = Vec::from_iter(only.into_iter().flat_map(|only| [only.clone(), self.root_namespace()]));
        self.fleet().catch_up(&namespaces, CATCH_UP_TIMEOUT).await
    }

    /// Narrows `selection` to the namespace that was asked for, or else to all that the viewer may read.
    async fn evidence(
        &self,
        namespace: Option<String>,
        selection: &mut Selection,
    ) -> Result<(Gathered<Evidence>, Scope), ApiError> {
        let only = namespace.or(selection.workload.as_ref().map(|workload| workload.namespace.to_string()));
        if let Some(namespace) = &only {
            self.require(namespace).await?;
        }
        let (fleet, scope) = (self.fleet(), self.scope(only.as_deref(), &[]).await?);
        selection.namespaces = only.map(|only| BTreeSet::from([only])).or(scope.namespaces().cloned());
        selection.filter.rules_of = scope.namespaces().cloned();
        if let Some(name) = &selection.workload {
            selection.members = fleet.index.catalog().workloads_named(name).map(|it| it.name.clone()).collect();
        }
        let live = fleet.evidence(selection.clone()).await?;
        let Gathered { answer, unasked } = fleet.archive.complete(live, selection, &fleet.replicas).await?;
        Ok((Gathered { answer, unasked: scope.unasked(unasked) }, scope))
    }

    /// Cuts `catalog` to `scope`, and tells it which workloads have a proxy and which are known only by theirs.
    async fn with_proxies(&self, catalog: Catalog, only: Option<String>, scope: &Scope) -> Result<Catalog, ApiError> {
        Ok(self.catalog_and_proxies(catalog, only, scope).await?.0)
    }

    /// The same, with the proxies of all replicas, which are not cut.
    pub(super) async fn catalog_and_proxies(
        &self,
        catalog: Catalog,
        only: Option<String>,
        scope: &Scope,
    ) -> Result<(Catalog, Proxies), ApiError> {
        let question = OwnProxiesQuestion { namespace: only.clone(), ..OwnProxiesQuestion::default() };
        let proxies = self.fleet().proxies(question, ANSWER_TIMEOUT).await?;
        let (fleet, scope) = (self.fleet().clone(), scope.clone());
        off_thread(move || {
            let own = fleet.index.read().proxies(only.as_deref());
            let described = own.iter().filter_map(|proxy| {
                let description = proxy.description().filter(|it| catalog.workload(it.workload()).is_none())?;
                let workload = fleet.index.read().workload_of(description)?.into_owned();
                Some(Change::Put(Object::Workload(Shared::new(workload))))
            });
            let served = proxies.answer.iter().filter_map(|proxy| proxy.served_workload().cloned());
            (scope.governing_catalog(catalog.with(described)).with_streams(served), proxies)
        })
        .await
    }
}

fn bad_request(reason: String) -> ApiError {
    ApiError(StatusCode::BAD_REQUEST, reason)
}

/// In the order given, each once.
fn read_names(list: &str) -> Result<Vec<Name>, ApiError> {
    let mut names = Vec::new();
    for text in list.split(',') {
        let name = text.parse::<Name>().map_err(|fault| bad_request(fault.to_string()))?;
        if !names.contains(&name) {
            names.push(name);
        }
        if names.len() > MAX_POLICIES {
            return Err(bad_request(format!("at most {MAX_POLICIES} policies can be judged together")));
        }
    }
    Ok(names)
}

fn dry_run_policy(catalog: &Catalog, name: &Name) -> Result<Shared<AuthorizationPolicy>, ApiError> {
    match catalog.policy(name) {
        Some(policy) if policy.dry_run && matches!(policy.action, Action::Allow | Action::Deny) => Ok(policy.clone()),
        Some(_) => Err(bad_request(format!(
            "{name} is not an ALLOW or DENY policy with the annotation istio.io/dry-run: \"true\""
        ))),
        None => Err(ApiError(StatusCode::NOT_FOUND, format!("there is no AuthorizationPolicy {name}"))),
    }
}

fn read_cursor(text: &str) -> Result<Cursor, ApiError> {
    let position = |part: &str| part.split_once('-').and_then(|(store, at)| Some((store.to_owned(), at.parse().ok()?)));
    let cursor: Option<Cursor> = text.split('.').map(position).collect();
    cursor.ok_or_else(|| bad_request("`after` is not the cursor of an earlier answer".to_owned()))
}
