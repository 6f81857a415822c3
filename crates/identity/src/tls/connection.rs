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
use tokio_rustls::server::TlsStream;
use tonic::transport::server::Connected;

use crate::SpiffeId;
use crate::ca::Ca;
use crate::x509::{self, Certificate};

/// The other end of a TLS connection.
#[derive(Clone, Debug)]
pub struct TlsPeer {
    pub address: SocketAddr,
    /// From a verified client certificate.
    pub identity: Option<SpiffeId>,
}

/// A connection that breaks once its client's certificate is no longer trusted.
///
/// Ending only the gRPC stream would not do: Envoy opens the next one on the same connection, under the old certificate.
pub struct TlsConnection {
    stream: TlsStream<TcpStream>,
    pub(super) peer: TlsPeer,
    trust_ends: Fuse<BoxFuture<'static, ()>>,
}

impl TlsConnection {
    pub(super) fn anonymous(stream: TlsStream<TcpStream>, address: SocketAddr) -> Self {
        Self { stream, peer: TlsPeer { address, identity: None }, trust_ends: std::future::pending().boxed().fuse() }
    }

    pub(super) fn identified(
        stream: TlsStream<TcpStream>,
        address: SocketAddr,
        id: SpiffeId,
        chain: Vec<Certificate>,
        ca: watch::Receiver<Arc<Ca>>,
    ) -> Self {
        let peer = TlsPeer { address, identity: Some(id) };
        Self { stream, peer, trust_ends: trust_ends(chain, ca).boxed().fuse() }
    }

    /// An HTTP/2 server is always reading, so it notices the end of trust even on an idle connection.
    fn trusted_stream(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut TlsStream<TcpStream>>> {
        if self.trust_ends.is_terminated() || self.trust_ends.poll_unpin(context).is_ready() {
            return Err(io::Error::new(
                io::ErrorKind::ConnectionAborted,
                "the client certificate is no longer trusted",
            ));
        }
        Ok(Pin::new(&mut self.stream))
    }
}

async fn trust_ends(chain: Vec<Certificate>, mut ca: watch::Receiver<Arc<Ca>>) {
    let left = x509::expiry(&chain).ok().and_then(|end| end.duration_since(SystemTime::now()).ok());
    let distrusted = async {
        // An error means that rbacd is stopping, and the server then closes its connections in good order.
        if ca.wait_for(|ca| ca.bundle.verify(&chain).is_err()).await.is_err() {
            std::future::pending().await
        }
    };
    tokio::time::timeout(left.unwrap_or(Duration::ZERO), distrusted).await.ok();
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

impl Connected for TlsConnection {
    type ConnectInfo = TlsPeer;

    fn connect_info(&self) -> TlsPeer {
        self.peer.clone()
    }
}
