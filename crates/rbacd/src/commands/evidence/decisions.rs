use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use rbacd_api::{Client, DecisionFilter, DecisionList, Gathered, MAX_DECISIONS, routes};
use rbacd_evidence::{CallOutcome, Decided};
use rbacd_policy::Name;

use super::{Since, caller, request, time, warn_of_gaps};
use crate::{
    client::Server,
    output::{self, Format, escape, table},
};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: Server,
    /// Only requests to this namespace
    #[arg(short, long)]
    namespace: Option<String>,
    /// Only requests to this workload
    #[arg(long, value_name = "NS/NAME")]
    workload: Option<Name>,
    /// Only this outcome: denied, unauthenticated, would-deny, would-allow, audited or allowed
    #[arg(long)]
    outcome: Option<CallOutcome>,
    #[command(flatten)]
    since: Since,
    /// How many of the latest rows to show
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..=MAX_DECISIONS as i64))]
    limit: u16,
    /// Go on printing, with each line counting what is new
    #[arg(long)]
    follow: bool,
    /// The format of the result; with --follow, JSON is one line for each row
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let client = args.server.connect().await?;
    let filter = DecisionFilter {
        namespace: args.namespace,
        workload: args.workload,
        outcome: args.outcome,
        since_seconds: args.since.seconds(),
        limit: Some(args.limit.into()),
        after: None,
    };
    let found = client.ask(&routes::DECISIONS, &filter).await?;
    let list = &found.answer;
    match args.output {
        _ if args.follow => return follow(&client, filter, found, args.output).await,
        Format::Json => output::print_json(&found)?,
        Format::Text if list.decisions.is_empty() => {
            output::print(format_args!("Nothing was reported since {}.\n", time(list.coverage.collected_since)))?;
        }
        Format::Text => {
            let header = ["LAST SEEN", "COUNT", "OUTCOME", "WORKLOAD", "CALLER", "REQUEST", "RULE"];
            output::print(table(header, list.decisions.iter().rev().map(cells)))?;
        }
    }
    warn(&found);
    Ok(ExitCode::SUCCESS)
}

/// Goes on through restarts of rbacd, and ends when nobody reads.
async fn follow(
    client: &Client,
    first: DecisionFilter,
    mut found: Gathered<DecisionList>,
    format: Format,
) -> Result<ExitCode> {
    let mut filter = DecisionFilter { limit: Some(MAX_DECISIONS), ..first };
    let (mut last_fault, mut unasked) = (None, Vec::new());
    loop {
        for row in found.answer.decisions.iter().rev() {
            let line = match format {
                Format::Json => serde_json::to_string(row)?,
                Format::Text => escape(&cells(row).join("  ")),
            };
            if !output::print_if_read(line + "\n")? {
                return Ok(ExitCode::SUCCESS);
            }
        }
        let known = std::mem::replace(&mut unasked, found.unasked.clone());
        found.unasked.retain(|replica| !known.contains(replica));
        warn(&found);
        filter.after = Some(found.answer.cursor);
        found = loop {
            tokio::time::sleep(FOLLOW_INTERVAL).await;
            match client.ask(&routes::DECISIONS, &filter).await.map_err(|error| format!("{error:#}")) {
                Ok(next) => break next,
                Err(fault) if last_fault.as_ref() == Some(&fault) => {}
                Err(fault) => output::note(format_args!("warning: {}\n", escape(last_fault.insert(fault)))),
            }
        };
        last_fault = None;
    }
}

fn warn(found: &Gathered<DecisionList>) {
    if found.answer.truncated {
        output::note("Older rows are left out. Narrow the question, or raise --limit.\n");
    }
    warn_of_gaps(&found.answer.coverage, &found.unasked);
}

fn cells(row: &Decided) -> [String; 7] {
    let mut rule = row.rule.clone().unwrap_or_else(|| {
        let without_rule = match row.outcome {
            CallOutcome::Denied => "no ALLOW rule matches",
            CallOutcome::WouldDeny => "no dry-run ALLOW rule matches",
            CallOutcome::Unauthenticated => "its token is refused or missing",
            CallOutcome::WouldAllow | CallOutcome::Audited | CallOutcome::Allowed => "-",
        };
        without_rule.to_owned()
    });
    if let Some(audit) = row.audit_rule.as_ref().filter(|_| row.outcome != CallOutcome::Audited) {
        rule = format!("{rule}, audited by {audit}");
    }
    [
        time(row.tally.last_seen),
        row.tally.count.to_string(),
        row.outcome.to_string(),
        format!("{}:{}", row.workload, row.call.port),
        caller(&row.call),
        request(&row.call),
        rule,
    ]
}
