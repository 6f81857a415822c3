//! `GET /v1/proxies`.

use std::{collections::BTreeSet, sync::Arc};

use axum::{
    Json,
    extract::{Query, State},
    http::Method,
    response::{IntoResponse, Response},
};
use rbacd_index::{ProxyState, ProxyStatus, merge};
use rbacd_policy::{Diagnostic, Name};
use rbacd_sources::{KeyHealth, SourceHealth};
use serde::{Deserialize, Serialize};

use super::{
    ApiError, Viewer, off_thread,
    redact::{redact_proxy, redact_unasked},
};
use crate::{Control, Unasked};

const MAX_DIAGNOSTICS: usize = 200;
/// In place of the cause, for a viewer who may not read every namespace.
pub(super) const SOURCE_FAULT: &str = "rbacd cannot follow its source; its log says why";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProxyFilter {
    pub namespace: Option<String>,
    pub workload: Option<Name>,
    pub state: Option<ProxyState>,
    /// Proxies that enforce this policy, or are about to.
    pub policy: Option<Name>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProxyList {
    pub proxies: Vec<ProxyStatus>,
    /// The replicas whose proxies are missing.
    #[serde(default)]
    pub unasked: Vec<Unasked>,
    pub source: Option<SourceHealth>,
    pub key_sets: Vec<KeyHealth>,
    /// The errors of stored policies, which fail closed.
    pub diagnostics: Vec<Diagnostic>,
}

impl ProxyFilter {
    fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref().or(self.workload.as_ref().map(|workload| &*workload.namespace))
    }

    fn admits(&self, proxy: &ProxyStatus) -> bool {
        let has_policy = |name: &Name| {
            proxy.pending_policies.contains(name)
                || proxy.policies.iter().flat_map(|held| held.iter()).any(|held| held.name == *name)
        };
        self.workload.as_ref().is_none_or(|workload| proxy.workload.as_ref() == Some(workload))
            && self.state.is_none_or(|state| proxy.state == state)
            && self.policy.as_ref().is_none_or(has_policy)
    }
}

pub(super) async fn get(
    State(control): State<Arc<Control>>,
    viewer: Viewer,
    Query(filter): Query<ProxyFilter>,
) -> Result<Response, ApiError> {
    let list = gather(&control, &viewer, filter).await?;
    off_thread(move || Json(list).into_response()).await
}

/// What `viewer` may see of the whole fleet.
pub(super) async fn gather(
    control: &Arc<Control>,
    viewer: &Viewer,
    filter: ProxyFilter,
) -> Result<ProxyList, ApiError> {
    let named = [&filter.workload, &filter.policy].map(|name| name.as_ref().map(|name| &*name.namespace));
    for namespace in [filter.namespace.as_deref(), named[0], named[1]].into_iter().flatten() {
        viewer.require(namespace).await?;
    }
    // The other filters come after merging, or they could hide that a proxy has moved.
    let scope = ProxyFilter { namespace: filter.namespace().map(str::to_owned), ..ProxyFilter::default() };
    let (reader, namespace) = (control.clone(), scope.namespace.clone());
    let mut list = ProxyList {
        proxies: off_thread(move || reader.statuses(namespace.as_deref())).await?,
        unasked: Vec::new(),
        source: control.source.get().map(|source| source.health()),
        key_sets: control.keys.health(),
        diagnostics: Vec::new(),
    };
    if !viewer.is_replica() {
        let others = control.replicas.ask::<ProxyList>(Method::GET, "/v1/proxies", |ask| ask.query(&scope)).await;
        list.proxies = merge(list.proxies, others.answers.into_iter().map(|(_, other)| other.proxies));
        list.unasked = others.unasked;
    }
    list.proxies.retain(|proxy| filter.admits(proxy));
    let mut readable = None;
    if !viewer.sees_all() {
        let namespaces = readable_namespaces(control, viewer, filter.namespace(), &list.proxies).await?;
        list.restrict_to(&namespaces);
        readable = Some(namespaces);
    }
    let in_scope = |namespace: &str| {
        filter.namespace().is_none_or(|wanted| wanted == namespace)
            && readable.as_ref().is_none_or(|readable| readable.contains(namespace))
    };
    let index = control.index.read();
    let resources = index.catalog().security_resources().filter(|(_, meta)| in_scope(&meta.name.namespace));
    let errors = resources.flat_map(|(_, meta)| &meta.diagnostics).filter(|found| found.is_error());
    list.diagnostics = errors.take(MAX_DIAGNOSTICS).cloned().collect();
    Ok(list)
}

/// Of the root namespace and `only`, or else of all that hold an object or one of `proxies`.
pub(super) async fn readable_namespaces(
    control: &Control,
    viewer: &Viewer,
    only: Option<&str>,
    proxies: &[ProxyStatus],
) -> Result<BTreeSet<String>, ApiError> {
    let candidates = {
        let index = control.index.read();
        let claimed = proxies.iter().filter_map(|proxy| Some(&*proxy.workload.as_ref()?.namespace));
        let known = index.catalog().namespaces().chain(claimed).filter(|name| only.is_none_or(|only| only == *name));
        known.chain([index.catalog().mesh().root_namespace.as_str()]).map(str::to_owned).collect()
    };
    viewer.readable(candidates).await
}

impl ProxyList {
    fn restrict_to(&mut self, namespaces: &BTreeSet<String>) {
        self.proxies.retain(|proxy| proxy.workload.as_ref().is_some_and(|name| namespaces.contains(&*name.namespace)));
        self.proxies.iter_mut().for_each(|proxy| redact_proxy(proxy, namespaces));
        redact_unasked(&mut self.unasked);
        // These belong to no one namespace, and can quote any.
        self.key_sets.clear();
        if let Some(source) = &mut self.source {
            source.diagnostics.clear();
            source.message = source.message.as_ref().map(|_| SOURCE_FAULT.to_owned());
        }
    }
}
