//! The Envoy process.

use std::net::SocketAddr;
use std::path::Path;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use super::admin::{Activity, Admin};
use super::reports::Reporting;

/// Also how long a revoked caller keeps an open connection or stream. Envoy's default is ten minutes.
const DRAIN_SECONDS: u32 = 10;
const DRAIN_FLAG: &str = "--drain-time-s";
const STRATEGY_FLAG: &str = "--drain-strategy";
const DRAIN_POLL: Duration = Duration::from_millis(100);
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// How to start Envoy.
pub struct Launch {
    /// Gets rbacd's own arguments, then `extra_args`.
    pub command: std::process::Command,
    pub extra_args: Vec<String>,
    /// As JSON.
    pub bootstrap: String,
    /// Where the bootstrap puts Envoy's admin interface.
    pub admin_addr: SocketAddr,
    /// Envoy is stopped only after its application, as a sidecar is.
    pub outlives_application: bool,
    pub reporting: Reporting,
}

/// The drain time of an Envoy that is started with these further arguments.
pub fn drain_seconds(extra_args: &[String]) -> u32 {
    chosen_drain_time(extra_args).and_then(|seconds| seconds.parse().ok()).unwrap_or(DRAIN_SECONDS)
}

fn chosen_drain_time(extra_args: &[String]) -> Option<&String> {
    extra_args.iter().skip_while(|arg| *arg != DRAIN_FLAG).nth(1)
}

pub struct Envoy {
    child: Child,
    drain_time: Duration,
}

impl Envoy {
    pub fn start(command: std::process::Command, bootstrap: &Path, extra_args: &[String]) -> Result<Self> {
        let mut command = Command::from(command);
        command.arg("--config-path").arg(bootstrap);
        // Envoy refuses a flag that is given twice.
        if chosen_drain_time(extra_args).is_none() {
            command.args([DRAIN_FLAG, &DRAIN_SECONDS.to_string()]);
        }
        // Drained gradually, a busy keep-alive connection may be left until the end, and be cut inside a request.
        if !extra_args.iter().any(|arg| arg == STRATEGY_FLAG) {
            command.args([STRATEGY_FLAG, "immediate"]);
        }
        command.arg("--disable-hot-restart").args(extra_args.iter().filter(|arg| *arg != "--disable-hot-restart"));
        // In a group of its own, Envoy does not get a terminal's Ctrl-C, which would end it undrained.
        command.stdin(Stdio::null()).process_group(0).kill_on_drop(true);
        let drain_time = Duration::from_secs(drain_seconds(extra_args).into());
        Ok(Self { child: command.spawn().context("cannot start Envoy")?, drain_time })
    }

    pub async fn ended(&mut self) -> Result<ExitStatus> {
        self.child.wait().await.context("cannot wait for Envoy")
    }

    /// Returns once Envoy is no longer needed, or after the drain time.
    pub async fn drain(&self, admin: &Admin, is_needed: fn(&Activity) -> bool) {
        tracing::info!("draining Envoy for up to {:?}", self.drain_time);
        let drained = async {
            admin.start_draining().await?;
            while is_needed(&admin.activity().await?) {
                sleep(DRAIN_POLL).await;
            }
            reqwest::Result::Ok(())
        };
        match timeout(self.drain_time, drained).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::warn!("cannot drain Envoy: {error}"),
            Err(_) => tracing::warn!("closing the connections that are still open"),
        }
    }

    pub async fn stop(mut self) -> Result<()> {
        if let Some(pid) = self.child.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            kill_process(pid, Signal::TERM).context("cannot stop Envoy")?;
        }
        if timeout(EXIT_TIMEOUT, self.child.wait()).await.is_err() {
            self.child.kill().await.context("cannot kill Envoy")?;
        }
        Ok(())
    }
}
