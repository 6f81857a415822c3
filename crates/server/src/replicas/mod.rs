//! The other replicas, and how to ask them.

mod ask;
mod balance;
mod leases;
mod member;
mod roster;

use std::{fmt::Write, sync::OnceLock};

pub use ask::Unasked;
pub(crate) use ask::answer;
pub(crate) use balance::Streams;
pub use leases::join_replicas;
pub(crate) use member::Member;
pub use member::{Address, replica_urls};
use parking_lot::RwLock;
use rbacd_identity::TrustBundle;
use reqwest::redirect::Policy;
use tokio::sync::watch;

use crate::Control;

/// Names the replica that a request is for, and asks for its own answer alone.
pub(crate) const ADDRESSEE_HEADER: &str = "x-rbacd-replica";
/// The asking replica's secret. Its Lease holds the fingerprint.
pub(crate) const KEY_HEADER: &str = "x-rbacd-replica-key";

pub(crate) struct Replicas {
    own_name: OnceLock<String>,
    key: String,
    /// `None` until the Leases have been read.
    pub others: watch::Sender<Option<Vec<Member>>>,
    /// Trusts the mesh's roots alone, once there are any.
    http: RwLock<Option<reqwest::Client>>,
    leading: watch::Sender<bool>,
}

impl Replicas {
    pub fn new() -> Self {
        Self {
            own_name: OnceLock::new(),
            key: hex(&rand::random::<[u8; 32]>()),
            others: watch::Sender::new(Some(Vec::new())),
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
        self.others.borrow().iter().flatten().any(|member| member.key_fingerprint == shown)
    }

    /// The other replicas that may have proxies.
    pub fn serving(&self) -> Vec<Member> {
        self.others.borrow().iter().flatten().filter(|member| member.ready).cloned().collect()
    }

    fn introduce(&self, name: String, address: Address) -> Member {
        let advertised = matches!(address, Address::Tls(_));
        if !advertised {
            self.trust(None);
        }
        self.set_others(None);
        let (name, key_fingerprint) = (self.own_name.get_or_init(|| name).clone(), fingerprint(&self.key));
        Member { name, url: address.url(), advertised, key_fingerprint, ready: false, streams: 0 }
    }

    fn set_others(&self, others: Option<Vec<Member>>) {
        self.others.send_if_modified(|current| std::mem::replace(current, others) != *current);
    }

    /// Without a bundle, only replicas on loopback can be asked.
    pub fn trust(&self, bundle: Option<&TrustBundle>) {
        let builder = reqwest::Client::builder().no_proxy().redirect(Policy::none());
        let builder = match bundle {
            Some(bundle) => bundle.client_config().map(|tls| builder.tls_backend_preconfigured(tls)),
            None => Ok(builder.tls_certs_only([])),
        };
        match builder.and_then(|builder| Ok(builder.build()?)) {
            Ok(http) => *self.http.write() = Some(http),
            Err(error) => tracing::error!("cannot make a client for the other replicas: {error}"),
        }
    }
}

impl Control {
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
