//! Accepts connections, and speaks HTTP on them.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{ConnectInfo, Request},
};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
};
use rustix::io::Errno;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    time::{Instant, sleep},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    call,
    limits::{Excess, Limits, Protocol},
    room::{Guest, Room},
};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
const MAX_HEAD_BYTES: usize = 64 << 10;
/// What an HTTP/2 caller may send before a handler reads it.
const WINDOW_BYTES: u32 = 128 << 10;
const MAX_HTTP_STREAMS: u32 = 200;
const MAX_GRPC_STREAMS: u32 = 64;
/// Pings are nearly all that an idle fleet costs.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(45);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(10);

/// Makes of an accepted socket the stream on which HTTP is spoken. The port's deadlines cover it.
pub trait Handshake: Send + Sync + 'static {
    type Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static;
    /// Handlers find it as axum's `ConnectInfo`.
    type Peer: Clone + Send + Sync + 'static;

    fn shake_hands(
        &self,
        socket: TcpStream,
        address: SocketAddr,
    ) -> impl Future<Output = Option<(Self::Stream, Self::Peer)>> + Send;
}

pub struct Plaintext;

impl Handshake for Plaintext {
    type Stream = TcpStream;
    type Peer = SocketAddr;

    async fn shake_hands(&self, socket: TcpStream, address: SocketAddr) -> Option<(TcpStream, SocketAddr)> {
        Some((socket, address))
    }
}

pub struct Port {
    listener: TcpListener,
    room: Arc<Room>,
}

struct Server<H> {
    handshake: H,
    http: Builder<TokioExecutor>,
    routes: Router,
    stop: CancellationToken,
}

impl Port {
    /// `count` is told of each refusal.
    pub fn new(listener: TcpListener, limits: Limits, count: impl Fn(Excess) + Send + Sync + 'static) -> Self {
        Self { listener, room: Room::new(limits, Box::new(count)) }
    }

    /// Returns once `stop` is cancelled and the requests under way are answered.
    pub async fn serve(self, handshake: impl Handshake, routes: Router, stop: CancellationToken) {
        let (http, routes) = (http(self.room.limits.protocol), routes.with_state(()));
        let server = Arc::new(Server { handshake, http, routes, stop: stop.clone() });
        let connections = TaskTracker::new();
        stop.run_until_cancelled(self.accept(server, &connections)).await;
        connections.close();
        connections.wait().await;
    }

    async fn accept<H: Handshake>(self, server: Arc<Server<H>>, connections: &TaskTracker) {
        let mut warned = None;
        for serial in 1_u64.. {
            let (socket, address) = match self.listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    self.recover(error, &mut warned).await;
                    continue;
                }
            };
            // A socket for both families shows an IPv4 caller under a mapped address.
            let address = SocketAddr::new(address.ip().to_canonical(), address.port());
            let (visit, server) = (self.room.enter(address.ip(), serial).await, server.clone());
            connections.spawn(async move {
                tokio::select! {
                    biased;
                    () = visit.guest.dismissed() => {}
                    _ = server.converse(socket, address, &visit.guest) => {}
                }
                drop(visit);
            });
        }
    }

    async fn recover(&self, error: io::Error, warned: &mut Option<Instant>) {
        let errno = Errno::from_io_error(&error);
        if matches!(errno, Some(Errno::CONNABORTED | Errno::CONNRESET)) {
            return;
        }
        if warned.is_none_or(|time| time.elapsed() >= WARNING_INTERVAL) {
            *warned = Some(Instant::now());
            tracing::warn!("cannot accept a connection: {error}");
        }
        let lacks_files = matches!(errno, Some(Errno::MFILE | Errno::NFILE));
        if !(lacks_files && self.room.free_a_file().await) {
            sleep(PAUSE_AFTER_FAILURE).await;
        }
    }
}

impl<H: Handshake> Server<H> {
    async fn converse(&self, socket: TcpStream, address: SocketAddr, guest: &Arc<Guest>) -> Option<()> {
        let open = async move {
            socket.set_nodelay(true).ok()?;
            // A silent caller gets no buffers.
            socket.readable().await.ok()?;
            let (stream, peer) = self.handshake.shake_hands(socket, address).await?;
            let (routes, guest) = (self.routes.clone(), guest.clone());
            let service = service_fn(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(ConnectInfo(peer.clone()));
                call::answer(routes.clone(), guest.clone(), request)
            });
            Some(Box::pin(self.http.serve_connection(TokioIo::new(stream), service).into_owned()))
        };
        // Boxed, so that an open connection keeps no room for its handshake.
        let mut connection = Box::pin(self.stop.run_until_cancelled(open)).await??;
        tokio::select! {
            biased;
            ended = connection.as_mut() => return ended.ok(),
            () = self.stop.cancelled() => {}
        }
        connection.as_mut().graceful_shutdown();
        connection.await.ok()
    }
}

fn http(protocol: Protocol) -> Builder<TokioExecutor> {
    let mut http = Builder::new(TokioExecutor::new());
    http.http2().timer(TokioTimer::new());
    match protocol {
        Protocol::Http => {
            // Without `writev`, an answer is copied to a buffer in which it no longer counts as unread.
            http.http1().max_buf_size(MAX_HEAD_BYTES).writev(true);
            http.http2().initial_connection_window_size(WINDOW_BYTES).initial_stream_window_size(WINDOW_BYTES);
            http.http2().max_concurrent_streams(MAX_HTTP_STREAMS);
            http
        }
        Protocol::Grpc => {
            http.http2().keep_alive_interval(KEEPALIVE_INTERVAL).keep_alive_timeout(KEEPALIVE_TIMEOUT);
            http.http2().max_concurrent_streams(MAX_GRPC_STREAMS);
            http.http2_only()
        }
    }
}
