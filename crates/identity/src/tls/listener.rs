use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};
use futures::Stream;
use rustls::CertificateError;
use rustls::server::WebPkiClientVerifier;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use super::connection::{TlsConnection, TlsPeer};
use crate::x509::{self, Certificate};
use crate::{Reason, Refusal, ServingCertificate, SpiffeId, TrustBundle};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Beyond this, new connections wait in the kernel's queue.
const MAX_HANDSHAKES: usize = 4096;

/// Accepts TLS connections, for `axum::serve` as it is and for tonic through [`TlsListener::into_stream`].
///
/// Handlers find the caller as a [`TlsPeer`]: in tonic's request extensions, or as axum's `ConnectInfo`.
pub struct TlsListener {
    tcp: TcpListener,
    handshaker: Handshaker,
    handshakes: JoinSet<Option<TlsConnection>>,
}

#[derive(Clone)]
struct Handshaker {
    certificate: ServingCertificate,
    clients: Clients,
}

/// Who is asked for a certificate. A client may always show none.
#[derive(Clone)]
enum Clients {
    Nobody,
    Workloads,
    Others(Arc<dyn ClientRoots>),
}

/// The roots of clients that are no workloads, once they are known.
pub trait ClientRoots: Send + Sync {
    fn roots(&self) -> Option<TrustBundle>;
}

impl TlsListener {
    pub fn new(tcp: TcpListener, certificate: ServingCertificate) -> Self {
        Self { tcp, handshaker: Handshaker { certificate, clients: Clients::Nobody }, handshakes: JoinSet::new() }
    }

    /// Asks clients for a workload certificate of the mesh's trust domain or an alias of it. One that shows it is
    /// disconnected when it expires or is revoked, or when its root or its trust domain is dropped.
    pub fn identifying_workloads(mut self) -> Self {
        self.handshaker.clients = Clients::Workloads;
        self
    }

    /// Asks clients for a certificate under `roots`.
    pub fn recognising(mut self, roots: impl ClientRoots + 'static) -> Self {
        self.handshaker.clients = Clients::Others(Arc::new(roots));
        self
    }

    pub fn into_stream(self) -> impl Stream<Item = Result<TlsConnection, Infallible>> + Send {
        futures::stream::unfold(self, |mut listener| async { Some((Ok(listener.accept().await.0), listener)) })
    }
}

impl Listener for TlsListener {
    type Io = TlsConnection;
    type Addr = TlsPeer;

    async fn accept(&mut self) -> (TlsConnection, TlsPeer) {
        loop {
            tokio::select! {
                (stream, address) = Listener::accept(&mut self.tcp), if self.handshakes.len() < MAX_HANDSHAKES => {
                    // A socket for both families shows an IPv4 caller under a mapped address.
                    let address = SocketAddr::new(address.ip().to_canonical(), address.port());
                    self.handshakes.spawn(self.handshaker.clone().shake_hands(stream, address));
                }
                Some(finished) = self.handshakes.join_next() => {
                    if let Ok(Some(connection)) = finished {
                        let peer = connection.peer.clone();
                        return (connection, peer);
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<TlsPeer> {
        Ok(TlsPeer { address: self.tcp.local_addr()?, identity: None, certificates: Arc::default() })
    }
}

impl Connected<IncomingStream<'_, TlsListener>> for TlsPeer {
    fn connect_info(stream: IncomingStream<'_, TlsListener>) -> Self {
        stream.remote_addr().clone()
    }
}

impl Handshaker {
    async fn shake_hands(self, stream: TcpStream, address: SocketAddr) -> Option<TlsConnection> {
        stream.set_nodelay(true).ok()?;
        let authority = &self.certificate.authority;
        let verifier = match &self.clients {
            Clients::Nobody => None,
            Clients::Workloads => Some(authority.ca.borrow().bundle.client_verifier()),
            Clients::Others(others) => others.roots().map(|roots| roots.client_verifier()),
        };
        let config = self.certificate.config(verifier.unwrap_or_else(WebPkiClientVerifier::no_client_auth));
        let acceptor = TlsAcceptor::from(config.ok()?);
        let expects_workloads = matches!(self.clients, Clients::Workloads);
        let stream = match tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await.ok()? {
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
        if chain.is_empty() || !expects_workloads {
            return Some(TlsConnection::anonymous(stream, address, chain));
        }
        let id = self.identify(&chain).map_err(|refusal| authority.refuse(Some(address), refusal)).ok()?;
        Some(TlsConnection::identified(stream, address, id, chain, self.certificate.authority))
    }

    /// `chain` is not empty, and leads to a root.
    fn identify(&self, chain: &[Certificate]) -> Result<SpiffeId, Refusal> {
        let (authority, foreign) = (&self.certificate.authority, |why| Refusal::new(Reason::ForeignCertificate, why));
        authority.ca.borrow().bundle.check_lists(chain).map_err(|fault| refusal_for(&fault))?;
        let id = x509::spiffe_id(&chain[0]).map_err(|error| foreign(error.to_string()))?;
        if !authority.trust_domains.borrow().include(&id) {
            return Err(foreign(format!("{id} is of another trust domain")));
        }
        Ok(id)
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
