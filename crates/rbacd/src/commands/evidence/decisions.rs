use std::{process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use rbacd_api::{Client, DecisionFilter, DecisionList, Gathered, MAX_DECISIONS, routes};
use rbacd_evidence::{CallOutcome, Cause, Decided, Grouping};
use rbacd_policy::Name;

use super::{Since, caller, request, time, warn_of_gaps};
use crate::{
    client::Server,
    explanation,
    output::{self, Format, escape, table},
    selection::Selection,
};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    server: Server,
    #[command(flatten)]
    selection: Selection,
    /// Only these outcomes: denied, unauthenticated, would-deny, would-allow, audited or allowed
    #[arg(long, value_delimiter = ',')]
    outcome: Vec<CallOutcome>,
    /// Only refusals with this cause, such as expired-token or no-allow-rule
    #[arg(long)]
    cause: Option<Cause>,
    /// Only this caller: a principal, which may start or end with *, NS/ACCOUNT, an address, or `plaintext`
    #[arg(long)]
    caller: Option<String>,
    /// Only this port of the workload
    #[arg(long)]
    port: Option<u16>,
    /// Only this path, which may start or end with *
    #[arg(long)]
    path: Option<String>,
    /// Only this rule, as the table names it; it may start or end with *
    #[arg(long)]
    rule: Option<String>,
    /// Only the rules of this policy
    #[arg(long, value_name = "NS/NAME")]
    policy: Option<Name>,
    /// Only rows with this text in their workload, caller, path or rule, in any case
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    #[command(flatten)]
    since: Since,
    /// How many of the latest rows to show
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..=MAX_DECISIONS as i64))]
    limit: u16,
    /// Go on printing, with each line counting what is new
    #[arg(long)]
    follow: bool,
    /// Explain the latest row
    #[arg(long, conflicts_with_all = ["follow", "limit"])]
    explain: bool,
    /// The format of the result; with --follow, JSON is one line for each row
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let client = args.server.connect().await?;
    let (namespace, workload) = args.selection.resolve(&args.server, &client).await?;
    let filter = DecisionFilter {
        namespace,
        workload,
        outcome: args.outcome.iter().map(ToString::to_string).reduce(|list, next| format!("{list},{next}")),
        cause: args.cause,
        caller: args.caller,
        port: args.port,
        path: args.path,
        rule: args.rule,
        policy: args.policy,
        search: args.search,
        group: (args.output == Format::Text).then_some(Grouping::Owner),
        since_seconds: args.since.seconds(),
        limit: Some(args.limit.into()),
        after: None,
    };
    let found = client.ask(&routes::DECISIONS, &filter).await?;
    let list = &found.answer;
    match args.output {
        _ if args.follow => return follow(&client, filter, found, args.output).await,
        _ if args.explain => return explain(&client, &found, args.output).await,
        Format::Json => output::print_json(&found)?,
        Format::Text if list.decisions.is_empty() => {
            let what = if is_narrowed(&filter) { "Nothing that fits" } else { "Nothing" };
            output::print(format_args!("{what} was reported since {}.\n", time(list.coverage.collected_since)))?;
        }
        Format::Text => {
            let header = ["LAST SEEN", "COUNT", "OUTCOME", "WORKLOAD", "CALLER", "REQUEST", "CAUSE", "RULE"];
            output::print(table(header, list.decisions.iter().rev().map(cells)))?;
        }
    }
    warn(&found);
    if filter.caller.as_deref() == Some("plaintext") {
        output::note(
            "note: an allowed request is reported only under a dry run; to see all that STRICT would refuse, \
             apply a dry-run DENY policy with notPrincipals [\"*\"]\n",
        );
    }
    Ok(ExitCode::SUCCESS)
}

fn is_narrowed(filter: &DecisionFilter) -> bool {
    let DecisionFilter { outcome, cause, caller, port, path, rule, policy, search, .. } = filter;
    let has_text = [outcome, caller, path, rule, search].into_iter().any(Option::is_some);
    has_text || cause.is_some() || port.is_some() || policy.is_some()
}

async fn explain(client: &Client, found: &Gathered<DecisionList>, format: Format) -> Result<ExitCode> {
    warn_of_gaps(&found.answer.coverage, &found.unasked);
    let row = found.answer.decisions.first().context("no reported request fits, so there is none to explain")?;
    let answer = client.ask(&routes::EXPLAIN_DECISION, row).await?;
    if format == Format::Json {
        output::print_json(&answer)?;
        return Ok(ExitCode::SUCCESS);
    }
    let cause = row.cause.map(|cause| format!(" ({cause})")).unwrap_or_default();
    let mut text = format!("Last seen {}: {}{cause}\n\n", time(row.tally.last_seen), row.outcome);
    text += &explanation::render(&answer.explanation, usize::MAX);
    if !answer.hangs_on.is_empty() {
        text += "\nThese rules read what was not kept\n";
    }
    for hanging in &answer.hangs_on {
        text += &(escape(&format!("  {}: {}", explanation::rule(&hanging.rule), hanging.unknown.join(", "))) + "\n");
    }
    output::print(text)?;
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

fn cells(row: &Decided) -> [String; 8] {
    let mut rule = row.rule.clone().unwrap_or_else(|| {
        let without_rule = match row.outcome {
            _ if row.cause.is_some() => "-",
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
        row.call.place(&row.owner),
        match (row.cause, row.call.source_ip) {
            (Some(Cause::CertificateRefused | Cause::HandshakeFailed), Some(address)) => {
                row.call.caller.as_ref().map_or(address.to_string(), |claim| format!("{address} (claims {claim})"))
            }
            _ => caller(&row.call),
        },
        request(&row.call),
        row.cause.map_or("-".to_owned(), |cause| cause.to_string()),
        rule,
    ]
}
