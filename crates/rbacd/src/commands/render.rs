use std::process::ExitCode;

use anyhow::{Result, bail};
use rbacd_policy::{Protocol, Transport, WorkloadRef};

use crate::{diagnostics, input::Input, output, selection::WORKLOAD};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// The workload whose filters to print
    #[arg(long, value_name = WORKLOAD)]
    workload: WorkloadRef,
    /// Which chain to print [default: that of --port, or http]
    #[arg(long, value_enum)]
    protocol: Option<Chain>,
    /// Print the filters that are really served on this port of the workload
    #[arg(long)]
    port: Option<u16>,
    /// The format of the result
    #[arg(short, long, value_enum, default_value_t = Format::Yaml)]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Chain {
    Http,
    Tcp,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    #[value(alias = "text")]
    Yaml,
    Json,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let loaded = args.input.load().await?;
    diagnostics::report(&loaded);
    let catalog = loaded.catalog(&args.input.revision);
    let name = catalog.resolve(&args.workload, &args.input.namespace().await?)?;
    let members = catalog.members(&name)?;
    let profile = catalog.profile(members[0]);
    if let Some(other) = members.iter().find(|other| catalog.profile(other) != profile) {
        bail!("the Pods of {name} get different filters; name one, such as {} or {}", members[0].name, other.name);
    }
    let transport = match (args.protocol, args.port.map(|port| profile.protocol(port))) {
        (Some(Chain::Tcp), _) | (None, Some(Protocol::Tcp)) => Transport::Tcp,
        _ => Transport::Http,
    };
    let filters = rbacd_envoy::render(&profile, transport, args.port)?;
    match args.output {
        Format::Json => output::print_json(&filters)?,
        Format::Yaml => output::print(serde_saphyr::to_string(&filters)?)?,
    }
    Ok(output::exit_code(loaded.has_errors()))
}
