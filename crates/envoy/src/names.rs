//! The names of filter resources. Each says what it holds, so any replica can answer for any name.

use std::{collections::BTreeSet, fmt, sync::Arc};

use rbacd_policy::Fronted;

/// The workload ports that a filter chain guards.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Ports {
    One(u16),
    /// The exceptions are part of the name. Otherwise a port that gets a chain of its own would lose its rules on
    /// connections that are still open on this one.
    AllBut(BTreeSet<u16>),
    /// Either of those, for callers that come through a tunnel: of a sidecar's own workload, or of what is behind a
    /// waypoint. Their filters find the caller in another place, and so must never share a name with the others.
    Tunnelled(Arc<(Option<Fronted>, Ports)>),
}

/// How the connections of a filter chain arrive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Via {
    #[default]
    Socket,
    Tunnel,
}

impl Ports {
    pub fn tunnelled(self, fronted: Option<Fronted>) -> Self {
        Self::Tunnelled(Arc::new((fronted, self)))
    }

    /// `None` for a chain of all other ports.
    pub fn number(&self) -> Option<u16> {
        match self {
            Self::One(port) => Some(*port),
            Self::AllBut(_) => None,
            Self::Tunnelled(inner) => inner.1.number(),
        }
    }

    pub fn contains(&self, port: u16) -> bool {
        match self {
            Self::One(own) => *own == port,
            Self::AllBut(others) => !others.contains(&port),
            Self::Tunnelled(inner) => inner.1.contains(port),
        }
    }

    pub fn fronted(&self) -> Option<&Fronted> {
        if let Self::Tunnelled(inner) = self { inner.0.as_ref() } else { None }
    }

    pub fn via(&self) -> Via {
        if let Self::Tunnelled(_) = self { Via::Tunnel } else { Via::Socket }
    }

    /// `8080`, `any-but-80-443`, `8080@tunnel` or `80@service/shop/orders`. A name's dots are written as `~`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (numbers, place) = text.split_once('@').map_or((text, None), |(numbers, place)| (numbers, Some(place)));
        let ports = match numbers.strip_prefix("any-but-") {
            _ if numbers == "any" => Self::AllBut(BTreeSet::new()),
            Some(list) => Self::AllBut(list.split('-').map(str::parse).collect::<Result<_, _>>().ok()?),
            None => Self::One(numbers.parse().ok()?),
        };
        Some(match place {
            None => ports,
            Some("tunnel") => ports.tunnelled(None),
            Some(fronted) => ports.tunnelled(Some(fronted.replace('~', ".").parse().ok()?)),
        })
    }
}

/// The filters of a TCP chain, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum TcpSlot {
    /// All the rules, for the decision before the application is dialled. The others wait for the first byte.
    Gate,
    /// AUDIT rules, and the CUSTOM rules that switch the next filter on.
    Mark,
    Custom,
    Deny,
    Allow,
}

impl TcpSlot {
    pub const ALL: [Self; 5] = [Self::Gate, Self::Mark, Self::Custom, Self::Deny, Self::Allow];
    /// A listener of the user's own must have these.
    pub const REQUIRED: [Self; 4] = [Self::Mark, Self::Custom, Self::Deny, Self::Allow];

    fn word(self) -> &'static str {
        match self {
            Self::Gate => "gate",
            Self::Mark => "mark",
            Self::Custom => "custom",
            Self::Deny => "deny",
            Self::Allow => "allow",
        }
    }
}

/// `rbacd.http.8080`, `rbacd.tcp.9000.deny`, `rbacd.tcp.any-but-80-443.allow.2`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum FilterName {
    /// A new epoch drains the chain, which ends its open streams. Every epoch has the same, current rules.
    Http { ports: Ports, epoch: u32 },
    /// `rbacd.sni.9000`, a listener filter.
    Inspector(Ports),
    /// A new epoch gives the chain new names, which makes Envoy swap it at once and drain the old one.
    Tcp { ports: Ports, slot: TcpSlot, epoch: u32 },
}

impl FilterName {
    pub fn parse(name: &str) -> Option<Self> {
        let parts: Vec<&str> = name.strip_prefix("rbacd.")?.split('.').collect();
        let ports = Ports::parse(parts.get(1)?)?;
        let parsed = match parts[0] {
            "http" => Self::Http { ports, epoch: parts.get(2).map_or(Ok(0), |epoch| epoch.parse()).ok()? },
            "sni" => Self::Inspector(ports),
            _ => Self::Tcp {
                ports,
                slot: TcpSlot::ALL.into_iter().find(|slot| parts.get(2) == Some(&slot.word()))?,
                epoch: parts.get(3).map_or(Ok(0), |epoch| epoch.parse()).ok()?,
            },
        };
        (parsed.to_string() == name).then_some(parsed)
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(port) => port.fmt(f),
            Self::AllBut(ports) => {
                f.write_str(if ports.is_empty() { "any" } else { "any-but" })?;
                ports.iter().try_for_each(|port| write!(f, "-{port}"))
            }
            Self::Tunnelled(inner) => match &**inner {
                (None, ports) => write!(f, "{ports}@tunnel"),
                (Some(fronted), ports) => write!(f, "{ports}@{}", fronted.to_string().replace('.', "~")),
            },
        }
    }
}

impl fmt::Display for FilterName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Http { ports, epoch: 0 } => write!(f, "rbacd.http.{ports}"),
            Self::Http { ports, epoch } => write!(f, "rbacd.http.{ports}.{epoch}"),
            Self::Inspector(ports) => write!(f, "rbacd.sni.{ports}"),
            Self::Tcp { ports, slot, epoch: 0 } => write!(f, "rbacd.tcp.{ports}.{}", slot.word()),
            Self::Tcp { ports, slot, epoch } => write!(f, "rbacd.tcp.{ports}.{}.{epoch}", slot.word()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_filter_has_one_spelling() {
        for name in [
            "rbacd.http.80",
            "rbacd.sni.443",
            "rbacd.http.any",
            "rbacd.http.any-but-80@tunnel.3",
            "rbacd.tcp.9000@service/shop/orders.deny",
            "rbacd.http.80@workload/shop/orders~v2",
            "rbacd.tcp.9000.deny",
            "rbacd.tcp.any-but-80-443.allow.2",
        ] {
            assert_eq!(FilterName::parse(name).unwrap().to_string(), name);
        }
        let near_misses = ["http.080", "http.+80", "http.80.0", "http.65536", "udp.1.deny", "tcp.1", "tcp.1.deny.0"];
        for name in
            near_misses.into_iter().chain(["http.any-but-", "http.any-but-443-80", "http.80@", "http.80@service/a", ""])
        {
            assert_eq!(FilterName::parse(&format!("rbacd.{name}")), None, "{name}");
        }
    }
}
