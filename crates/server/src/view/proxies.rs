//! The proxies of all replicas.

use std::{collections::BTreeMap, sync::Arc};

use rbacd_api::{Gathered, OwnProxiesQuestion, ProxyFilter, ProxyList};
use rbacd_policy::{Catalog, Diagnostic, Name, Workload};
use rbacd_sources::SourceHealth;
use rbacd_status::{Coverage, ProxyState, ProxyStatus, Survey, Tallies};

use super::{Scope, View};
use crate::{background::off_thread, error::ApiError, fleet::Proxies, replicas::ANSWER_TIMEOUT};

const MAX_IN_SUMMARY: usize = 50;

/// The fleet as it was a moment ago.
pub struct Overview {
    pub catalog: Catalog,
    pub proxies: Arc<Proxies>,
    pub source: SourceHealth,
    /// With the root namespace's policies, even if the viewer may not read them.
    governing: Catalog,
    scope: Scope,
}

impl Overview {
    /// Of one namespace with the waypoints that it uses, or of all. Only the tallies of `catalog`'s policies may be shown.
    pub fn tallies_and_coverage(&self, namespace: Option<&str>) -> (Tallies, Coverage) {
        let (catalog, is_asked) = (&self.governing, |own: &str| namespace.is_none_or(|asked| asked == own));
        let hosts = Vec::from_iter(namespace.into_iter().flat_map(|it| catalog.waypoint_namespaces(it)));
        let is_its_waypoint = |name: &Name| {
            hosts.contains(&&name.namespace)
                && catalog.workload(name).is_some_and(|it| catalog.waypoint_run_by(it).is_some())
        };
        let workloads =
            catalog.workloads().map(|it| &it.name).filter(|it| is_asked(&it.namespace) || is_its_waypoint(it));
        let proxies = self.proxies.answer.iter();
        let proxies =
            proxies.filter(|it| is_asked(it.namespace()) || it.workload.as_ref().is_some_and(is_its_waypoint));
        let survey = Survey::new(catalog, workloads, proxies);
        let mut coverage = survey.coverage(None);
        self.scope.cut_unprotected(&mut coverage.unprotected);
        (Tallies::of(&survey), coverage)
    }
}

impl View {
    pub async fn proxies(&self, filter: ProxyFilter) -> Result<ProxyList, ApiError> {
        let [of_workload, of_policy] =
            [&filter.workload, &filter.policy].map(|it| it.as_ref().map(|it| &*it.namespace));
        for namespace in [filter.namespace.as_deref(), of_workload, of_policy].into_iter().flatten() {
            self.require(namespace).await?;
        }
        // The other filters come after merging, or they could hide that a proxy has moved.
        let namespace = filter.namespace.as_deref().or(of_workload);
        let next = match filter.limit.filter(|_| namespace.is_none()) {
            Some(limit) => self.end_of_page(filter.after.as_deref(), limit).await?,
            None => None,
        };
        let question = OwnProxiesQuestion {
            namespace: namespace.map(str::to_owned),
            between: (filter.after.clone(), next.clone()),
            with_types: !filter.summary,
            ..Default::default()
        };
        let Gathered { answer: proxies, unasked } = self.fleet().proxies(question.clone(), ANSWER_TIMEOUT).await?;
        let is_claimed = |name: &&Name| proxies.iter().any(|proxy| proxy.workload.as_ref() == Some(*name));
        let without_proxies = filter.namespace.as_deref().filter(|_| proxies.is_empty());
        self.require_known(without_proxies, filter.workload.as_ref().filter(|name| !is_claimed(name))).await?;
        let (scope, whole) = (self.scope(namespace, &proxies).await?, self.fleet().index.catalog());
        let source = Some(scope.source(self.fleet().source.health()));
        let key_sets_hidden = !self.sees_all();
        let key_sets = if key_sets_hidden { Vec::new() } else { self.backend.keys.health() };
        let server_versions = self.fleet().replicas.versions();
        off_thread(move || {
            let coverage = coverage(whole.clone(), &scope, &filter, &question, &proxies);
            let diagnostics = errors(&scope.catalog(whole.clone()), &question);
            let (proxies, states) = listed(proxies, &whole, &scope, &filter);
            ProxyList {
                proxies,
                states,
                next,
                coverage,
                unasked: scope.unasked(unasked),
                server_versions,
                source,
                key_sets,
                key_sets_hidden,
                diagnostics,
            }
        })
        .await
    }

    /// The last namespace of a page, unless no other follows. The viewer may read it, so it can be the cursor.
    async fn end_of_page(&self, after: Option<&str>, limit: usize) -> Result<Option<String>, ApiError> {
        let (scope, catalog) = (self.scope(None, &[]).await?, self.fleet().index.catalog());
        let mut rest = catalog.namespaces().filter(|it| after.is_none_or(|after| *it > after) && scope.shows(it));
        let mut workloads = 0;
        let last = rest.find(|namespace| {
            workloads += catalog.workloads_in(namespace).count();
            workloads >= limit
        });
        Ok(last.filter(|_| rest.next().is_some()).map(str::to_owned))
    }

    pub async fn overview(&self) -> Result<Overview, ApiError> {
        let (fleet, mut proxies) = (self.fleet(), self.fleet().recent_proxies().await?);
        let scope = self.scope(None, &proxies.answer).await?;
        let whole = fleet.index.catalog();
        let (catalog, governing) = (scope.catalog(whole.clone()), scope.governing_catalog(whole));
        let source = scope.source(fleet.source.health());
        if !self.sees_all() {
            let scope = scope.clone();
            let cut = move || {
                let shown = proxies.answer.iter().filter(|proxy| scope.shows(proxy.namespace()));
                let answer = shown.map(|proxy| scope.redact(proxy.clone())).collect();
                Arc::new(Gathered { answer, unasked: scope.unasked(proxies.unasked.clone()) })
            };
            proxies = off_thread(cut).await?;
        }
        Ok(Overview { catalog, proxies, source, governing, scope })
    }
}

fn listed(
    mut proxies: Vec<ProxyStatus>,
    catalog: &Catalog,
    scope: &Scope,
    filter: &ProxyFilter,
) -> (Vec<ProxyStatus>, BTreeMap<ProxyState, usize>) {
    let owner = |name: &Name| catalog.workload(name).map_or_else(|| name.clone(), |it| it.owner_name());
    proxies.iter_mut().for_each(|proxy| proxy.owner = proxy.workload.as_ref().map(owner));
    proxies.retain(|proxy| scope.shows(proxy.namespace()) && admits(filter, proxy));
    let count = |state| (state, proxies.iter().filter(|proxy| proxy.state == state).count());
    let states = ProxyState::ALL.map(count).into();
    if filter.summary {
        proxies.retain(|it| it.state != ProxyState::Synced || it.message.is_some() || !it.draining.is_empty());
        proxies.sort_by_key(|proxy| ProxyState::WORST_FIRST.iter().position(|state| *state == proxy.state));
        proxies.truncate(MAX_IN_SUMMARY);
    }
    (proxies.into_iter().map(|proxy| scope.redact(proxy)).collect(), states)
}

fn errors(catalog: &Catalog, part: &OwnProxiesQuestion) -> Vec<Diagnostic> {
    let resources = catalog.security_resources().filter(|(_, meta)| part.covers(&meta.name.namespace));
    let errors = resources.flat_map(|(_, meta)| &meta.diagnostics).filter(|found| found.is_error());
    errors.take(ProxyList::MAX_DIAGNOSTICS).cloned().collect()
}

fn coverage(
    whole: Catalog,
    scope: &Scope,
    filter: &ProxyFilter,
    part: &OwnProxiesQuestion,
    proxies: &[ProxyStatus],
) -> Coverage {
    let catalog = scope.governing_catalog(whole);
    let workloads = catalog.namespaces().filter(|it| part.covers(it)).flat_map(|it| catalog.workloads_in(it));
    let is_asked =
        |it: &Workload| filter.workload.as_ref().is_none_or(|asked| *asked == it.name || *asked == it.owner_name());
    let workloads = workloads.filter(|it| is_asked(it)).map(|it| &it.name);
    let mut coverage = Survey::new(&catalog, workloads, proxies).coverage(filter.policy.as_ref());
    scope.cut_unprotected(&mut coverage.unprotected);
    coverage
}

fn admits(filter: &ProxyFilter, proxy: &ProxyStatus) -> bool {
    let has_policy =
        |name: &Name| proxy.pending_policies.contains(name) || proxy.held().iter().any(|it| it.name == *name);
    filter.workload.as_ref().is_none_or(|asked| proxy.workload.iter().chain(&proxy.owner).any(|it| it == asked))
        && filter.state.is_none_or(|state| proxy.state == state)
        && filter.policy.as_ref().is_none_or(has_policy)
}
