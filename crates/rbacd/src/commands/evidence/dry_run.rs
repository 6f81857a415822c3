use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use rbacd_api::{DryRunQuestion, routes};
use rbacd_evidence::{Changed, Enough, Impact, Judged, Traffic, Tried};
use rbacd_policy::{Decision, Name};

use super::{Since, caller, request, time, warn_of_gaps};
use crate::{
    client::Server,
    output::{self, Format, counted, escape, table},
    selection::policy_names,
};

/// Of the workloads that lack nothing. The others are all named.
const MAX_LISTED: usize = 20;

#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if a request that passes would or might be refused, or without enough evidence.")]
pub struct Args {
    /// Policies with the annotation istio.io/dry-run, which are judged as if enforced together
    #[arg(value_name = "[NS/]POLICY", required = true)]
    policies: Vec<String>,
    /// The namespace of policies that name none [default: the context's]
    #[arg(short, long, value_name = "NS", requires = "policies")]
    namespace: Option<String>,
    #[command(flatten)]
    server: Server,
    #[command(flatten)]
    since: Since,
    /// How many requests each policy must have judged on each workload; a controller's Pods count together
    #[arg(long, value_name = "COUNT", default_value_t = Enough::default().min_requests)]
    min_requests: u64,
    /// How long a time those requests must span, such as 1h
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = humantime::parse_duration)]
    min_duration: Duration,
    /// The format of the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let policies = policy_names(&args.policies, args.namespace.as_ref(), &args.server).await?;
    let question = DryRunQuestion {
        policy: Vec::from_iter(policies.iter().map(Name::to_string)).join(","),
        since_seconds: args.since.seconds(),
        min_requests: Some(args.min_requests),
        min_seconds: Some(args.min_duration.as_secs_f64().ceil() as u32),
    };
    let found = args.server.connect().await?.ask(&routes::DRY_RUN, &question).await?;
    let impact = &found.answer;
    match args.output {
        Format::Json => output::print_json(&found)?,
        Format::Text => output::print(format_args!("{}\n{}", basis(impact), conclusion(impact)))?,
    }
    warn_of_gaps(&impact.coverage, &found.unasked);
    Ok(output::exit_code(!impact.enough || impact.changes.iter().any(|change| change.after == Decision::Deny)))
}

/// What was judged.
fn basis(impact: &Impact) -> String {
    let about = |Tried { policy, action, workloads }: &Tried| {
        format!("{policy} is a dry-run {action} that selects {}.\n", counted(*workloads, "workload"))
    };
    let mut text: String = impact.policies.iter().map(about).collect();
    let judged = counted(impact.judged.count as usize, "request");
    text += &match impact.judged.first_seen.zip(impact.judged.last_seen) {
        Some((first, last)) => {
            format!("Judged {judged} over {}, from {} to {}.\n", span(impact.judged), time(first), time(last))
        }
        None => format!("Judged {judged}.\n"),
    };
    if impact.judged.counts_earlier {
        text += "The counts include earlier requests like those, but the answer is only about that time.\n";
    }
    if impact.outdated > 0 {
        let outdated = counted(impact.outdated as usize, "request");
        text += &format!("Left out {outdated} that met an earlier version of the policies.\n");
    }
    if !impact.traffic.is_empty() {
        text += &format!("\n{}", workloads(&impact.traffic));
    }
    text
}

fn span(judged: Judged) -> String {
    humantime::format_duration(Duration::from_secs(judged.seconds())).to_string()
}

fn workloads(traffic: &[Traffic]) -> String {
    let (lacking, others): (Vec<_>, Vec<_>) = traffic.iter().partition(|it| it.shortfall.is_some());
    let rows = lacking.iter().chain(others.iter().take(MAX_LISTED)).map(|Traffic { workload, judged, shortfall }| {
        let lacks = shortfall.as_ref().map_or("-", |shortfall| &shortfall.message);
        [workload.to_string(), judged.count.to_string(), span(*judged), lacks.to_owned()]
    });
    let table = table(["WORKLOAD", "JUDGED", "OVER", "SHORTFALL"], rows);
    match others.len().saturating_sub(MAX_LISTED) {
        0 => table,
        more => format!("{table}and {more} more without a shortfall, which -o json lists\n"),
    }
}

fn conclusion(impact: &Impact) -> String {
    let enforcing = if impact.policies.len() == 1 { "Enforcing it" } else { "Enforcing them together" };
    let changes = if impact.changes.is_empty() { String::new() } else { describe(enforcing, &impact.changes) };
    if impact.enough {
        return if changes.is_empty() { format!("{enforcing} would change no request of those.\n") } else { changes };
    }
    let lacking = impact.traffic.iter().filter(|it| it.shortfall.is_some()).count();
    let mut reasons = impact.doubts.clone();
    reasons.extend((lacking > 0).then(|| format!("see the shortfall of {}", counted(lacking, "workload"))));
    let reasons = if reasons.is_empty() { "see the warning".to_owned() } else { escape(&reasons.join("; ")) };
    let gap = if changes.is_empty() { "" } else { "\n" };
    format!("{changes}{gap}There is not enough evidence: {reasons}.\n")
}

fn describe(enforcing: &str, changes: &[Changed]) -> String {
    let effects = ["would refuse", "might refuse", "would admit", "might admit"].into_iter().filter_map(|wanted| {
        let count: u64 = changes.iter().filter(|change| effect(change) == wanted).map(|it| it.tally.count).sum();
        (count > 0).then(|| format!("{wanted} {}", counted(count as usize, "request")))
    });
    let rows = changes.iter().map(|change| {
        [
            effect(change).to_owned(),
            change.tally.count.to_string(),
            change.call.place(&change.workload),
            caller(&change.call),
            request(&change.call),
            change.rule.clone().unwrap_or_else(|| "none matches".to_owned()),
            time(change.tally.last_seen),
        ]
    });
    let table = table(["EFFECT", "COUNT", "WORKLOAD", "CALLER", "REQUEST", "RULE", "LAST SEEN"], rows);
    let doubt = match changes.iter().all(|change| change.certain) {
        true => "",
        false => "\n\"Might\" means that a rule looks at something that is not kept, such as a header or a token.\n",
    };
    let effects = effects.collect::<Vec<_>>().join(" and ");
    format!("{enforcing} {effects}.\n\n{table}{doubt}")
}

fn effect(change: &Changed) -> &'static str {
    match (change.after, change.certain) {
        (Decision::Deny, true) => "would refuse",
        (Decision::Deny, false) => "might refuse",
        (_, true) => "would admit",
        (_, false) => "might admit",
    }
}
