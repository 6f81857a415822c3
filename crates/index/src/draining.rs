//! The filter chains that a proxy is draining. Envoy asks for their filters until it has closed their connections.

use std::fmt;

use rbacd_policy::Transport;
use serde::{Deserialize, Serialize};

/// Connections that earlier policies admitted, and that Envoy closes when its drain time ends.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Drain {
    /// `None` stands for the ports that no Service or PeerAuthentication names.
    pub port: Option<u16>,
    pub transport: Transport,
}

impl fmt::Display for Drain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.transport {
            Transport::Http => "HTTP streams",
            Transport::Tcp => "TCP connections",
        };
        match self.port {
            Some(port) => write!(f, "{what} on port {port}"),
            None => write!(f, "{what} on undeclared ports"),
        }
    }
}
