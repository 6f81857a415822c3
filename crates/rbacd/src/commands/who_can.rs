use std::process::ExitCode;

use anyhow::Result;
use rbacd_analysis::diff::explain_flags;
use rbacd_analysis::{
    diff::{Access, Caller, DEFAULT_BUDGET, Query, who_can},
    find_workload, notes_on_port,
};
use rbacd_policy::{Catalog, Name, PathNormalization, Verdicts, Workload, normalize_path};
use serde_json::json;

use crate::{
    diagnostics,
    input::Input,
    output::{self, Format, table},
    verdicts::VerdictsFlag,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    #[command(flatten)]
    verdicts: VerdictsFlag,
    /// The workload that is called
    #[arg(long, value_name = "NS/NAME")]
    workload: Name,
    /// The workload's own port [default: each that a Service declares]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
    /// The HTTP method [default: any]
    #[arg(long, value_parser = method)]
    method: Option<String>,
    /// The path as a client sends it [default: any]
    #[arg(long, value_parser = path)]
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

/// Nobody can send a malformed request, and that answer to a typo would reassure falsely.
fn method(text: &str) -> Result<String, &'static str> {
    let is_usual = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'-');
    is_usual.then(|| text.to_owned()).ok_or("write one method in upper case, or leave the flag out for any")
}

fn path(text: &str) -> Result<String, &'static str> {
    let is_sendable = normalize_path(text, PathNormalization::Base).is_some();
    is_sendable.then(|| text.to_owned()).ok_or("start it with a slash, and percent-encode spaces and what is not ASCII")
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let loaded = args.input.load().await?;
    diagnostics::report(&loaded);
    let catalog = args.verdicts.apply(loaded.catalog(&args.input.revision));
    let query = Query { port: args.port, method: args.method, path: args.path, host: args.host };
    let target = find_workload(&catalog, &args.workload)?;
    let callers = who_can(&catalog, target, &query, args.budget)?;
    let ports = args.port.map_or_else(|| target.uncaptured_ports.clone(), |port| vec![port]);
    for note in ports.into_iter().flat_map(|port| notes_on_port(&catalog, target, port)) {
        output::note(format_args!("note: {}\n", output::escape(&note)));
    }
    if catalog.stated_verdicts().is_none() && more_can_in_istio(&catalog, target, &query, args.budget, &callers) {
        output::note("note: where Istio enforces, more callers get through; see --verdicts istio\n");
    }
    match args.output {
        Format::Json => output::print_json(&json!({"workload": args.workload, "callers": callers}))?,
        Format::Text if callers.is_empty() => output::print("Nobody can.\n")?,
        Format::Text => output::print(table(["CALLER", "DECISION", "BECAUSE", "SUCH AS"], callers.iter().map(row)))?,
    }
    Ok(output::exit_code(loaded.has_errors()))
}

fn more_can_in_istio(catalog: &Catalog, target: &Workload, query: &Query, budget: u64, own: &[Access]) -> bool {
    let total =
        |callers: &[Access]| callers.iter().map(|access| usize::from(access.decision.openness())).sum::<usize>();
    let in_istio = who_can(&catalog.clone().with_verdicts(Some(Verdicts::Istio)), target, query, budget);
    in_istio.is_ok_and(|callers| total(&callers) > total(own))
}

fn row(access: &Access) -> [String; 4] {
    let caller = match &access.caller {
        Caller::Workload(name) => name.to_string(),
        Caller::Identity(identity) => format!("identities like {identity}"),
        Caller::Plaintext => "plaintext callers".to_owned(),
    };
    [caller, access.decision.to_string(), access.reason.clone(), explain_flags(&access.request.0)]
}
