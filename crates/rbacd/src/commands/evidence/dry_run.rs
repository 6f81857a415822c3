use std::process::ExitCode;

use anyhow::Result;
use rbacd_api::{DryRunQuestion, routes};
use rbacd_evidence::{Changed, Impact};
use rbacd_policy::{Decision, Name};

use super::{Since, caller, request, time, warn_of_gaps};
use crate::{
    client::Server,
    output::{self, Format, counted, table},
};

#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if a request that passes would or might be refused, or if evidence is missing.")]
pub struct Args {
    /// A policy with the annotation istio.io/dry-run
    #[arg(value_name = "NS/POLICY")]
    policy: Name,
    #[command(flatten)]
    server: Server,
    #[command(flatten)]
    since: Since,
    /// The format of the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let question = DryRunQuestion { policy: args.policy, since_seconds: args.since.seconds() };
    let found = args.server.connect().await?.ask(&routes::DRY_RUN, &question).await?;
    match args.output {
        Format::Json => output::print_json(&found)?,
        Format::Text => output::print(describe(&found.answer))?,
    }
    let has_gaps = warn_of_gaps(found.answer.coverage, &found.unasked);
    Ok(output::exit_code(has_gaps || found.answer.changes.iter().any(|change| change.after == Decision::Deny)))
}

fn describe(impact: &Impact) -> String {
    let Impact { policy, action, workloads, changes, coverage } = impact;
    let (selected, since) = (counted(*workloads, "workload"), time(coverage.collected_since));
    let about = format!("{policy} is a dry-run {action} that selects {selected}.\n");
    if changes.is_empty() {
        return format!("{about}Enforcing it would change no request reported since {since}.\n");
    }
    let effects = ["would refuse", "might refuse", "would admit", "might admit"].into_iter().filter_map(|wanted| {
        let count: u64 = changes.iter().filter(|change| effect(change) == wanted).map(|it| it.tally.count).sum();
        (count > 0).then(|| format!("{wanted} {}", counted(count as usize, "request")))
    });
    let rows = changes.iter().map(|change| {
        [
            effect(change).to_owned(),
            change.tally.count.to_string(),
            format!("{}:{}", change.workload, change.call.port),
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
    format!("{about}Enforcing it {effects} reported since {since}.\n\n{table}{doubt}")
}

fn effect(change: &Changed) -> &'static str {
    match (change.after, change.certain) {
        (Decision::Deny, true) => "would refuse",
        (Decision::Deny, false) => "might refuse",
        (_, true) => "would admit",
        (_, false) => "might admit",
    }
}
