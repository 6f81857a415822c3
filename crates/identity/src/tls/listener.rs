use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};
use futures::Stream;
use rustls::CertificateError;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use super::connection::{TlsConnection, TlsPeer};
use crate::x509::{self, Certificate};
use crate::{Reason, Refusal, ServingCertificate, SpiffeId};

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
    /// Whose workloads are recognised. With none, clients are not asked for a certificate.
    trust_domains: Arc<[String]>,
}

impl TlsListener {
    pub fn new(tcp: TcpListener, certificate: ServingCertificate) -> Self {
        Self { tcp, handshaker: Handshaker { certificate, trust_domains: Arc::new([]) }, handshakes: JoinSet::new() }
    }

    /// Asks clients for a workload certificate of the CA's trust domain or an alias of it. A client may show none.
    /// One that does is disconnected when its certificate expires or its root leaves the trust bundle.
    pub fn identifying_workloads(mut self, trust_domain_aliases: &[String]) -> Self {
        let own = self.handshaker.certificate.authority.trust_domain.to_string();
        self.handshaker.trust_domains = trust_domain_aliases.iter().cloned().chain([own]).collect();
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
        Ok(TlsPeer { address: self.tcp.local_addr()?, identity: None })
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
        let acceptor = TlsAcceptor::from(self.certificate.config(!self.trust_domains.is_empty()));
        let stream = match tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await.ok()? {
            Ok(stream) => stream,
            Err(error) => {
                match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                    Some(rustls::Error::InvalidCertificate(fault)) => self.refuse(address, refusal_for(fault)),
                    _ => tracing::debug!(%address, "a TLS handshake failed: {error}"),
                }
                return None;
            }
        };
        let Some(chain) = stream.get_ref().1.peer_certificates().map(<[_]>::to_vec) else {
            return Some(TlsConnection::anonymous(stream, address));
        };
        match self.identify(&chain) {
            Ok(id) => Some(TlsConnection::identified(stream, address, id, chain, self.certificate.authority.ca)),
            Err(error) => {
                self.refuse(address, Refusal::new(Reason::ForeignCertificate, error.to_string()));
                None
            }
        }
    }

    fn identify(&self, chain: &[Certificate]) -> anyhow::Result<SpiffeId> {
        let id = x509::spiffe_id(chain.first().ok_or(rustls::Error::NoCertificatesPresented)?)?;
        ensure!(self.trust_domains.iter().any(|own| own == id.trust_domain()), "{id} is of another trust domain");
        Ok(id)
    }

    fn refuse(&self, address: SocketAddr, refusal: Refusal) {
        self.certificate.authority.refuse(Some(address), refusal);
    }
}

fn refusal_for(fault: &CertificateError) -> Refusal {
    match fault {
        CertificateError::Expired | CertificateError::ExpiredContext { .. } => {
            Refusal::new(Reason::ExpiredCertificate, "the client certificate has expired")
        }
        _ => Refusal::new(
            Reason::ForeignCertificate,
            format!("the client certificate is not valid under this mesh's roots: {fault}"),
        ),
    }
}
