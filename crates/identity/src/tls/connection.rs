use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use futures::future::{BoxFuture, Fuse, FusedFuture};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_rustls::server::TlsStream;

use crate::x509::{self, Certificate};
use crate::{Published, SpiffeId, TrustDomains};

/// An honest proxy under a revoked CA must still be sent the list, or it would go on accepting that CA's certificates.
const REVOCATION_NOTICE: Duration = Duration::from_secs(5);

/// The other end of a TLS connection.
#[derive(Clone, Debug)]
pub struct TlsPeer {
    pub address: SocketAddr,
    /// From a verified workload certificate.
    pub identity: Option<SpiffeId>,
    /// The chain of any other client, which has proved that it holds the key.
    pub certificates: Arc<[Certificate]>,
}

/// A connection that breaks once its client's certificate is no longer trusted.
///
/// Ending only the gRPC stream would not do: Envoy opens the next one on the same connection, under the old certificate.
pub struct TlsConnection {
    stream: TlsStream<TcpStream>,
    trust_ends: Fuse<BoxFuture<'static, ()>>,
}

impl TlsConnection {
    pub(super) fn anonymous(stream: TlsStream<TcpStream>) -> Self {
        Self { stream, trust_ends: std::future::pending().boxed().fuse() }
    }

    pub(super) fn identified(
        stream: TlsStream<TcpStream>,
        id: SpiffeId,
        chain: Vec<Certificate>,
        trusted: watch::Receiver<Published>,
        domains: watch::Receiver<TrustDomains>,
    ) -> Self {
        Self { stream, trust_ends: trust_ends(id, chain, trusted, domains).boxed().fuse() }
    }

    /// An HTTP/2 server is always reading, so it notices the end of trust even on an idle connection.
    fn trusted_stream(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut TlsStream<TcpStream>>> {
        if self.trust_ends.is_terminated() || self.trust_ends.poll_unpin(context).is_ready() {
            let reason = "the client certificate is no longer trusted";
            return Err(io::Error::new(io::ErrorKind::ConnectionAborted, reason));
        }
        Ok(Pin::new(&mut self.stream))
    }
}

async fn trust_ends(
    id: SpiffeId,
    chain: Vec<Certificate>,
    trusted: watch::Receiver<Published>,
    domains: watch::Receiver<TrustDomains>,
) {
    let left = x509::expiry(&chain).ok().and_then(|end| end.duration_since(SystemTime::now()).ok());
    let distrusted = async {
        until(trusted.clone(), |it| it.bundle.verify(&chain).is_err()).await;
        let is_only_revoked = trusted.borrow().bundle.verify_path(&chain).is_ok();
        if is_only_revoked {
            sleep(REVOCATION_NOTICE).await;
        }
    };
    let disowned = until(domains, |domains| !domains.include(&id));
    tokio::select! {
        () = sleep(left.unwrap_or(Duration::ZERO)) => {}
        () = distrusted => {}
        () = disowned => {}
    }
}

async fn until<T>(mut value: watch::Receiver<T>, condition: impl FnMut(&T) -> bool) {
    // An error means that rbacd is stopping, and the server then closes its connections in good order.
    if value.wait_for(condition).await.is_err() {
        std::future::pending().await
    }
}

impl AsyncRead for TlsConnection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.trusted_stream(context)?.poll_read(context, buffer)
    }
}

impl AsyncWrite for TlsConnection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.trusted_stream(context)?.poll_write(context, data)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
