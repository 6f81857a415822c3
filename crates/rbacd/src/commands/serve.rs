mod istio;
mod replicas;
mod tls;
mod webhooks;

use std::{env, net::SocketAddr, path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Result;
use ipnet::IpNet;
use rbacd_kube::KubeOptions;
use rbacd_policy::Name;
use rbacd_runtime::{InvalidInput, Kubernetes, Options};
use rbacd_sources::install_crypto_provider;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::{input::Input, listen::listen, logging::Logging, output, version::VERSION};

/// A proxy that does not read must not hold up the exit.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);
/// For 10,000 proxies, with room for their agents and for callers of the status API.
const ENOUGH_OPEN_FILES: u64 = 16_384;

const NAMESPACE_HELP: &str = "With --kube, the namespace in which rbacd keeps its own objects [default: istio-system]; \
    with files, that of manifests that name none [default: default]";

#[derive(clap::Args)]
#[command(mut_arg("namespace", |flag| flag.help(NAMESPACE_HELP)))]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// Where to serve plaintext ADS
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:15010")]
    xds_addr: SocketAddr,
    /// Where to serve the status API
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:15014")]
    http_addr: SocketAddr,
    /// Open plaintext ADS and status beyond loopback, where anyone can read any workload's policies and pose as its proxy
    #[arg(long)]
    insecure: bool,
    /// Trust nobody on loopback, as on a node's network: no plaintext ADS, and only /ready and /metrics on --http-addr
    #[arg(long, requires = "advertise_ip", conflicts_with_all = ["insecure", "xds_addr"])]
    shared_loopback: bool,
    /// With --kube, do not record the revisions that `rbacd rollback` restores
    #[arg(long)]
    no_history: bool,
    /// With files, where the last good JWT keys and the counts of rules are kept [default: $XDG_STATE_HOME/rbacd, or ~/.local/state/rbacd]
    #[arg(long, value_name = "DIR", conflicts_with = "kube")]
    state_dir: Option<PathBuf>,
    /// A range of Pod or Service addresses, within which sidecars use mTLS; may be repeated [default with --kube: discovered]
    #[arg(long = "cluster-range", value_name = "CIDR")]
    cluster_ranges: Vec<IpNet>,
    /// Be the control plane of ztunnel and of waypoints, in place of istiod
    #[arg(long, conflicts_with = "istio")]
    ambient: bool,
    /// The account that ztunnel runs as. Its Pods get the certificates of the ambient Pods on their nodes
    #[arg(long, value_name = "NAMESPACE/NAME", default_value = "istio-system/ztunnel", requires = "ambient")]
    ztunnel_account: Name,
    /// How long a disconnected proxy stays listed
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    disconnected_retention: Duration,
    #[command(flatten)]
    tls: tls::Args,
    #[command(flatten)]
    replicas: replicas::Args,
    #[command(flatten)]
    logging: Logging,
}

pub fn run(args: Args) -> Result<ExitCode> {
    if !args.xds_addr.ip().to_canonical().is_loopback() && !args.insecure {
        let message =
            format!("plaintext ADS on {} is open to the network; add --insecure if that is meant", args.xds_addr);
        return Err(output::usage(message));
    }
    args.logging.start();
    raise_open_file_limit();
    install_crypto_provider();
    // A large push overflows into the global queue, where it must not wait behind the first proxies' answers.
    let runtime = tokio::runtime::Builder::new_multi_thread().global_queue_interval(1).enable_all().build()?;
    let outcome = runtime.block_on(serve(args));
    runtime.shutdown_background();
    outcome.map(|()| ExitCode::SUCCESS)
}

fn raise_open_file_limit() {
    let most = getrlimit(Resource::Nofile).maximum;
    // Where that is refused, the warning below gives the limit that stays.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    if let Some(limit) = getrlimit(Resource::Nofile).current.filter(|limit| *limit < ENOUGH_OPEN_FILES) {
        tracing::warn!(
            "only {limit} files may be open, and each proxy takes one; raise the hard limit (`ulimit -Hn`) to {ENOUGH_OPEN_FILES}"
        );
    }
}

async fn serve(args: Args) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = CancellationToken::new();
    let started =
        rbacd_runtime::start(args.options().await?, VERSION, &stop).inspect_err(|InvalidInput(diagnostics)| {
            for found in diagnostics.iter().filter(|found| found.is_error()) {
                tracing::error!("{}", output::escape(&found.to_string()));
            }
        });
    let mut servers = started?.servers;
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        Some(ended) = servers.join_next() => ended??,
    }
    tracing::info!("stopping; proxies keep their configuration");
    stop.cancel();
    let _ = tokio::time::timeout(SHUTDOWN_GRACE, servers.join_all()).await;
    Ok(())
}

impl Args {
    async fn options(self) -> Result<Options> {
        let Self { input: flags, insecure, cluster_ranges, .. } = self;
        let ads = if self.shared_loopback { None } else { Some(listen(self.xds_addr, "--xds-addr")?) };
        let api = listen(self.http_addr, "--http-addr")?;
        let (revision, http_addr) = (flags.revision.to_string(), api.local_addr()?);
        let xds_addr = ads.as_ref().map(|ads| ads.local_addr()).transpose()?;
        tracing::info!(xds = xds_addr.map(tracing::field::display), http = %http_addr, "listening");
        let input = if flags.kube {
            let (address, tls_api) = self.replicas.bind(http_addr)?;
            rbacd_runtime::Input::Kubernetes(Box::new(Kubernetes {
                cluster: flags.cluster.open().await?,
                source: KubeOptions { ambient: self.ambient, ..flags.kube_options() },
                namespace: flags.manifests.namespace.unwrap_or_else(|| "istio-system".to_owned()),
                keeps_history: !self.no_history,
                replica_name: self.replicas.name(http_addr),
                address,
                tls: self.tls.bind(&revision, tls_api, address)?,
            }))
        } else {
            let state_dir = self.state_dir.or_else(default_state_dir);
            if state_dir.is_none() {
                tracing::warn!(
                    "fetched JWT keys and the counts of rules will not survive a restart; name a folder with --state-dir"
                );
            }
            rbacd_runtime::Input::Files { files: flags.files(), state_dir }
        };
        let retention = self.disconnected_retention.try_into()?;
        let ambient = self.ambient.then_some(self.ztunnel_account);
        Ok(Options { input, revision, retention, insecure, cluster_ranges, ambient, ads, api })
    }
}

fn default_state_dir() -> Option<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let base = absolute("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state")))?;
    Some(base.join("rbacd"))
}
