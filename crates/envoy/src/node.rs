//! What a proxy says about itself in its node metadata.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use envoy_types::pb::google::protobuf::Struct;
use prost::Message;
use rbacd_policy::{Labels, Name};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::proto::to_json;

/// Bootstraps are stored by users, so every later release reads each format up to this one.
const FORMAT: u64 = 2;
const SIDECAR_CERT_DIR: &str = "/var/run/rbacd/certs";
const MAX_EXPOSURES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeDescription {
    pub format: u64,
    pub workload: Name,
    #[serde(flatten)]
    pub role: Role,
    /// Holds `cert-chain.pem`, `key.pem` and `root-cert.pem`. Without it the proxy is plaintext only.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cert_dir: Option<String>,
    /// Describes a workload that the source does not have. Believed only in file mode.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub labels: Option<Labels>,
    /// Goes with `labels`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trusted_hops: Option<u32>,
    /// A standalone proxy's bootstrap allows internal listeners, as a sidecar's always does.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub internal_listeners: bool,
    /// Its bootstrap has Envoy send its counters to rbacd.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub counts: bool,
    /// A sidecar's Pod has IPv6, and capture leads that through it too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ipv6: bool,
    /// Envoy's `--drain-time-s`. Known only of an Envoy that rbacd started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drain_time_seconds: Option<u32>,
    /// Of the rbacd that started Envoy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent_version: Option<Box<str>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum Role {
    Sidecar,
    Standalone {
        listen: Vec<Exposure>,
        app_host: String,
    },
    OwnListeners,
    /// It takes tunnels on port 15008 of `address`.
    Waypoint {
        address: IpAddr,
    },
}

impl Role {
    /// It has certificates and internal listeners, whatever its bootstrap says.
    pub(crate) fn is_meshed(&self) -> bool {
        matches!(self, Self::Sidecar | Self::Waypoint { .. })
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum NodeError {
    #[error("its node does not name a workload; make its bootstrap with `rbacd bootstrap`")]
    NoWorkload,
    #[error("its bootstrap has format {0}, and this rbacd reads only 1 to {FORMAT}")]
    Format(Value),
    #[error("its node metadata is invalid: {0}")]
    Metadata(String),
    #[error("a sidecar or waypoint needs certificates")]
    NoCertificates,
    #[error("a standalone proxy listens on 1 to {MAX_EXPOSURES} addresses")]
    ExposureCount,
    #[error("{0} is listened on twice")]
    ListensTwice(SocketAddr),
    #[error("{0} is the application's own address; listen on another port")]
    ListensOnApplication(SocketAddr),
    #[error("{0:?} is neither an IP address nor a host name")]
    Host(String),
    #[error("{0:?} is not ADDR:PORT=WORKLOAD_PORT, such as 127.0.0.1:10087=8110")]
    Exposure(String),
    #[error("{0:?} is not HOST:PORT, such as 127.0.0.1:15010")]
    HostPort(String),
}

impl NodeDescription {
    pub fn new(workload: Name, role: Role) -> Self {
        Self {
            format: FORMAT,
            workload,
            role,
            cert_dir: None,
            labels: None,
            trusted_hops: None,
            internal_listeners: false,
            counts: false,
            ipv6: false,
            drain_time_seconds: None,
            agent_version: None,
        }
    }

    pub(crate) fn decode(node_id: &str, metadata: &[u8]) -> Result<Self, NodeError> {
        let mut metadata = Struct::decode(metadata).map_err(|error| NodeError::Metadata(error.to_string()))?;
        Self::read(node_id, metadata.fields.remove("rbacd").map_or(Value::Null, to_json))
    }

    /// `metadata` is the value under the key `rbacd`, or null.
    pub fn read(node_id: &str, metadata: Value) -> Result<Self, NodeError> {
        if metadata.is_null() {
            return Self::of_istio_sidecar(node_id).ok_or(NodeError::NoWorkload);
        }
        if !matches!(metadata["format"].as_u64(), Some(1..=FORMAT)) {
            return Err(NodeError::Format(metadata["format"].clone()));
        }
        let description: Self =
            serde_json::from_value(metadata).map_err(|error| NodeError::Metadata(error.to_string()))?;
        description.check().map(|()| description)
    }

    /// `sidecar~IP~NAME.NAMESPACE~DOMAIN`.
    fn of_istio_sidecar(node_id: &str) -> Option<Self> {
        let ["sidecar", _, pod, _] = node_id.split('~').collect::<Vec<_>>()[..] else { return None };
        let (name, namespace) = pod.rsplit_once('.')?;
        let workload = format!("{namespace}/{name}").parse().ok()?;
        Some(Self { format: 1, cert_dir: Some(SIDECAR_CERT_DIR.to_owned()), ..Self::new(workload, Role::Sidecar) })
    }

    pub fn check(&self) -> Result<(), NodeError> {
        let Role::Standalone { listen, app_host } = &self.role else {
            let lacks_certificates = self.role.is_meshed() && self.cert_dir.is_none();
            return if lacks_certificates { Err(NodeError::NoCertificates) } else { Ok(()) };
        };
        if listen.is_empty() || listen.len() > MAX_EXPOSURES {
            return Err(NodeError::ExposureCount);
        }
        for (index, exposure) in listen.iter().enumerate() {
            let address = exposure.socket();
            if listen[..index].iter().any(|earlier| earlier.socket() == address) {
                return Err(NodeError::ListensTwice(address));
            }
            let is_app =
                app_host.parse() == Ok(address.ip()) || (address.ip().is_unspecified() && app_host == "127.0.0.1");
            if is_app && listen.iter().any(|other| other.workload_port == address.port()) {
                return Err(NodeError::ListensOnApplication(address));
            }
        }
        if is_host(app_host) { Ok(()) } else { Err(NodeError::Host(app_host.clone())) }
    }

    /// Envoy rejects any change to a bound listener's socket options. One of format 1 may hold listeners without
    /// keepalive, and a release that would send those does not serve format 2.
    pub(crate) fn listens_with_keepalive(&self) -> bool {
        self.format >= 2
    }

    /// An older bootstrap lacks the flag that lets a first HTTP call end without a reset.
    pub(crate) fn balances_requests(&self) -> bool {
        self.format >= 2
    }

    pub(crate) fn has_internal_listeners(&self) -> bool {
        self.role.is_meshed() || self.internal_listeners
    }

    /// With the same profile, both get the same layout.
    pub(crate) fn is_laid_out_like(&self, other: &Self) -> bool {
        (self.format, &self.role, &self.cert_dir, self.internal_listeners, self.ipv6)
            == (other.format, &other.role, &other.cert_dir, other.internal_listeners, other.ipv6)
    }

    pub(crate) fn to_metadata(&self) -> Value {
        json!({"rbacd": self})
    }
}

fn is_host(text: &str) -> bool {
    let is_name = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    is_name || text.parse::<IpAddr>().is_ok()
}

/// `ADDR:PORT=WORKLOAD_PORT`: where Envoy listens, and the port of the workload that it stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Exposure {
    pub address: SocketAddr,
    pub workload_port: u16,
}

impl Exposure {
    /// What Envoy is told to bind: the address without its IPv6 zone.
    pub(crate) fn socket(&self) -> SocketAddr {
        SocketAddr::new(self.address.ip(), self.address.port())
    }
}

impl FromStr for Exposure {
    type Err = NodeError;

    fn from_str(text: &str) -> Result<Self, NodeError> {
        let parse = |(address, port): (&str, &str)| {
            Some(Self { address: address.parse().ok()?, workload_port: port.parse().ok()? })
        };
        let exposure = text.split_once('=').and_then(parse).filter(|e| e.address.port() != 0 && e.workload_port != 0);
        exposure.ok_or_else(|| NodeError::Exposure(text.to_owned()))
    }
}

impl TryFrom<String> for Exposure {
    type Error = NodeError;

    fn try_from(text: String) -> Result<Self, NodeError> {
        text.parse()
    }
}

impl From<Exposure> for String {
    fn from(exposure: Exposure) -> Self {
        format!("{}={}", exposure.address, exposure.workload_port)
    }
}

/// An IP address or a host name, with a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    pub host: String,
    pub port: u16,
}

impl FromStr for HostPort {
    type Err = NodeError;

    fn from_str(text: &str) -> Result<Self, NodeError> {
        let parse = |(host, port): (&str, &str)| {
            Some(Self { host: host.trim_matches(['[', ']']).to_owned(), port: port.parse().ok()? })
        };
        let address = text.rsplit_once(':').and_then(parse).filter(|address| is_host(&address.host));
        address.ok_or_else(|| NodeError::HostPort(text.to_owned()))
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_listening(addresses: [&str; 2]) -> Result<(), NodeError> {
        let listen = addresses.iter().map(|address| format!("{address}=8110").parse().unwrap()).collect();
        let role = Role::Standalone { listen, app_host: "app".to_owned() };
        NodeDescription::new("shop/orders".parse().unwrap(), role).check()
    }

    #[test]
    fn two_spellings_of_one_address_are_refused() {
        for addresses in [["[::]:2", "[::0]:2"], ["[::]:2", "[::%1]:2"], ["[::%1]:2", "[::%2]:2"]] {
            assert_eq!(
                check_listening(addresses).unwrap_err().to_string(),
                "[::]:2 is listened on twice",
                "{addresses:?}"
            );
        }
        assert_eq!(check_listening(["[::%1]:2", "[::%1]:3"]), Ok(()));
    }
}
