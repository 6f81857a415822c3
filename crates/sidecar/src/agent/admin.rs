//! Envoy's admin interface.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use reqwest::{Client, RequestBuilder};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpListener;

const TIMEOUT: Duration = Duration::from_secs(3);
const ACTIVITY: &str = r"^(listener|http)\..*\.downstream_((pre_)?cx_active|rq_active|cx_tx_bytes_buffered)$";

/// What Envoy has in hand.
pub struct Activity {
    connections: u64,
    http_connections: u64,
    is_answering: bool,
}

impl Activity {
    pub fn has_connections(&self) -> bool {
        self.connections > 0
    }

    /// Whether there is more than HTTP connections that wait for their next request.
    pub fn is_busy(&self) -> bool {
        self.is_answering || self.connections > self.http_connections
    }
}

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

    /// The counters and gauges whose names match a regex. Under rbacd, reading any makes Envoy flush them all.
    pub async fn stats(&self, filter: &str) -> reqwest::Result<Vec<(String, u64)>> {
        let text = send(self.http.get(self.url("stats")).query(&[("filter", filter)])).await?;
        let stat =
            |line: &str| line.rsplit_once(": ").and_then(|(name, value)| Some((name.into(), value.parse().ok()?)));
        Ok(text.lines().filter_map(stat).collect())
    }

    /// Starts a flush, unless one is under way. Returns how many Envoy has skipped for that reason.
    pub async fn flush(&self) -> reqwest::Result<u64> {
        Ok(self.stats(r"^server\.dropped_stat_flushes$").await?.iter().map(|(_, count)| count).sum())
    }

    /// The requests and streams that Envoy has open to a cluster.
    pub async fn open_requests(&self, cluster: &str) -> reqwest::Result<u64> {
        let text = send(self.http.get(self.url("clusters")).query(&[("filter", cluster)])).await?;
        let prefix = format!("{cluster}::");
        let of_host = |line: &str| line.strip_prefix(&prefix)?.rsplit_once("::rq_active::")?.1.parse::<u64>().ok();
        Ok(text.lines().filter_map(of_host).sum())
    }

    /// Of a route such as `config_dump`, which may be large and far away.
    pub async fn json(&self, route: &str) -> Result<serde_json::Value> {
        Ok(serde_json::from_str(&send(self.http.get(self.url(route)).timeout(10 * TIMEOUT)).await?)?)
    }

    /// The same with histograms, in Prometheus' text format.
    pub async fn prometheus_stats(&self, filter: &str) -> reqwest::Result<String> {
        send(self.http.get(self.url("stats/prometheus")).query(&[("filter", filter)])).await
    }

    /// Has Envoy ask clients to close their connections, while it still serves them.
    pub async fn start_draining(&self) -> reqwest::Result<()> {
        send(self.http.post(self.url("drain_listeners?graceful"))).await.map(drop)
    }

    /// The same for callers only. Every listener stays open, however long that lasts.
    pub async fn start_draining_inbound(&self) -> reqwest::Result<()> {
        send(self.http.post(self.url("drain_listeners?inboundonly&graceful&skip_exit"))).await.map(drop)
    }

    pub async fn activity(&self) -> reqwest::Result<Activity> {
        let stats = self.stats(ACTIVITY).await?;
        let total = |scope: &str, ending: &str| -> u64 {
            // A listener counts each connection once more under its worker.
            let is_counted = |name: &str| {
                name.strip_prefix(scope).is_some_and(|rest| !rest.starts_with("admin.") && !rest.contains(".worker_"))
            };
            stats.iter().filter(|(name, _)| is_counted(name) && name.ends_with(ending)).map(|(_, count)| count).sum()
        };
        Ok(Activity {
            connections: total("listener.", "cx_active"),
            http_connections: total("http.", "cx_active"),
            is_answering: total("http.", "rq_active") + total("http.", "bytes_buffered") > 0,
        })
    }

    fn url(&self, route: &str) -> String {
        format!("http://{}/{route}", self.address)
    }
}

async fn send(request: RequestBuilder) -> reqwest::Result<String> {
    request.send().await?.error_for_status()?.text().await
}
