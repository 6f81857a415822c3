//! The near miss of a name that stands for nothing. It comes from the viewer's namespaces.

use std::collections::BTreeSet;

use axum::http::StatusCode;
use rbacd_policy::{Name, nearest};

use super::View;
use crate::{background::off_thread, error::ApiError};

impl View {
    /// Refuses with 404 a namespace or workload that the catalog lacks.
    pub(super) async fn require_known(&self, namespace: Option<&str>, workload: Option<&Name>) -> Result<(), ApiError> {
        self.require_ready()?;
        let (namespace, workload) = (namespace.map(str::to_owned), workload.cloned());
        let catalog = self.scope(None, &[]).await?.catalog(self.fleet().index.catalog());
        let unknown = |what: &str, name: &str, known: BTreeSet<String>| {
            let similar = nearest(name, known.iter().map(String::as_str));
            let hint = similar.map(|similar| format!("; did you mean {similar}?")).unwrap_or_default();
            Err(ApiError(StatusCode::NOT_FOUND, format!("there is no {what} {name}{hint}")))
        };
        off_thread(move || {
            if let Some(name) = workload.filter(|name| catalog.workloads_named(name).next().is_none()) {
                let owners = catalog.workloads().map(|workload| workload.owner_name().to_string());
                return unknown("workload", &name.to_string(), owners.collect());
            }
            match namespace.filter(|name| catalog.namespaces().all(|known| known != name)) {
                Some(name) => unknown("namespace", &name, catalog.namespaces().map(str::to_owned).collect()),
                None => Ok(()),
            }
        })
        .await?
    }
}
