use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Link, Reply, ServerCertificate, Stream, Verdict};
use crate::apps::GREETING;
use crate::wait::in_time;

/// Starts with bytes that no sniffer can take for HTTP or TLS.
const PROBE: &[u8] = b"\x00\x00 is anyone there?\r\n";

/// One connection to an echo app.
pub struct TcpConnection {
    link: Link<Box<dyn Stream>>,
    certificate: Option<ServerCertificate>,
}

impl TcpConnection {
    pub(super) fn new(link: Link<Box<dyn Stream>>, certificate: Option<ServerCertificate>) -> Self {
        Self { link, certificate }
    }

    /// `Allow` if the bytes sent come back, else `Closed` or `Unreachable`. Panics if other bytes come back.
    pub async fn round_trip(&mut self) -> Verdict {
        let stream = match &mut self.link {
            Ok(stream) => stream,
            Err(failure) => return failure.verdict(),
        };
        match in_time("a TCP echo", echo(stream)).await {
            Ok(answer) if answer == PROBE => Verdict::Allow,
            Ok(answer) => panic!("expected an echo, got {:?}", String::from_utf8_lossy(&answer)),
            Err(error) => {
                self.link = Err(Reply::closed(error));
                Verdict::Closed
            }
        }
    }

    /// `Allow` if anything at all comes back. `sent` may be empty, for a server that speaks first.
    pub async fn answer_to(&mut self, sent: &[u8]) -> Verdict {
        let stream = match &mut self.link {
            Ok(stream) => stream,
            Err(failure) => return failure.verdict(),
        };
        let exchange = async {
            stream.write_all(sent).await?;
            stream.flush().await?;
            stream.read_u8().await
        };
        in_time("an answer over TCP", exchange).await.map_or(Verdict::Closed, |_| Verdict::Allow)
    }

    /// The same for a caller that ends its side at once.
    pub async fn answer_to_last(&mut self, sent: &[u8]) -> Verdict {
        if let Ok(stream) = &mut self.link {
            stream.write_all(sent).await.and(stream.shutdown().await).ok();
        }
        match &mut self.link {
            Ok(stream) => in_time("an answer", stream.read_u8()).await.map_or(Verdict::Closed, |_| Verdict::Allow),
            Err(failure) => failure.verdict(),
        }
    }

    /// `Allow` if an app that speaks first is heard, else `Closed` or `Unreachable`. Sends nothing.
    pub async fn greeting(&mut self) -> Verdict {
        let stream = match &mut self.link {
            Ok(stream) => stream,
            Err(failure) => return failure.verdict(),
        };
        let mut heard = [0; GREETING.len()];
        if let Err(error) = in_time("a greeting", stream.read_exact(&mut heard)).await {
            self.link = Err(Reply::closed(error));
            return Verdict::Closed;
        }
        assert_eq!(heard, GREETING);
        Verdict::Allow
    }

    /// A failure shows in the next read.
    pub async fn send(&mut self, bytes: &[u8]) {
        if let Ok(stream) = &mut self.link {
            stream.write_all(bytes).await.and(stream.flush().await).ok();
        }
    }

    /// Waits, without sending anything, until the other side closes the connection.
    pub async fn wait_closed(&mut self) {
        match &mut self.link {
            Ok(stream) => {
                // A reset is as good as an orderly end.
                in_time("the TCP connection is closed", stream.read_to_end(&mut Vec::new())).await.ok();
                self.link = Err(Reply::closed("end of stream"));
            }
            Err(Reply::Unreachable(cause)) => panic!("the connection was never open: {cause}"),
            Err(_) => {}
        }
    }

    pub fn server_certificate(&self) -> Option<&ServerCertificate> {
        self.certificate.as_ref()
    }
}

async fn echo(stream: &mut Box<dyn Stream>) -> io::Result<Vec<u8>> {
    stream.write_all(PROBE).await?;
    stream.flush().await?;
    let mut answer = vec![0; PROBE.len()];
    stream.read_exact(&mut answer).await?;
    Ok(answer)
}
