//! The other replicas, and how to ask them.

mod ask;
mod balance;

use std::sync::{Arc, OnceLock};

pub use ask::Unasked;
pub(crate) use ask::answer;
pub(crate) use balance::Streams;
use parking_lot::RwLock;
use rbacd_identity::TrustBundle;
pub(crate) use rbacd_kube::Member;
use rbacd_kube::{Address, Cluster, RENEWAL_INTERVAL, Replica, fingerprint, hold_leases};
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
            key: format!("{:032x}{:032x}", rand::random::<u128>(), rand::random::<u128>()),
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

/// Takes part until the control plane stops, and then gives its Leases up.
pub fn join_replicas(
    control: Arc<Control>,
    cluster: &Cluster,
    namespace: &str,
    name: String,
    address: Address,
) -> impl Future<Output = ()> + use<> {
    let replicas = &control.replicas;
    let own = Member::new(replicas.own_name.get_or_init(|| name).clone(), address, &replicas.key);
    if !own.advertised {
        replicas.trust(None);
    }
    let (starting, counted) = (control.clone(), control.clone());
    let replica = Replica {
        own,
        ready: Box::pin(async move { starting.until_ready().await }),
        streams: Box::new(move || counted.streams.count()),
        others: replicas.others.clone(),
        leading: replicas.leading.clone(),
    };
    let leases = hold_leases(cluster, namespace, replica, control.stop.clone());
    tokio::spawn(control.stop.clone().run_until_cancelled_owned(async move {
        let mut balance = balance::Balance::default();
        loop {
            tokio::time::sleep(RENEWAL_INTERVAL).await;
            balance.shed_excess(&control);
        }
    }));
    leases
}
