use std::{
    fmt::Write,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::Result;
use rbacd_api::{Client, RolloutAnswer, RolloutQuestion, routes};
use rbacd_policy::Name;
use rbacd_status::{PolicyRollout, Rollout, describe_unconfirmable};
use tokio::time::{sleep, timeout};

use crate::{
    client::Server,
    output::{self, Format, counted, escape},
    selection::policy_names,
};

const DRAIN_PAUSE: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// Beyond the timeout, for the server's last answer to arrive.
const ANSWER_GRACE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    /// The policies to wait for, present or just deleted [default: all]
    #[arg(value_name = "[NS/]POLICY")]
    policies: Vec<String>,
    /// The namespace of policies that name none [default: the context's]
    #[arg(short, long, value_name = "NS", requires = "policies")]
    namespace: Option<String>,
    /// Wait for the policies of every namespace that you may read, as when none is named
    #[arg(short = 'A', long, conflicts_with = "policies")]
    all_namespaces: bool,
    #[command(flatten)]
    server: Server,
    /// Expect the policies to be gone, even if this rbacd never saw them
    #[arg(long, requires = "policies")]
    deleted: bool,
    /// Also wait until the connections and streams that the policies refuse have been closed
    #[arg(long)]
    drained: bool,
    /// How long to wait before failing
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    timeout: Duration,
    /// The format of the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let policies = policy_names(&args.policies, args.namespace.as_ref(), &args.server).await?;
    let question = RolloutQuestion { policies, deleted: args.deleted, timeout_ms: 0 };
    let (client, started) = (args.server.connect().await?, Instant::now());
    let left = || args.timeout.saturating_sub(started.elapsed());
    let mut answer = await_rollout(&client, question.clone(), args.timeout).await;
    let may_drain = |rollout: &Rollout| rollout.done && rollout.undrainable == 0 && !rollout.is_drained();
    while args.drained && may_drain(&answer.rollout) && left() > DRAIN_PAUSE {
        sleep(DRAIN_PAUSE).await;
        answer = await_rollout(&client, question.clone(), left()).await;
    }
    if args.drained && answer.rollout.undrainable > 0 {
        answer.rollout.errors.push("rbacd cannot drain a proxy that has listeners of its own".to_owned());
    }
    let is_done = if args.drained { answer.rollout.is_drained() } else { answer.rollout.done };
    match args.output {
        Format::Json => output::print_json(&answer)?,
        Format::Text => output::print(describe(&answer)?)?,
    }
    let checking = answer.rollout.checking_streams;
    if args.output == Format::Text && answer.rollout.done && checking > 0 {
        let proxies = if checking == 1 { "proxy" } else { "proxies" };
        let remedy = if args.drained { "give a longer --timeout" } else { "--drained waits for that" };
        output::note(format_args!(
            "open streams on {checking} {proxies} have yet to be checked, and drained if refused; {remedy}\n"
        ));
    }
    Ok(output::exit_code(!is_done))
}

/// Keeps asking through restarts of rbacd and outages of its source, until it is done, hopeless or too late.
pub async fn await_rollout(client: &Client, mut question: RolloutQuestion, patience: Duration) -> RolloutAnswer {
    let started = Instant::now();
    loop {
        let left = patience.saturating_sub(started.elapsed());
        question.timeout_ms = left.as_millis().try_into().unwrap_or(u64::MAX);
        let unavailable = |reason: String| RolloutAnswer { rollout: Rollout::default(), unavailable: Some(reason) };
        let answer = match timeout(left.saturating_add(ANSWER_GRACE), client.ask(&routes::ROLLOUT, &question)).await {
            Ok(Ok(answer)) => answer,
            Ok(Err(error)) => unavailable(format!("{error:#}")),
            Err(_) => unavailable("rbacd did not answer".to_owned()),
        };
        if answer.rollout.done || !answer.rollout.errors.is_empty() || started.elapsed() + RETRY_PAUSE >= patience {
            return answer;
        }
        sleep(RETRY_PAUSE).await;
    }
}

pub fn describe(answer: &RolloutAnswer) -> Result<String> {
    let mut text = String::new();
    for fault in answer.rollout.errors.iter().chain(&answer.unavailable) {
        writeln!(text, "error: {}", escape(fault))?;
    }
    for policy in answer.rollout.policies.iter().filter(|_| answer.rollout.errors.is_empty()) {
        writeln!(text, "{}", summary(policy))?;
        for laggard in &policy.laggards {
            let reason = laggard.message.as_ref().map(|message| format!(": {message}")).unwrap_or_default();
            writeln!(text, "  {}", escape(&format!("{} is {}{reason}", laggard.id, laggard.state)))?;
        }
        let unnamed = (policy.affected - policy.enforced).saturating_sub(policy.laggards.len());
        if unnamed > 0 {
            writeln!(text, "  and {unnamed} more")?;
        }
        for workload in &policy.unprotected {
            writeln!(text, "  {}", escape(&workload.to_string()))?;
        }
        let unnamed = policy.unprotected_count.saturating_sub(policy.unprotected.len());
        if unnamed > 0 {
            writeln!(text, "  and {unnamed} more unprotected")?;
        }
        if policy.unconfirmable > 0 {
            writeln!(text, "  {}", describe_unconfirmable(policy.unconfirmable))?;
        }
    }
    for proxy in &answer.rollout.draining {
        writeln!(text, "{}", escape(&proxy.to_string()))?;
    }
    Ok(text)
}

fn summary(policy: &PolicyRollout) -> String {
    let &PolicyRollout { ref name, deleted, affected, enforced, done, unprotected_count, unconfirmable, .. } = policy;
    let subject = name.as_ref().map_or_else(|| "the current state".to_owned(), Name::to_string);
    let share = format!("{enforced} of {affected} {}", if affected == 1 { "proxy" } else { "proxies" });
    match name {
        _ if unprotected_count > 0 => {
            let gaps = counted(unprotected_count, "workload");
            format!("timed out: {subject} is not enforced on {gaps}; it is held by {share}")
        }
        _ if affected == 0 && unconfirmable > 0 && !deleted => {
            format!("timed out: {subject} cannot be confirmed, since it reaches no proxy of rbacd's")
        }
        None if affected == 0 => "timed out: no proxy of a known workload is connected".to_owned(),
        None if done => format!("the current state is enforced by {share}"),
        None => format!("timed out: the current state is enforced by only {share}"),
        Some(name) if deleted && done && unconfirmable > 0 => {
            format!("{name} is deleted, and no proxy of rbacd's holds it")
        }
        Some(name) if deleted && done => format!("{name} is deleted, and no proxy enforces it"),
        Some(name) if deleted => format!("timed out: {name} is deleted, but these proxies may still enforce it"),
        Some(name) if affected == 0 => format!("timed out: {name} reaches no proxy; check its namespace and selector"),
        Some(name) if done && policy.dry_run => format!("{name} is held as a dry run by {share}, and refuses nothing"),
        Some(name) if done => format!("{name} is enforced by {share}"),
        Some(name) if enforced == affected => {
            format!("timed out: {name} is enforced by {share}, but not all are current")
        }
        Some(name) => format!("timed out: {name} is enforced by only {share}"),
    }
}
