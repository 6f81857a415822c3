use std::process::ExitCode;

use anyhow::{Context, Result};
use rbacd_sidecar::agent::{WorkDir, run_envoy};
use rbacd_sources::install_crypto_provider;

use super::bootstrap;
use crate::{envoy, logging::Logging};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    bootstrap: bootstrap::Args,
    #[command(flatten)]
    logging: Logging,
    #[command(flatten)]
    envoy: envoy::Options,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    args.logging.start();
    install_crypto_provider();
    let stop = envoy::stop_on_signal()?;
    let launch = args.envoy.launch(args.bootstrap.build()?)?;
    let folder = tempfile::Builder::new().prefix("rbacd-proxy-").tempdir().context("cannot make a temporary folder")?;
    run_envoy(launch, &WorkDir::claim(folder.path())?, stop).await.map(|()| ExitCode::SUCCESS)
}
