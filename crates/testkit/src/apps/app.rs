use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use http::{Request, Response};
use http_body_util::{BodyExt, Either};
use hyper::body::Incoming;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::keep_open;
use super::listener::{Listener, serve_http};

/// Marks the app's replies, which tells them from a proxy's own.
pub const APP_HEADER: &str = "x-reached-app";

pub(crate) const GREETING: &[u8] = b"220 ready\r\n";

/// The application behind a proxy.
pub struct App {
    listener: Listener,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    connections: AtomicU64,
    requests: AtomicU64,
}

#[derive(Clone, Copy)]
enum Protocol {
    Http,
    Tcp,
    Greeting,
    Sniffed,
}

impl App {
    /// Answers HTTP/1.1 and h2c with 200 and `{"method", "path", "host", "headers"}`.
    /// The values of a repeated header are joined by commas.
    pub async fn http(addr: SocketAddr) -> Self {
        Self::start(addr, Protocol::Http).await
    }

    /// Sends back whatever it receives.
    pub async fn tcp(addr: SocketAddr) -> Self {
        Self::start(addr, Protocol::Tcp).await
    }

    /// Speaks first, and then acts as [`App::tcp`].
    pub async fn greeting(addr: SocketAddr) -> Self {
        Self::start(addr, Protocol::Greeting).await
    }

    /// Acts as [`App::http`] or [`App::tcp`], by the first bytes of each connection.
    pub async fn sniffing(addr: SocketAddr) -> Self {
        Self::start(addr, Protocol::Sniffed).await
    }

    pub fn addr(&self) -> SocketAddr {
        self.listener.addr
    }

    pub fn connections(&self) -> u64 {
        self.counts.connections.load(Ordering::SeqCst)
    }

    /// How many HTTP requests arrived.
    pub fn requests(&self) -> u64 {
        self.counts.requests.load(Ordering::SeqCst)
    }

    pub async fn stop(self) {
        self.listener.stop().await;
    }

    async fn start(addr: SocketAddr, protocol: Protocol) -> Self {
        let counts = Arc::<Counts>::default();
        let shared = counts.clone();
        Self { listener: Listener::start(addr, move |stream| serve(stream, protocol, shared.clone())).await, counts }
    }
}

async fn serve(mut stream: TcpStream, protocol: Protocol, counts: Arc<Counts>) {
    counts.connections.fetch_add(1, Ordering::SeqCst);
    let is_http = match protocol {
        Protocol::Http => true,
        Protocol::Tcp => false,
        Protocol::Greeting => {
            stream.write_all(GREETING).await.ok();
            false
        }
        Protocol::Sniffed => starts_as_http(&stream).await,
    };
    if is_http {
        serve_http(stream, move |request| {
            counts.requests.fetch_add(1, Ordering::SeqCst);
            answer(request)
        })
        .await;
    } else {
        let (mut reader, mut writer) = stream.split();
        tokio::io::copy(&mut reader, &mut writer).await.ok();
    }
}

/// An HTTP/1.1 request line and the HTTP/2 preface both name their protocol.
async fn starts_as_http(stream: &TcpStream) -> bool {
    let mut start = vec![0; 16 * 1024];
    let length = stream.peek(&mut start).await.unwrap_or(0);
    String::from_utf8_lossy(&start[..length]).lines().next().is_some_and(|line| line.contains(" HTTP/"))
}

async fn answer(request: Request<Incoming>) -> Response<Either<String, keep_open::Endless>> {
    match request.headers().contains_key(keep_open::KEEP_OPEN_HEADER) {
        true => keep_open::answer(request).map(Either::Right),
        false => describe(request).await.map(Either::Left),
    }
}

async fn describe(request: Request<Incoming>) -> Response<String> {
    let (head, body) = request.into_parts();
    // An unread body would end the connection.
    body.collect().await.ok();
    let values_of = |name| {
        let values = head.headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
        values.collect::<Vec<_>>().join(",")
    };
    let headers: BTreeMap<_, _> = head.headers.keys().map(|name| (name.as_str(), values_of(name))).collect();
    let description = json!({
        "method": head.method.as_str(),
        "path": head.uri.path_and_query().map(|path| path.as_str()),
        "host": head.uri.authority().map(|host| host.as_str()).or(headers.get("host").map(String::as_str)),
        "headers": headers,
    });
    let response = Response::builder().header(APP_HEADER, "true").header("content-type", "application/json");
    response.body(description.to_string()).expect("a valid response")
}
