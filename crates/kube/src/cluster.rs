//! The connection to the API server, how long a request may take, and how it can fail.

use std::{fmt::Debug, path::Path, time::Duration};

use k8s_openapi::NamespaceResourceScope;
use kube::{
    Api, Client, Config, Resource,
    api::ListParams,
    config::{KubeConfigOptions, Kubeconfig},
};
use rbacd_policy::nearest;
use rbacd_sources::{install_crypto_provider, root_cause};
use serde::de::DeserializeOwned;

/// Of the chart's Service and of both webhook configurations.
pub(crate) const CHART_NAME: &str = "rbacd";

/// For what holds up a leader's term or the exit.
pub(crate) const URGENT: Duration = Duration::from_secs(3);
/// For a request that shows whether a way is open.
pub(crate) const PROBE: Duration = Duration::from_secs(4);
/// For what a caller of rbacd waits for.
pub(crate) const PROMPT: Duration = Duration::from_secs(5);
pub(crate) const ROUTINE: Duration = Duration::from_secs(10);
/// For a page of a list, or the start of a watch.
pub(crate) const BULK: Duration = Duration::from_secs(30);
/// For a command that would fail as a whole, and whose user can interrupt it.
pub(crate) const PATIENT: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("found no Kubernetes cluster; set KUBECONFIG, or run in a Pod with a service account ({0})")]
    NoCluster(String),
    #[error("cannot use the kubeconfig: {0}")]
    Kubeconfig(String),
    /// The API server's own sentence.
    #[error("{message}")]
    Status { code: u16, reason: String, message: String },
    #[error("the Kubernetes API is unreachable: {0}")]
    Unreachable(String),
    #[error("the Kubernetes API did not answer in {} s", .0.as_secs())]
    Timeout(Duration),
    #[error("no token was issued")]
    NoToken,
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(it) => Self::Status { code: it.code, reason: it.reason, message: it.message },
            other => Self::Unreachable(root_cause(&other)),
        }
    }
}

pub(crate) async fn within<T>(deadline: Duration, request: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    Ok(tokio::time::timeout(deadline, request).await.map_err(|_| Error::Timeout(deadline))??)
}

/// For a command, in pages.
pub(crate) async fn list_all<K: Clone + Debug + DeserializeOwned>(api: &Api<K>) -> Result<Vec<K>, Error> {
    let (mut params, mut all) = (ListParams::default().limit(500), Vec::new());
    loop {
        let page = within(PATIENT, api.list(&params)).await?;
        all.extend(page.items);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(all);
        }
    }
}

#[derive(Clone)]
pub struct Cluster {
    pub(crate) client: Client,
}

impl Cluster {
    /// That of the usual kubeconfig, or else the one that this Pod runs in. It contacts nobody yet.
    pub async fn infer() -> Result<Self, Error> {
        Self::of(Config::infer().await.map_err(|error| Error::NoCluster(error.to_string()))?)
    }

    /// As kubectl's flags of these names choose it. What is named must exist: no other cluster stands in for it.
    pub async fn choose(kubeconfig: Option<&Path>, context: Option<String>) -> Result<Self, Error> {
        let file = match (kubeconfig, &context) {
            (None, None) => return Self::infer().await,
            (None, Some(_)) => Kubeconfig::read(),
            (Some(path), _) => Kubeconfig::read_from(path),
        };
        let file = file.map_err(|error| Error::Kubeconfig(error.to_string()))?;
        let known = || file.contexts.iter().map(|context| context.name.as_str());
        if let Some(name) = context.as_ref().filter(|name| !known().any(|known| known == name.as_str())) {
            let hint = nearest(name, known()).map(|it| format!("; did you mean {it}?")).unwrap_or_default();
            return Err(Error::Kubeconfig(format!("it has no context {name:?}{hint}")));
        }
        let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions { context, ..Default::default() }).await;
        Self::of(config.map_err(|error| Error::Kubeconfig(error.to_string()))?)
    }

    pub(crate) fn of(config: Config) -> Result<Self, Error> {
        install_crypto_provider();
        Ok(Self { client: config.try_into().map_err(|error| Error::Kubeconfig(root_cause(&error)))? })
    }

    /// That of the kubeconfig's context, where kubectl puts a manifest that names none.
    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    pub(crate) fn all<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    pub(crate) fn namespaced<K>(&self, namespace: &str) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        Api::namespaced(self.client.clone(), namespace)
    }
}
