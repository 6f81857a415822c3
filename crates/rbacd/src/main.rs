//! The `rbacd` binary: flags and output.

mod client;
mod cluster;
mod commands;
mod diagnostics;
mod envoy;
mod explanation;
mod input;
mod listen;
mod logging;
mod output;
mod plugin;
mod revision;
mod sarif;
mod selection;
mod verdicts;
mod version;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;
use tokio::runtime;

/// With the system's allocator, a push to a large fleet spends a fifth of its time allocating.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const CRDS: &str = include_str!("../../../deploy/crds.yaml");

/// An Envoy control plane for Istio authorization policies
#[derive(Parser)]
#[command(version = version::VERSION, after_help = "Exit status: 0 fine, 1 a fault was found, 2 wrong usage.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve policies to Envoys over ADS, and their status over HTTP
    Serve(Box<commands::serve::Args>),
    /// Run a standalone Envoy in front of a workload
    Proxy(Box<commands::proxy::Args>),
    /// Print a bootstrap for a standalone Envoy that you start yourself
    Bootstrap(commands::bootstrap::Args),
    /// Tell whether an installation is healthy, and what to do if not
    Check(commands::check::Args),
    /// Show what each proxy has acknowledged
    Status(commands::status::Args),
    /// Ask a proxy itself for the rules, listeners and certificate that it holds
    ProxyConfig(commands::proxy_config::Args),
    /// Wait until every affected proxy enforces the current policies
    Wait(commands::wait::Args),
    /// Print the Envoy filters of a workload
    Render(commands::render::Args),
    /// Check policies for errors and for mistakes that Istio accepts
    Validate(commands::validate::Args),
    /// Show how one request is decided, and by which rule
    Explain(Box<commands::explain::Args>),
    /// Run tables of requests and expected verdicts against policies
    Test(commands::test::Args),
    /// Run Envoy with a certificate from rbacd, as a sidecar or on a VM
    Agent(Box<commands::agent::Args>),
    #[command(name = envoy::TETHER, hide = true)]
    Tether(envoy::TetherArgs),
    #[command(name = rbacd_sidecar::agent::DRAIN_COMMAND, hide = true)]
    Drain,
    /// Issue a certificate for a lab without Kubernetes, from a root kept in a folder
    Cert(commands::cert::Args),
    /// Show who gains and who loses access between two sets of policies, over all requests
    Diff(commands::diff::Args),
    /// List the callers that can reach a workload
    WhoCan(commands::who_can::Args),
    /// Show the requests that proxies denied, would deny or marked for audit
    Decisions(commands::evidence::decisions::Args),
    /// Show which reported requests a dry-run policy would change if it were enforced
    DryRun(commands::evidence::dry_run::Args),
    /// Write ALLOW policies for the traffic seen under a dry-run allow-nothing policy
    Suggest(commands::evidence::suggest::Args),
    /// List the ALLOW rules that admit no traffic, or write the policies without them
    Unused(commands::unused::Args),
    /// List or compare the recorded revisions of a namespace's policies
    History(commands::history::Args),
    /// Restore an earlier revision, in an order that never lets through what both revisions refuse
    Rollback(commands::rollback::Args),
    /// List who controls the mesh, neglected policies and open workloads, or export who may call whom
    Audit(commands::audit::Args),
    /// Tell whether a namespace can move from Istio's sidecars to rbacd's, and what it would lose
    Migrate(commands::migrate::Args),
    /// Print the CRDs, for a cluster that does not have Istio's
    Crds,
    /// Print the settings with which Istio's sidecars report their decisions to rbacd
    Telemetry(commands::telemetry::Args),
    /// Lead this network namespace's TCP traffic through a sidecar (a Pod's init container runs this)
    Capture(commands::capture::Args),
    /// Print a completion script for a shell
    Completions { shell: Shell },
}

impl Command {
    fn run(self) -> Result<ExitCode> {
        match self {
            Self::Serve(args) => commands::serve::run(*args),
            Self::Proxy(args) => block_on(commands::proxy::run(*args)),
            Self::Bootstrap(args) => commands::bootstrap::run(args),
            Self::Check(args) => block_on(commands::check::run(args)),
            Self::Status(args) => block_on(commands::status::run(args)),
            Self::ProxyConfig(args) => block_on(commands::proxy_config::run(args)),
            Self::Wait(args) => block_on(commands::wait::run(args)),
            Self::Render(args) => block_on(commands::render::run(args)),
            Self::Validate(args) => block_on(commands::validate::run(args)),
            Self::Explain(args) => block_on(commands::explain::run(*args)),
            Self::Test(args) => block_on(commands::test::run(args)),
            Self::Agent(args) => block_on(commands::agent::run(*args)),
            Self::Tether(args) => envoy::tether(args),
            Self::Drain => block_on(commands::agent::drain()),
            Self::Cert(args) => commands::cert::run(args),
            Self::Diff(args) => block_on(commands::diff::run(args)),
            Self::WhoCan(args) => block_on(commands::who_can::run(args)),
            Self::Decisions(args) => block_on(commands::evidence::decisions::run(args)),
            Self::DryRun(args) => block_on(commands::evidence::dry_run::run(args)),
            Self::Suggest(args) => block_on(commands::evidence::suggest::run(args)),
            Self::Unused(args) => block_on(commands::unused::run(args)),
            Self::History(args) => block_on(commands::history::run(args)),
            Self::Rollback(args) => block_on(commands::rollback::run(args)),
            Self::Audit(args) => block_on(commands::audit::run(args)),
            Self::Migrate(args) => block_on(commands::migrate::run(args)),
            Self::Crds => output::print(CRDS).map(|()| ExitCode::SUCCESS),
            Self::Telemetry(args) => block_on(commands::telemetry::run(args)),
            Self::Capture(args) => commands::capture::run(args),
            Self::Completions { shell } => print_completions(shell),
        }
    }
}

fn print_completions(shell: Shell) -> Result<ExitCode> {
    // The generator panics on a write that fails, so it does not get standard output itself.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "rbacd", &mut script);
    output::print(String::from_utf8(script)?)?;
    Ok(ExitCode::SUCCESS)
}

/// Runs a short command without starting worker threads.
fn block_on(command: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}

fn main() -> ExitCode {
    let ended = match Cli::try_parse_from(plugin::arguments(Cli::command)) {
        Ok(cli) => cli.command.run(),
        Err(usage) if usage.use_stderr() => usage.exit(),
        Err(help) => output::was_read(help.print()).map(|_| ExitCode::SUCCESS),
    };
    ended.unwrap_or_else(|error| match error.downcast::<clap::Error>() {
        Ok(usage) => usage.exit(),
        Err(error) if error.is::<diagnostics::Reported>() => ExitCode::FAILURE,
        Err(error) => {
            output::note(format_args!("error: {}\n", output::escape(&format!("{error:#}"))));
            ExitCode::FAILURE
        }
    })
}
