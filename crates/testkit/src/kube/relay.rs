use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt};
use http::header::{ACCEPT, CONTENT_TYPE, RETRY_AFTER};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::Kube;
use crate::Loopback;
use crate::apps::{Listener, serve_http};

type Body = StreamBody<BoxStream<'static, Result<Frame<Bytes>, Infallible>>>;

#[derive(Clone, Copy, PartialEq)]
pub enum ApiFault {
    /// Every request is answered with 429.
    Throttled,
    /// Every watch asks for the oldest version, which the server has long forgotten.
    ExpiredWatches,
}

/// Passes requests on to the API as its administrator, with a fault on demand.
pub struct ApiRelay {
    fault: watch::Sender<Option<ApiFault>>,
    kubeconfig: PathBuf,
    _listener: Listener,
}

struct Upstream {
    http: reqwest::Client,
    url: String,
    token: String,
}

impl Kube {
    pub async fn relay(&self) -> ApiRelay {
        let plane = &self.control_plane;
        let upstream =
            Arc::new(Upstream { http: plane.client(), url: plane.url(), token: plane.admin_token().to_owned() });
        let (fault, state) = watch::channel(None);
        let answer = move |request| upstream.clone().answer(request, state.clone());
        let address = Loopback::unique().port(8001);
        let listener = Listener::start(address, move |stream| serve_http(stream, answer.clone())).await;
        let mut config: Value = serde_json::from_str(&plane.kubeconfig("unused")).expect("a kubeconfig");
        config["clusters"][0]["cluster"] = json!({ "server": format!("http://{address}") });
        ApiRelay { fault, kubeconfig: self.files.write("relayed", config.to_string()), _listener: listener }
    }
}

impl ApiRelay {
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// Also ends the open watches, as the server does from time to time.
    pub fn set(&self, fault: Option<ApiFault>) {
        self.fault.send_replace(fault);
    }
}

impl Upstream {
    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        mut state: watch::Receiver<Option<ApiFault>>,
    ) -> Response<Body> {
        let fault = *state.borrow_and_update();
        if fault == Some(ApiFault::Throttled) {
            return failure(StatusCode::TOO_MANY_REQUESTS, "Too many requests, please try again later.");
        }
        let (head, body) = request.into_parts();
        let mut url: reqwest::Url = format!("{}{}", self.url, head.uri).parse().expect("a URL");
        let is_watch = url.query_pairs().any(|(key, _)| key == "watch");
        if is_watch && fault == Some(ApiFault::ExpiredWatches) {
            let others: Vec<_> = url.query_pairs().into_owned().filter(|(key, _)| key != "resourceVersion").collect();
            url.query_pairs_mut().clear().extend_pairs(others).append_pair("resourceVersion", "1");
        }
        let mut outgoing = self.http.request(head.method, url).bearer_auth(&self.token);
        for (name, value) in head.headers.iter().filter(|(name, _)| [ACCEPT, CONTENT_TYPE].contains(name)) {
            outgoing = outgoing.header(name, value);
        }
        let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
        let answer = match outgoing.body(body).send().await {
            Ok(answer) => answer,
            Err(error) => return failure(StatusCode::BAD_GATEWAY, &error.to_string()),
        };
        let status = answer.status();
        let chunks = stream::unfold(answer, |mut answer| async { Some((answer.chunk().await.ok()??, answer)) });
        if is_watch {
            response(status, chunks.take_until(async move { state.changed().await }).boxed())
        } else {
            response(status, chunks.boxed())
        }
    }
}

fn failure(code: StatusCode, message: &str) -> Response<Body> {
    let status = json!({ "kind": "Status", "status": "Failure", "code": code.as_u16(), "message": message });
    let mut response = response(code, stream::iter([status.to_string().into()]).boxed());
    response.headers_mut().insert(RETRY_AFTER, 1.into());
    response
}

fn response(status: StatusCode, chunks: BoxStream<'static, Bytes>) -> Response<Body> {
    let body = StreamBody::new(chunks.map(|chunk| Ok(Frame::data(chunk))).boxed());
    Response::builder().status(status).header(CONTENT_TYPE, "application/json").body(body).expect("a valid response")
}
