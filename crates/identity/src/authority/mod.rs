//! The CA of a cluster.

mod metrics;
mod quota;
mod service;

use std::net::{Ipv6Addr, SocketAddr};
use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::metadata::MetadataMap;

pub use self::metrics::CaMetrics;
use crate::ca::Ca;
use crate::{Refusal, SpiffeId, TokenTurns, TrustBundle, TrustDomains};

/// Says whose token a workload has shown.
#[async_trait::async_trait]
pub trait TokenVerifier: Send + Sync {
    async fn identify(&self, token: &str, trust_domain: &str) -> Result<TokenHolder, Refusal>;
}

/// Says which other identities the holder of a token may have certificates for.
pub trait Delegation: Send + Sync {
    fn check(&self, holder: &TokenHolder, wanted: &SpiffeId) -> Result<(), Refusal>;
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct TokenHolder {
    pub id: SpiffeId,
    /// If the token is bound to a Pod.
    pub pod_uid: Option<String>,
}

/// What the mesh is told to trust.
#[derive(Clone, PartialEq)]
pub struct Published {
    pub bundle: TrustBundle,
    /// The name of the Secret that it is from. By this a replica that starts knows that `cacerts` has gone missing.
    pub secret: Option<String>,
}

/// A handle on the CA in force.
#[derive(Clone)]
pub struct Authority {
    tokens: Arc<dyn TokenVerifier>,
    reviews: Arc<TokenTurns>,
    pub(crate) trust_domains: watch::Receiver<TrustDomains>,
    pub(crate) ca: watch::Sender<Arc<Ca>>,
    bundle: watch::Sender<String>,
    published: watch::Sender<Published>,
    pub(crate) metrics: CaMetrics,
    pub(crate) stop: CancellationToken,
}

impl Authority {
    /// Its certificates renew themselves until `stop` is cancelled.
    pub fn new(
        (ca, published): (Ca, Published),
        tokens: Arc<dyn TokenVerifier>,
        trust_domains: watch::Receiver<TrustDomains>,
        metrics: CaMetrics,
        stop: CancellationToken,
    ) -> Self {
        metrics.using(&ca);
        let (bundle, published) = (watch::Sender::new(ca.bundle.to_pem()), watch::Sender::new(published));
        let (reviews, ca) = (Arc::default(), watch::Sender::new(Arc::new(ca)));
        Self { tokens, reviews, trust_domains, ca, bundle, published, metrics, stop }
    }

    /// Whose bearer token a request has.
    pub async fn identify(&self, headers: &MetadataMap, caller: Option<SocketAddr>) -> Result<TokenHolder, Refusal> {
        let header = headers.get("authorization").and_then(|value| value.to_str().ok());
        let token = header.and_then(|value| value.strip_prefix("Bearer ")).unwrap_or_default();
        let (tokens, shown) = (self.tokens.clone(), token.to_owned());
        let trust_domain = self.trust_domains.borrow().own.clone();
        let review = async move { tokens.identify(&shown, &trust_domain).await };
        let source = caller.map_or(Ipv6Addr::UNSPECIFIED.into(), |caller| caller.ip());
        self.reviews.review(token, source, review).await
    }

    pub fn rotate(&self, (next, published): (Ca, Published)) {
        self.metrics.using(&next);
        let pem = next.bundle.to_pem();
        self.ca.send_replace(Arc::new(next));
        self.bundle.send_if_modified(|current| std::mem::replace(current, pem) != *current);
        self.published.send_if_modified(|current| std::mem::replace(current, published) != *current);
    }

    /// The trusted roots with their revocation lists.
    pub fn published(&self) -> watch::Receiver<Published> {
        self.published.subscribe()
    }

    /// The trusted roots as PEM.
    pub fn trust_bundle(&self) -> watch::Receiver<String> {
        self.bundle.subscribe()
    }

    /// Logs and counts a refusal, and hands it back.
    pub fn refuse(&self, caller: Option<SocketAddr>, refusal: Refusal) -> Refusal {
        self.metrics.refused(refusal.reason);
        let caller = caller.map(tracing::field::display);
        // As a field, the text is escaped: it may hold a name that the caller chose.
        tracing::warn!(caller, reason = refusal.reason.label(), detail = refusal.to_string(), "refused a caller");
        refusal
    }
}
