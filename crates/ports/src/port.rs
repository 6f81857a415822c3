//! Accepts connections, and serves each in a task.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{ConnectInfo, Request},
};
use hyper::body::Incoming;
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
    protocol::speak,
    room::{Guest, Room},
};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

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
    protocol: Protocol,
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
        let (protocol, routes) = (self.room.limits.protocol, routes.with_state(()));
        let server = Arc::new(Server { handshake, protocol, routes, stop: stop.clone() });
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
            let (stop, retiring) = (self.stop.clone(), guest.clone());
            let stop = async move {
                stop.run_until_cancelled(retiring.retired.notified()).await;
            };
            let (routes, guest) = (self.routes.clone(), guest.clone());
            let answer = move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(ConnectInfo(peer.clone()));
                call::answer(routes.clone(), guest.clone(), request)
            };
            Some(speak(self.protocol, stream, answer, stop))
        };
        // Boxed, so that an open connection keeps no room for its handshake.
        let connection = Box::pin(self.stop.run_until_cancelled(open)).await??;
        connection.await;
        Some(())
    }
}
