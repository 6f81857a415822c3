//! The other replicas, and how to ask them.

mod ask;

use std::{
    fmt::Write,
    sync::{Arc, OnceLock},
};

pub use ask::Unasked;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

/// Names the replica that a request is for, and asks for its own answer alone.
pub(crate) const ADDRESSEE_HEADER: &str = "x-rbacd-replica";
/// The asking replica's secret. Its Lease holds the fingerprint.
pub(crate) const KEY_HEADER: &str = "x-rbacd-replica-key";

pub(crate) struct Replicas {
    own_name: OnceLock<String>,
    key: String,
    pub others: watch::Sender<Arc<[Member]>>,
    /// Trusts the mesh's roots alone, once there are any.
    http: RwLock<Option<reqwest::Client>>,
    leading: watch::Sender<bool>,
}

/// What a replica says about itself in its Lease.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Member {
    pub name: String,
    /// `None` if it has neither a TLS port nor one on loopback.
    url: Option<String>,
    key_fingerprint: String,
}

impl Replicas {
    pub fn new() -> Self {
        Self {
            own_name: OnceLock::new(),
            key: hex(&rand::random::<[u8; 32]>()),
            others: watch::Sender::default(),
            http: RwLock::default(),
            leading: watch::Sender::new(false),
        }
    }

    /// `None` without Kubernetes, where there are no replicas.
    pub fn own_name(&self) -> Option<&str> {
        self.own_name.get().map(String::as_str)
    }

    pub fn knows_key(&self, key: &str) -> bool {
        let shown = fingerprint(key);
        self.others.borrow().iter().any(|member| member.key_fingerprint == shown)
    }
}

impl crate::Control {
    /// Whether this replica holds the leader's Lease. Two may think so for a moment, so writes need preconditions.
    pub fn leadership(&self) -> watch::Receiver<bool> {
        self.replicas.leading.subscribe()
    }
}

pub(crate) fn fingerprint(secret: &str) -> String {
    hex(ring::digest::digest(&ring::digest::SHA256, secret.as_bytes()).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}
