use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use rcgen::KeyPair;
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::NoServerSessionStorage;
use rustls::server::danger::ClientCertVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio::sync::watch;

use crate::ca::Ca;
use crate::credentials::{LONGEST_RETRY, backoff};
use crate::{Authority, Certificate, Istiod, Published, x509};

const LIFETIME: Duration = Duration::from_hours(24);
/// Signing is local and cheap, and renewing often leaves most of the lifetime in reserve.
const RENEWAL_INTERVAL: Duration = Duration::from_hours(1);

/// rbacd's own certificate. Its key never leaves this process.
#[derive(Clone)]
pub struct ServingCertificate {
    pub(super) authority: Authority,
    issued: watch::Receiver<Issued>,
}

struct Issued {
    certificate: Arc<SingleCertAndKey>,
    expiry: SystemTime,
}

impl Authority {
    /// A certificate for rbacd under these DNS names and IP addresses, which renews itself.
    pub fn serving_certificate(&self, names: &[String]) -> Result<ServingCertificate> {
        let (mut ca, metrics, names) = (self.ca.subscribe(), self.metrics.clone(), names.to_vec());
        let first = Issued::by(&ca.borrow_and_update(), &names)?;
        metrics.expires("server", first.expiry);
        let (sender, issued) = watch::channel(first);
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(async move {
            while !sender.is_closed() {
                tokio::select! {
                    Ok(()) = ca.changed() => {}
                    () = tokio::time::sleep(RENEWAL_INTERVAL) => {}
                }
                match Issued::by(&ca.borrow_and_update(), &names) {
                    Ok(renewed) => {
                        metrics.expires("server", renewed.expiry);
                        sender.send_replace(renewed);
                    }
                    Err(error) => tracing::error!("cannot renew the serving certificate: {error:#}"),
                }
            }
        }));
        Ok(ServingCertificate { authority: self.clone(), issued })
    }

    /// A workload certificate that istiod signs, under the roots that it publishes. It waits for the first.
    pub async fn certificate_from(&self, istiod: Istiod, mut istios: watch::Receiver<Published>) -> ServingCertificate {
        let metrics = self.metrics.clone();
        metrics.expires("reports", UNIX_EPOCH);
        let first = Issued::by_istiod(&istiod, &mut istios).await;
        metrics.expires("reports", first.expiry);
        let (sender, issued) = watch::channel(first);
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(async move {
            while !sender.is_closed() {
                let left = sender.borrow().expiry.duration_since(SystemTime::now()).unwrap_or_default();
                tokio::select! {
                    Ok(()) = istios.changed() => {}
                    () = tokio::time::sleep((left / 2).max(LONGEST_RETRY)) => {}
                }
                let renewed = Issued::by_istiod(&istiod, &mut istios).await;
                metrics.expires("reports", renewed.expiry);
                sender.send_replace(renewed);
            }
        }));
        ServingCertificate { authority: self.clone(), issued }
    }
}

impl ServingCertificate {
    /// The configuration for the next handshake.
    pub(super) fn config(&self, clients: Arc<dyn ClientCertVerifier>) -> Result<Arc<ServerConfig>, rustls::Error> {
        let mut config = ServerConfig::builder_with_provider(x509::crypto())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(clients)
            .with_cert_resolver(self.issued.borrow().certificate.clone());
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        // A resumed session would carry a client's old certificate past its expiry.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config))
    }
}

impl Issued {
    fn by(ca: &Ca, names: &[String]) -> Result<Self> {
        let key = x509::new_key()?;
        Self::new(ca.sign_server(names, &key, LIFETIME)?, &key)
    }

    /// Asks until it gets one.
    async fn by_istiod(istiod: &Istiod, istios: &mut watch::Receiver<Published>) -> Self {
        let mut retries = backoff();
        loop {
            let bundle = istios.borrow_and_update().bundle.clone();
            let request = async {
                let key = x509::new_key()?;
                Self::new(istiod.request(&key, &bundle).await?, &key)
            };
            match request.await {
                Ok(issued) => return issued,
                Err(error) => tracing::warn!("{error:#}; trying again, since Istio's sidecars need it to report"),
            }
            tokio::time::sleep(retries.next().unwrap_or(LONGEST_RETRY)).await;
        }
    }

    fn new(chain: Vec<Certificate>, key: &KeyPair) -> Result<Self> {
        let (expiry, key) = (x509::expiry(&chain)?, PrivatePkcs8KeyDer::from(key.serialize_der()));
        let certificate = CertifiedKey::from_der(chain, key.into(), &x509::crypto())?;
        Ok(Self { certificate: Arc::new(certificate.into()), expiry })
    }
}
