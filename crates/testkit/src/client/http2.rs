use bytes::Bytes;
use h2::client::SendRequest;

use super::{Link, Reply, Request, Response, ServerCertificate, Stream};
use crate::wait::in_time;

/// One HTTP/2 connection. Its clones share it.
#[derive(Clone)]
pub struct Http2Connection {
    link: Link<SendRequest<Bytes>>,
    certificate: Option<ServerCertificate>,
}

impl Http2Connection {
    pub(super) async fn new(link: Link<Box<dyn Stream>>, certificate: Option<ServerCertificate>) -> Self {
        let handshake = async {
            let (sender, connection) = h2::client::handshake(link?).await.map_err(Reply::closed)?;
            // Ends when the last sender is dropped.
            tokio::spawn(connection);
            Ok(sender)
        };
        Self { link: in_time("an HTTP/2 handshake", handshake).await, certificate }
    }

    /// Panics unless [`Request::fits_http2`], rather than send something else.
    pub async fn send(&self, request: &Request) -> Reply {
        let head = request.to_http2().unwrap_or_else(|| panic!("HTTP/2 cannot carry this unchanged: {request:?}"));
        let sender = match &self.link {
            Ok(sender) => sender.clone(),
            Err(failure) => return failure.clone(),
        };
        match in_time("an HTTP/2 response", exchange(sender, head)).await {
            Ok(response) => Reply::Response(response),
            Err(error) if error.is_reset() => Reply::Reset(error.to_string()),
            Err(error) if error.is_io() || error.is_go_away() => Reply::closed(error),
            Err(error) if self.is_closed().await => Reply::closed(error),
            Err(error) => panic!("cannot send {request:?} over HTTP/2: {error}"),
        }
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.send(&Request::get(path)).await
    }

    pub fn server_certificate(&self) -> Option<&ServerCertificate> {
        self.certificate.as_ref()
    }

    async fn is_closed(&self) -> bool {
        match &self.link {
            Ok(sender) => sender.clone().ready().await.is_err(),
            Err(_) => true,
        }
    }
}

async fn exchange(sender: SendRequest<Bytes>, head: http::Request<()>) -> Result<Response, h2::Error> {
    let (response, _) = sender.ready().await?.send_request(head, true)?;
    let (head, mut data) = response.await?.into_parts();
    let mut body = Vec::new();
    while let Some(chunk) = data.data().await {
        let chunk = chunk?;
        data.flow_control().release_capacity(chunk.len())?;
        body.extend(chunk);
    }
    let body = String::from_utf8_lossy(&body).into_owned();
    Ok(Response { status: head.status.as_u16(), headers: head.headers, body })
}
