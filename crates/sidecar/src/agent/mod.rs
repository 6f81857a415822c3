//! Runs one Envoy and, as the agent, keeps its certificate fresh.

mod admin;
mod envoy;
mod rejection;
mod reports;
mod status;
mod traffic;

use std::fs::{self, File, TryLockError};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use axum::Router;
use rbacd_identity::{Credentials, Enrolment};
use rbacd_ports::{Limits, Plaintext, Port};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::admin::Activity;
pub use self::admin::Admin;
use self::envoy::Envoy;
pub use self::envoy::{Launch, drain_seconds};
use self::rejection::RejectionWatch;
pub use self::reports::Reporting;
use self::status::{Phase, Readiness};

/// The hidden command that calls [`drain_inbound`].
pub const DRAIN_COMMAND: &str = "agent-drain";
const BOOTSTRAP_FILE: &str = "bootstrap.json";
/// Looking at the clock, rather than sleeping until renewal, is right after a VM was suspended too.
const TICK: Duration = Duration::from_secs(1);
/// A sidecar has little memory, and few callers here: the kubelet and Prometheus.
const STATUS_LIMITS: Limits = Limits { connections: 128, bytes: 4 << 20, ..Limits::HTTP };

pub struct Agent {
    pub enrolment: Enrolment,
    pub work_dir: WorkDir,
    pub envoy: Launch,
    pub status_listener: Option<TcpListener>,
    /// Served there beside `/ready`.
    pub status_routes: Router,
}

impl Agent {
    /// Returns once `stop` is cancelled and Envoy has drained. It is an error if Envoy ends by itself: whatever
    /// restarts the agent then also counts and paces the restarts.
    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        let admin = Admin::new(self.envoy.admin_addr)?;
        let readiness = Arc::new(Readiness::new(admin.clone()));
        let _status_server = self.status_listener.map(|listener| {
            let routes =
                status::routes(readiness.clone()).merge(traffic::routes(admin.clone())).merge(self.status_routes);
            let port = Port::new(listener, STATUS_LIMITS, |excess| tracing::debug!(?excess, "closed a connection"));
            // It answers for as long as Envoy drains.
            AbortOnDropHandle::new(tokio::spawn(port.serve(Plaintext, routes, CancellationToken::new())))
        });
        let first = Credentials::obtain(self.enrolment, self.work_dir.cert_dir());
        let Some(credentials) = stop.run_until_cancelled(first).await.transpose()? else { return Ok(()) };
        let is_rejected = Arc::new(AtomicBool::new(false));
        let _renewal = AbortOnDropHandle::new(tokio::spawn(keep_fresh(credentials, is_rejected.clone())));

        let mut rejections = RejectionWatch::new(admin.clone());
        let read_stats = async || {
            if rejections.calls_for_renewal().await {
                is_rejected.store(true, Ordering::Relaxed);
            }
        };
        supervise(self.envoy, &self.work_dir, &admin, &readiness, read_stats, stop).await
    }
}

async fn keep_fresh(mut credentials: Credentials, is_rejected: Arc<AtomicBool>) {
    loop {
        tokio::time::sleep(TICK).await;
        if is_rejected.swap(false, Ordering::Relaxed) {
            tracing::warn!("rbacd keeps closing Envoy's connections; asking for a new certificate");
            credentials.renew_early();
        }
        credentials.refresh().await;
    }
}

/// Like `Agent::run`, for an Envoy that needs no certificate from rbacd.
pub async fn run_envoy(launch: Launch, work_dir: &WorkDir, stop: CancellationToken) -> Result<()> {
    let admin = Admin::new(launch.admin_addr)?;
    let read_stats = async || drop(admin.flush().await);
    supervise(launch, work_dir, &admin, &Readiness::new(admin.clone()), read_stats, stop).await
}

async fn supervise(
    launch: Launch,
    work_dir: &WorkDir,
    admin: &Admin,
    readiness: &Readiness,
    read_stats: impl AsyncFnMut(),
    stop: CancellationToken,
) -> Result<()> {
    admin.check_vacant().await?;
    let bootstrap = work_dir.write(BOOTSTRAP_FILE, &launch.bootstrap)?;
    let mut envoy = Envoy::start(launch.command, &bootstrap, &launch.extra_args)?;
    readiness.advance(Phase::Configuring);
    tokio::select! {
        status = envoy.ended() => bail!("Envoy ended by itself ({})", status?),
        never = launch.reporting.keep_up(read_stats) => never,
        () = stop.cancelled() => {}
    }
    readiness.advance(Phase::Stopping);
    // With the application gone, the next request on an idle connection could only get a 503.
    let is_needed = if launch.outlives_application { Activity::is_busy } else { Activity::has_connections };
    envoy.drain(admin, is_needed).await;
    launch.reporting.finish(admin).await;
    envoy.stop().await
}

/// Has a running Envoy end each caller's HTTP connection after its next response, so that callers move to other Pods
/// while the application still answers. The application's own calls are not affected.
pub async fn drain_inbound(admin_addr: SocketAddr) -> Result<()> {
    let drained = Admin::new(admin_addr)?.start_draining_inbound().await;
    drained.with_context(|| format!("cannot drain the Envoy whose admin interface is on {admin_addr}"))
}

/// The folder for Envoy's files, which one agent has to itself.
pub struct WorkDir {
    path: PathBuf,
    _lock: File,
}

impl WorkDir {
    pub fn claim(path: &Path) -> Result<Self> {
        let open = || {
            fs::create_dir_all(path)?;
            std::io::Result::Ok((fs::canonicalize(path)?, File::create(path.join("lock"))?))
        };
        let (path, lock) = open().with_context(|| format!("cannot write to {}", path.display()))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another agent uses {}; give each its own folder", path.display()),
            outcome => outcome.with_context(|| format!("cannot lock {}", path.display()))?,
        }
        Ok(Self { path, _lock: lock })
    }

    /// Absolute.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where the agent keeps `cert-chain.pem`, `key.pem` and `root-cert.pem`.
    pub fn cert_dir(&self) -> PathBuf {
        self.path.join("certs")
    }

    /// Writes a file for Envoy to read when it starts, and returns its absolute path.
    pub fn write(&self, name: &str, content: &str) -> Result<PathBuf> {
        let path = self.path.join(name);
        fs::write(&path, content).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
}
