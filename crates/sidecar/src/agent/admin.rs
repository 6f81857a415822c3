//! Envoy's admin interface.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::{Client, RequestBuilder};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpListener;

const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Admin {
    address: SocketAddr,
    http: Client,
}

impl Admin {
    pub fn new(address: SocketAddr) -> Result<Self> {
        // Left to itself, reqwest loads the system's roots, which a minimal image does not have.
        let tls =
            ClientConfig::builder_with_provider(rbacd_identity::crypto()).with_safe_default_protocol_versions()?;
        let tls = tls.with_root_certificates(RootCertStore::empty()).with_no_client_auth();
        Ok(Self {
            address,
            http: Client::builder().tls_backend_preconfigured(tls).no_proxy().timeout(TIMEOUT).build()?,
        })
    }

    /// Otherwise another Envoy could be taken for ours, and be reported ready or drained.
    pub async fn check_vacant(&self) -> Result<()> {
        let bound = TcpListener::bind(self.address).await;
        bound.map(drop).with_context(|| format!("Envoy's admin interface cannot listen on {}", self.address))
    }

    /// `LIVE`, `DRAINING`, `INITIALIZING` and so on.
    pub async fn state(&self) -> reqwest::Result<String> {
        Ok(self.http.get(self.url("ready")).send().await?.text().await?.trim().to_owned())
    }

    /// The counters and gauges whose names match a regex.
    pub async fn stats(&self, filter: &str) -> reqwest::Result<Vec<(String, u64)>> {
        let text = send(self.http.get(self.url("stats")).query(&[("filter", filter)])).await?;
        let stat =
            |line: &str| line.rsplit_once(": ").and_then(|(name, value)| Some((name.into(), value.parse().ok()?)));
        Ok(text.lines().filter_map(stat).collect())
    }

    /// Has Envoy ask clients to close their connections, while it still serves them.
    pub async fn start_draining(&self) -> reqwest::Result<()> {
        send(self.http.post(self.url("drain_listeners?graceful"))).await.map(drop)
    }

    pub async fn open_connections(&self) -> reqwest::Result<u64> {
        let stats = self.stats(r"^listener\..*\.downstream_(pre_)?cx_active$").await?;
        Ok(stats.iter().filter(|(name, _)| !name.starts_with("listener.admin.")).map(|(_, count)| count).sum())
    }

    fn url(&self, route: &str) -> String {
        format!("http://{}/{route}", self.address)
    }
}

async fn send(request: RequestBuilder) -> reqwest::Result<String> {
    request.send().await?.error_for_status()?.text().await
}
