//! The CA of a cluster.

mod metrics;
mod published;
mod publisher;
mod quota;
mod secrets;
mod service;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::Client;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

pub use self::metrics::CaMetrics;
pub use self::published::Published;
use self::secrets::{Missing, Secrets};
use crate::ca::Ca;
use crate::{Refusal, ServingCertificate, SpiffeId, TrustDomains};

/// A handle on the CA, which follows its Secret until `stop` is cancelled.
#[derive(Clone)]
pub struct Authority {
    client: Client,
    namespace: Arc<str>,
    pub(crate) trust_domains: watch::Receiver<TrustDomains>,
    pub(crate) ca: watch::Receiver<Arc<Ca>>,
    bundle: watch::Receiver<String>,
    published: watch::Receiver<Published>,
    pub(crate) metrics: CaMetrics,
    stop: CancellationToken,
}

impl Authority {
    /// Loads the CA from `namespace`, making a root if there is none and none is published. It waits while Kubernetes
    /// cannot be asked or the Secret of a published root is missing, and fails if the Secret is there but unusable.
    pub async fn start(
        client: Client,
        namespace: &str,
        trust_domains: watch::Receiver<TrustDomains>,
        metrics: CaMetrics,
        stop: CancellationToken,
    ) -> Result<Self> {
        let trust_domain = trust_domains.borrow().own.clone();
        SpiffeId::new(&trust_domain, namespace, "default")?;
        let mut secrets = Secrets::watch(client.clone(), namespace, &trust_domain);
        let (first, published) = loop {
            match stop.run_until_cancelled(secrets.next()).await.context("stopped before the CA was loaded")? {
                Err(error) if error.is::<Missing>() => tracing::error!("{error}. This replica waits"),
                loaded => break loaded?,
            }
        };
        metrics.using(&first);
        let senders = Senders {
            bundle: watch::Sender::new(first.bundle.to_pem()),
            published: watch::Sender::new(published),
            ca: watch::Sender::new(Arc::new(first)),
        };
        let (ca, bundle, published) =
            (senders.ca.subscribe(), senders.bundle.subscribe(), senders.published.subscribe());
        tokio::spawn(stop.clone().run_until_cancelled_owned(follow(secrets, senders, metrics.clone())));
        Ok(Self { client, namespace: namespace.into(), trust_domains, ca, bundle, published, metrics, stop })
    }

    /// The trusted roots with their revocation lists.
    pub fn published(&self) -> watch::Receiver<Published> {
        self.published.clone()
    }

    /// The trusted roots as PEM.
    pub fn trust_bundle(&self) -> watch::Receiver<String> {
        self.bundle.clone()
    }

    /// Starts keeping the trust bundle in a ConfigMap in each namespace that needs it.
    pub fn publish_trust_bundle(&self) {
        let publishing = publisher::run(self.client.clone(), self.namespace.to_string(), self.published());
        self.spawn(publishing);
    }

    /// A certificate for rbacd under these DNS names and IP addresses, which renews itself.
    pub fn serving_certificate(&self, names: &[String]) -> Result<ServingCertificate> {
        ServingCertificate::start(self.clone(), names.to_vec())
    }

    /// The gRPC service that signs workloads' keys. It must be served over TLS.
    pub fn certificate_service(&self, ttl: Duration) -> Routes {
        service::routes(self.clone(), ttl)
    }

    /// Logs and counts a refusal, and hands it back.
    pub fn refuse(&self, caller: Option<SocketAddr>, refusal: Refusal) -> Refusal {
        self.metrics.refused(refusal.reason);
        let caller = caller.map(tracing::field::display);
        // As a field, the text is escaped: it may hold a name that the caller chose.
        tracing::warn!(caller, reason = refusal.reason.label(), detail = refusal.to_string(), "refused a caller");
        refusal
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(task));
    }
}

struct Senders {
    ca: watch::Sender<Arc<Ca>>,
    bundle: watch::Sender<String>,
    published: watch::Sender<Published>,
}

async fn follow(mut secrets: Secrets, senders: Senders, metrics: CaMetrics) {
    loop {
        match secrets.next().await {
            Ok((next, published)) => {
                metrics.using(&next);
                let pem = next.bundle.to_pem();
                senders.ca.send_replace(Arc::new(next));
                senders.bundle.send_if_modified(|current| std::mem::replace(current, pem) != *current);
                senders.published.send_if_modified(|current| std::mem::replace(current, published) != *current);
            }
            Err(error) => {
                metrics.secret_is_unusable();
                tracing::error!("{error:#}; the previous CA and its revocation lists stay in use");
            }
        }
    }
}
