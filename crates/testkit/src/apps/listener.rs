use std::convert::Infallible;
use std::error::Error;
use std::net::SocketAddr;

use http::{Request, Response};
use hyper::body::{Body, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, JoinSet};

use crate::eventually;

/// Accepts connections until it is dropped, and then closes them all.
pub(crate) struct Listener {
    pub addr: SocketAddr,
    task: JoinHandle<()>,
    keep_running: oneshot::Sender<()>,
}

impl Listener {
    pub async fn start<F>(addr: SocketAddr, handle: impl Fn(TcpStream) -> F + Send + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        // A child that another test is starting holds copies of just-closed sockets until it execs.
        let socket = eventually(&format!("{addr} can be bound"), async move || TcpListener::bind(addr).await).await;
        let addr = socket.local_addr().expect("a bound socket has an address");
        let (keep_running, mut stopped) = oneshot::channel();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                tokio::select! {
                    accepted = socket.accept() => {
                        let (stream, _) = accepted.unwrap_or_else(|error| panic!("cannot accept on {addr}: {error}"));
                        stream.set_nodelay(true).ok();
                        connections.spawn(handle(stream));
                    }
                    Some(_) = connections.join_next() => {}
                    _ = &mut stopped => break,
                }
            }
            connections.shutdown().await;
        });
        Self { addr, task, keep_running }
    }

    /// Unlike a drop, returns only once the port and every connection are closed.
    pub async fn stop(self) {
        drop(self.keep_running);
        self.task.await.expect("the listener does not panic");
    }
}

/// Answers HTTP/1.1 or HTTP/2 on one connection until it ends.
pub(crate) async fn serve_http<F, B>(stream: TcpStream, answer: impl Fn(Request<Incoming>) -> F)
where
    F: Future<Output = Response<B>> + Send + 'static,
    B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    let service = service_fn(move |request| {
        let response = answer(request);
        async move { Ok::<_, Infallible>(response.await) }
    });
    // Proxies under test cut connections all the time.
    let _ =
        auto::Builder::new(TokioExecutor::new()).serve_connection_with_upgrades(TokioIo::new(stream), service).await;
}
