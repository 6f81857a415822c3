use std::process::ExitCode;

use anyhow::{Result, bail};
use rbacd_api::{SuggestQuestion, routes};
use rbacd_evidence::Suggestion;
use serde_json::json;

use super::{Since, time, warn, warn_of_gaps};
use crate::{
    client::Server,
    output::{self, Format, escape},
    selection::Selection,
};

#[derive(clap::Args)]
#[command(after_help = "Prints only policies that are proved to admit nothing that the enforced ones refuse.\n\
    Exits with 1 if nothing was seen, or if the policies may not admit all that was.")]
pub struct Args {
    #[command(flatten)]
    server: Server,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    since: Since,
    /// Annotate the policies with istio.io/dry-run
    #[arg(long)]
    dry_run: bool,
    /// Text is YAML, and JSON is a List; kubectl applies both
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let client = args.server.connect().await?;
    let (namespace, workload) = args.selection.resolve(&args.server, &client).await?;
    let question = SuggestQuestion { namespace, workload, since_seconds: args.since.seconds() };
    let found = client.ask(&routes::SUGGEST, &question).await?;
    let Suggestion { mut policies, notes, omitted, silent, coverage } = found.answer;
    notes.iter().for_each(|note| output::note(format_args!("note: {}\n", escape(note))));
    silent.iter().for_each(|workload| warn(&format!("{workload} had no traffic, so nothing is made from it")));
    omitted.iter().for_each(|omission| warn(omission));
    let has_gaps = warn_of_gaps(&coverage, &found.unasked) || !omitted.is_empty();
    if policies.is_empty() && !omitted.is_empty() {
        bail!("no policy can be suggested safely");
    } else if policies.is_empty() {
        bail!(
            "no usable traffic was reported since {}; apply an ALLOW policy that has no rules and the annotation \
             istio.io/dry-run, and let traffic flow",
            time(coverage.collected_since)
        );
    }
    for policy in policies.iter_mut().filter(|_| args.dry_run) {
        policy["metadata"]["annotations"] = json!({"istio.io/dry-run": "true"});
    }
    match args.output {
        Format::Json => output::print_json(&json!({"apiVersion": "v1", "kind": "List", "items": policies}))?,
        Format::Text => output::print(serde_saphyr::to_string_multiple(&policies)?)?,
    }
    Ok(output::exit_code(has_gaps))
}
