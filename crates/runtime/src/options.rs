//! What a server is started with. Its ports are already taken, so that a clash stops the start.

use std::path::PathBuf;

use ipnet::IpNet;
use jiff::SignedDuration;
use rbacd_identity::Istiod;
use rbacd_kube::{Address, Cluster, IstioMode, KubeOptions};
use rbacd_policy::Name;
use rbacd_server::TlsAdsOptions;
use rbacd_sidecar::inject::Injector;
use rbacd_sources::Files;
use tokio::net::TcpListener;

pub struct Options {
    pub input: Input,
    pub revision: String,
    /// How long a disconnected proxy stays listed.
    pub retention: SignedDuration,
    /// Everyone may read all status.
    pub insecure: bool,
    /// In a cluster, none has them discovered.
    pub cluster_ranges: Vec<IpNet>,
    /// The account that ztunnel runs as, if ztunnels and waypoints are this control plane's.
    pub ambient: Option<Name>,
    /// `None` where strangers share loopback. `api` then serves only readiness and metrics.
    pub ads: Option<TcpListener>,
    pub api: TcpListener,
}

pub enum Input {
    Files { files: Files, state_dir: Option<PathBuf> },
    Kubernetes(Box<Kubernetes>),
}

pub struct Kubernetes {
    pub cluster: Cluster,
    pub source: KubeOptions,
    /// Of rbacd's own objects.
    pub namespace: String,
    pub keeps_history: bool,
    pub replica_name: String,
    pub address: Address,
    pub tls: Option<Tls>,
}

impl Kubernetes {
    /// It enforces nothing, so it has nothing to say in a policy's status.
    pub(crate) fn only_watches(&self) -> bool {
        self.tls.as_ref().and_then(|tls| tls.istio.as_ref()).is_some_and(|istio| istio.mode == IstioMode::Watch)
    }
}

/// The ports that serve under the CA's certificate.
pub struct Tls {
    pub server_names: Vec<String>,
    /// `None` while rbacd only watches.
    pub ads: Option<TcpListener>,
    pub ads_options: TlsAdsOptions,
    pub api: Option<TcpListener>,
    pub webhooks: Option<(TcpListener, Injector)>,
    pub istio: Option<Istio>,
}

/// The istiod that rbacd runs beside.
pub struct Istio {
    pub mode: IstioMode,
    pub namespace: String,
    pub revision: String,
    pub ca: Istiod,
    /// For the access logs of its sidecars.
    pub reports: TcpListener,
}
