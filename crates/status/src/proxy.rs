//! What is known about a proxy.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::SocketAddr,
    sync::Arc,
};

use jiff::Timestamp;
use rbacd_policy::{Kind, Meta, Name, Transport};
use serde::{Deserialize, Serialize};
use strum::{Display, IntoStaticStr};

/// The `kind` of a proxy whose listeners are its user's.
pub const OWN_LISTENERS: &str = "own-listeners";
pub const SIDECAR: &str = "sidecar";
/// A node's proxy, listed under its own Pod, which it does not guard.
pub const ZTUNNEL: &str = "ztunnel";
/// What a ztunnel holds for one Pod of its node, listed under that Pod.
pub const AMBIENT: &str = "ambient";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, Display, IntoStaticStr)]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
pub enum ProxyState {
    /// It enforces the current configuration on every new request and connection.
    Synced,
    Stale,
    Error,
    #[serde(rename = "NOT SENT")]
    #[strum(serialize = "NOT SENT")]
    NotSent,
    Disconnected,
}

impl ProxyState {
    pub const ALL: [Self; 5] = [Self::Synced, Self::Stale, Self::Error, Self::NotSent, Self::Disconnected];
    pub const WORST_FIRST: [Self; 5] = [Self::Error, Self::Stale, Self::NotSent, Self::Disconnected, Self::Synced];
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyRevision {
    pub kind: String,
    pub name: Name,
    /// Kubernetes' count of edits to the spec. Files have none.
    pub generation: Option<i64>,
    /// Changes with the spec and with the dry-run annotation.
    pub digest: Arc<str>,
}

impl PolicyRevision {
    pub fn new(kind: Kind, meta: &Meta) -> Self {
        Self {
            kind: kind.to_string(),
            name: meta.name.clone(),
            generation: meta.generation,
            digest: meta.digest.clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProxyStatus {
    pub id: String,
    pub workload: Option<Name>,
    /// Its workload's Deployment or other owner, or else the workload itself. Only `GET /v1/proxies` fills it in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub owner: Option<Name>,
    pub state: ProxyState,
    /// Why it is not SYNCED, or what else is worth knowing.
    pub message: Option<String>,
    /// `sidecar`, `standalone`, `own-listeners`, `waypoint`, `ztunnel` or `ambient`.
    pub kind: Option<String>,
    pub address: Option<SocketAddr>,
    pub envoy_version: Option<String>,
    /// Of the `rbacd agent` or `rbacd proxy` that started it.
    pub agent_version: Option<String>,
    /// `delta` or `sotw`.
    pub protocol: String,
    pub connected_since: Timestamp,
    pub disconnected_at: Option<Timestamp>,
    /// Its workload is known, and it may have that workload's configuration.
    pub assigned: bool,
    /// The last that it acknowledged is the current configuration. A disconnected proxy can be current too.
    pub current: bool,
    /// The last set that it acknowledged in full. `None` if it has acknowledged none on this stream.
    pub policies: Option<Arc<[PolicyRevision]>>,
    /// The policies of which it may hold another revision than the current one.
    pub pending_policies: BTreeSet<Name>,
    /// Where callers that are refused now may still have a connection, until Envoy's drain time ends.
    #[serde(default)]
    pub draining: BTreeSet<Drain>,
    /// Known only of an Envoy that rbacd started.
    #[serde(default)]
    pub drain_time_seconds: Option<u32>,
    /// By then its reports show whether its HTTP rules refuse a stream that was open before they changed.
    #[serde(default)]
    pub streams_checked_by: Option<Timestamp>,
    /// By `cds`, `lds`, `ecds` and `sds`, or ztunnel's `wds` and `wads`, for those that it asks for.
    pub types: BTreeMap<String, TypeStatus>,
}

impl ProxyStatus {
    pub fn held(&self) -> &[PolicyRevision] {
        self.policies.as_deref().unwrap_or_default()
    }

    /// Empty for a proxy that names no workload.
    pub fn namespace(&self) -> &str {
        self.workload.as_ref().map_or("", |workload| &workload.namespace)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TypeStatus {
    pub state: ProxyState,
    pub sent_version: Option<String>,
    pub sent_nonce: Option<String>,
    pub sent_at: Option<Timestamp>,
    pub acked_version: Option<String>,
    pub acked_nonce: Option<String>,
    pub acked_at: Option<Timestamp>,
    /// Envoy's reason for rejecting what is current.
    pub error: Option<String>,
}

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
