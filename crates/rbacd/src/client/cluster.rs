//! Finds a cluster's rbacd with nothing but a kubeconfig.

use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use k8s_openapi::api::{
    admissionregistration::v1::ValidatingWebhookConfiguration,
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::{ConfigMap, ServiceAccount},
};
use kube::{Api, api::PostParams, client::ConfigExt};
use rbacd_server::{STATUS_AUDIENCE, replica_urls};
use reqwest::{Certificate, Method, header::AUTHORIZATION};
use tokio::time::timeout;
use tower::{BoxError, Layer, ServiceExt, service_fn};

use super::endpoint::Endpoint;

const DEFAULT_NAMESPACE: &str = "istio-system";
/// The chart's account that may read every namespace's status.
const READER: &str = "rbacd-status";
const PROBE_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Cluster {
    client: kube::Client,
    namespace: String,
}

impl Cluster {
    pub async fn open(namespace: Option<String>) -> Result<Self> {
        let client = rbacd_sources::kube_client().await.map_err(Error::msg)?;
        let namespace = match namespace {
            Some(given) => given,
            None => installed_namespace(&client).await.unwrap_or_else(|| DEFAULT_NAMESPACE.to_owned()),
        };
        Ok(Self { client, namespace })
    }

    /// The first way to a replica that is ready.
    pub async fn find(&self) -> Result<Endpoint> {
        let (namespace, mut faults) = (&self.namespace, Vec::new());
        let urls = in_time(replica_urls(self.client.clone(), namespace)).await.unwrap_or_else(|error| {
            faults.push(format!("its Leases: {}", error.root_cause()));
            Vec::new()
        });
        // From outside the cluster only the API server leads to a Pod, and it is not always allowed to.
        let through_api = (!urls.iter().any(|url| url.starts_with("http://"))).then_some(None);
        for url in through_api.into_iter().chain(urls.iter().map(Some)) {
            match in_time(self.try_way(url)).await {
                Ok(endpoint) if url.is_some_and(|url| url.starts_with("http://")) => return Ok(endpoint),
                Ok(endpoint) => return endpoint.with_token(&self.token().await?),
                Err(error) => faults.push(format!("{}: {}", url.map_or("its Service", |url| url), error.root_cause())),
            }
        }
        bail!(
            "cannot reach rbacd in namespace {namespace} (name another with --rbacd-namespace): {}",
            faults.join("; ")
        )
    }

    async fn try_way(&self, url: Option<&String>) -> Result<Endpoint> {
        let endpoint = match url {
            None => Endpoint::through_api(self.client.clone(), &self.namespace)?,
            Some(url) if url.starts_with("http://") => Endpoint::direct(url.parse()?, Some(Vec::new()))?,
            Some(url) => Endpoint::direct(url.parse()?, Some(self.roots().await?))?,
        };
        endpoint.send(endpoint.request(Method::GET, "/ready")?).await?;
        Ok(endpoint)
    }

    async fn roots(&self) -> Result<Vec<Certificate>> {
        let map = Api::<ConfigMap>::namespaced(self.client.clone(), &self.namespace).get("rbacd-root-cert").await?;
        let pem = map.data.unwrap_or_default().remove("root-cert.pem").unwrap_or_default();
        Ok(Certificate::from_pem_bundle(pem.as_bytes())?)
    }

    /// Whoever may have a token made that is good for status alone does not hand rbacd their own.
    async fn token(&self) -> Result<String> {
        let accounts = Api::<ServiceAccount>::namespaced(self.client.clone(), &self.namespace);
        let audiences = vec![STATUS_AUDIENCE.to_owned()];
        let spec = TokenRequestSpec { audiences, expiration_seconds: Some(600), bound_object_ref: None };
        let request = TokenRequest { spec, ..Default::default() };
        let refusal = match in_time(accounts.create_token_request(READER, &PostParams::default(), &request)).await {
            Ok(issued) => return issued.status.map(|status| status.token).context("no token was issued"),
            Err(refusal) => refusal,
        };
        own_token().await?.with_context(|| {
            format!(
                "rbacd needs a token, and the kubeconfig holds none. Use one that does, or get permission to create \
                 tokens for ServiceAccount {}/{READER} ({})",
                self.namespace,
                refusal.root_cause()
            )
        })
    }
}

/// From an object that no tenant can write. Whoever could name the namespace would be sent the token.
async fn installed_namespace(client: &kube::Client) -> Option<String> {
    let configuration = in_time(Api::<ValidatingWebhookConfiguration>::all(client.clone()).get("rbacd")).await.ok()?;
    configuration.webhooks?.into_iter().find_map(|hook| Some(hook.client_config.service?.namespace))
}

/// The token that a request to the API would carry, be it from a file or a login plugin.
async fn own_token() -> Result<Option<String>> {
    let Some(layer) = kube::Config::infer().await?.auth_layer()? else { return Ok(None) };
    let echo = service_fn(async |request: http::Request<String>| Ok::<_, BoxError>(http::Response::new(request)));
    let answer = layer.layer(echo).oneshot(http::Request::default()).await.map_err(|error| anyhow!(error))?;
    let headers = answer.body().headers();
    Ok(headers.get(AUTHORIZATION).and_then(|value| Some(value.to_str().ok()?.strip_prefix("Bearer ")?.to_owned())))
}

async fn in_time<T, E: Into<Error>>(request: impl Future<Output = Result<T, E>>) -> Result<T> {
    let answer = timeout(PROBE_TIMEOUT, request).await;
    answer.map_err(|_| anyhow!("no answer in {} s", PROBE_TIMEOUT.as_secs()))?.map_err(Into::into)
}
