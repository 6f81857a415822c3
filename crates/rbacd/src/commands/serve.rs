mod replicas;
mod tls;
mod webhooks;

use std::{env, net::SocketAddr, path::PathBuf, process::ExitCode, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use clap::error::ErrorKind;
use futures::{FutureExt, TryFutureExt};
use ipnet::IpNet;
use rbacd_index::Options;
use rbacd_kube::{Cluster, ClusterWatch, HistoryStore, Reviews, key_store};
use rbacd_server::{Access, Control, discover_ranges, join_replicas, serve_ads, serve_api, write_policy_status};
use rbacd_sources::{FileWatch, KeyStore, install_crypto_provider};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    net::{TcpListener, TcpSocket},
    signal::unix::{SignalKind, signal},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;

use crate::{input::Input, logging::Logging, output};

/// A proxy that does not read must not hold up the exit.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);
/// A whole fleet reconnects at once. The kernel caps this at `net.core.somaxconn`.
const BACKLOG: u32 = 65_535;
/// For 10,000 proxies, with room for their agents and for callers of the status API.
const ENOUGH_OPEN_FILES: u64 = 16_384;

#[derive(clap::Args)]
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
    /// With --kube, the namespace in which rbacd keeps its own objects
    #[arg(long, default_value = "istio-system")]
    namespace: String,
    /// With --kube, do not record the revisions that `rbacd rollback` restores
    #[arg(long)]
    no_history: bool,
    /// With files, where the last good JWT keys are kept [default: $XDG_STATE_HOME/rbacd, or ~/.local/state/rbacd]
    #[arg(long, value_name = "DIR", conflicts_with = "kube")]
    state_dir: Option<PathBuf>,
    /// A range of Pod or Service addresses, within which sidecars use mTLS; may be repeated [default with --kube: discovered]
    #[arg(long = "cluster-range", value_name = "CIDR")]
    cluster_ranges: Vec<IpNet>,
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
            format!("plaintext ADS on {} is open to the network; add --insecure if that is meant\n", args.xds_addr);
        return Err(clap::Error::raw(ErrorKind::MissingRequiredArgument, message).into());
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
    let options = Options {
        revision: args.input.revision.clone(),
        accept_described_workloads: !args.input.kube,
        retention: args.disconnected_retention.try_into()?,
    };
    let control = Control::start(options, std::sync::Arc::new(rbacd_envoy::EnvoyPlane::default()), stop.clone());
    let kube = if args.input.kube { Some(Cluster::infer().await?) } else { None };
    control.set_access(match &kube {
        _ if args.insecure => Access::Open,
        Some(cluster) => Access::Kubernetes(Reviews::new(cluster)),
        None => Access::LoopbackOnly,
    });
    if let Some(cluster) = kube.clone().filter(|_| !args.no_history) {
        control.keep_history(HistoryStore::new(&cluster, &args.namespace), super::diff::text);
    }
    match (&kube, args.state_dir.clone().or_else(default_state_dir)) {
        (Some(cluster), _) => control.keep_keys(key_store(cluster, &args.namespace)),
        (None, Some(folder)) => control.keep_keys(KeyStore::in_folder(folder)),
        (None, None) => tracing::warn!("fetched JWT keys will not survive a restart; name a folder with --state-dir"),
    }
    start_source(&args, kube.clone(), &control, &stop)?;
    match &kube {
        Some(cluster) if args.cluster_ranges.is_empty() => {
            _ = tokio::spawn(discover_ranges(control.clone(), cluster.clone()))
        }
        _ => control.set_cluster_ranges(&args.cluster_ranges),
    }

    let mut servers: JoinSet<Result<()>> = JoinSet::new();
    let (ads, api) = (listen(args.xds_addr, "--xds-addr")?, listen(args.http_addr, "--http-addr")?);
    tracing::info!(xds = %ads.local_addr()?, http = %api.local_addr()?, "listening");
    let mut plaintext_ads = serve_ads(control.clone(), ads).err_into().boxed();
    if let Some(cluster) = &kube {
        let (name, (address, tls_api)) =
            (args.replicas.name(api.local_addr()?), args.replicas.bind(api.local_addr()?)?);
        if let Some(serving) =
            args.tls.bind(cluster, &args.namespace, &args.input.revision, tls_api, &control, &stop)?
        {
            servers.spawn(serving);
            // Served before the CA is loaded, a proxy would be told to drop its revocation lists.
            let (control, stop) = (control.clone(), stop.clone());
            let ready = stop.run_until_cancelled_owned(async move { control.until_ready().await });
            plaintext_ads = ready.then(|_| plaintext_ads).boxed();
        }
        servers.spawn(join_replicas(control.clone(), cluster, &args.namespace, name, address).map(Ok));
    }
    servers.spawn(plaintext_ads);
    servers.spawn(serve_api(control.clone(), api).err_into());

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

fn default_state_dir() -> Option<PathBuf> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let base = absolute("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state")))?;
    Some(base.join("rbacd"))
}

fn start_source(args: &Args, kube: Option<Cluster>, control: &Arc<Control>, stop: &CancellationToken) -> Result<()> {
    let (input, sink, stop) = (&args.input, control.sink(), stop.clone());
    let source = match kube {
        Some(cluster) => ClusterWatch::start(&cluster, input.kube_options(), sink, stop).map(|source| {
            tokio::spawn(write_policy_status(control.clone(), source.statuses.clone()));
            control.set_source(source);
        }),
        None => FileWatch::start(input.files.clone(), input.mesh_config.clone(), sink, stop)
            .map(|source| control.set_source(source)),
    };
    if let Err(diagnostics) = source {
        for found in diagnostics.iter().filter(|found| found.is_error()) {
            tracing::error!("{}", output::escape(&found.to_string()));
        }
        bail!("not starting, because the input has errors; `rbacd validate` shows them in place");
    }
    Ok(())
}

fn listen(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().with_context(|| format!("cannot listen on {address} (set another with {flag})"))
}
