//! Logs of the long-running commands, on standard error.

use std::io;

use anyhow::Result;
use tracing_subscriber::EnvFilter;

use crate::output::{self, Format};

#[derive(clap::Args, Clone, Debug)]
pub struct Logging {
    /// The format of log lines
    #[arg(long, value_enum, default_value_t)]
    log_format: Format,
    /// A level, or a filter such as `info,rbacd_server=debug`
    #[arg(long, env = "RBACD_LOG", default_value = "info", value_parser = checked_filter)]
    log_level: String,
}

impl Logging {
    pub fn start(&self) {
        let logs = tracing_subscriber::fmt().with_env_filter(EnvFilter::new(&self.log_level)).with_writer(io::stderr);
        match self.log_format {
            Format::Text => logs.with_ansi(output::has_color(&io::stderr())).with_target(false).init(),
            Format::Json => logs.json().flatten_event(true).init(),
        }
    }
}

fn checked_filter(text: &str) -> Result<String> {
    EnvFilter::try_new(text)?;
    Ok(text.to_owned())
}
