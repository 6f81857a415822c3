use std::process::ExitCode;

use anyhow::{Result, bail};
use rbacd_policy::{Name, Protocol, Transport, nearest};

use crate::{diagnostics, input::Input, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// The workload whose filters to print
    #[arg(long, value_name = "NS/NAME")]
    workload: Name,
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
    let Some(workload) = catalog.workload(&args.workload) else {
        let known: Vec<String> = catalog.workloads().map(|workload| workload.name.to_string()).collect();
        match nearest(&args.workload.to_string(), known.iter().map(String::as_str)) {
            Some(similar) => bail!("there is no workload {}; did you mean {similar}?", args.workload),
            None => {
                bail!("there is no workload {}; add its Pod, WorkloadEntry or Deployment to the input", args.workload)
            }
        }
    };
    let profile = catalog.profile(workload);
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
