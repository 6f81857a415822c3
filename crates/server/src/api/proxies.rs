//! `GET /v1/proxies`.

use std::sync::Arc;

use axum::{
    Json,
    extract::{Query, State},
    response::{IntoResponse, Response},
};
use rbacd_index::{ProxyState, ProxyStatus};
use rbacd_policy::{Diagnostic, Name};
use rbacd_sources::{KeyHealth, SourceHealth};
use serde::{Deserialize, Serialize};

use super::{ApiError, off_thread};
use crate::Control;

const MAX_DIAGNOSTICS: usize = 200;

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
    Query(filter): Query<ProxyFilter>,
) -> Result<Response, ApiError> {
    off_thread(move || Json(list(&control, &filter)).into_response()).await
}

fn list(control: &Control, filter: &ProxyFilter) -> ProxyList {
    let mut proxies = control.statuses(filter.namespace());
    proxies.retain(|proxy| filter.admits(proxy));
    let diagnostics = {
        let index = control.index.read();
        let resources = index.catalog().security_resources().map(|(_, meta)| meta);
        let in_scope =
            resources.filter(|meta| filter.namespace().is_none_or(|namespace| *meta.name.namespace == *namespace));
        in_scope
            .flat_map(|meta| &meta.diagnostics)
            .filter(|found| found.is_error())
            .take(MAX_DIAGNOSTICS)
            .cloned()
            .collect()
    };
    ProxyList {
        proxies,
        source: control.source.get().map(|source| source.health()),
        key_sets: control.keys.health(),
        diagnostics,
    }
}
