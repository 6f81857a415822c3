//! The CA's Secrets, and the ConfigMaps that tell each namespace what to trust.

mod published;
mod publisher;
mod secrets;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::{Context, Result};
use rbacd_identity::{Authority, CaMetrics, SpiffeId, TrustDomains};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub(crate) use self::published::{CONFIG_MAP, read_published};
pub use self::publisher::publish_trust_bundle;
pub use self::secrets::NAMES as CA_SECRETS;
use self::secrets::{Missing, Secrets};
use crate::Cluster;

/// Loads the CA from `namespace`, making a root if there is none and none is published, and follows its Secret until
/// `stop`. It waits while Kubernetes cannot be asked or the Secret of a published root is missing, and fails if the
/// Secret is there but unusable.
pub async fn start_authority(
    cluster: &Cluster,
    namespace: &str,
    trust_domains: watch::Receiver<TrustDomains>,
    metrics: CaMetrics,
    stop: CancellationToken,
) -> Result<Authority> {
    let trust_domain = trust_domains.borrow().own.clone();
    SpiffeId::new(&trust_domain, namespace, "default")?;
    let mut secrets = Secrets::watch(cluster, namespace, trust_domains.clone());
    let first = loop {
        match stop.run_until_cancelled(secrets.next()).await.context("stopped before the CA was loaded")? {
            Err(error) if error.is::<Missing>() => tracing::error!("{error}. This replica waits"),
            loaded => break loaded?,
        }
    };
    let authority = Authority::new(first, Arc::new(cluster.clone()), trust_domains, metrics.clone(), stop.clone());
    tokio::spawn(stop.run_until_cancelled_owned(follow(secrets, authority.clone(), metrics)));
    Ok(authority)
}

async fn follow(mut secrets: Secrets, authority: Authority, metrics: CaMetrics) {
    loop {
        match secrets.next().await {
            Ok(next) => authority.rotate(next),
            Err(error) => {
                metrics.secret_is_unusable();
                tracing::error!("{error:#}; the previous CA and its revocation lists stay in use");
            }
        }
    }
}
