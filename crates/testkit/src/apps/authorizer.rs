use std::collections::BTreeSet;
use std::future::ready;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use envoy_types::ext_authz::v3::pb::{Authorization, AuthorizationServer, CheckRequest, CheckResponse};
use envoy_types::ext_authz::v3::{CheckResponseExt, OkHttpResponseBuilder};
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use tonic::Status;
use tower::ServiceExt;

use super::listener::{Listener, serve_http};

/// Set to `true` on approval, for the proxy to pass on to the app.
pub const APPROVAL_HEADER: &str = "x-approved";

const GATE_HEADER: &str = "x-gate";

/// An external authorizer that approves HTTP requests with the header `x-gate: open`.
pub struct Authorizer {
    listener: Listener,
    gate: Arc<Gate>,
}

#[derive(Default)]
struct Gate {
    calls: AtomicU64,
    approves_tcp: AtomicBool,
    tcp_checks: Mutex<Vec<String>>,
    principals: Mutex<BTreeSet<String>>,
}

impl Authorizer {
    pub async fn http(addr: SocketAddr) -> Self {
        let gate = Arc::<Gate>::default();
        let shared = gate.clone();
        let answer = move |request: Request<Incoming>| ready(shared.check_http(&request));
        Self { listener: Listener::start(addr, move |stream| serve_http(stream, answer.clone())).await, gate }
    }

    pub async fn grpc(addr: SocketAddr) -> Self {
        let gate = Arc::<Gate>::default();
        let service = AuthorizationServer::from_arc(gate.clone());
        let answer = move |request: Request<Incoming>| {
            let call = service.clone().oneshot(request);
            async move { call.await.unwrap_or_else(|never| match never {}) }
        };
        Self { listener: Listener::start(addr, move |stream| serve_http(stream, answer.clone())).await, gate }
    }

    pub fn addr(&self) -> SocketAddr {
        self.listener.addr
    }

    pub fn calls(&self) -> u64 {
        self.gate.calls.load(Ordering::SeqCst)
    }

    /// Decides gRPC checks of TCP connections, which have no headers. They are refused at first.
    pub fn approve_tcp(&self, approve: bool) {
        self.gate.approves_tcp.store(approve, Ordering::SeqCst);
    }

    /// All that each check of a TCP connection has said.
    pub fn tcp_checks(&self) -> Vec<String> {
        self.gate.tcp_checks.lock().expect("no check panics").clone()
    }

    /// The `source.principal` of each gRPC check so far. It is empty for a check that had none.
    pub fn principals(&self) -> BTreeSet<String> {
        self.gate.principals.lock().expect("no check panics").clone()
    }

    pub async fn stop(self) {
        self.listener.stop().await;
    }
}

impl Gate {
    fn check_http(&self, request: &Request<Incoming>) -> Response<String> {
        self.calls.fetch_add(1, Ordering::SeqCst);
        let response = if request.headers().get(GATE_HEADER).is_some_and(|value| value == "open") {
            Response::builder().header(APPROVAL_HEADER, "true")
        } else {
            Response::builder().status(StatusCode::FORBIDDEN)
        };
        response.body(String::new()).expect("a valid response")
    }
}

#[tonic::async_trait]
impl Authorization for Gate {
    async fn check(&self, request: tonic::Request<CheckRequest>) -> Result<tonic::Response<CheckResponse>, Status> {
        self.calls.fetch_add(1, Ordering::SeqCst);
        let check = request.into_inner();
        let source = check.attributes.as_ref().and_then(|it| it.source.clone()).unwrap_or_default();
        self.principals.lock().expect("no check panics").insert(source.principal);
        let approved = match check.attributes.as_ref().and_then(|it| it.request.as_ref()?.http.as_ref()) {
            Some(http) => http.headers.get(GATE_HEADER).is_some_and(|value| value == "open"),
            None => {
                self.tcp_checks.lock().expect("no check panics").push(format!("{check:?}"));
                self.approves_tcp.load(Ordering::SeqCst)
            }
        };
        if !approved {
            return Ok(CheckResponse::with_status(Status::permission_denied("the gate is shut")).into());
        }
        let mut approval = OkHttpResponseBuilder::new();
        approval.add_header(APPROVAL_HEADER, "true", None, false);
        let mut response = CheckResponse::with_status(Status::ok(""));
        response.set_http_response(approval);
        Ok(response.into())
    }
}
