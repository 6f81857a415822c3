mod enforcement;

use std::{collections::BTreeSet, process::ExitCode, time::Duration};

use anyhow::{Context, Error, Result, ensure};
use enforcement::{Proxies, await_enforcement, count_proxies};
use rbacd_api::{Client, HistoryQuestion, RollbackPlan, routes};
use rbacd_history::Edit;
use rbacd_kube::{RollbackError, RollbackWriter};
use rbacd_status::{UnprotectedWorkload, describe_unconfirmable};
use serde::Serialize;
use serde_json::Value;

use crate::{
    client::Server,
    output::{self, Format, counted, escape},
};

#[derive(clap::Args)]
pub struct Args {
    /// The namespace whose policies to restore [default: the context's]
    #[arg(short, long, value_name = "NS")]
    namespace: Option<String>,
    /// The revision to restore, from `rbacd history` [default: the one before the present state]
    #[arg(long, value_name = "REVISION")]
    to: Option<u64>,
    /// Show the diff and the writes, and have Kubernetes check them, but change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    server: Server,
    /// How long to wait for the proxies, after the writes of each kind of resource
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// The format of the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report<'a> {
    namespace: &'a str,
    from: Option<u64>,
    to: u64,
    outcome: Outcome,
    /// Why it was refused, or stopped.
    reason: Option<String>,
    diff: &'a Value,
    writes: Vec<&'a Edit>,
    /// How many of `writes` were made.
    written: usize,
    warnings: Vec<String>,
    proxies: Option<Proxies>,
    /// The workloads on which nothing enforces a restored policy.
    unprotected: Vec<UnprotectedWorkload>,
    unconfirmable: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Unchanged,
    Planned,
    Restored,
    /// Before any write.
    Refused,
    /// After some or all writes.
    Stopped,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let namespace = args.server.namespace(args.namespace.as_ref()).await?;
    let client = args.server.connect().await?;
    let question = HistoryQuestion { namespace: namespace.clone(), revision: args.to };
    let plan = client.ask(&routes::ROLLBACK_PLAN, &question).await?;
    let mut report = Report {
        namespace: &namespace,
        from: plan.from,
        to: plan.to,
        outcome: Outcome::Refused,
        reason: None,
        diff: &plan.diff,
        writes: plan.steps.iter().map(|step| &step.edit).collect(),
        written: 0,
        warnings: plan.warnings.clone(),
        proxies: None,
        unprotected: Vec::new(),
        unconfirmable: 0,
    };
    match roll_back(&args, &client, &plan, &mut report).await {
        Ok(outcome) => report.outcome = outcome,
        Err(error) => report.reason = Some(format!("{error:#}")),
    }
    args.say(conclusion(&report))?;
    if args.output == Format::Json {
        output::print_json(&report)?;
    }
    Ok(output::exit_code(report.reason.is_some() || !report.unprotected.is_empty()))
}

async fn roll_back(args: &Args, client: &Client, plan: &RollbackPlan, report: &mut Report<'_>) -> Result<Outcome> {
    if plan.steps.is_empty() {
        return Ok(Outcome::Unchanged);
    }
    args.say(plan.diff_text.lines().chain([""]))?;
    let namespace = report.namespace.to_owned();
    let checked = check(args, &namespace, plan, &mut report.warnings).await;
    args.say(report.warnings.iter().map(|warning| format!("warning: {warning}")))?;
    let writer = checked?;
    if args.dry_run {
        args.say(plan.steps.iter().map(|step| format!("would {}", step.edit)))?;
        return Ok(Outcome::Planned);
    }
    // Each kind has a watch of its own, and mTLS modes reach a proxy apart from its filters. So order holds across
    // kinds only if the proxies have one kind's writes before the next kind's are made.
    for steps in plan.steps.chunk_by(|a, b| a.edit.kind == b.edit.kind) {
        for step in steps {
            let written = writer.write(step).await;
            if written.as_ref().is_err_and(RollbackError::may_have_written) {
                report.outcome = Outcome::Stopped;
            }
            written.with_context(|| format!("cannot {}", step.edit))?;
            (report.written, report.outcome) = (report.written + 1, Outcome::Stopped);
            args.say([step.edit.to_string()])?;
        }
        await_enforcement(client, &namespace, steps, args.timeout).await?;
    }
    let (proxies, coverage) = count_proxies(client, (!plan.is_root_namespace).then_some(&namespace)).await?;
    (report.proxies, report.unprotected) = (Some(proxies), coverage.unprotected);
    report.unprotected.retain(|it| it.policies.iter().any(|policy| *policy.namespace == *namespace));
    report.unconfirmable = coverage.unconfirmable;
    let question = HistoryQuestion { namespace, revision: Some(plan.to) };
    let left = client.ask(&routes::ROLLBACK_PLAN, &question).await?;
    ensure!(left.steps.is_empty(), "something else has changed the namespace's policies meanwhile");
    Ok(Outcome::Restored)
}

/// Finds out before the first write whether all of them can be made.
async fn check(
    args: &Args,
    namespace: &str,
    plan: &RollbackPlan,
    warnings: &mut Vec<String>,
) -> Result<RollbackWriter> {
    if let Some(refusal) = &plan.refusal {
        return Err(Error::msg(refusal.clone()));
    }
    let writer = RollbackWriter::new(args.server.cluster.open().await?, namespace);
    let mut managed = BTreeSet::new();
    for step in &plan.steps {
        let owner = writer.rehearse(step).await.with_context(|| format!("cannot {}", step.edit))?;
        managed.extend(owner.map(|owner| (owner, format!("{} {}", step.edit.kind, step.edit.name))));
    }
    let warning = |(owner, object)| format!("{owner} manages {object} and may undo this; change it at its source too");
    warnings.extend(managed.into_iter().map(warning));
    Ok(writer)
}

impl Args {
    fn say(&self, lines: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        match self.output {
            Format::Text => {
                output::print(String::from_iter(lines.into_iter().map(|line| escape(line.as_ref()) + "\n")))
            }
            Format::Json => Ok(()),
        }
    }
}

fn conclusion(report: &Report<'_>) -> Vec<String> {
    let Report { namespace, to, written, .. } = report;
    let reason = report.reason.as_deref().unwrap_or_default();
    let mut lines = vec![match report.outcome {
        Outcome::Unchanged => format!("{namespace} already has the policies of revision {to}."),
        Outcome::Planned => format!("That would restore revision {to} of {namespace}. Nothing was changed."),
        Outcome::Restored => format!("Restored revision {to} of {namespace}."),
        Outcome::Refused => format!("Refused, and nothing was changed: {reason}"),
        Outcome::Stopped => format!("Stopped after {written} of {}: {reason}", counted(report.writes.len(), "write")),
    }];
    match (report.outcome, &report.proxies) {
        (Outcome::Restored, Some(Proxies { current, total })) => {
            lines
                .push(format!("It is held by {current} of {total} {}.", if *total == 1 { "proxy" } else { "proxies" }));
        }
        (Outcome::Stopped, _) => lines.push(format!("Once the proxies have caught up, go on with --to {to}.")),
        _ => {}
    }
    lines.extend(report.unprotected.iter().map(|workload| format!("error: {workload}")));
    lines.extend((report.unconfirmable > 0).then(|| describe_unconfirmable(report.unconfirmable)));
    let may_have_written = matches!(report.outcome, Outcome::Restored | Outcome::Stopped);
    lines.extend(
        report.from.filter(|_| may_have_written).map(|from| format!("To undo it, roll back with --to {from}.")),
    );
    lines
}
