use std::time::Duration;

/// What a port allows the connections in its lobby.
#[derive(Clone, Copy)]
pub struct Limits {
    pub protocol: Protocol,
    pub connections: usize,
    /// Of unanswered requests and unread answers, over all those connections.
    pub bytes: usize,
    /// How long a connection is safe from a newcomer, who waits meanwhile in the kernel's queue.
    /// Without it, the proxies of a fleet that connects at once would shed each other. An address that floods loses it.
    pub grace: Duration,
    /// For the handshake and the headers of the first request.
    pub head: Duration,
    pub body: Duration,
    /// For the answer to be made, and again for it to be read and the next request's headers to come.
    pub idle: Duration,
}

#[derive(Clone, Copy)]
pub enum Protocol {
    /// HTTP/1 and HTTP/2.
    Http,
    /// HTTP/2 with keepalives.
    Grpc,
}

impl Limits {
    pub const HTTP: Self = Self {
        protocol: Protocol::Http,
        connections: 1024,
        bytes: 64 << 20,
        grace: Duration::ZERO,
        head: Duration::from_secs(10),
        body: Duration::from_secs(30),
        // The API server keeps a connection for 90 s, and does not repeat a call that crosses our closing it.
        idle: Duration::from_secs(120),
    };
}

/// Why a connection was closed, or a stream refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Excess {
    Connections,
    Bytes,
    Deadline,
    OpenFiles,
}
