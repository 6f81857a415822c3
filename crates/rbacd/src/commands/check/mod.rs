mod ca;
mod finding;
mod fleet;
mod webhooks;

use std::process::ExitCode;

use anyhow::Result;
use finding::{Check, Finding, Status};
use jiff::Timestamp;
use rbacd_api::{Client, NoQuestion, ProxyFilter, routes};
use serde_json::json;

use crate::{
    client::Server,
    output::{self, Format, counted, escape},
    selection::Namespaces,
};

#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if a check fails. It changes nothing.")]
pub struct Args {
    #[command(flatten)]
    server: Server,
    #[command(flatten)]
    namespaces: Namespaces,
    /// Exit with 1 on warnings too
    #[arg(long)]
    deny_warnings: bool,
    /// The format of the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let (namespace, mut findings) = (args.namespaces.namespace, Vec::new());
    if let Err(error) = ask_rbacd(&args.server.connect().await?, namespace.clone(), &mut findings).await {
        let remedy = "if rbacd is down, read its log and events; proxies keep enforcing what they have";
        findings.push(Check("api").failed(format!("{error:#}"), remedy));
    }
    findings.extend(webhooks::check(args.server.installation().await?, namespace.as_deref()).await);
    let count = |status| findings.iter().filter(|finding| finding.status == status).count();
    let (failed, warnings, skipped) = (count(Status::Failed), count(Status::Warning), count(Status::Skipped));
    match args.output {
        Format::Json => output::print_json(&json!({"healthy": failed == 0, "checks": findings}))?,
        Format::Text => output::print(format_args!(
            "{}\n{failed} failed, {}, {skipped} skipped\n",
            String::from_iter(findings.iter().map(lines)),
            counted(warnings, "warning"),
        ))?,
    }
    Ok(output::exit_code(failed > 0 || (args.deny_warnings && warnings > 0)))
}

async fn ask_rbacd(client: &Client, namespace: Option<String>, findings: &mut Vec<Finding>) -> Result<()> {
    let list =
        client.ask(&routes::PROXIES, &ProxyFilter { namespace, summary: true, ..ProxyFilter::default() }).await?;
    findings.extend(fleet::replicas(&list));
    findings.extend(fleet::versions(client.ask(&routes::VERSIONS, &NoQuestion {}).await));
    findings.extend(fleet::source(&list));
    findings.extend(fleet::policies(&list));
    findings.extend(fleet::proxies(&list));
    findings.extend(fleet::workloads(&list.coverage));
    findings.extend(ca::check(&client.text(routes::METRICS).await?, Timestamp::now()));
    Ok(())
}

fn lines(Finding { check, status, message, remedy }: &Finding) -> String {
    let status = match status {
        Status::Ok => "ok",
        Status::Skipped => "skipped",
        Status::Warning => "WARNING",
        Status::Failed => "FAILED",
    };
    let remedy = remedy.iter().map(|remedy| format!("{:21}-> {}\n", "", escape(remedy)));
    format!("{status:9}{check:12}{}\n{}", escape(message), String::from_iter(remedy))
}
