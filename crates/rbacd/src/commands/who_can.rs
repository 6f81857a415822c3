use std::process::ExitCode;

use anyhow::Result;
use rbacd_analysis::{
    diff::{Access, Caller, DEFAULT_BUDGET, Query, who_can},
    find_workload,
};
use rbacd_policy::Name;
use serde_json::json;

use super::diff::explain_flags;
use crate::{
    diagnostics,
    input::Input,
    output::{self, Format},
    table::table,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// The workload that is called
    #[arg(long, value_name = "NS/NAME")]
    workload: Name,
    /// The workload's own port [default: each that a Service declares]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// The HTTP method [default: any]
    #[arg(long)]
    method: Option<String>,
    /// The path as a client sends it [default: any]
    #[arg(long)]
    path: Option<String>,
    /// The Host header [default: any]
    #[arg(long)]
    host: Option<String>,
    /// The steps to spend before giving up
    #[arg(long, value_name = "STEPS", default_value_t = DEFAULT_BUDGET)]
    budget: u64,
    /// The format of the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let loaded = args.input.load().await?;
    diagnostics::report(&loaded);
    let catalog = args.input.catalog(&loaded);
    let query = Query { port: args.port, method: args.method, path: args.path, host: args.host };
    let target = find_workload(&catalog, &args.workload)?;
    let callers = who_can(&catalog, target, &query, args.budget)?;
    for port in target.uncaptured_ports.iter().filter(|port| args.port.is_none_or(|asked| asked == **port)) {
        output::note(format_args!("note: excludeInboundPorts lists port {port}, where anyone bypasses a sidecar\n"));
    }
    match args.output {
        Format::Json => output::print_json(&json!({"workload": args.workload, "callers": callers}))?,
        Format::Text if callers.is_empty() => output::print("Nobody can.\n")?,
        Format::Text => output::print(table(["CALLER", "DECISION", "BECAUSE", "SUCH AS"], callers.iter().map(row)))?,
    }
    Ok(output::exit_code(loaded.has_errors()))
}

fn row(access: &Access) -> [String; 4] {
    let caller = match &access.caller {
        Caller::Workload(name) => name.to_string(),
        Caller::Identity(identity) => format!("identities like {identity}"),
        Caller::Plaintext => "plaintext callers".to_owned(),
    };
    [caller, access.decision.to_string(), access.reason.clone(), explain_flags(&access.request.0)]
}
