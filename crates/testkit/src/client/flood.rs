//! Callers who start something and never finish it.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncWriteExt, copy, sink};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::Client;
use crate::wait::in_time;

const ATTEMPTS: usize = 100;
const PAUSE: Duration = Duration::from_secs(1);

/// Dropping it closes its connections.
pub struct Flood {
    _callers: JoinSet<()>,
}

impl Client {
    /// `count` callers send `start` and then nothing. One whose connection is closed comes back after a second.
    /// Returns when each has sent it once, or failed to.
    pub async fn flood(&self, addr: SocketAddr, count: usize, start: impl Into<Bytes>) -> Flood {
        assert!(addr.ip().is_loopback(), "{addr} is not on loopback");
        let most = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).expect("the hard limit of open files");
        let (start, mut callers, mut all_sent) = (start.into(), JoinSet::new(), Vec::new());
        for _ in 0..count {
            let (client, start, (sending, sent)) = (self.clone(), start.clone(), oneshot::channel::<()>());
            all_sent.push(sent);
            callers.spawn(async move {
                let mut sending = Some(sending);
                for _ in 0..ATTEMPTS {
                    let first = sending.take();
                    if let (Ok(mut stream), _) = client.connect(addr, &["http/1.1"]).await
                        && stream.write_all(&start).await.is_ok()
                        && stream.flush().await.is_ok()
                    {
                        drop(first);
                        let _ = copy(&mut stream, &mut sink()).await;
                    }
                    tokio::time::sleep(PAUSE).await;
                }
            });
        }
        in_time("the flood is sent", join_all(all_sent)).await;
        Flood { _callers: callers }
    }
}

impl Flood {
    /// What opens an HTTP/2 connection, with no stream.
    pub const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

    pub fn unfinished_headers(path: &str, bytes: usize) -> String {
        format!("GET {path} HTTP/1.1\r\nx-long: {}", "x".repeat(bytes))
    }

    pub fn unfinished_body(path: &str, bytes: usize) -> String {
        let headers = format!("host: localhost\r\ncontent-type: application/json\r\ncontent-length: {}", bytes + 1);
        format!("POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{}", " ".repeat(bytes))
    }
}
