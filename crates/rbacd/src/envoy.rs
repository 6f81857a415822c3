//! Envoy as a child of `agent` or `proxy`.

use std::{
    env,
    ffi::OsString,
    os::unix::process::{CommandExt, parent_id},
    path::PathBuf,
    process::{self, Command, ExitCode},
};

use anyhow::{Context, Result, ensure};
use rbacd_envoy::{ADS_CLUSTER, Bootstrap, FLUSH_INTERVAL, Role};
use rbacd_sidecar::agent::{Launch, Reporting, drain_seconds};
use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::{output::usage, version::VERSION};

/// The hidden command through which Envoy is started.
pub const TETHER: &str = "agent-tether";

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The Envoy binary
    #[arg(long, value_name = "PATH", default_value = "envoy")]
    envoy: PathBuf,
    /// More arguments for Envoy
    #[arg(last = true)]
    envoy_args: Vec<String>,
}

impl Options {
    pub fn launch(self, mut bootstrap: Bootstrap) -> Result<Launch> {
        if bootstrap.admin_addr.port() == 0 {
            return Err(usage("--admin-addr needs a fixed port, where rbacd can ask Envoy"));
        }
        bootstrap.node.drain_time_seconds = Some(drain_seconds(&self.envoy_args));
        bootstrap.node.agent_version = Some(VERSION.into());
        bootstrap.flushes_on_admin = true;
        let mut command = Command::new(env::current_exe().context("cannot find rbacd's own binary")?);
        command.args([TETHER, &process::id().to_string(), "--"]).arg(self.envoy);
        Ok(Launch {
            command,
            extra_args: self.envoy_args,
            bootstrap: format!("{:#}\n", bootstrap.to_json()),
            admin_addr: bootstrap.admin_addr,
            outlives_application: bootstrap.node.role == Role::Sidecar,
            reporting: Reporting { interval: FLUSH_INTERVAL, cluster: ADS_CLUSTER },
        })
    }
}

pub fn stop_on_signal() -> Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signals, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move {
            signals.recv().await;
            stop.cancel();
        });
    }
    Ok(stop)
}

#[derive(clap::Args)]
pub struct TetherArgs {
    parent_pid: u32,
    program: PathBuf,
    arguments: Vec<OsString>,
}

/// Becomes Envoy, set to die with its parent. An Envoy left behind would go on sharing its ports with the next one,
/// under a certificate that nobody renews. Setting this between fork and exec would take `unsafe`.
pub fn tether(args: TetherArgs) -> Result<ExitCode> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(parent_id() == args.parent_pid, "rbacd has ended");
    let error = Command::new(&args.program).args(args.arguments).exec();
    Err(error).with_context(|| format!("cannot run {} (name Envoy's binary with --envoy)", args.program.display()))
}
