use std::process::ExitCode;

use anyhow::Result;
use rbacd_api::{ComparisonQuestion, HistoryAnswer, HistoryQuestion, RevisionComparison, routes};
use rbacd_history::{Resource, Revision};
use rbacd_policy::DRY_RUN;
use serde_json::json;

use crate::{
    client::Server,
    output::{self, Format, escape, listed, table},
};

#[derive(clap::Args)]
pub struct Args {
    /// The namespace whose policies to list the revisions of [default: the context's]
    #[arg(short, long, value_name = "NS")]
    namespace: Option<String>,
    /// Print this revision's resources, in a form that kubectl applies
    #[arg(long, value_name = "REVISION")]
    show: Option<u64>,
    /// Compare two revisions, or one with the present state: what was edited, and who gains or loses by it
    #[arg(long, value_names = ["FROM", "TO"], num_args = 1..=2, conflicts_with = "show", action = clap::ArgAction::Set)]
    diff: Vec<u64>,
    #[command(flatten)]
    server: Server,
    /// The format of the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let namespace = args.server.namespace(args.namespace.as_ref()).await?;
    if let Some(&from) = args.diff.first() {
        let question = ComparisonQuestion { namespace, from, to: args.diff.get(1).copied() };
        let answer = args.server.connect().await?.ask(&routes::HISTORY_DIFF, &question).await?;
        match args.output {
            Format::Json => output::print_json(&answer)?,
            Format::Text => output::print(comparison(&answer)?)?,
        }
        return Ok(ExitCode::SUCCESS);
    }
    let question = HistoryQuestion { namespace, revision: args.show };
    let answer = args.server.connect().await?.ask(&routes::HISTORY, &question).await?;
    answer.warnings.iter().for_each(|warning| output::note(format_args!("warning: {}\n", escape(warning))));
    match (&answer.manifests, args.output) {
        (Some(items), Format::Json) => output::print_json(&json!({"apiVersion": "v1", "kind": "List", "items": items})),
        (Some(items), Format::Text) => output::print(serde_saphyr::to_string_multiple(items)?),
        (None, Format::Json) => output::print_json(&answer),
        (None, Format::Text) => output::print(describe(&answer)),
    }?;
    Ok(ExitCode::SUCCESS)
}

fn comparison(answer: &RevisionComparison) -> Result<String> {
    let to = answer.to.map_or("the present state".to_owned(), |number| format!("revision {number}"));
    let mut lines = vec![format!("From revision {} to {to} of {}", answer.from, answer.namespace), String::new()];
    for step in &answer.changes {
        lines.push(step.edit.to_string());
        for (sign, resource) in [('-', &step.before), ('+', &step.after)] {
            let yaml = resource.as_ref().map(meaning).transpose()?.unwrap_or_default();
            lines.extend(yaml.lines().map(|line| format!("  {sign} {line}")));
        }
        lines.push(String::new());
    }
    lines.extend(answer.diff_text.lines().map(str::to_owned));
    Ok(lines.iter().map(|line| escape(line) + "\n").collect())
}

/// The part of a resource that makes a revision.
fn meaning(resource: &Resource) -> Result<String> {
    let mut part = json!({"spec": resource.spec()});
    if let Some(value) = resource.annotations.get(DRY_RUN) {
        part[DRY_RUN] = json!(value);
    }
    Ok(serde_saphyr::to_string(&part)?)
}

fn describe(answer: &HistoryAnswer) -> String {
    if answer.revisions.is_empty() {
        return format!("No policies have been recorded in {}.\n", escape(&answer.namespace));
    }
    let row = |revision: &Revision| {
        let is_current = answer.current == Some(revision.number);
        [
            format!("{}{}", revision.number, if is_current { " (current)" } else { "" }),
            format!("{:.0}", revision.time),
            revision.resources.to_string(),
            revision.same_as.map_or_else(|| "-".to_owned(), |number| number.to_string()),
            if revision.changes.is_empty() { "-".to_owned() } else { listed(&revision.changes) },
        ]
    };
    table(["REVISION", "TIME", "RESOURCES", "SAME AS", "CHANGES"], answer.revisions.iter().map(row))
}
