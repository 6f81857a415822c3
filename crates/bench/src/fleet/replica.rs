//! One `rbacd serve`.

use std::{
    net::SocketAddr,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use rbacd_testkit::Rbacd;

use super::{PATIENCE, cluster::Cluster, world::CLUSTER_RANGE};
use crate::usage::Usage;

pub const SERVER_NAME: &str = "rbacd.istio-system.svc";
const TLS_XDS_PORT: u16 = 15012;
const TLS_HTTP_PORT: u16 = 15015;
const WEBHOOK_PORT: u16 = 15017;

pub struct Replica {
    pub rbacd: Rbacd,
    pub time_to_ready: Duration,
}

impl Replica {
    pub async fn start(binary: &Path, cluster: &Cluster) -> Self {
        let rbacd = Rbacd::new(binary).kube(cluster.kubeconfig());
        let ip = rbacd.xds_addr().ip();
        let rbacd = rbacd.args([
            format!("--tls-xds-addr={ip}:{TLS_XDS_PORT}"),
            format!("--tls-http-addr={ip}:{TLS_HTTP_PORT}"),
            format!("--advertise-ip={ip}"),
            format!("--server-name={SERVER_NAME}"),
            format!("--server-name={ip}"),
            format!("--webhook-addr={ip}:{WEBHOOK_PORT}"),
            "--sidecar-image=rbacd".to_owned(),
            format!("--cluster-range={CLUSTER_RANGE}"),
        ]);
        let start = Instant::now();
        Self { rbacd: rbacd.start().await, time_to_ready: start.elapsed() }
    }

    pub fn tls_address(&self) -> SocketAddr {
        (self.rbacd.xds_addr().ip(), TLS_XDS_PORT).into()
    }

    pub fn webhook_address(&self) -> SocketAddr {
        (self.rbacd.xds_addr().ip(), WEBHOOK_PORT).into()
    }

    /// Waits until it counts this many of its own proxies as SYNCED.
    pub async fn await_synced(&self, proxies: usize) -> Result<()> {
        let start = Instant::now();
        loop {
            let synced = self.rbacd.metric("rbacd_proxies", &[("state", "SYNCED")]).await.unwrap_or_default();
            if synced >= proxies as f64 {
                return Ok(());
            }
            ensure!(start.elapsed() < PATIENCE, "only {synced} of {proxies} proxies are SYNCED after {PATIENCE:?}");
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    pub fn usage(&self) -> Result<Usage> {
        Usage::of(self.rbacd.process())
    }

    pub fn show_end_of_log(&self) {
        let log = self.rbacd.process().log();
        let lines: Vec<&str> = log.lines().collect();
        eprintln!("the end of rbacd's log:\n{}", lines[lines.len().saturating_sub(20)..].join("\n"));
    }
}
