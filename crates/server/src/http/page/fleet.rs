//! Totals, and one screenful each of proxies and policies.

use std::{cmp::Reverse, collections::BTreeMap};

use rbacd_api::page::{FleetPage, FleetQuestion, GapRow, PolicyRow, ProxyRow, ReasonCount, Slice, StateCount};
use rbacd_policy::{Catalog, Key, Kind};
use rbacd_sources::SourceState;
use rbacd_status::{Coverage, ProxyState, ProxyStatus, Tallies, Tally};

use crate::{background::off_thread, error::ApiError, view::View};

const ROWS: usize = 10;
const GAP_ROWS: usize = 5;
const MAX_REASONS: usize = 5;

pub async fn get(view: &View, question: FleetQuestion) -> Result<FleetPage, ApiError> {
    let overview = view.overview().await?;
    off_thread(move || {
        let (tallies, coverage) = overview.tallies_and_coverage(question.namespace.as_deref());
        let (catalog, all, source) = (&overview.catalog, &overview.proxies.answer, overview.source);
        let proxies: Vec<_> = all.iter().filter(|proxy| is_shown(&question, proxy.namespace())).collect();
        let namespaces = catalog.namespaces().chain(all.iter().map(ProxyStatus::namespace));
        let count = |state| StateCount { state, count: proxies.iter().filter(|proxy| proxy.state == state).count() };
        let fault = source.message.unwrap_or_else(|| "rbacd is loading its source".to_owned());
        FleetPage {
            revision: overview.revision,
            namespaces: namespaces.filter(|namespace| !namespace.is_empty()).map(str::to_owned).collect(),
            source_fault: (source.state != SourceState::Healthy).then_some(fault),
            unasked: overview.proxies.unasked.clone(),
            states: ProxyState::ALL.map(count),
            rejections: rejections(&proxies),
            gaps: gap_rows(coverage, &question),
            policies: policy_rows(catalog, &tallies, &question),
            proxies: proxy_rows(proxies, &question),
        }
    })
    .await
}

fn is_shown(question: &FleetQuestion, namespace: &str) -> bool {
    question.namespace.as_ref().is_none_or(|wanted| wanted == namespace)
}

fn rejections(proxies: &[&ProxyStatus]) -> Vec<ReasonCount> {
    let mut counts = BTreeMap::<&str, usize>::new();
    for proxy in proxies.iter().filter(|proxy| proxy.state == ProxyState::Error) {
        *counts.entry(proxy.message.as_deref().unwrap_or_default()).or_default() += 1;
    }
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|(_, count)| Reverse(*count));
    counts.into_iter().take(MAX_REASONS).map(|(reason, count)| ReasonCount { reason: reason.into(), count }).collect()
}

fn proxy_rows(mut proxies: Vec<&ProxyStatus>, question: &FleetQuestion) -> Slice<ProxyRow> {
    proxies.retain(|proxy| {
        let workload_fits = || proxy.workload.as_ref().is_some_and(|name| name.to_string().contains(&question.search));
        question.state.is_none_or(|state| proxy.state == state)
            && (proxy.id.contains(&question.search) || workload_fits())
    });
    proxies.sort_by_key(|proxy| ProxyState::WORST_FIRST.iter().position(|state| *state == proxy.state));
    Slice::of(proxies, question.proxy_offset, ROWS).map(|proxy| {
        let ProxyStatus { id, workload, state, message, envoy_version, connected_since, .. } = proxy.clone();
        ProxyRow { id, workload, state, message, envoy_version, connected_since }
    })
}

fn gap_rows(coverage: Coverage, question: &FleetQuestion) -> Slice<GapRow> {
    let unprotected = coverage.unprotected.into_iter().map(|it| GapRow {
        message: format!("{}; {}", it.finding(), it.remedy),
        workload: it.workload,
        gap: Some(it.gap),
    });
    let missing = coverage.missing_proxies.into_iter();
    let missing = missing.map(|it| GapRow { workload: it.workload, gap: None, message: it.message });
    let rows = unprotected.chain(missing).filter(|row| row.workload.to_string().contains(&question.search));
    Slice::of(rows.collect(), question.gap_offset, GAP_ROWS)
}

/// Invalid policies come first, and then those that are not enforced everywhere.
fn policy_rows(catalog: &Catalog, tallies: &Tallies, question: &FleetQuestion) -> Slice<PolicyRow> {
    let nobody = Tally::default();
    let mut rows = Vec::new();
    for (kind, meta) in catalog.security_resources() {
        let (name, namespace) = (meta.name.clone(), &*meta.name.namespace);
        let applies = is_shown(question, namespace) || namespace == catalog.mesh().root_namespace;
        if !applies || !name.to_string().contains(&question.search) {
            continue;
        }
        let policy = catalog.policy(&name).filter(|_| kind == Kind::AuthorizationPolicy);
        let tally = tallies.get(&Key { kind, name: name.clone() }).unwrap_or(&nobody);
        rows.push(PolicyRow {
            kind: kind.to_string(),
            name,
            action: policy.map(|policy| policy.action),
            dry_run: policy.is_some_and(|policy| policy.dry_run),
            error: meta.diagnostics.iter().find(|found| found.is_error()).map(|found| found.message.clone()),
            affected: tally.enforcing + tally.lagging,
            enforced: tally.enforcing,
            unprotected: tally.unprotected.len(),
            unconfirmable: tally.unconfirmable,
        });
    }
    rows.sort_by_cached_key(|row| {
        (row.error.is_none(), row.unprotected == 0, row.enforced == row.affected, row.name.clone())
    });
    Slice::of(rows, question.policy_offset, ROWS)
}
