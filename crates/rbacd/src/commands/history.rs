use std::process::ExitCode;

use anyhow::Result;
use rbacd_api::{HistoryAnswer, HistoryQuestion, routes};
use rbacd_history::Revision;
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
    #[command(flatten)]
    server: Server,
    /// The format of the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let namespace = args.server.namespace(args.namespace.as_ref()).await?;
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
