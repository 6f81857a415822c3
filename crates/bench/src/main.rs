//! Benchmarks that time the `rbacd` binary. Progress goes to standard error, and the results to standard output.

mod fleet;
mod offline;
mod results;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};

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
    /// Ten times the policies, rules, Pods and namespaces, one at a time
    Growth(fleet::GrowthArgs),
    /// Edits, churn and reconnections for a long time, with rbacd's memory
    Soak(fleet::SoakArgs),
}

fn main() -> Result<()> {
    let Cli { rbacd, benchmark } = Cli::parse();
    let rows = match benchmark {
        Benchmark::Offline(args) => offline::run(&rbacd, &args)?,
        Benchmark::Fleet(args) => fleet::run(&rbacd, &args)?,
        Benchmark::Growth(args) => fleet::run_growth(&rbacd, &args)?,
        Benchmark::Soak(args) => fleet::run_soak(&rbacd, &args)?,
    };
    println!("{}", results::table(&rows));
    Ok(())
}
