//! Finds a cluster's rbacd with nothing but a kubeconfig, whose credential goes to the API server alone.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use rbacd_kube::Installation;
use reqwest::Method;
use tokio::time::{Instant, sleep, timeout};

use super::endpoint::Endpoint;
use crate::routes::{AGGREGATED_PREFIX, READY, REGISTRATION};

const PROBE_TIMEOUT: Duration = Duration::from_secs(4);
/// For the API server to find a new aggregated API available.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(15);
const REGISTRATION_POLL: Duration = Duration::from_millis(200);

/// The first way to a replica that is ready.
pub async fn find(rbacd: &Installation) -> Result<Endpoint> {
    let (namespace, mut faults) = (&rbacd.namespace, Vec::new());
    let urls = rbacd.replica_urls().await.unwrap_or_else(|error| {
        faults.push(format!("its Leases: {error}"));
        Vec::new()
    });
    // From outside the cluster only the API server leads to a Pod, and it is not always allowed to.
    let through_api = (!urls.iter().any(|url| url.starts_with("http://"))).then_some(None);
    for url in through_api.into_iter().chain(urls.iter().map(Some)) {
        match in_time(try_way(rbacd, url)).await {
            Ok(endpoint) if url.is_some_and(|url| url.starts_with("http://")) => return Ok(endpoint),
            Ok(endpoint) => return sign_in(rbacd, endpoint).await,
            Err(error) => faults.push(format!("{}: {}", url.map_or("its Service", |url| url), error.root_cause())),
        }
    }
    bail!("cannot reach rbacd in namespace {namespace} (name another with --rbacd-namespace): {}", faults.join("; "))
}

async fn try_way(rbacd: &Installation, url: Option<&String>) -> Result<Endpoint> {
    let endpoint = match url {
        None => Endpoint::relayed(rbacd.service_proxy(), &rbacd.namespace)?,
        Some(url) if url.starts_with("http://") => Endpoint::plaintext(url.parse()?)?,
        Some(url) => Endpoint::in_mesh(url.parse()?, &rbacd.trust().await?)?,
    };
    endpoint.send(endpoint.request(Method::GET, READY)?).await?;
    Ok(endpoint)
}

/// The token comes first, because it leaves the cluster without an APIService.
async fn sign_in(rbacd: &Installation, replica: Endpoint) -> Result<Endpoint> {
    let refusal = match rbacd.status_token().await {
        Ok(token) => return replica.with_token(&token),
        Err(refusal) => refusal,
    };
    aggregated_api(rbacd, &replica).await.map_err(|error| {
        anyhow!(
            "Kubernetes cannot tell rbacd who you are: {error:#}. The other way is permission to create tokens for \
             ServiceAccount {}/{} ({refusal})",
            rbacd.namespace,
            Installation::READER
        )
    })
}

/// Here the API server checks rbacd's certificate and says who is asking.
async fn aggregated_api(rbacd: &Installation, replica: &Endpoint) -> Result<Endpoint> {
    replica.send(replica.request(Method::POST, REGISTRATION)?).await?;
    let endpoint = Endpoint::relayed(rbacd.relay(AGGREGATED_PREFIX), &rbacd.namespace)?;
    let deadline = Instant::now() + REGISTRATION_TIMEOUT;
    while let Err(error) = in_time(endpoint.send(endpoint.request(Method::GET, READY)?)).await {
        if Instant::now() > deadline {
            return Err(error);
        }
        sleep(REGISTRATION_POLL).await;
    }
    Ok(endpoint)
}

async fn in_time<T>(request: impl Future<Output = Result<T>>) -> Result<T> {
    let answer = timeout(PROBE_TIMEOUT, request).await;
    answer.map_err(|_| anyhow!("no answer in {} s", PROBE_TIMEOUT.as_secs()))?
}
