//! Speaks HTTP or gRPC on an open connection.

use std::{convert::Infallible, pin::Pin, time::Duration};

use axum::{extract::Request, response::Response};
use futures::{FutureExt, future::BoxFuture};
use hyper::{body::Incoming, rt::Executor, server::conn::http2, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{call::Answer, limits::Protocol, one_task::OneTask, small_frames::SmallFrames};

const MAX_HEAD_BYTES: usize = 64 << 10;
/// What an HTTP/2 caller may send before a handler reads it.
const WINDOW_BYTES: u32 = 128 << 10;
const MAX_HTTP_STREAMS: u32 = 200;
const MAX_GRPC_STREAMS: u32 = 64;
/// Pings are nearly all that an idle fleet costs.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(45);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(10);

/// Until the caller leaves, or `stop` ends and the requests under way are answered.
pub(crate) fn speak<F: Future<Output = Result<Response<Answer>, Infallible>> + Send + 'static>(
    protocol: Protocol,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    answer: impl Fn(Request<Incoming>) -> F + Send + 'static,
    stop: impl Future<Output = ()> + Send + 'static,
) -> BoxFuture<'static, ()> {
    match protocol {
        Protocol::Http => {
            let mut http = auto::Builder::new(TokioExecutor::new());
            // Without `writev`, an answer is copied to a buffer in which it no longer counts as unread.
            http.http1().max_buf_size(MAX_HEAD_BYTES).writev(true);
            http.http2().initial_connection_window_size(WINDOW_BYTES).initial_stream_window_size(WINDOW_BYTES);
            http.http2().timer(TokioTimer::new()).max_concurrent_streams(MAX_HTTP_STREAMS);
            let connection = http.serve_connection(TokioIo::new(stream), service_fn(answer)).into_owned();
            until_stopped(Box::pin(connection), auto::Connection::graceful_shutdown, stop).boxed()
        }
        Protocol::Grpc => {
            let task = OneTask::default();
            let mut http = http2::Builder::new(task.clone());
            http.timer(TokioTimer::new()).max_concurrent_streams(MAX_GRPC_STREAMS);
            http.keep_alive_interval(KEEPALIVE_INTERVAL).keep_alive_timeout(KEEPALIVE_TIMEOUT);
            let connection = http.serve_connection(TokioIo::new(SmallFrames::new(stream)), service_fn(answer));
            task.execute(until_stopped(Box::pin(connection), http2::Connection::graceful_shutdown, stop));
            task.run().boxed()
        }
    }
}

async fn until_stopped<C: Future>(
    mut connection: Pin<Box<C>>,
    shut_down: fn(Pin<&mut C>),
    stop: impl Future<Output = ()>,
) {
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        () = stop => {}
    }
    shut_down(connection.as_mut());
    connection.await;
}
