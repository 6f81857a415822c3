use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;

use super::listener::{Listener, serve_http};

/// An HTTP server with a settable reply for each path, such as a JWKS endpoint. Other paths get 404.
pub struct MockServer {
    listener: Listener,
    routes: Arc<Mutex<HashMap<String, Route>>>,
}

#[derive(Default)]
struct Route {
    reply: Option<MockReply>,
    hits: u64,
}

#[derive(Clone, Debug)]
pub struct MockReply {
    status: u16,
    headers: Vec<(String, String)>,
    body: Bytes,
    hangs: bool,
}

impl MockServer {
    pub async fn start(addr: SocketAddr) -> Self {
        let routes = Arc::<Mutex<HashMap<String, Route>>>::default();
        let shared = routes.clone();
        let answer = move |request: Request<Incoming>| {
            let mut routes = shared.lock().unwrap();
            let route = routes.entry(request.uri().path().to_owned()).or_default();
            route.hits += 1;
            route.reply.clone().unwrap_or_else(|| MockReply::status(404)).respond()
        };
        Self { listener: Listener::start(addr, move |stream| serve_http(stream, answer.clone())).await, routes }
    }

    pub fn addr(&self) -> SocketAddr {
        self.listener.addr
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.addr())
    }

    pub fn set(&self, path: &str, reply: MockReply) {
        self.routes.lock().unwrap().entry(path.to_owned()).or_default().reply = Some(reply);
    }

    pub fn hits(&self, path: &str) -> u64 {
        self.routes.lock().unwrap().get(path).map_or(0, |route| route.hits)
    }

    pub async fn stop(self) {
        self.listener.stop().await;
    }
}

impl MockReply {
    pub fn status(status: u16) -> Self {
        Self { status, headers: Vec::new(), body: Bytes::new(), hangs: false }
    }

    pub fn ok(body: impl Into<Bytes>) -> Self {
        Self::status(200).body(body)
    }

    pub fn redirect(location: &str) -> Self {
        Self::status(302).header("location", location)
    }

    /// Reads the request and never answers.
    pub fn hang() -> Self {
        Self { hangs: true, ..Self::status(200) }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn body(self, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }
    }

    async fn respond(self) -> Response<Full<Bytes>> {
        if self.hangs {
            std::future::pending::<()>().await;
        }
        let mut response = Response::builder().status(self.status);
        for (name, value) in self.headers {
            response = response.header(name, value);
        }
        response.body(Full::new(self.body)).expect("a valid mock reply")
    }
}
