//! Requests to an [`App`](crate::App) that stay open.

use std::net::SocketAddr;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy, sink};
use tokio::task::JoinHandle;

use super::{Client, Request};
use crate::apps::KEEP_OPEN_HEADER;
use crate::wait::{eventually, in_time};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamKind {
    WebSocket,
    /// An HTTP/1.1 response without an end, as server-sent events are.
    Events,
    /// An HTTP/1.1 request without an end, and so without a response.
    Upload,
    /// Open both ways over HTTP/2, as a streaming gRPC call is.
    Call,
}

/// Dropping it closes it.
pub struct OpenStream(JoinHandle<()>);

impl OpenStream {
    pub fn is_open(&self) -> bool {
        !self.0.is_finished()
    }

    pub async fn wait_closed(&self) {
        eventually("the stream is closed", async || !self.is_open()).await;
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Client {
    /// On a connection of its own. Panics if the proxy refuses it.
    pub async fn open(&self, addr: SocketAddr, kind: StreamKind, request: &Request) -> OpenStream {
        let kept_open = request.clone().header(KEEP_OPEN_HEADER, "true");
        let opening = async {
            match kind {
                StreamKind::WebSocket => {
                    let upgrade = kept_open.header("connection", "upgrade").header("upgrade", "websocket");
                    self.open_http1(addr, &upgrade, 101).await
                }
                StreamKind::Events => self.open_http1(addr, &kept_open, 200).await,
                StreamKind::Upload => {
                    let upload =
                        request.clone().header("transfer-encoding", "chunked").header("expect", "100-continue");
                    self.open_http1(addr, &upload, 100).await
                }
                StreamKind::Call => self.open_http2(addr, &kept_open).await,
            }
        };
        in_time("the stream opens", opening).await
    }

    async fn open_http1(&self, addr: SocketAddr, request: &Request, status: u16) -> OpenStream {
        let (link, _) = self.connect(addr, &["istio-http/1.1", "istio", "http/1.1"]).await;
        let mut stream = BufReader::new(link.unwrap_or_else(|reply| panic!("cannot connect: {reply:?}")));
        stream.write_all(request.to_http1().as_bytes()).await.expect("the request is sent");
        stream.flush().await.expect("the request is sent");
        let mut line = String::new();
        stream.read_line(&mut line).await.expect("an answer");
        assert!(line.starts_with(&format!("HTTP/1.1 {status} ")), "{request:?} was answered with {line:?}");
        OpenStream(tokio::spawn(async move { _ = copy(&mut stream, &mut sink()).await }))
    }

    async fn open_http2(&self, addr: SocketAddr, request: &Request) -> OpenStream {
        let (link, _) = self.connect(addr, &["istio-h2", "istio", "h2"]).await;
        let stream = link.unwrap_or_else(|reply| panic!("cannot connect: {reply:?}"));
        let (sender, connection) = h2::client::handshake(stream).await.expect("an HTTP/2 handshake");
        tokio::spawn(connection);
        let head = request.to_http2().expect("a request that HTTP/2 can carry");
        let mut sender = sender.ready().await.expect("room for a stream");
        let (response, upload) = sender.send_request(head, false).expect("the request is sent");
        let response = response.await.expect("an answer");
        assert_eq!(response.status(), 200, "{request:?}");
        OpenStream(tokio::spawn(async move {
            let (mut body, _upload) = (response.into_body(), upload);
            while let Some(Ok(_)) = body.data().await {}
        }))
    }
}
