//! The filter chains that a proxy is draining. Envoy asks for their filters until it has closed their connections.

use std::{collections::BTreeSet, fmt};

use rbacd_envoy::{FilterName, Ports};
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

/// `current_epoch` is `None` for a chain that no listener has.
pub(crate) fn drains(
    asked_for: impl Iterator<Item = FilterName>,
    current_epoch: impl Fn(&Ports, Transport) -> Option<u32>,
) -> BTreeSet<Drain> {
    let drain = |name: FilterName| {
        let (ports, transport, epoch) = match name {
            FilterName::Http { ports, epoch } => (ports, Transport::Http, epoch),
            FilterName::Tcp { ports, epoch, .. } => (ports, Transport::Tcp, epoch),
            FilterName::Inspector(_) => return None,
        };
        let port = if let Ports::One(port) = ports { Some(port) } else { None };
        (current_epoch(&ports, transport) != Some(epoch)).then_some(Drain { port, transport })
    };
    asked_for.filter_map(drain).collect()
}
