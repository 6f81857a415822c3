//! Keeps the cert dir current.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use rcgen::KeyPair;
use tokio::time::sleep;

use crate::bundle::TrustBundle;
use crate::cert_dir;
use crate::enrolment::{Enrolment, read_authorization};
use crate::x509::{self, Certificate};

/// Jitter makes each pause up to twice as long.
const FIRST_RETRY: Duration = Duration::from_millis(125);
pub(crate) const LONGEST_RETRY: Duration = Duration::from_secs(5);
/// What Envoy trusts in rbacd. The lists for its peers come from rbacd, which is sooner than a mounted file changes.
const XDS_ROOTS: &str = "xds-roots.pem";

pub struct Credentials {
    enrolment: Enrolment,
    folder: PathBuf,
    bundle: TrustBundle,
    issued: Issued,
    retries: ExponentialBackoff,
    /// What is wrong with the roots, once that has been logged.
    last_fault: Option<String>,
}

struct Issued {
    key: KeyPair,
    chain: Vec<Certificate>,
    renew_at: SystemTime,
}

impl Credentials {
    /// Tries until rbacd signs. Only a fault that waiting would not cure is an error.
    pub async fn obtain(enrolment: Enrolment, folder: PathBuf) -> Result<Self> {
        let mut bundle = enrolment.read_bundle()?;
        read_authorization(&enrolment.token_file)?;
        let mut retries = backoff();
        loop {
            match Issued::request(&enrolment, &bundle).await {
                Ok(issued) => {
                    issued.install(&folder, &bundle)?;
                    return Ok(Self { enrolment, folder, bundle, issued, retries: backoff(), last_fault: None });
                }
                Err(error) => tracing::warn!("{error:#}; trying again"),
            }
            sleep(retries.next().unwrap_or(LONGEST_RETRY)).await;
            bundle = enrolment.read_bundle().unwrap_or(bundle);
        }
    }

    /// Has the next `refresh` ask for a new certificate.
    pub fn renew_early(&mut self) {
        self.issued.renew_at = SystemTime::now();
    }

    /// Takes up changed roots, and renews the certificate if that is due.
    pub async fn refresh(&mut self) {
        let fault = self.follow_roots().err().map(|error| format!("{error:#}"));
        if let Some(fault) = fault.as_ref().filter(|fault| self.last_fault.as_ref() != Some(*fault)) {
            tracing::warn!("{fault}; the previous roots stay in use");
        }
        self.last_fault = fault;
        if SystemTime::now() >= self.issued.renew_at
            && let Err(error) = self.renew().await
        {
            let expiry = x509::expiry(&self.issued.chain).ok();
            match expiry.and_then(|expiry| expiry.duration_since(SystemTime::now()).ok()) {
                Some(left) => tracing::warn!("{error:#}; the current one expires in {}s", left.as_secs()),
                None => tracing::error!("{error:#}; the current one has expired"),
            }
            self.issued.renew_at = SystemTime::now() + self.retries.next().unwrap_or(LONGEST_RETRY);
        }
    }

    fn follow_roots(&mut self) -> Result<()> {
        let bundle = self.enrolment.read_bundle()?;
        if bundle == self.bundle {
            return Ok(());
        }
        self.issued.install(&self.folder, &bundle)?;
        let what = if bundle.roots() == self.bundle.roots() { "revocation lists" } else { "trusted roots" };
        tracing::info!("the {what} changed");
        if bundle.verify(&self.issued.chain).is_err() {
            self.renew_early();
        }
        self.bundle = bundle;
        Ok(())
    }

    async fn renew(&mut self) -> Result<()> {
        let issued = Issued::request(&self.enrolment, &self.bundle).await?;
        issued.install(&self.folder, &self.bundle)?;
        self.issued = issued;
        self.retries = backoff();
        Ok(())
    }
}

impl Issued {
    async fn request(enrolment: &Enrolment, bundle: &TrustBundle) -> Result<Self> {
        let key = x509::new_key()?;
        let chain = enrolment.request(&key, bundle).await?;
        let now = SystemTime::now();
        let life = x509::expiry(&chain)?.duration_since(now).unwrap_or_default();
        tracing::info!("got a certificate for {}, valid for {}s", x509::spiffe_id(&chain[0])?, life.as_secs());
        // Half the life is left to outlast an outage of rbacd. The spread keeps a rollout's Pods from renewing together.
        Ok(Self { key, chain, renew_at: now + life.mul_f64(rand::random_range(0.4..0.5)) })
    }

    fn install(&self, folder: &Path, bundle: &TrustBundle) -> Result<()> {
        let trust = [(cert_dir::ROOTS, bundle.to_pem()), (XDS_ROOTS, bundle.to_pem_with_lists())];
        cert_dir::install(folder, &self.chain, &self.key, &trust)
    }
}

pub(crate) fn backoff() -> ExponentialBackoff {
    let builder = ExponentialBuilder::new().with_min_delay(FIRST_RETRY).with_max_delay(LONGEST_RETRY);
    builder.without_max_times().with_jitter().with_jitter_seed(rand::random()).build()
}
