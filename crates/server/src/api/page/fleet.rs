//! `GET /page/fleet`: totals, and one screenful each of proxies and policies.

use std::{
    borrow::Cow,
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use axum::{
    Extension, Json,
    extract::{Query, State},
};
use rbacd_index::{ProxyState, ProxyStatus};
use rbacd_sources::SourceState;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Shared, Slice, policies};
use crate::{
    Control,
    api::{
        ApiError, Viewer, off_thread,
        proxies::{SOURCE_FAULT, readable_namespaces},
        redact::{redact_proxy, redact_unasked},
    },
};

const ROWS: usize = 10;
const MAX_REASONS: usize = 5;
const WORST_FIRST: [ProxyState; 5] =
    [ProxyState::Error, ProxyState::Stale, ProxyState::NotSent, ProxyState::Disconnected, ProxyState::Synced];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct View {
    namespace: Option<String>,
    state: Option<ProxyState>,
    search: String,
    proxy_offset: usize,
    policy_offset: usize,
}

pub(super) async fn get(
    State(control): State<Arc<Control>>,
    Extension(shared): Extension<Arc<Shared>>,
    viewer: Viewer,
    Query(view): Query<View>,
) -> Result<Json<Value>, ApiError> {
    let snapshot = shared.snapshots.get(&control).await?;
    let readable = match viewer.sees_all() {
        true => None,
        false => Some(readable_namespaces(&control, &viewer, None, &snapshot.proxies).await?),
    };
    off_thread(move || {
        let (revision, catalog) = (*control.changes.borrow(), control.index.read().catalog().clone());
        let may_read = |namespace: &str| readable.as_ref().is_none_or(|readable| readable.contains(namespace));
        let is_shown =
            |namespace: &str| may_read(namespace) && view.namespace.as_ref().is_none_or(|it| it == namespace);
        let in_view = snapshot.proxies.iter().filter(|proxy| is_shown(namespace_of(proxy)));
        let mut in_view: Vec<Cow<'_, ProxyStatus>> = in_view.map(Cow::Borrowed).collect();
        let mut unasked = snapshot.unasked.clone();
        if let Some(readable) = &readable {
            in_view.iter_mut().for_each(|proxy| redact_proxy(proxy.to_mut(), readable));
            redact_unasked(&mut unasked);
        }
        let proxies: Vec<&ProxyStatus> = in_view.iter().map(|proxy| &**proxy).collect();

        let claimed = snapshot.proxies.iter().map(namespace_of).filter(|namespace| !namespace.is_empty());
        let namespaces: BTreeSet<&str> = catalog.namespaces().chain(claimed).filter(|it| may_read(it)).collect();
        let count = |state| proxies.iter().filter(|proxy| proxy.state == state).count();
        let source = control.source.get().map(|source| source.health()).filter(|it| it.state != SourceState::Healthy);
        let source_fault = source.map(|it| it.message.filter(|_| readable.is_none()).unwrap_or(SOURCE_FAULT.into()));

        let root = &catalog.mesh().root_namespace;
        let mut policies = policies::rollouts(&catalog, &proxies, |it| is_shown(it) || (it == root && may_read(it)));
        policies.retain(|policy| policy.name.to_string().contains(&view.search));
        Json(json!({
            "revision": revision,
            "namespaces": namespaces,
            "sourceFault": source_fault,
            "unasked": unasked,
            "states": ProxyState::ALL.map(|state| json!({"state": state, "count": count(state)})),
            "rejections": rejections(&proxies),
            "proxies": listed(&proxies, &view),
            "policies": Slice::of(policies, view.policy_offset, ROWS),
        }))
    })
    .await
}

/// Empty for a proxy that names no workload, which no tenant may read.
fn namespace_of(proxy: &ProxyStatus) -> &str {
    proxy.workload.as_ref().map_or("", |workload| &workload.namespace)
}

/// The commonest reasons for the state ERROR.
fn rejections(proxies: &[&ProxyStatus]) -> Vec<Value> {
    let mut counts = BTreeMap::<&str, usize>::new();
    for proxy in proxies.iter().filter(|proxy| proxy.state == ProxyState::Error) {
        *counts.entry(proxy.message.as_deref().unwrap_or_default()).or_default() += 1;
    }
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_by_key(|(_, count)| Reverse(*count));
    counts.into_iter().take(MAX_REASONS).map(|(reason, count)| json!({"reason": reason, "count": count})).collect()
}

fn listed(proxies: &[&ProxyStatus], view: &View) -> Slice<Value> {
    let is_wanted = |proxy: &&ProxyStatus| {
        let workload_fits = || proxy.workload.as_ref().is_some_and(|name| name.to_string().contains(&view.search));
        view.state.is_none_or(|state| proxy.state == state) && (proxy.id.contains(&view.search) || workload_fits())
    };
    let mut wanted: Vec<&ProxyStatus> = proxies.iter().copied().filter(is_wanted).collect();
    wanted.sort_by_key(|proxy| WORST_FIRST.iter().position(|state| *state == proxy.state));
    Slice::of(wanted, view.proxy_offset, ROWS).map(|proxy| {
        json!({
            "id": proxy.id,
            "workload": proxy.workload,
            "state": proxy.state,
            "message": proxy.message,
            "envoyVersion": proxy.envoy_version,
            "connectedSince": proxy.connected_since,
        })
    })
}
