//! `rbacd serve` between a real Kubernetes API and simulated sidecars, over TLS with identities.

pub mod ambient;
mod arrivals;
mod churn;
mod cluster;
mod compare;
mod edits;
pub mod floor;
mod growth;
mod link;
mod marker;
mod mesh;
mod replica;
mod scenarios;
mod sidecar;
mod soak;
pub mod tenant;
mod world;

use std::{
    num::{NonZeroU16, NonZeroUsize},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use futures::{StreamExt, stream};
use tokio::runtime::{Builder, Handle};

use self::{mesh::Mesh, scenarios::Scenario, world::Shape};
use crate::{report::Report, results::Row};

/// Whatever takes longer has failed.
const PATIENCE: Duration = Duration::from_mins(3);
const REQUESTS_AT_ONCE: usize = 48;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    size: Size,
    /// The scenarios to run [default: all]
    #[arg(long, value_delimiter = ',')]
    scenarios: Vec<Scenario>,
    /// For how long a scenario makes edits
    #[arg(long, default_value = "10s", value_parser = humantime::parse_duration)]
    duration: Duration,
}

#[derive(clap::Args)]
pub struct GrowthArgs {
    /// How many namespaces of 20 proxies the base has
    #[arg(long, default_value = "10")]
    namespaces: NonZeroUsize,
}

#[derive(clap::Args)]
pub struct SoakArgs {
    #[command(flatten)]
    size: Size,
    /// How long it lasts
    #[arg(long, default_value = "60")]
    minutes: NonZeroU16,
    /// Each proxy reconnects once in this many seconds
    #[arg(long, default_value = "300")]
    reconnect_seconds: NonZeroU16,
}

#[derive(clap::Args)]
pub struct Size {
    /// How many sidecars to connect: a multiple of 100
    #[arg(long, default_value = "10000", value_parser = whole_hundreds)]
    proxies: usize,
}

impl Size {
    fn shape(&self) -> Shape {
        let namespaces = self.proxies / 100;
        Shape { namespaces, apps_per_namespace: 10, pods_per_app: 10, policies_per_app: 1, rules_per_policy: 5 }
    }
}

fn whole_hundreds(text: &str) -> Result<usize> {
    let count: usize = text.parse()?;
    ensure!(count > 0 && count.is_multiple_of(100), "write a multiple of 100, since a namespace has that many Pods");
    Ok(count)
}

pub fn run(binary: &Path, args: &Args) -> Result<Vec<Row>> {
    in_runtime(binary, async |freezable, report| {
        let mesh = connect(binary, &args.size, freezable, report).await?;
        for scenario in Scenario::value_variants() {
            if args.scenarios.is_empty() || args.scenarios.contains(scenario) {
                mesh.guard(scenario.run(binary, &mesh, args.duration, report)).await?;
            }
        }
        Ok(())
    })
}

pub fn run_compare(binary: &Path, size: &Size) -> Result<Vec<Row>> {
    mesh::raise_file_limit(size.shape())?;
    in_runtime(binary, async |_, report| compare::run(binary, size.shape(), report).await)
}

pub fn run_growth(binary: &Path, args: &GrowthArgs) -> Result<Vec<Row>> {
    in_runtime(binary, async |freezable, report| growth::run(binary, args.namespaces.get(), freezable, report).await)
}

pub fn run_soak(binary: &Path, args: &SoakArgs) -> Result<Vec<Row>> {
    in_runtime(binary, async |freezable, report| {
        let mesh = connect(binary, &args.size, freezable, report).await?;
        let duration = Duration::from_mins(args.minutes.get().into());
        let reconnection_period = Duration::from_secs(args.reconnect_seconds.get().into());
        mesh.guard(soak::run(&mesh, duration, reconnection_period, report)).await
    })
}

/// `benchmark` also gets a second runtime, of one thread, for the sidecars that can be frozen.
fn in_runtime(binary: &Path, benchmark: impl AsyncFnOnce(&Handle, &mut Report) -> Result<()>) -> Result<Vec<Row>> {
    ensure!(binary.is_file(), "cannot find {}", binary.display());
    link::exchange_keys_as_envoy_does();
    let freezable = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    Report::of(async |report| benchmark(freezable.handle(), report).await)
}

async fn connect(binary: &Path, size: &Size, freezable: &Handle, report: &mut Report) -> Result<Mesh> {
    let mesh = Mesh::start(binary, size.shape(), freezable).await?;
    report.begin(&format!("Start with {} proxies", size.proxies));
    report.add("rbacd is ready", format!("{:.1?}", mesh.replica.time_to_ready));
    report.add("all connect and are configured", format!("{:.1?}", mesh.time_to_connect));
    report.add("rbacd", mesh.replica.usage()?);
    Ok(mesh)
}

/// Shows progress if it takes a while. The results come in no order.
async fn concurrently<I, T>(
    what: &str,
    items: impl IntoIterator<Item = I>,
    work: impl AsyncFn(I) -> Result<T>,
) -> Result<Vec<T>> {
    let items = Vec::from_iter(items);
    let (total, mut results, mut last_shown) = (items.len(), Vec::new(), Instant::now());
    let mut running = stream::iter(items).map(|item| work(item)).buffer_unordered(REQUESTS_AT_ONCE);
    while let Some(result) = running.next().await {
        results.push(result?);
        if last_shown.elapsed() >= PROGRESS_INTERVAL {
            eprintln!("  {} of {total} {what}", results.len());
            last_shown = Instant::now();
        }
    }
    Ok(results)
}
