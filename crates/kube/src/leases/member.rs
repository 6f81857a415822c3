//! What a replica says about itself in its Lease.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::fingerprint;

pub(crate) const LEASE_LABEL: &str = "rbacd.io/lease";
/// Holds a `Member` as JSON.
pub(super) const ANNOTATION: &str = "rbacd.io/replica-v1";

/// A mark for each proxy, by its workload's uid. Every user may read a Lease, so it holds no name.
pub type StandaloneProxies = BTreeMap<String, BTreeSet<String>>;

/// Where other replicas reach this one's status API.
#[derive(Clone, Copy)]
pub enum Address {
    Tls(SocketAddr),
    /// Where the plaintext port is bound. Only replicas on the same machine can ask there.
    Plaintext(SocketAddr),
}

impl Address {
    fn url(self) -> Option<String> {
        let local = match self {
            Self::Tls(address) => return Some(format!("https://{address}")),
            Self::Plaintext(SocketAddr::V4(any)) if any.ip().is_unspecified() => {
                (Ipv4Addr::LOCALHOST, any.port()).into()
            }
            Self::Plaintext(any) if any.ip().is_unspecified() => (Ipv6Addr::LOCALHOST, any.port()).into(),
            Self::Plaintext(address) => address,
        };
        local.ip().is_loopback().then(|| format!("http://{local}"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Member {
    pub name: String,
    /// Of rbacd.
    pub version: Option<String>,
    /// `None` if it has neither a TLS port nor one on loopback.
    pub url: Option<String>,
    /// It has a TLS address. Those with one and those without do not work together.
    pub advertised: bool,
    pub key_fingerprint: String,
    /// Until then it has configured no proxy.
    pub ready: bool,
    pub streams: usize,
    /// Its proxies that are no sidecars. Nothing else tells the others of them once it has gone.
    pub standalone: StandaloneProxies,
}

impl Member {
    /// `key` is the secret that it shows to the others.
    pub fn new(name: String, address: Address, key: &str) -> Self {
        let advertised = matches!(address, Address::Tls(_));
        Self { name, url: address.url(), advertised, key_fingerprint: fingerprint(key), ..Self::default() }
    }

    pub(crate) fn of(lease: &Lease) -> Option<Self> {
        serde_json::from_str(lease.annotations().get(ANNOTATION)?).ok()
    }

    /// Whether both describe one process.
    pub fn is_same(&self, other: &Self) -> bool {
        self.key_fingerprint == other.key_fingerprint
    }
}
