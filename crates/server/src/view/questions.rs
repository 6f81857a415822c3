//! `who-can`, `diff` and `validate`, for those who may not read the whole cluster themselves.

use std::time::Duration;

use axum::http::StatusCode;
use rbacd_analysis::{
    CallerList, CallersError, applied,
    diff::{DEFAULT_BUDGET, Query, markdown, text},
    namespaces_named,
};
use rbacd_api::{CallersQuestion, DiffAnswer, DiffQuestion, ValidateQuestion, Validation};
use rbacd_policy::{Catalog, Change, Node, read_document_in};
use serde_json::json;

use super::{Scope, View};
use crate::{background::off_thread, error::ApiError};

const CATCH_UP_TIME: Duration = Duration::from_secs(20);

impl View {
    pub async fn callers(&self, question: CallersQuestion) -> Result<CallerList, ApiError> {
        let CallersQuestion { workload, port, method, path, host } = question;
        self.require(&workload.namespace).await?;
        let (scope, catalog) = self.caught_up().await?;
        let query = Query { port, undeclared_ports: true, method, path, host };
        let answer =
            self.analyse(None, move || scope.veil(&catalog).callers(&workload, &query, DEFAULT_BUDGET)).await?;
        answer.map_err(|fault| match fault {
            CallersError::Name(unknown) => unknown.into(),
            CallersError::Undecided(why) => ApiError(StatusCode::UNPROCESSABLE_ENTITY, why.to_string()),
        })
    }

    pub async fn validate(&self, question: ValidateQuestion) -> Result<Validation, ApiError> {
        let only = question.namespace;
        if let Some(namespace) = &only {
            self.require(namespace).await?;
        }
        let (scope, catalog) = self.caught_up().await?;
        self.require_known(only.as_deref(), None).await?;
        self.analyse(None, move || {
            let mut diagnostics = scope.veil(&catalog).validate();
            diagnostics.retain(|found| only.as_deref().is_none_or(|only| found.bears_on(only)));
            let namespaces = only.map(|only| vec![only]).or(scope.namespaces().map(|all| Vec::from_iter(all.clone())));
            let resources = match &namespaces {
                Some(namespaces) => namespaces.iter().map(|it| catalog.security_resources_in(it).count()).sum(),
                None => catalog.security_resources().count(),
            };
            Validation { diagnostics, resources, namespaces }
        })
        .await
    }

    pub async fn diff(&self, question: DiffQuestion) -> Result<DiffAnswer, ApiError> {
        let DiffQuestion { manifests, namespace, all_namespaces } = question;
        let (mut scope, old) = self.caught_up().await?;
        let revision = old.revision().to_owned();
        let folder = off_thread(move || {
            let read = |manifest| read_document_in(&Node::from(manifest), None, Some(&namespace)).objects;
            Catalog::new(&revision).with(manifests.into_iter().flat_map(read).map(|(object, _)| Change::Put(object)))
        });
        let folder = folder.await?;
        let mut replaced = namespaces_named(&folder);
        for namespace in &replaced {
            self.require(namespace).await?;
        }
        if let Scope::Namespaces(readable) = &mut scope {
            // One that holds nothing yet is not among them.
            readable.extend(replaced.iter().cloned());
        }
        if all_namespaces {
            replaced.extend(old.namespaces().filter(|it| scope.shows(it)).map(str::to_owned));
        }
        if replaced.is_empty() {
            return Err(ApiError(StatusCode::BAD_REQUEST, "the manifests name no namespace".to_owned()));
        }
        self.require_whole_mesh_for(replaced.get(&old.mesh().root_namespace).map(String::as_str))?;
        let drains = self.fleet().index.read().plane().drained_ports();
        self.analyse(None, move || {
            let new = applied(&old, &folder, &replaced);
            let (diff, outcome) = scope.veil(&old).diff(&scope.veil(&new), DEFAULT_BUDGET, drains);
            DiffAnswer { diff: json!(diff), text: text(&diff), markdown: markdown(&diff), outcome }
        })
        .await
    }

    /// Refuses a tenant a diff of the root namespace, if that is `edited`.
    pub(super) fn require_whole_mesh_for(&self, edited: Option<&str>) -> Result<(), ApiError> {
        let Some(root) = edited.filter(|it| !self.sees_all() && *it == self.root_namespace()) else { return Ok(()) };
        let message = format!("{root} governs the whole mesh, so its diff needs the right to read every namespace");
        Err(ApiError(StatusCode::FORBIDDEN, message))
    }

    /// What the viewer may read, and a catalog with every edit that was made there before the request.
    async fn caught_up(&self) -> Result<(Scope, Catalog), ApiError> {
        self.require_ready()?;
        let scope = self.scope(None, &[]).await?;
        if scope.namespaces().is_some_and(|readable| readable.is_empty()) {
            let message = "you may list AuthorizationPolicies in no namespace".to_owned();
            return Err(ApiError(StatusCode::FORBIDDEN, message));
        }
        let namespaces = self.governing(scope.namespaces().into_iter().flatten().cloned().collect());
        let caught_up = self.fleet().catch_up(&namespaces, CATCH_UP_TIME).await;
        caught_up.map_err(|reason| ApiError(StatusCode::SERVICE_UNAVAILABLE, scope.source_fault(reason)))?;
        Ok((scope, self.catalog_with_streams().await?))
    }

    /// Only its stream tells that a Pod has a standalone proxy.
    pub(super) async fn catalog_with_streams(&self) -> Result<Catalog, ApiError> {
        let proxies = self.fleet().recent_proxies().await?;
        let served = proxies.answer.iter().filter_map(|proxy| proxy.served_workload());
        Ok(self.fleet().index.catalog().with_streams(served.cloned()))
    }
}
