//! Callers of a proxy. A connection is never reopened, so a test sees whether it survived a change.

mod flood;
mod hello;
mod http1;
mod http2;
mod reply;
mod request;
mod stream;
mod tcp;
mod tls;
mod tunnel;

use std::io;
use std::net::{IpAddr, SocketAddr};

pub use flood::Flood;
pub use hello::client_hello;
pub use http1::Http1Connection;
pub use http2::Http2Connection;
pub use reply::{Reply, Response, Verdict};
pub use request::Request;
pub use stream::{OpenStream, StreamKind};
pub use tcp::TcpConnection;
pub use tls::ServerCertificate;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream};

use crate::Identity;
use crate::wait::in_time;

/// Who calls, and from where.
#[derive(Clone, Debug, Default)]
pub struct Client {
    identity: Option<Identity>,
    sni: Option<String>,
    alpn: Option<Vec<String>>,
    source_ip: Option<IpAddr>,
    tunnels: Option<tunnel::Tunnels>,
}

trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

/// An open stream, or the reply that everything sent on it gets.
type Link<T> = Result<T, Reply>;

impl Client {
    pub fn plaintext() -> Self {
        Self::default()
    }

    /// Presents `identity`, and accepts any server that its root has signed.
    pub fn mtls(identity: &Identity) -> Self {
        Self { identity: Some(identity.clone()), ..Self::default() }
    }

    pub fn sni(self, name: &str) -> Self {
        Self { sni: Some(name.to_owned()), ..self }
    }

    /// Offers these protocols instead of those of an Istio sidecar.
    pub fn alpn(self, protocols: &[&str]) -> Self {
        Self { alpn: Some(protocols.iter().map(ToString::to_string).collect()), ..self }
    }

    pub fn source_ip(self, ip: IpAddr) -> Self {
        Self { source_ip: Some(ip), ..self }
    }

    pub async fn http1(&self, addr: SocketAddr) -> Http1Connection {
        let (link, certificate) = self.connect(addr, &["istio-http/1.1", "istio", "http/1.1"]).await;
        Http1Connection::new(link, certificate)
    }

    pub async fn http2(&self, addr: SocketAddr) -> Http2Connection {
        let (link, certificate) = self.connect(addr, &["istio-h2", "istio", "h2"]).await;
        Http2Connection::new(link, certificate).await
    }

    pub async fn tcp(&self, addr: SocketAddr) -> TcpConnection {
        let (link, certificate) = self.connect(addr, &["istio"]).await;
        TcpConnection::new(link, certificate)
    }

    /// One HTTP/1.1 request on a new connection.
    pub async fn send(&self, addr: SocketAddr, request: &Request) -> Reply {
        self.http1(addr).await.send(request).await
    }

    pub async fn get(&self, addr: SocketAddr, path: &str) -> Reply {
        self.send(addr, &Request::get(path)).await
    }

    async fn connect(
        &self,
        addr: SocketAddr,
        istio_alpn: &[&str],
    ) -> (Link<Box<dyn Stream>>, Option<ServerCertificate>) {
        let attempt = async {
            if let Some(tunnels) = &self.tunnels {
                return Ok((tunnels.open(addr).await?, None));
            }
            let stream = self.dial(addr).await.map_err(|error| match error.kind() {
                io::ErrorKind::ConnectionReset => Reply::closed(error),
                _ => Reply::Unreachable(error.to_string()),
            })?;
            let Some(identity) = &self.identity else { return Ok((Box::new(stream) as Box<dyn Stream>, None)) };
            let alpn = match &self.alpn {
                Some(chosen) => chosen.iter().map(|protocol| protocol.as_bytes().to_vec()).collect(),
                None => istio_alpn.iter().map(|protocol| protocol.as_bytes().to_vec()).collect(),
            };
            let (stream, certificate) = tls::handshake(stream, identity, self.sni.as_deref(), alpn).await?;
            Ok((Box::new(stream), Some(certificate)))
        };
        match in_time(&format!("a connection to {addr}"), attempt).await {
            Ok((stream, certificate)) => (Ok(stream), certificate),
            Err(failure) => (Err(failure), None),
        }
    }

    async fn dial(&self, addr: SocketAddr) -> io::Result<TcpStream> {
        let socket = if addr.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }.expect("a socket");
        if let Some(ip) = self.source_ip {
            socket.bind((ip, 0).into()).unwrap_or_else(|error| panic!("cannot call from {ip}: {error}"));
        }
        socket.set_nodelay(true)?;
        socket.connect(addr).await
    }
}
