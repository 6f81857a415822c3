//! The CA's Secrets, and the ConfigMaps that tell each namespace what to trust.

mod istio;
mod published;
mod publisher;
mod secrets;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::{Context, Result};
use rbacd_identity::{Authority, Ca, CaMetrics, Published, SpiffeId, TrustDomains};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::istio::IstioSecrets;
pub use self::istio::{NAMES as ISTIO_CA_SECRETS, follow_istio_trust};
pub(crate) use self::published::{CONFIG_MAP, read_published};
pub use self::publisher::{Readers, publish_trust_bundle};
pub use self::secrets::NAMES as CA_SECRETS;
use self::secrets::{Missing, Secrets};
use crate::Cluster;

/// Which CA rbacd signs with.
pub enum Signer {
    /// That of its own namespace. A root is made if there is none and none is published.
    Own,
    /// One of its own that no mesh trusts.
    Private,
    /// That of the istiod in this namespace, whose sidecars trust these roots.
    Istio(String, watch::Receiver<Published>),
}

enum Source {
    Own(Box<Secrets>),
    Istio(Box<IstioSecrets>),
}

impl Source {
    async fn next(&mut self) -> Result<(Ca, Published)> {
        match self {
            Self::Own(secrets) => secrets.next().await,
            Self::Istio(secrets) => secrets.next().await,
        }
    }
}

/// Loads the CA, and follows its Secret until `stop`. It waits while Kubernetes cannot be asked, the Secret of a
/// published root is missing or istiod has none to share, and fails if one of `namespace` is there but unusable.
pub async fn start_authority(
    cluster: &Cluster,
    namespace: &str,
    signer: Signer,
    trust_domains: watch::Receiver<TrustDomains>,
    metrics: CaMetrics,
    stop: CancellationToken,
) -> Result<Authority> {
    let trust_domain = trust_domains.borrow().own.clone();
    SpiffeId::new(&trust_domain, namespace, "default")?;
    let domains = trust_domains.clone();
    let mut source = match signer {
        Signer::Own => Source::Own(Secrets::watch(cluster, namespace, domains).into()),
        Signer::Private => Source::Own(Secrets::watch(cluster, namespace, domains).private().into()),
        Signer::Istio(home, trusted) => Source::Istio(IstioSecrets::watch(cluster, &home, trusted, domains).into()),
    };
    let is_istios = matches!(source, Source::Istio(_));
    let first = loop {
        match stop.run_until_cancelled(source.next()).await.context("stopped before the CA was loaded")? {
            Err(error) if is_istios || error.is::<Missing>() => tracing::error!("{error}. This replica waits"),
            loaded => break loaded?,
        }
    };
    let authority = Authority::new(first, Arc::new(cluster.clone()), trust_domains, metrics.clone(), stop.clone());
    tokio::spawn(stop.run_until_cancelled_owned(follow(source, authority.clone(), metrics)));
    Ok(authority)
}

async fn follow(mut source: Source, authority: Authority, metrics: CaMetrics) {
    loop {
        match source.next().await {
            Ok(next) => authority.rotate(next),
            Err(error) => {
                metrics.secret_is_unusable();
                tracing::error!("{error:#}; the previous CA and its revocation lists stay in use");
            }
        }
    }
}
