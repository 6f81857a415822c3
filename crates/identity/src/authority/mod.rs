//! The CA of a cluster.

mod metrics;
mod publisher;
mod quota;
mod secrets;
mod service;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::Client;
use prometheus_client::registry::Registry;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use self::metrics::Metrics;
use self::secrets::Secrets;
use crate::ca::Ca;
use crate::{Refusal, ServingCertificate, SpiffeId};

/// A handle on the CA, which follows its Secret until `stop` is cancelled.
#[derive(Clone)]
pub struct Authority {
    client: Client,
    namespace: Arc<str>,
    pub(crate) trust_domain: Arc<str>,
    pub(crate) ca: watch::Receiver<Arc<Ca>>,
    bundle: watch::Receiver<String>,
    pub(crate) metrics: Metrics,
    stop: CancellationToken,
}

impl Authority {
    /// Loads the CA from `namespace`, making a root if there is none. It waits while Kubernetes cannot be asked, and
    /// fails if the Secret is there but unusable.
    pub async fn start(client: Client, namespace: &str, trust_domain: &str, stop: CancellationToken) -> Result<Self> {
        SpiffeId::new(trust_domain, namespace, "default")?;
        let mut secrets = Secrets::watch(client.clone(), namespace, trust_domain);
        let first = stop.run_until_cancelled(secrets.next()).await.context("stopped before the CA was loaded")??;
        let metrics = Metrics::new();
        metrics.using(&first);
        let (bundle_sender, bundle) = watch::channel(first.bundle.to_pem());
        let (ca_sender, ca) = watch::channel(Arc::new(first));
        let following = follow(secrets, ca_sender, bundle_sender, metrics.clone());
        tokio::spawn(stop.clone().run_until_cancelled_owned(following));
        Ok(Self { client, namespace: namespace.into(), trust_domain: trust_domain.into(), ca, bundle, metrics, stop })
    }

    /// The trusted roots as PEM.
    pub fn trust_bundle(&self) -> watch::Receiver<String> {
        self.bundle.clone()
    }

    /// Starts keeping the trust bundle in a ConfigMap in each namespace that needs it.
    pub fn publish_trust_bundle(&self) {
        let publishing = publisher::run(self.client.clone(), self.namespace.to_string(), self.trust_bundle());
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

    /// The registry is expected to add the prefix `rbacd`.
    pub fn register_metrics(&self, registry: &mut Registry) {
        self.metrics.register(registry);
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(task));
    }
}

async fn follow(mut secrets: Secrets, ca: watch::Sender<Arc<Ca>>, bundle: watch::Sender<String>, metrics: Metrics) {
    loop {
        match secrets.next().await {
            Ok(next) => {
                metrics.using(&next);
                let pem = next.bundle.to_pem();
                ca.send_replace(Arc::new(next));
                bundle.send_if_modified(|current| std::mem::replace(current, pem) != *current);
            }
            Err(error) => {
                metrics.secret_is_unusable();
                tracing::error!("{error:#}; the previous CA stays in use");
            }
        }
    }
}
