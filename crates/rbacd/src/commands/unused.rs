use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use rbacd_api::{UnusedAnswer, UnusedQuestion, routes};
use rbacd_counts::{RuleUse, Usage};
use serde_json::json;

use crate::{
    client::Server,
    output::{self, Format, counted, escape, table},
    selection::Namespaces,
};

#[derive(clap::Args)]
#[command(
    after_help = "A rule is listed as unused only if every workload that it applies to has a proxy that counts.\n\
    Exits with 1 if a replica could not be asked."
)]
pub struct Args {
    #[command(flatten)]
    server: Server,
    #[command(flatten)]
    namespaces: Namespaces,
    /// The rules that were counted, and admitted nothing, for this long, such as 30d [default: since counting began]
    #[arg(long = "for", value_name = "DURATION", value_parser = humantime::parse_duration)]
    period: Option<Duration>,
    /// Print the policies without their unused rules, in a form that kubectl applies
    #[arg(long, requires = "period")]
    tighten: bool,
    /// Also exit with 1 unless every rule is known to be in use
    #[arg(long)]
    check: bool,
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let for_seconds = args.period.map(|period| period.as_secs_f64().ceil() as u32);
    let question = UnusedQuestion { namespace: args.namespaces.namespace, for_seconds, tighten: args.tighten };
    let found = args.server.connect().await?.ask(&routes::UNUSED, &question).await?;
    let UnusedAnswer { usage, tightened, warnings } = &found.answer;
    warnings.iter().cloned().chain(found.unasked.iter().map(ToString::to_string)).for_each(|it| note("warning", &it));
    if args.tighten {
        usage.rules.iter().for_each(|rule| note("removed", &rule.rule));
        usage.unknown.iter().for_each(|rule| note("kept", &format!("{}: {}", rule.rule, reason(rule))));
        output::note(summary(usage));
    }
    match (args.tighten, args.output) {
        (true, Format::Json) => output::print_json(&json!({"apiVersion": "v1", "kind": "List", "items": tightened}))?,
        (true, Format::Text) => output::print(serde_saphyr::to_string_multiple(tightened)?)?,
        (false, Format::Json) => output::print_json(&found)?,
        (false, Format::Text) => output::print(describe(usage))?,
    }
    let is_all_used = usage.rules.is_empty() && usage.unknown.is_empty();
    Ok(output::exit_code(!found.unasked.is_empty() || (args.check && !is_all_used)))
}

fn note(kind: &str, text: &str) {
    output::note(format_args!("{kind}: {}\n", escape(text)));
}

fn describe(usage: &Usage) -> String {
    let mut text = String::new();
    if !usage.rules.is_empty() {
        let row = |rule: &RuleUse| [rule.rule.clone(), last_used(rule.last_used), span(rule.counted_seconds)];
        text += &(table(["UNUSED RULE", "LAST USED", "COUNTED FOR"], usage.rules.iter().map(row)) + "\n");
    }
    if !usage.unknown.is_empty() {
        let row = |rule: &RuleUse| [rule.rule.clone(), last_used(rule.last_used), reason(rule).to_owned()];
        text += &(table(["NOT KNOWN", "LAST USED", "BECAUSE"], usage.unknown.iter().map(row)) + "\n");
    }
    text + &summary(usage)
}

fn summary(Usage { rules, used, unknown }: &Usage) -> String {
    let all = counted(rules.len() + used.len() + unknown.len(), "enforced ALLOW rule");
    format!("{all}: {} unused, {} in use, {} not known.\n", rules.len(), used.len(), unknown.len())
}

fn reason(rule: &RuleUse) -> &str {
    rule.reason.as_deref().unwrap_or_default()
}

fn last_used(time: Option<Timestamp>) -> String {
    time.map_or_else(|| "never seen".to_owned(), |time| format!("{time:.0}"))
}

/// In its largest whole unit.
fn span(seconds: Option<i64>) -> String {
    let seconds = seconds.unwrap_or_default();
    let (size, unit) =
        [(86_400, 'd'), (3_600, 'h'), (60, 'm')].into_iter().find(|(size, _)| seconds >= *size).unwrap_or((1, 's'));
    format!("{}{unit}", seconds / size)
}
