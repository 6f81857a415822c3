//! The proxies of all replicas.

use std::sync::Arc;

use rbacd_api::{Gathered, OwnProxiesQuestion, ProxyFilter, ProxyList};
use rbacd_policy::{Catalog, Name};
use rbacd_sources::SourceHealth;
use rbacd_status::{Coverage, ProxyStatus, Survey, Tallies};

use super::{Scope, View};
use crate::{background::off_thread, error::ApiError, fleet::Proxies, replicas::ANSWER_TIMEOUT};

const MAX_DIAGNOSTICS: usize = 200;

/// The fleet as it was a moment ago.
pub struct Overview {
    pub revision: u64,
    pub catalog: Catalog,
    pub proxies: Arc<Proxies>,
    pub source: SourceHealth,
    /// With the root namespace's policies, even if the viewer may not read them.
    governing: Catalog,
    scope: Scope,
}

impl Overview {
    /// Of one namespace or of all. Only the tallies of `catalog`'s policies may be shown.
    pub fn tallies_and_coverage(&self, namespace: Option<&str>) -> (Tallies, Coverage) {
        let is_asked = |own: &str| namespace.is_none_or(|asked| asked == own);
        let workloads = self.governing.workloads().map(|it| &it.name).filter(|name| is_asked(&name.namespace));
        let proxies = self.proxies.answer.iter().filter(|proxy| is_asked(proxy.namespace()));
        let survey = Survey::new(&self.governing, workloads, proxies);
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
        let question =
            OwnProxiesQuestion { namespace: namespace.map(str::to_owned), with_types: true, ..Default::default() };
        let Gathered { answer: proxies, unasked } = self.fleet().proxies(question, ANSWER_TIMEOUT).await?;
        let scope = self.scope(namespace, &proxies).await?;
        let (asked, cut, whole) = (filter.clone(), scope.clone(), self.fleet().index.catalog());
        let (coverage, proxies) = off_thread(move || (coverage(whole, &cut, &asked, &proxies), proxies)).await?;
        let shown = proxies.into_iter().filter(|proxy| scope.shows(proxy.namespace()) && admits(&filter, proxy));

        let catalog = scope.catalog(self.fleet().index.catalog());
        let resources =
            catalog.security_resources().filter(|(_, it)| namespace.is_none_or(|own| *it.name.namespace == *own));
        let errors = resources.flat_map(|(_, meta)| &meta.diagnostics).filter(|found| found.is_error());
        Ok(ProxyList {
            proxies: shown.map(|proxy| scope.redact(proxy)).collect(),
            coverage,
            unasked: scope.unasked(unasked),
            source: Some(scope.source(self.fleet().source.health())),
            key_sets: if self.sees_all() { self.backend.keys.health() } else { Vec::new() },
            diagnostics: errors.take(MAX_DIAGNOSTICS).cloned().collect(),
        })
    }

    pub async fn overview(&self) -> Result<Overview, ApiError> {
        let (fleet, mut proxies) = (self.fleet(), self.fleet().recent_proxies().await?);
        let scope = self.scope(None, &proxies.answer).await?;
        let (revision, whole) = (*fleet.index.batches().borrow(), fleet.index.catalog());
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
        Ok(Overview { revision, catalog, proxies, source, governing, scope })
    }
}

fn coverage(whole: Catalog, scope: &Scope, filter: &ProxyFilter, proxies: &[ProxyStatus]) -> Coverage {
    let catalog = scope.governing_catalog(whole);
    let workloads = catalog.workloads().map(|workload| &workload.name).filter(|name| {
        filter.namespace.as_ref().is_none_or(|asked| **asked == *name.namespace)
            && filter.workload.as_ref().is_none_or(|asked| asked == *name)
    });
    let mut coverage = Survey::new(&catalog, workloads, proxies).coverage(filter.policy.as_ref());
    scope.cut_unprotected(&mut coverage.unprotected);
    coverage
}

fn admits(filter: &ProxyFilter, proxy: &ProxyStatus) -> bool {
    let has_policy =
        |name: &Name| proxy.pending_policies.contains(name) || proxy.held().iter().any(|it| it.name == *name);
    filter.workload.as_ref().is_none_or(|workload| proxy.workload.as_ref() == Some(workload))
        && filter.state.is_none_or(|state| proxy.state == state)
        && filter.policy.as_ref().is_none_or(has_policy)
}
