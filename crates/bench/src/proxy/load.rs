//! One run of h2load.

use std::{fmt, net::SocketAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use rbacd_testkit::Envoy;
use tempfile::NamedTempFile;
use tokio::process::Command;

use crate::{report::Times, usage::Usage};

const CONNECTIONS: &str = "16";

pub struct Load {
    seconds: u32,
    latencies: Times,
    usage: Usage,
}

impl Load {
    /// `envoy` is the one whose cost is measured.
    pub async fn send(address: SocketAddr, headers: &[String], seconds: u32, envoy: &Envoy) -> Result<Self> {
        let log = NamedTempFile::new()?;
        let mut command = Command::new("h2load");
        command.args(["--h1", "--clients", CONNECTIONS, "--duration", &seconds.to_string()]);
        command.arg("--log-file").arg(log.path()).args(headers.iter().flat_map(|header| ["--header", header]));
        let before = Usage::of(envoy.process())?;
        let output = command.arg(format!("http://{address}/orders/1")).output().await;
        let output = output.context("cannot run h2load; install Debian's nghttp2-client")?;
        let (usage, summary) = (Usage::of(envoy.process())?.since(before), String::from_utf8_lossy(&output.stdout));
        ensure!(output.status.success() && summary.contains(" 0 failed, 0 errored"), "requests failed:\n{summary}");
        let latency = |line: &str| match line.split('\t').collect::<Vec<_>>()[..] {
            [_, "200", micros] => Some(Duration::from_micros(micros.parse().ok()?)),
            _ => None,
        };
        let latencies = std::fs::read_to_string(log.path())?.lines().map(latency).collect::<Option<Times>>();
        let latencies = latencies.filter(|all| all.count() > 0).context("not every request was answered with 200")?;
        Ok(Self { seconds, latencies, usage })
    }

    /// Requests in a second.
    pub fn rate(&self) -> usize {
        self.latencies.count() / self.seconds as usize
    }

    pub fn cpu_per_request(&self) -> Duration {
        self.usage.cpu.div_f64(self.latencies.count() as f64)
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [p50, p95, p99] = [50, 95, 99].map(|percent| self.latencies.percentile(percent));
        let (rate, cpu) = (self.rate(), self.cpu_per_request());
        let memory = self.usage.resident_mb;
        write!(f, "{rate} a second; P50 {p50:.1?}, P95 {p95:.1?}, P99 {p99:.1?}; {cpu:.0?} of CPU each; {memory:.0} MB")
    }
}
