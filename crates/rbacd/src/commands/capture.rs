use std::{num::NonZeroU16, process::ExitCode};

use anyhow::Result;
use ipnet::IpNet;
use rbacd_sidecar::capture::{self, Exclusions};

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// A port that callers reach without the sidecar, and so without policy (repeats)
    #[arg(long, value_name = "PORT")]
    exclude_inbound_port: Vec<NonZeroU16>,
    /// A port that the application calls without the sidecar (repeats)
    #[arg(long, value_name = "PORT")]
    exclude_outbound_port: Vec<NonZeroU16>,
    /// Addresses that the application calls without the sidecar (repeats)
    #[arg(long, value_name = "CIDR", value_parser = capture::parse_range)]
    exclude_outbound_range: Vec<IpNet>,
    /// Print the nftables rules instead of installing them
    #[arg(long)]
    print: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let exclusions = Exclusions {
        inbound_ports: args.exclude_inbound_port,
        outbound_ports: args.exclude_outbound_port,
        outbound_ranges: args.exclude_outbound_range,
    };
    if args.print {
        output::print(format_args!("{}", capture::ruleset(&exclusions)))?;
    } else {
        capture::install(&exclusions)?;
    }
    Ok(ExitCode::SUCCESS)
}
