//! All that a handler can reach. Whatever a `View` returns is already cut to what its viewer may read.

mod evidence;
mod explain;
mod graph;
mod history;
mod names;
mod proxies;
mod questions;
mod rollout;
mod scope;
mod turns;
mod unused;
mod versions;
mod window;

use std::{collections::BTreeSet, sync::Arc};

use axum::http::StatusCode;
use futures::{StreamExt, TryStreamExt, stream};
pub(crate) use graph::{Graph, GraphQuestion, Target};
pub(crate) use proxies::Overview;
use rbacd_kube::{HistoryStore, Reviews, User};
use rbacd_sources::KeyFetcher;
use rbacd_status::ProxyStatus;
use scope::Scope;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
pub(crate) use unused::RulesInUse;
pub(crate) use window::Window;

use crate::{Fleet, Metrics, error::ApiError};

const CONCURRENT_REVIEWS: usize = 8;

/// What the HTTP API is made from.
pub struct Backend {
    pub fleet: Arc<Fleet>,
    pub keys: KeyFetcher,
    pub history: Option<HistoryStore>,
    pub access: Access,
    pub metrics: Arc<Metrics>,
    pub ready: watch::Receiver<bool>,
    pub stop: CancellationToken,
}

/// How callers other than those on loopback are treated.
pub enum Access {
    LoopbackOnly,
    /// Everyone sees everything.
    Open,
    /// Over TLS, Kubernetes says who they are and what they may read.
    Kubernetes(Reviews),
}

impl Backend {
    pub(crate) fn is_ready(&self) -> bool {
        *self.ready.borrow() && !self.stop.is_cancelled()
    }
}

pub(crate) enum Viewer {
    /// Sees everything.
    Administrator,
    Tenant(Reviews, Arc<User>),
    /// Wants this replica's own part of an answer, and cuts the whole for its caller.
    Replica,
}

#[derive(Clone)]
pub(crate) struct View {
    backend: Arc<Backend>,
    viewer: Arc<Viewer>,
}

impl View {
    pub fn new(backend: Arc<Backend>, viewer: Viewer) -> Self {
        Self { backend, viewer: Arc::new(viewer) }
    }

    /// Refused to all but another replica.
    pub fn uncut(&self) -> Result<Arc<Fleet>, ApiError> {
        match *self.viewer {
            Viewer::Replica => Ok(self.fleet().clone()),
            _ => Err(ApiError(StatusCode::FORBIDDEN, "this route is for rbacd's replicas".to_owned())),
        }
    }

    fn fleet(&self) -> &Arc<Fleet> {
        &self.backend.fleet
    }

    fn sees_all(&self) -> bool {
        !matches!(*self.viewer, Viewer::Tenant(..))
    }

    fn root_namespace(&self) -> String {
        self.fleet().index.catalog().mesh().root_namespace.clone()
    }

    fn require_ready(&self) -> Result<(), ApiError> {
        let loading = || ApiError(StatusCode::SERVICE_UNAVAILABLE, "rbacd has not loaded its policies yet".to_owned());
        self.backend.is_ready().then_some(()).ok_or_else(loading)
    }

    async fn may_read(&self, namespace: &str) -> Result<bool, ApiError> {
        match &*self.viewer {
            // To Kubernetes the empty namespace means all of them.
            Viewer::Tenant(reviews, user) => Ok(!namespace.is_empty() && reviews.may_read(user, namespace).await?),
            _ => Ok(true),
        }
    }

    /// Refuses with 403 unless `may_read`.
    async fn require(&self, namespace: &str) -> Result<(), ApiError> {
        let Viewer::Tenant(_, user) = &*self.viewer else { return Ok(()) };
        if self.may_read(namespace).await? {
            return Ok(());
        }
        let hint =
            self.similar_namespace(namespace).await?.map(|it| format!("; did you mean {it}?")).unwrap_or_default();
        let message = format!("{} may not list AuthorizationPolicies in {namespace:?}{hint}", user.name());
        Err(ApiError(StatusCode::FORBIDDEN, message))
    }

    /// What the viewer may read of the root namespace and `only`, or else of all that hold an object or a proxy.
    async fn scope(&self, only: Option<&str>, proxies: &[ProxyStatus]) -> Result<Scope, ApiError> {
        if self.sees_all() {
            return Ok(Scope::Everything);
        }
        let mut candidates = BTreeSet::from([self.root_namespace()]);
        match only {
            Some(only) => _ = candidates.insert(only.to_owned()),
            None => {
                candidates.extend(self.fleet().index.catalog().namespaces().map(str::to_owned));
                candidates.extend(proxies.iter().map(|proxy| proxy.namespace().to_owned()));
            }
        }
        let verdicts = stream::iter(candidates)
            .map(|namespace| async move { Ok::<_, ApiError>(self.may_read(&namespace).await?.then_some(namespace)) })
            .buffer_unordered(CONCURRENT_REVIEWS);
        Ok(Scope::Namespaces(verdicts.try_filter_map(|it| std::future::ready(Ok(it))).try_collect().await?))
    }
}
