use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use rustls::ClientConfig;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::UnixTime;
use rustls::server::danger::ClientCertVerifier;

use crate::paths::Paths;
use crate::revocation::RevocationLists;
use crate::verifiers::{ClientVerifier, ServerVerifier};
use crate::x509::{self, Certificate};

/// The roots that a mesh trusts, and what has been revoked under them.
#[derive(Clone)]
pub struct TrustBundle {
    pub(crate) paths: Arc<Paths>,
    verifier: Arc<dyn ClientCertVerifier>,
    lists: Option<Arc<RevocationLists>>,
}

impl TrustBundle {
    pub fn read(pem: &[u8]) -> Result<Self> {
        Self::new(x509::read_certificates(pem)?)
    }

    fn new(roots: Vec<Certificate>) -> Result<Self> {
        let paths = Arc::new(Paths::to(roots)?);
        Ok(Self { verifier: Arc::new(ClientVerifier::new(paths.clone())), paths, lists: None })
    }

    pub fn with_lists_pem(self, pem: &[u8]) -> Result<Self> {
        Ok(self.with_lists(RevocationLists::read(pem)?))
    }

    pub(crate) fn with_lists(self, lists: RevocationLists) -> Self {
        Self { lists: Some(Arc::new(lists)), ..self }
    }

    /// The roots, written anew, so that a key that was pasted among them is never published.
    pub fn to_pem(&self) -> String {
        x509::to_pem(self.roots())
    }

    /// The revocation lists.
    pub fn lists_pem(&self) -> Option<String> {
        self.lists.as_ref().map(|lists| lists.to_pem())
    }

    /// Envoy enforces the lists that it finds among its roots.
    pub(crate) fn to_pem_with_lists(&self) -> String {
        self.to_pem() + &self.lists_pem().unwrap_or_default()
    }

    /// Stands for the set of revoked certificates, unless that is empty.
    pub fn revoked_digest(&self) -> Option<u64> {
        self.lists.as_ref()?.digest()
    }

    pub(crate) fn lists_expiry(&self) -> Option<SystemTime> {
        self.lists.as_ref()?.expiry
    }

    /// Checks a client's chain, leaf first, as of now.
    pub fn verify(&self, chain: &[Certificate]) -> Result<(), rustls::Error> {
        self.verify_path(chain)?;
        Ok(self.check_lists(chain)?)
    }

    /// Without regard to revocation.
    pub(crate) fn verify_path(&self, chain: &[Certificate]) -> Result<(), rustls::Error> {
        let (leaf, intermediates) = chain.split_first().ok_or(rustls::Error::NoCertificatesPresented)?;
        self.verifier.verify_client_cert(leaf, intermediates, UnixTime::now()).map(drop)
    }

    pub(crate) fn check_lists(&self, chain: &[Certificate]) -> Result<(), rustls::CertificateError> {
        self.lists.as_ref().map_or(Ok(()), |lists| lists.check(chain))
    }

    /// The root that a chain leads to. A root that was reissued for the same key counts with its latest expiry.
    pub(crate) fn root_of(&self, chain: &[Certificate]) -> Option<&Certificate> {
        let vouches = |root: &&Certificate| Self::new(vec![(*root).clone()]).is_ok_and(|one| one.verify(chain).is_ok());
        self.roots().iter().filter(vouches).max_by_key(|root| x509::expiry(std::slice::from_ref(root)).ok())
    }

    /// A root that was reissued for the same key counts as the same.
    pub(crate) fn has_roots_of(&self, other: &Self) -> bool {
        let signer = |root: &Certificate| {
            x509::parse(root).ok().map(|root| [root.subject().as_raw(), root.public_key().raw].map(<[u8]>::to_vec))
        };
        let own = Vec::from_iter(self.roots().iter().map(signer));
        other.roots().iter().all(|root| own.contains(&signer(root)))
    }

    pub(crate) fn roots(&self) -> &[Certificate] {
        &self.paths.roots
    }

    pub(crate) fn client_verifier(&self) -> Arc<dyn ClientCertVerifier> {
        self.verifier.clone()
    }

    pub(crate) fn server_verifier(&self) -> Arc<dyn ServerCertVerifier> {
        Arc::new(ServerVerifier { paths: self.paths.clone(), lists: self.lists.clone() })
    }

    /// For calling rbacd.
    pub fn client_config(&self) -> Result<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(x509::crypto()).with_safe_default_protocol_versions()?;
        let mut config =
            builder.dangerous().with_custom_certificate_verifier(self.server_verifier()).with_no_client_auth();
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(config)
    }
}

impl PartialEq for TrustBundle {
    fn eq(&self, other: &Self) -> bool {
        (self.roots(), &self.lists) == (other.roots(), &other.lists)
    }
}
