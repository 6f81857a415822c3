//! What a server is started with. Its ports are already taken, so that a clash stops the start.

use std::path::PathBuf;

use ipnet::IpNet;
use jiff::SignedDuration;
use rbacd_kube::{Address, Cluster, KubeOptions};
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

/// The ports that serve under the CA's certificate.
pub struct Tls {
    pub server_names: Vec<String>,
    pub ads: TcpListener,
    pub ads_options: TlsAdsOptions,
    pub api: Option<TcpListener>,
    pub webhooks: Option<(TcpListener, Injector)>,
}
