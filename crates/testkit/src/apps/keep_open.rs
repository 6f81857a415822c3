//! The app's end of a stream that lasts until the proxy or the caller ends it.

use std::pin::Pin;
use std::task::{Context, Poll};

use http::{Request, Response};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper_util::rt::TokioIo;
use tokio::io::{copy, sink};

/// Asks the app for an answer that never ends.
pub(crate) const KEEP_OPEN_HEADER: &str = "x-keep-open";

/// Holds the request's body, since dropping that would end the stream.
pub(super) struct Endless {
    _request: Incoming,
}

impl Body for Endless {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        Poll::Pending
    }
}

pub(super) fn answer(mut request: Request<Incoming>) -> Response<Endless> {
    let mut response = Response::builder();
    if let Some(protocol) = request.headers().get("upgrade").cloned() {
        response = response.status(101).header("connection", "upgrade").header("upgrade", protocol);
        let upgrade = hyper::upgrade::on(&mut request);
        tokio::spawn(async move { copy(&mut TokioIo::new(upgrade.await.ok()?), &mut sink()).await.ok() });
    }
    response.body(Endless { _request: request.into_body() }).expect("a valid response")
}
