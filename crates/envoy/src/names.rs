//! The names of filter resources. Each says what it holds, so any replica can answer for any name.

use std::{collections::BTreeSet, fmt};

/// The workload ports that a filter chain guards.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Ports {
    One(u16),
    /// The exceptions are part of the name. Otherwise a port that gets a chain of its own would lose its rules on
    /// connections that are still open on this one.
    AllBut(BTreeSet<u16>),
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
        let ports = match *parts.get(1)? {
            "any" => Ports::AllBut(BTreeSet::new()),
            text => match text.strip_prefix("any-but-") {
                Some(list) => Ports::AllBut(list.split('-').map(str::parse).collect::<Result<_, _>>().ok()?),
                None => Ports::One(text.parse().ok()?),
            },
        };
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
            "rbacd.tcp.9000.deny",
            "rbacd.tcp.any-but-80-443.allow.2",
        ] {
            assert_eq!(FilterName::parse(name).unwrap().to_string(), name);
        }
        let near_misses = ["http.080", "http.+80", "http.80.0", "http.65536", "udp.1.deny", "tcp.1", "tcp.1.deny.0"];
        for name in near_misses.into_iter().chain(["http.any-but-", "http.any-but-443-80", ""]) {
            assert_eq!(FilterName::parse(&format!("rbacd.{name}")), None, "{name}");
        }
    }
}
