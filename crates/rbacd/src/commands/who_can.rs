use std::{
    collections::{BTreeSet, HashMap},
    process::ExitCode,
};

use anyhow::Result;
use rbacd_analysis::{
    diff::{Access, Caller, DEFAULT_BUDGET, Query, Unguarded, blind_spots, explain_flags, who_can},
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
    /// The workload's own port [default: all]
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
    let query =
        Query { port: args.port, undeclared_ports: true, method: args.method, path: args.path, host: args.host };
    let target = find_workload(&catalog, &args.workload)?;
    let callers = who_can(&catalog, target, &query, args.budget)?;
    let unprotected = Unguarded::of(catalog.enforcer(target), &catalog.effective_profile(target));
    let unknown = blind_spots(&catalog, target);
    let on_port = args.port.into_iter().flat_map(|port| notes_on_port(&catalog, target, port));
    for note in on_port.chain(other_revisions(&catalog, target)) {
        output::note(format_args!("note: {}\n", output::escape(&note)));
    }
    if catalog.stated_verdicts().is_none() && more_can_in_istio(&catalog, target, &query, args.budget, &callers) {
        output::note("note: where Istio enforces, more callers get through; see --verdicts istio\n");
    }
    match args.output {
        Format::Json => output::print_json(
            &json!({"workload": args.workload, "callers": callers, "unprotected": unprotected, "unknown": unknown}),
        )?,
        Format::Text => output::print(text(&args.workload, &callers, unprotected.as_ref(), &unknown))?,
    }
    Ok(output::exit_code(loaded.has_errors() || !unknown.is_empty()))
}

fn other_revisions(catalog: &Catalog, target: &Workload) -> Option<String> {
    let namespaces = [&*target.name.namespace, catalog.mesh().root_namespace.as_str()];
    let left_out = catalog.of_other_revisions().find(|object| {
        let namespace = object.key().name.namespace;
        namespaces.contains(&&*namespace) && object.attachment().is_some_and(|it| it.selects(&namespace, target))
    })?;
    let note = format!("{} is left out, but counts if the workload is of its revision; see --revision", left_out.key());
    catalog.revision_of(target).is_none().then_some(note)
}

fn more_can_in_istio(catalog: &Catalog, target: &Workload, query: &Query, budget: u64, own: &[Access]) -> bool {
    let total =
        |callers: &[Access]| callers.iter().map(|access| usize::from(access.decision.openness())).sum::<usize>();
    let in_istio = who_can(&catalog.clone().with_verdicts(Some(Verdicts::Istio)), target, query, budget);
    in_istio.is_ok_and(|callers| total(&callers) > total(own))
}

fn text(workload: &Name, callers: &[Access], unprotected: Option<&Unguarded>, unknown: &[String]) -> String {
    let mut text = match (callers, unprotected, unknown) {
        ([_, ..], ..) => table(["CALLER", "PORTS", "DECISION", "BECAUSE", "SUCH AS"], rows(callers)),
        ([], None, []) => "Nobody can.\n".to_owned(),
        ([], ..) => "No such request gets through a proxy.\n".to_owned(),
    };
    text.extend(unprotected.map(|unprotected| format!("{workload} is {unprotected}\n")));
    text.extend(unknown.iter().map(|reason| format!("unknown: {workload}: {reason}\n")));
    text
}

/// One for all ports on which a caller gets through for one reason.
fn rows(callers: &[Access]) -> impl Iterator<Item = [String; 5]> {
    let (mut merged, mut places) = (Vec::new(), HashMap::new());
    for access in callers {
        let key = (&access.caller, access.decision, &access.reason, access.request.0.principal.is_some());
        let place = *places.entry(key).or_insert_with(|| {
            merged.push((access, BTreeSet::new()));
            merged.len() - 1
        });
        merged[place].1.insert((access.other_ports, access.request.0.port));
    }
    merged.into_iter().map(|(access, ports)| {
        let caller = match &access.caller {
            Caller::Workload(name) => name.to_string(),
            Caller::Identity(identity) => format!("identities like {identity}"),
            Caller::Plaintext => "plaintext callers".to_owned(),
        };
        let port = |(is_other, port): (bool, u16)| if is_other { "others".to_owned() } else { port.to_string() };
        let ports = Vec::from_iter(ports.into_iter().map(port)).join(",");
        [caller, ports, access.decision.to_string(), access.reason.clone(), explain_flags(&access.request.0)]
    })
}
