use std::net::SocketAddr;
use std::sync::Arc;

use rbacd_ports::Handshake;
use rustls::CertificateError;
use rustls::server::WebPkiClientVerifier;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::connection::{TlsConnection, TlsPeer};
use crate::x509::{self, Certificate};
use crate::{Published, Reason, Refusal, ServingCertificate, SpiffeId, TrustBundle};

/// Makes a port speak TLS. Handlers find the caller as a [`TlsPeer`], in axum's `ConnectInfo`.
#[derive(Clone)]
pub struct TlsHandshake {
    certificate: ServingCertificate,
    clients: Clients,
}

/// Who is asked for a certificate. A client may always show none.
#[derive(Clone)]
enum Clients {
    Nobody,
    Workloads(watch::Receiver<Published>),
    Others(Arc<dyn ClientRoots>),
}

/// The roots of clients that are no workloads, once they are known.
pub trait ClientRoots: Send + Sync {
    fn roots(&self) -> Option<TrustBundle>;
}

impl TlsHandshake {
    pub fn new(certificate: ServingCertificate) -> Self {
        Self { certificate, clients: Clients::Nobody }
    }

    /// Asks clients for a workload certificate of the mesh's trust domain or an alias of it. One that shows it is
    /// disconnected when it expires or is revoked, or when its root or its trust domain is dropped.
    pub fn identifying_workloads(self) -> Self {
        let trusted = self.certificate.authority.published();
        self.identifying_workloads_under(trusted)
    }

    /// The same for a mesh whose CA is another's.
    pub fn identifying_workloads_under(mut self, trusted: watch::Receiver<Published>) -> Self {
        self.clients = Clients::Workloads(trusted);
        self
    }

    /// Asks clients for a certificate under `roots`.
    pub fn recognising(mut self, roots: impl ClientRoots + 'static) -> Self {
        self.clients = Clients::Others(Arc::new(roots));
        self
    }

    /// `chain` is not empty, and leads to a root.
    fn identify(&self, chain: &[Certificate], bundle: &TrustBundle) -> Result<SpiffeId, Refusal> {
        let (authority, foreign) = (&self.certificate.authority, |why| Refusal::new(Reason::ForeignCertificate, why));
        bundle.check_lists(chain).map_err(|fault| refusal_for(&fault))?;
        let id = x509::spiffe_id(&chain[0]).map_err(|error| foreign(error.to_string()))?;
        if !authority.trust_domains.borrow().include(&id) {
            return Err(foreign(format!("{id} is of another trust domain")));
        }
        Ok(id)
    }
}

impl Handshake for TlsHandshake {
    type Stream = TlsConnection;
    type Peer = TlsPeer;

    async fn shake_hands(&self, stream: TcpStream, address: SocketAddr) -> Option<(TlsConnection, TlsPeer)> {
        let authority = &self.certificate.authority;
        let verifier = match &self.clients {
            Clients::Nobody => None,
            Clients::Workloads(trusted) => Some(trusted.borrow().bundle.client_verifier()),
            Clients::Others(others) => others.roots().map(|roots| roots.client_verifier()),
        };
        let config = self.certificate.config(verifier.unwrap_or_else(WebPkiClientVerifier::no_client_auth));
        let acceptor = TlsAcceptor::from(config.ok()?);
        let expects_workloads = matches!(self.clients, Clients::Workloads(_));
        let stream = match acceptor.accept(stream).await {
            Ok(stream) => stream,
            Err(error) => {
                match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                    Some(rustls::Error::InvalidCertificate(fault)) if expects_workloads => {
                        authority.refuse(Some(address), refusal_for(fault));
                    }
                    _ => tracing::debug!(%address, "a TLS handshake failed: {error}"),
                }
                return None;
            }
        };
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let (Clients::Workloads(trusted), false) = (&self.clients, chain.is_empty()) else {
            return Some((
                TlsConnection::anonymous(stream),
                TlsPeer { address, identity: None, certificates: chain.into() },
            ));
        };
        let id = self.identify(&chain, &trusted.borrow().bundle);
        let id = id.map_err(|refusal| authority.refuse(Some(address), refusal)).ok()?;
        let peer = TlsPeer { address, identity: Some(id.clone()), certificates: Arc::default() };
        Some((TlsConnection::identified(stream, id, chain, trusted.clone(), authority.trust_domains.clone()), peer))
    }
}

fn refusal_for(fault: &CertificateError) -> Refusal {
    match fault {
        CertificateError::Expired | CertificateError::ExpiredContext { .. } => {
            Refusal::new(Reason::ExpiredCertificate, "the client certificate has expired")
        }
        CertificateError::Revoked => {
            Refusal::new(Reason::RevokedCertificate, "the client certificate or its CA is revoked")
        }
        CertificateError::UnknownRevocationStatus => {
            Refusal::new(Reason::RevokedCertificate, "the client certificate's CA has no list in ca-crl.pem")
        }
        _ => Refusal::new(
            Reason::ForeignCertificate,
            format!("the client certificate is not valid under this mesh's roots: {fault}"),
        ),
    }
}
