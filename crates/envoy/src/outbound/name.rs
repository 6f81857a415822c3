//! The names of a destination's clusters.

use std::{fmt, net::SocketAddr};

const PREFIX: &str = "outbound|";

/// The name under which a sidecar asks for the address that its application dialled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DestinationName {
    pub address: SocketAddr,
    pub stage: Stage,
}

/// How far a call has come when it needs the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Stage {
    /// A new connection.
    Dialled,
    /// A connection that has been through the sniffer.
    Sniffed,
    /// One request.
    Http,
    /// As `Dialled`, with the proxy's Unix time in tens of seconds. Envoy asks for a name once in its life, so it needs
    /// a new one for a destination that has been released.
    Lookup(u64),
}

impl DestinationName {
    pub fn parse(name: &str) -> Option<Self> {
        let rest = name.strip_prefix(PREFIX)?;
        let (address, stage) = match rest.split_once('|') {
            None => (rest, Stage::Dialled),
            Some((address, "sniffed")) => (address, Stage::Sniffed),
            Some((address, "http")) => (address, Stage::Http),
            Some((address, time)) => (address, Stage::Lookup(time.parse().ok()?)),
        };
        let parsed = stage.of(address.parse().ok()?);
        (parsed.to_string() == name).then_some(parsed)
    }
}

impl Stage {
    pub fn of(self, address: SocketAddr) -> DestinationName {
        DestinationName { address, stage: self }
    }

    /// `address` may be one of Envoy's format strings.
    pub(super) fn name(self, address: impl fmt::Display) -> String {
        match self {
            Self::Dialled => format!("{PREFIX}{address}"),
            Self::Sniffed => format!("{PREFIX}{address}|sniffed"),
            Self::Http => format!("{PREFIX}{address}|http"),
            Self::Lookup(time) => format!("{PREFIX}{address}|{time}"),
        }
    }
}

impl fmt::Display for DestinationName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.stage.name(self.address))
    }
}
