//! How the agent reaches its Pod's application, around policy.

use std::net::{IpAddr, SocketAddr};

use rbacd_policy::well_known::{SIDECAR_SOURCE, SIDECAR_SOURCE_V6};
use reqwest::ClientBuilder;

#[derive(Clone, Copy)]
pub(crate) struct Application {
    pub pod_ip: IpAddr,
}

impl Application {
    /// Capture lets the agent's connections from this address pass.
    pub fn source(self) -> IpAddr {
        if self.pod_ip.is_ipv4() { SIDECAR_SOURCE.into() } else { SIDECAR_SOURCE_V6.into() }
    }

    /// Needs the process's default rustls provider.
    pub fn http_client(self) -> ClientBuilder {
        reqwest::Client::builder()
            .local_address(self.source())
            // The kubelet does not check certificates either, and the call never leaves the Pod.
            .tls_danger_accept_invalid_certs(true)
            .no_proxy()
            .pool_max_idle_per_host(0)
    }
}

/// The slash ends the authority, whatever the path holds.
pub(crate) fn url(scheme: &str, address: SocketAddr, path: &str) -> String {
    format!("{scheme}://{address}/{}", path.strip_prefix('/').unwrap_or(path))
}
