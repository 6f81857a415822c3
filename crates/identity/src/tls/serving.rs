use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use rustls::ServerConfig;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use tokio::sync::watch;

use crate::ca::Ca;
use crate::{Authority, x509};

const LIFETIME: Duration = Duration::from_hours(24);
/// Signing is local and cheap, and renewing often leaves most of the lifetime in reserve.
const RENEWAL_INTERVAL: Duration = Duration::from_hours(1);

/// rbacd's own certificate. Its key never leaves this process.
#[derive(Clone)]
pub struct ServingCertificate {
    pub(super) authority: Authority,
    configs: watch::Receiver<Configs>,
}

struct Configs {
    server_only: Arc<ServerConfig>,
    asking_for_certificates: Arc<ServerConfig>,
    expiry: SystemTime,
}

impl ServingCertificate {
    pub(crate) fn start(authority: Authority, names: Vec<String>) -> Result<Self> {
        let (mut ca, metrics) = (authority.ca.clone(), authority.metrics.clone());
        let first = Configs::issue(&ca.borrow_and_update(), &names)?;
        metrics.expires("server", first.expiry);
        let (sender, configs) = watch::channel(first);
        authority.spawn(async move {
            while !sender.is_closed() {
                tokio::select! {
                    Ok(()) = ca.changed() => {}
                    () = tokio::time::sleep(RENEWAL_INTERVAL) => {}
                }
                match Configs::issue(&ca.borrow_and_update(), &names) {
                    Ok(renewed) => {
                        metrics.expires("server", renewed.expiry);
                        sender.send_replace(renewed);
                    }
                    Err(error) => tracing::error!("cannot renew the serving certificate: {error:#}"),
                }
            }
        });
        Ok(Self { authority, configs })
    }

    /// The configuration for the next handshake.
    pub(super) fn config(&self, asks_for_certificates: bool) -> Arc<ServerConfig> {
        let configs = self.configs.borrow();
        if asks_for_certificates { &configs.asking_for_certificates } else { &configs.server_only }.clone()
    }
}

impl Configs {
    fn issue(ca: &Ca, names: &[String]) -> Result<Self> {
        let key = x509::new_key()?;
        let chain = ca.sign_server(names, &key, LIFETIME)?;
        let config = |verifier| -> Result<_> {
            let mut config = ServerConfig::builder_with_provider(x509::crypto())
                .with_safe_default_protocol_versions()?
                .with_client_cert_verifier(verifier)
                .with_single_cert(
                    chain.clone(),
                    rustls::pki_types::PrivatePkcs8KeyDer::from(key.serialize_der()).into(),
                )?;
            config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
            // A resumed session would carry a client's old certificate past its expiry.
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
            Ok(Arc::new(config))
        };
        Ok(Self {
            server_only: config(WebPkiClientVerifier::no_client_auth())?,
            asking_for_certificates: config(ca.bundle.client_verifier())?,
            expiry: x509::expiry(&chain)?,
        })
    }
}
