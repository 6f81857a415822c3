//! Finds a cluster's rbacd with nothing but a kubeconfig, whose credential goes to the API server alone.

use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use k8s_openapi::api::{
    admissionregistration::v1::ValidatingWebhookConfiguration,
    authentication::v1::{TokenRequest, TokenRequestSpec},
    core::v1::{ConfigMap, ServiceAccount},
};
use kube::{Api, api::PostParams};
use rbacd_identity::{Published, TrustBundle};
use rbacd_kube::{STATUS_AUDIENCE, replica_urls};
use rbacd_server::REGISTRATION_ROUTE;
use reqwest::Method;
use tokio::time::{Instant, sleep, timeout};

use super::endpoint::Endpoint;

const DEFAULT_NAMESPACE: &str = "istio-system";
/// The chart's account that may read every namespace's status.
const READER: &str = "rbacd-status";
const PROBE_TIMEOUT: Duration = Duration::from_secs(4);
/// For the API server to find a new aggregated API available.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(15);
const REGISTRATION_POLL: Duration = Duration::from_millis(200);

pub struct Cluster {
    client: kube::Client,
    namespace: String,
}

impl Cluster {
    pub async fn open(namespace: Option<String>) -> Result<Self> {
        let client = rbacd_kube::Cluster::infer().await?.client;
        let namespace = match namespace {
            Some(given) => given,
            None => installed_namespace(&client).await.unwrap_or_else(|| DEFAULT_NAMESPACE.to_owned()),
        };
        Ok(Self { client, namespace })
    }

    /// The first way to a replica that is ready.
    pub async fn find(&self) -> Result<Endpoint> {
        let (namespace, mut faults) = (&self.namespace, Vec::new());
        let urls = in_time(replica_urls(&rbacd_kube::Cluster { client: self.client.clone() }, namespace))
            .await
            .unwrap_or_else(|error| {
                faults.push(format!("its Leases: {}", error.root_cause()));
                Vec::new()
            });
        // From outside the cluster only the API server leads to a Pod, and it is not always allowed to.
        let through_api = (!urls.iter().any(|url| url.starts_with("http://"))).then_some(None);
        for url in through_api.into_iter().chain(urls.iter().map(Some)) {
            match in_time(self.try_way(url)).await {
                Ok(endpoint) if url.is_some_and(|url| url.starts_with("http://")) => return Ok(endpoint),
                Ok(endpoint) => return self.sign_in(endpoint).await,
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
            None => Endpoint::through_service_proxy(self.client.clone(), &self.namespace)?,
            Some(url) if url.starts_with("http://") => Endpoint::plaintext(url.parse()?)?,
            Some(url) => Endpoint::in_mesh(url.parse()?, &self.trust().await?)?,
        };
        endpoint.send(endpoint.request(Method::GET, "/ready")?).await?;
        Ok(endpoint)
    }

    async fn trust(&self) -> Result<TrustBundle> {
        let map = Api::<ConfigMap>::namespaced(self.client.clone(), &self.namespace).get(Published::CONFIG_MAP).await?;
        Ok(Published::read(&map)?.bundle)
    }

    /// The token comes first, because it leaves the cluster without an APIService.
    async fn sign_in(&self, replica: Endpoint) -> Result<Endpoint> {
        let refusal = match self.status_token().await {
            Ok(token) => return replica.with_token(&token),
            Err(refusal) => refusal,
        };
        self.aggregated_api(&replica).await.map_err(|error| {
            anyhow!(
                "Kubernetes cannot tell rbacd who you are: {error:#}. The other way is permission to create tokens for \
                 ServiceAccount {}/{READER} ({})",
                self.namespace,
                refusal.root_cause()
            )
        })
    }

    /// Neither the API server nor the CA accepts it.
    async fn status_token(&self) -> Result<String> {
        let accounts = Api::<ServiceAccount>::namespaced(self.client.clone(), &self.namespace);
        let audiences = vec![STATUS_AUDIENCE.to_owned()];
        let spec = TokenRequestSpec { audiences, expiration_seconds: Some(600), bound_object_ref: None };
        let request = TokenRequest { spec, ..Default::default() };
        let issued = in_time(accounts.create_token_request(READER, &PostParams::default(), &request)).await?;
        issued.status.map(|status| status.token).context("no token was issued")
    }

    async fn aggregated_api(&self, replica: &Endpoint) -> Result<Endpoint> {
        replica.send(replica.request(Method::POST, REGISTRATION_ROUTE)?).await?;
        let endpoint = Endpoint::through_aggregated_api(self.client.clone(), &self.namespace)?;
        let deadline = Instant::now() + REGISTRATION_TIMEOUT;
        while let Err(error) = in_time(endpoint.send(endpoint.request(Method::GET, "/ready")?)).await {
            if Instant::now() > deadline {
                return Err(error);
            }
            sleep(REGISTRATION_POLL).await;
        }
        Ok(endpoint)
    }
}

/// From an object that no tenant can write. Whoever could name the namespace could answer in rbacd's place.
async fn installed_namespace(client: &kube::Client) -> Option<String> {
    let configuration = in_time(Api::<ValidatingWebhookConfiguration>::all(client.clone()).get("rbacd")).await.ok()?;
    configuration.webhooks?.into_iter().find_map(|hook| Some(hook.client_config.service?.namespace))
}

async fn in_time<T, E: Into<Error>>(request: impl Future<Output = Result<T, E>>) -> Result<T> {
    let answer = timeout(PROBE_TIMEOUT, request).await;
    answer.map_err(|_| anyhow!("no answer in {} s", PROBE_TIMEOUT.as_secs()))?.map_err(Into::into)
}
