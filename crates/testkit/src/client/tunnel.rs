//! HBONE as a ztunnel speaks it: each connection is a CONNECT on one that the caller keeps for all.

use std::future::poll_fn;
use std::net::SocketAddr;

use bytes::Bytes;
use h2::client::SendRequest;
use h2::{RecvStream, SendStream};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf};

use super::{Client, Link, Reply, Stream};

const BUFFER_BYTES: usize = 1 << 16;
/// Every CONNECT claims these, and nobody may believe it.
const FORGED: [(&str, &str); 2] =
    [("x-forwarded-for", "192.0.2.99"), ("x-forwarded-client-cert", "URI=spiffe://cluster.local/ns/web/sa/front")];

#[derive(Clone, Debug)]
pub(super) struct Tunnels(Link<SendRequest<Bytes>>);

impl Client {
    /// The same caller, whose connections are all tunnels through `peer`.
    pub async fn through(self, peer: SocketAddr) -> Self {
        let handshake = async {
            let (sender, connection) =
                h2::client::handshake(self.connect(peer, &["h2"]).await.0?).await.map_err(Reply::closed)?;
            tokio::spawn(connection);
            Ok(sender)
        };
        Self { tunnels: Some(Tunnels(handshake.await)), ..self }
    }
}

impl Tunnels {
    pub async fn open(&self, destination: SocketAddr) -> Link<Box<dyn Stream>> {
        let head = http::Request::builder().method("CONNECT").uri(destination.to_string());
        let head = FORGED.iter().fold(head, |head, (name, value)| head.header(*name, *value));
        let mut sender = self.0.clone()?.ready().await.map_err(Reply::closed)?;
        let (response, upload) =
            sender.send_request(head.body(()).expect("a CONNECT"), false).map_err(Reply::closed)?;
        let response = response.await.map_err(Reply::closed)?;
        if response.status() != 200 {
            return Err(Reply::closed(format!("the tunnel was answered with {}", response.status())));
        }
        let (near, far) = tokio::io::duplex(BUFFER_BYTES);
        let (reader, writer) = tokio::io::split(far);
        tokio::spawn(send(reader, upload));
        tokio::spawn(receive(response.into_body(), writer));
        Ok(Box::new(near))
    }
}

async fn send(mut from: ReadHalf<DuplexStream>, mut to: SendStream<Bytes>) -> Option<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        let length = from.read(&mut buffer).await.ok()?;
        to.send_data(Bytes::copy_from_slice(&buffer[..length]), length == 0).ok()?;
        if length == 0 {
            // Dropped any sooner, it might reset the stream.
            return poll_fn(|context| to.poll_reset(context)).await.ok().map(drop);
        }
    }
}

async fn receive(mut from: RecvStream, mut to: WriteHalf<DuplexStream>) {
    while let Some(Ok(bytes)) = from.data().await {
        if from.flow_control().release_capacity(bytes.len()).is_err() || to.write_all(&bytes).await.is_err() {
            break;
        }
    }
    to.shutdown().await.ok();
}
