use std::sync::Arc;

use anyhow::{Context, Result};
use rustls::RootCertStore;
use rustls::pki_types::UnixTime;
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;

use crate::x509::{self, Certificate};

/// The roots that a mesh trusts.
#[derive(Clone)]
pub struct TrustBundle {
    roots: Vec<Certificate>,
    verifier: Arc<dyn ClientCertVerifier>,
}

impl TrustBundle {
    pub fn read(pem: &[u8]) -> Result<Self> {
        Self::new(x509::read_certificates(pem)?)
    }

    fn new(roots: Vec<Certificate>) -> Result<Self> {
        let mut store = RootCertStore::empty();
        for root in &roots {
            store.add(root.clone()).context("a certificate cannot serve as a root")?;
        }
        let builder = WebPkiClientVerifier::builder_with_provider(Arc::new(store), x509::crypto());
        Ok(Self { roots, verifier: builder.allow_unauthenticated().build()? })
    }

    /// Written anew from the certificates, so that a key that was pasted among them is never published.
    pub fn to_pem(&self) -> String {
        x509::to_pem(&self.roots)
    }

    /// Checks a workload's chain, leaf first, as of now.
    pub fn verify(&self, chain: &[Certificate]) -> Result<(), rustls::Error> {
        let (leaf, intermediates) = chain.split_first().ok_or(rustls::Error::NoCertificatesPresented)?;
        self.verifier.verify_client_cert(leaf, intermediates, UnixTime::now()).map(drop)
    }

    /// The root that a chain leads to. A root that was reissued for the same key counts with its latest expiry.
    pub fn root_of(&self, chain: &[Certificate]) -> Option<&Certificate> {
        let vouches = |root: &&Certificate| Self::new(vec![(*root).clone()]).is_ok_and(|one| one.verify(chain).is_ok());
        self.roots.iter().filter(vouches).max_by_key(|root| x509::expiry(std::slice::from_ref(root)).ok())
    }

    pub fn contains(&self, certificate: &Certificate) -> bool {
        self.roots.contains(certificate)
    }

    /// Lets a client show no certificate, but not a bad one.
    pub fn client_verifier(&self) -> Arc<dyn ClientCertVerifier> {
        self.verifier.clone()
    }
}

impl PartialEq for TrustBundle {
    fn eq(&self, other: &Self) -> bool {
        self.roots == other.roots
    }
}
