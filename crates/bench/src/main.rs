//! Benchmarks that time the `rbacd` binary. Progress goes to standard error, and the results to standard output.

mod agent;
mod fleet;
mod flood;
mod offline;
mod proxy;
mod report;
mod results;
mod usage;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};
use report::Report;

/// Times an rbacd binary
#[derive(Parser)]
struct Cli {
    /// The binary to time
    #[arg(long, global = true, value_name = "PATH", default_value = "target/release/rbacd")]
    rbacd: PathBuf,
    #[command(subcommand)]
    benchmark: Benchmark,
}

#[derive(Subcommand)]
enum Benchmark {
    /// `rbacd test` and `rbacd diff` on 1,000 policies
    Offline(offline::Args),
    /// Edits, churn, renewals and faults on one fleet of simulated sidecars
    Fleet(fleet::Args),
    /// Edits and memory against those of a server that does no work
    Compare(fleet::Size),
    /// Edits and memory with simulated ztunnels, against the same server
    Ambient(fleet::ambient::Args),
    /// That server, which those two start
    #[command(hide = true)]
    Floor(fleet::floor::Args),
    /// The resident memory of a sidecar's agent; needs the sidecar's ports and 15012
    Agent,
    /// Ten times the policies, rules, Pods and namespaces, one at a time
    Growth(fleet::GrowthArgs),
    /// Edits, churn and reconnections for a long time, with rbacd's memory
    Soak(fleet::SoakArgs),
    /// rbacd's memory, readiness and edits while strangers flood its ports
    Flood(flood::Args),
    /// rbacd's memory and one tenant's edits, while another does all that it can to hurt
    Tenant(fleet::tenant::Args),
    /// Envoy's CPU per request under many rules, in Istio's shape and as served
    Filters(proxy::filters::Args),
    /// Envoy's throughput, latency, CPU and memory under each kind of policy
    Capacity(proxy::capacity::Args),
    /// Envoy's CPU for HTTP and TCP on rbacd's listeners, against hand-written ones
    Overhead(proxy::overhead::Args),
    /// A call through two sidecars, against a hand-written pair of Envoys. Needs root
    Sidecars(proxy::sidecars::Args),
}

fn main() -> Result<()> {
    let Cli { rbacd, benchmark } = Cli::parse();
    let rows = match benchmark {
        Benchmark::Offline(args) => offline::run(&rbacd, &args)?,
        Benchmark::Fleet(args) => fleet::run(&rbacd, &args)?,
        Benchmark::Compare(size) => fleet::run_compare(&rbacd, &size)?,
        Benchmark::Ambient(args) => fleet::ambient::run(&rbacd, &args)?,
        Benchmark::Agent => Report::of(async |report| agent::run(&rbacd, report).await)?,
        Benchmark::Floor(args) => return fleet::floor::serve(&args),
        Benchmark::Growth(args) => fleet::run_growth(&rbacd, &args)?,
        Benchmark::Soak(args) => fleet::run_soak(&rbacd, &args)?,
        Benchmark::Flood(args) => Report::of(async |report| flood::run(&rbacd, &args, report).await)?,
        Benchmark::Tenant(args) => fleet::tenant::run(&rbacd, &args)?,
        Benchmark::Filters(args) => Report::of(async |report| proxy::filters::run(&rbacd, &args, report).await)?,
        Benchmark::Capacity(args) => Report::of(async |report| proxy::capacity::run(&rbacd, &args, report).await)?,
        Benchmark::Overhead(args) => Report::of(async |report| proxy::overhead::run(&rbacd, &args, report).await)?,
        Benchmark::Sidecars(args) => Report::of(async |report| proxy::sidecars::run(&rbacd, &args, report).await)?,
    };
    println!("{}", results::table(&rows));
    Ok(())
}
