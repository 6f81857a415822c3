//! What is known about a proxy, as the status API shows it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::SocketAddr,
    sync::Arc,
};

use jiff::Timestamp;
use rbacd_policy::{Kind, Meta, Name};
use rbacd_xds::{Subscription, SyncState};
use serde::{Deserialize, Serialize};

use crate::{
    Drain, Proxy,
    proxy::{Assignment, Progress},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum ProxyState {
    /// It enforces the current configuration on every new request and connection.
    Synced,
    Stale,
    Error,
    #[serde(rename = "NOT SENT")]
    NotSent,
    Disconnected,
}

impl ProxyState {
    pub const ALL: [Self; 5] = [Self::Synced, Self::Stale, Self::Error, Self::NotSent, Self::Disconnected];

    pub fn word(self) -> &'static str {
        match self {
            Self::Synced => "SYNCED",
            Self::Stale => "STALE",
            Self::Error => "ERROR",
            Self::NotSent => "NOT SENT",
            Self::Disconnected => "DISCONNECTED",
        }
    }

    fn of(state: &SyncState) -> Self {
        match state {
            SyncState::Synced => Self::Synced,
            SyncState::Pending => Self::Stale,
            SyncState::Nacked(_) => Self::Error,
        }
    }
}

impl fmt::Display for ProxyState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.word())
    }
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
    pub state: ProxyState,
    /// Why it is not SYNCED, or what else is worth knowing.
    pub message: Option<String>,
    /// `sidecar`, `standalone` or `own-listeners`.
    pub kind: Option<String>,
    pub address: Option<SocketAddr>,
    pub envoy_version: Option<String>,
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
    /// By `cds`, `lds`, `ecds` and `sds`, for those that it asks for.
    pub types: BTreeMap<String, TypeStatus>,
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

impl TypeStatus {
    fn new(subscription: &Subscription) -> Self {
        let (sent, accepted, state) = (subscription.last_sent(), subscription.last_accepted(), subscription.state());
        Self {
            state: if sent.is_some() { ProxyState::of(&state) } else { ProxyState::NotSent },
            sent_version: sent.map(|sent| sent.version.to_string()),
            sent_nonce: sent.map(|sent| sent.nonce.to_string()),
            sent_at: sent.map(|sent| sent.at),
            acked_version: accepted.map(|accepted| accepted.version.to_string()),
            acked_nonce: accepted.map(|accepted| accepted.nonce.to_string()),
            acked_at: accepted.map(|accepted| accepted.at),
            error: if let SyncState::Nacked(reason) = state { Some(reason.to_string()) } else { None },
        }
    }
}

impl Proxy {
    pub fn state(&self) -> ProxyState {
        let progress = self.progress();
        if progress.disconnected_at.is_some() { ProxyState::Disconnected } else { self.state_if_connected(&progress).0 }
    }

    pub fn status(&self) -> ProxyStatus {
        let progress = self.progress();
        let open = progress.delivery.stream().subscriptions().iter().filter(|subscription| subscription.is_open());
        let types =
            open.map(|subscription| (subscription.resource_type().service.to_owned(), TypeStatus::new(subscription)));
        ProxyStatus { types: types.collect(), ..self.summarise(&progress) }
    }

    /// Without `types`, which are most of a status.
    pub fn brief_status(&self) -> ProxyStatus {
        self.summarise(&self.progress())
    }

    fn summarise(&self, progress: &Progress) -> ProxyStatus {
        let (state, message) = self.state_if_connected(progress);
        ProxyStatus {
            id: self.id().to_owned(),
            workload: self.workload().cloned(),
            state: if progress.disconnected_at.is_some() { ProxyState::Disconnected } else { state },
            message,
            kind: self.description().map(|description| description.kind().to_owned()),
            address: self.connection.peer.address,
            envoy_version: self.connection.version.map(|(major, minor, patch)| format!("{major}.{minor}.{patch}")),
            protocol: if self.connection.delta { "delta" } else { "sotw" }.to_owned(),
            connected_since: self.connected_since,
            disconnected_at: progress.disconnected_at,
            assigned: matches!(progress.assignment, Assignment::Serve(_)),
            current: state == ProxyState::Synced,
            policies: progress.enforced.clone(),
            pending_policies: progress
                .changing_policies()
                .chain(&progress.overtaken)
                .chain(progress.left_out())
                .cloned()
                .collect(),
            draining: progress.delivery.draining().clone(),
            drain_time_seconds: self.description().and_then(|description| description.drain_time_seconds()),
            streams_checked_by: progress.delivery.streams_checked_by(),
            types: BTreeMap::new(),
        }
    }

    fn state_if_connected(&self, progress: &Progress) -> (ProxyState, Option<String>) {
        let delivery = &progress.delivery;
        match (&progress.assignment, self.unsupported.clone()) {
            (_, Some(reason)) => (ProxyState::Error, Some(reason)),
            (Assignment::Refused(reason), _) => (ProxyState::Error, Some(reason.clone())),
            (Assignment::Unknown(reason), _) => (ProxyState::NotSent, Some(reason.clone())),
            (Assignment::Waiting, _) => (ProxyState::NotSent, Some("rbacd has not loaded its source yet".to_owned())),
            (Assignment::Serve(target), _) => match delivery.state() {
                SyncState::Nacked(reason) => (ProxyState::Error, Some(reason.to_string())),
                SyncState::Synced => match target.excess() {
                    Some(excess) => (ProxyState::Error, Some(excess.reason.clone())),
                    None => (ProxyState::Synced, target.caveat()),
                },
                SyncState::Pending => {
                    let state = if delivery.has_offered() { ProxyState::Stale } else { ProxyState::NotSent };
                    (state, delivery.shortfall().map(str::to_owned))
                }
            },
        }
    }
}
