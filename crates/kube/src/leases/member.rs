//! What a replica says about itself in its Lease.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use k8s_openapi::api::coordination::v1::Lease;
use kube::{ResourceExt, api::ListParams};
use serde::{Deserialize, Serialize};

use crate::{
    cluster::{Cluster, Error, ROUTINE, within},
    fingerprint,
};

pub(super) const LEASE_LABEL: &str = "rbacd.io/lease";
/// Holds a `Member` as JSON.
pub(super) const ANNOTATION: &str = "rbacd.io/replica-v1";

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
    /// `None` if it has neither a TLS port nor one on loopback.
    pub url: Option<String>,
    /// It has a TLS address. Those with one and those without do not work together.
    pub advertised: bool,
    pub key_fingerprint: String,
    /// Until then it has configured no proxy.
    pub ready: bool,
    pub streams: usize,
}

impl Member {
    /// `key` is the secret that it shows to the others.
    pub fn new(name: String, address: Address, key: &str) -> Self {
        let advertised = matches!(address, Address::Tls(_));
        Self { name, url: address.url(), advertised, key_fingerprint: fingerprint(key), ready: false, streams: 0 }
    }

    pub(super) fn of(lease: &Lease) -> Option<Self> {
        serde_json::from_str(lease.annotations().get(ANNOTATION)?).ok()
    }

    /// Whether both describe one process.
    pub fn is_same(&self, other: &Self) -> bool {
        self.key_fingerprint == other.key_fingerprint
    }
}

/// The status APIs of the replicas in `namespace`: those with TLS, or if there are none, those on loopback.
pub async fn replica_urls(cluster: &Cluster, namespace: &str) -> Result<Vec<String>, Error> {
    let mut leases =
        within(ROUTINE, cluster.namespaced::<Lease>(namespace).list(&ListParams::default().labels(LEASE_LABEL)))
            .await?;
    // The dead come last.
    leases.items.sort_by_key(|lease| std::cmp::Reverse(lease.spec.as_ref().and_then(|spec| spec.renew_time.clone())));
    let members: Vec<Member> = leases.iter().filter_map(Member::of).collect();
    let any_is_advertised = members.iter().any(|member| member.advertised);
    Ok(members.into_iter().filter(|member| member.advertised == any_is_advertised).filter_map(|one| one.url).collect())
}
