//! One `rbacd serve`, and what it uses of the machine.

use std::{
    fmt, fs,
    net::SocketAddr,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rbacd_testkit::Rbacd;

use super::{PATIENCE, cluster::Cluster, world::CLUSTER_RANGE};

pub const SERVER_NAME: &str = "rbacd.istio-system.svc";
const TLS_XDS_PORT: u16 = 15012;
const TLS_HTTP_PORT: u16 = 15015;
/// The unit of times in `/proc`.
const TICK: Duration = Duration::from_millis(10);

pub struct Replica {
    pub rbacd: Rbacd,
    pub time_to_ready: Duration,
}

#[derive(Clone, Copy)]
pub struct Usage {
    pub cpu: Duration,
    pub resident_mb: f64,
    /// Since the process started.
    pub peak_mb: f64,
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
            format!("--cluster-range={CLUSTER_RANGE}"),
        ]);
        let start = Instant::now();
        Self { rbacd: rbacd.start().await, time_to_ready: start.elapsed() }
    }

    pub fn tls_address(&self) -> SocketAddr {
        (self.rbacd.xds_addr().ip(), TLS_XDS_PORT).into()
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
        let read = |file| fs::read_to_string(format!("/proc/{}/{file}", self.rbacd.process().pid()));
        let (stat, status) = (read("stat")?, read("status")?);
        let megabytes = |key| {
            let kilobytes: f64 = status.split_once(key)?.1.split_whitespace().next()?.parse().ok()?;
            Some(kilobytes / 1024.0)
        };
        let parse = || {
            let user_and_system = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
            let ticks: u32 = user_and_system.map(|ticks| ticks.parse::<u32>().ok()).sum::<Option<_>>()?;
            Some(Usage { cpu: TICK * ticks, resident_mb: megabytes("VmRSS:")?, peak_mb: megabytes("VmHWM:")? })
        };
        parse().context("rbacd has ended")
    }

    pub fn show_end_of_log(&self) {
        let log = self.rbacd.process().log();
        let lines: Vec<&str> = log.lines().collect();
        eprintln!("the end of rbacd's log:\n{}", lines[lines.len().saturating_sub(20)..].join("\n"));
    }
}

impl Usage {
    pub fn since(self, earlier: Self) -> Self {
        Self { cpu: self.cpu.saturating_sub(earlier.cpu), ..self }
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2?} of CPU, {:.0} MB resident, peak {:.0} MB", self.cpu, self.resident_mb, self.peak_mb)
    }
}
