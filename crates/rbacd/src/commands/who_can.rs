use std::{
    collections::{BTreeSet, HashMap},
    hash::Hash,
    process::ExitCode,
};

use anyhow::Result;
use rbacd_analysis::{
    CallerKind, CallerList, CallerRow,
    diff::{DEFAULT_BUDGET, Query},
    list_callers,
};
use rbacd_api::{CallersQuestion, routes};
use rbacd_policy::{PathNormalization, WorkloadRef, normalize_path};

use crate::{
    client::workload_name,
    diagnostics,
    input::Input,
    output::{self, Format, escape, listed, table},
    selection::WORKLOAD,
    verdicts::VerdictsFlag,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    #[command(flatten)]
    verdicts: VerdictsFlag,
    /// The workload that is called: a Pod, or a Deployment or other owner
    #[arg(long, value_name = WORKLOAD)]
    workload: WorkloadRef,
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
    let query =
        Query { port: args.port, undeclared_ports: true, method: args.method, path: args.path, host: args.host };
    let namespace = args.input.namespace().await?;
    let (list, has_errors) = match args.input.load().await {
        Ok(loaded) => {
            diagnostics::report(&loaded);
            let catalog = args.verdicts.apply(loaded.catalog(&args.input.revision));
            let workload = catalog.resolve(&args.workload, &namespace)?;
            (list_callers(&catalog, &workload, &query, args.budget)?, loaded.has_errors())
        }
        Err(error) => {
            let client =
                args.input.rbacd_after(error, args.verdicts.is_given() || args.budget != DEFAULT_BUDGET).await?;
            let workload = workload_name(&client, &args.workload, namespace).await?;
            let Query { port, method, path, host, .. } = query;
            (client.ask(&routes::WHO_CAN, &CallersQuestion { workload, port, method, path, host }).await?, false)
        }
    };
    list.notes.iter().for_each(|note| output::note(format_args!("note: {}\n", escape(note))));
    match args.output {
        Format::Json => output::print_json(&list)?,
        Format::Text => output::print(text(&list))?,
    }
    Ok(output::exit_code(has_errors || !list.unknown.is_empty()))
}

fn text(CallerList { workload, callers, gaps, unknown, .. }: &CallerList) -> String {
    let mut text = match (&callers[..], &gaps[..], &unknown[..]) {
        ([_, ..], ..) => table(["CALLER", "PORTS", "DECISION", "BECAUSE", "SUCH AS"], rows(callers)),
        ([], [], []) => "Nobody can.\n".to_owned(),
        ([], ..) => "No such request gets through a proxy.\n".to_owned(),
    };
    text.extend(gaps.iter().map(|gap| format!("{gap}\n")));
    text.extend(unknown.iter().map(|reason| format!("unknown: {workload}: {reason}\n")));
    text
}

/// One for all Pods of an owner that get through on the same ports for one reason.
fn rows(callers: &[CallerRow]) -> Vec<[String; 5]> {
    fn cause(row: &CallerRow) -> impl Hash + Eq + '_ {
        (row.kind, row.decision, &row.reason, row.request["from"].is_null(), &row.only_to, &row.via)
    }
    let port = |row: &CallerRow| row.request["port"].as_u64().filter(|_| !row.other_ports);
    let by_caller = grouped(callers, |row| (&row.caller, cause(row))).into_iter();
    let with_ports = by_caller.map(|rows| (rows[0], BTreeSet::from_iter(rows.iter().map(|row| port(row)))));
    let with_ports = Vec::from_iter(with_ports);
    let by_owner = grouped(&with_ports, |(row, ports)| {
        (row.owner.as_ref().map(ToString::to_string).or(row.caller.clone()), cause(row), ports)
    });
    let cells = |group: Vec<&(&CallerRow, BTreeSet<Option<u64>>)>| {
        let (row, ports) = group[0];
        let names = Vec::from_iter(group.iter().flat_map(|(row, _)| &row.caller));
        let caller = match (row.kind, &row.owner, row.owner_pods) {
            (CallerKind::Plaintext, ..) => "plaintext callers".to_owned(),
            (CallerKind::Identity, ..) if names.is_empty() => "some other identities".to_owned(),
            (CallerKind::Identity, ..) => format!("identities like {}", listed(&names)),
            (_, Some(owner), Some(all)) if names.len() < all => {
                format!("{} of {all} Pods of {owner}: {}", names.len(), listed(&names))
            }
            (_, Some(owner), _) => owner.to_string(),
            (_, None, _) => listed(&names),
        };
        let others = ports.contains(&None).then(|| "others".to_owned());
        let mut ports = Vec::from_iter(ports.iter().flatten().map(u64::to_string).chain(others)).join(",");
        if let Some(via) = &row.via {
            ports = format!("{ports} via {via}");
        }
        if !row.only_to.is_empty() {
            ports = format!("{ports} of {}", listed(&row.only_to));
        }
        [caller, ports, row.decision.to_string(), row.reason.clone(), row.flags.clone()]
    };
    by_owner.into_iter().map(cells).collect()
}

/// In the order in which each key first appears.
fn grouped<'a, T, K: Hash + Eq>(items: &'a [T], key: impl Fn(&'a T) -> K) -> Vec<Vec<&'a T>> {
    let (mut groups, mut places) = (Vec::<Vec<&T>>::new(), HashMap::new());
    for item in items {
        let place = *places.entry(key(item)).or_insert(groups.len());
        if place == groups.len() {
            groups.push(Vec::new());
        }
        groups[place].push(item);
    }
    groups
}
