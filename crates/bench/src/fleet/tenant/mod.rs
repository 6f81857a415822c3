//! One tenant does all that it can to hurt, and another's edits are timed meanwhile.

mod bystander;
mod denials;
mod hostile;
mod reviews;

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};
use rbacd_testkit::eventually;
use serde_json::json;
use tokio::{runtime::Handle, time::sleep};

use self::{bystander::Tries, hostile::Hostile};
use super::{in_runtime, mesh::Mesh, world::Shape};
use crate::{report::Report, results::Row};

const CHART_LIMIT_MB: f64 = 1024.0;
/// Past either, the run ends as a failure.
const MEMORY_CAP_MB: f64 = 3072.0;
const TIME_CAP_BEYOND_DURATION: Duration = Duration::from_secs(110);
const IDLE_TIME: Duration = Duration::from_secs(5);
/// Keeps a policy from the webhook.
const UNREVIEWED: &str = "unreviewed";

const BYSTANDER: Shape =
    Shape { namespaces: 1, apps_per_namespace: 3, pods_per_app: 3, policies_per_app: 1, rules_per_policy: 5 };

#[derive(clap::Args)]
pub struct Args {
    /// How much of each fault the tenant commits
    #[arg(long, default_value = "100", value_parser = clap::value_parser!(u8).range(1..=100))]
    percent: u8,
    /// For how long it keeps them up
    #[arg(long, default_value = "60s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Send its dry runs through the API server, which shares these cores and takes seconds of them for each
    #[arg(long)]
    through_kubernetes: bool,
}

pub fn run(binary: &Path, args: &Args) -> Result<Vec<Row>> {
    in_runtime(binary, async |other_thread, report| {
        let mesh = Mesh::start(binary, BYSTANDER, &Handle::current()).await?;
        let outcome = tokio::select! {
            outcome = mesh.guard(measure(&mesh, args, other_thread, report)) => outcome,
            outcome = within_caps(&mesh, args.duration + TIME_CAP_BEYOND_DURATION) => outcome,
        };
        let peak = format!("{:.0} MB", mesh.replica.usage()?.peak_mb);
        report.add_with_goal("rbacd's peak memory", peak, &format!("under {CHART_LIMIT_MB} MB"));
        outcome
    })
}

async fn measure(mesh: &Mesh, args: &Args, other_thread: &Handle, report: &mut Report) -> Result<()> {
    let hostile = Hostile::arrive(mesh, args.percent.into(), other_thread).await?;
    register_webhook(mesh).await?;
    report.begin("Idle");
    let idle = Tries::make(mesh, IDLE_TIME).await;
    ensure!(idle.failures == 0, "an edit failed while nothing else went on");
    idle.report(report);
    report.add("rbacd", mesh.replica.usage()?);

    report.begin("Beside a hostile tenant");
    let loaded = tokio::select! {
        Err(error) = hostile.attack(args.through_kubernetes) => return Err(error.context("the hostile tenant could not go on")),
        tries = Tries::make(mesh, args.duration) => tries,
    };
    hostile.report(report).await;
    loaded.report_against(&idle, report);
    Ok(())
}

async fn within_caps(mesh: &Mesh, time_cap: Duration) -> Result<()> {
    let start = Instant::now();
    while start.elapsed() < time_cap {
        ensure!(mesh.replica.usage()?.peak_mb < MEMORY_CAP_MB, "rbacd has passed the cap of {MEMORY_CAP_MB} MB");
        sleep(Duration::from_millis(100)).await;
    }
    bail!("the run has passed its cap of {time_cap:?}")
}

async fn register_webhook(mesh: &Mesh) -> Result<()> {
    let roots = k8s_openapi::ByteString(mesh.cluster.trust_bundle().await?.into_bytes());
    let rule = json!({
        "apiGroups": ["security.istio.io"], "apiVersions": ["*"], "resources": ["authorizationpolicies"],
        "operations": ["CREATE", "UPDATE"],
    });
    let webhook = json!({
        "name": "validate.rbacd.io",
        "clientConfig": {"url": format!("https://{}/validate", mesh.replica.webhook_address()), "caBundle": roots},
        "rules": [rule],
        "objectSelector": {"matchExpressions": [{"key": UNREVIEWED, "operator": "DoesNotExist"}]},
        "failurePolicy": "Fail", "sideEffects": "None", "admissionReviewVersions": ["v1"],
    });
    let path = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
    mesh.cluster.post(path, json!({"metadata": {"name": "bench"}, "webhooks": [webhook]})).await?;
    let invalid = json!({"rules": [{"from": [{"source": {"ipBlocks": ["nonsense"]}}]}]});
    eventually("the webhook refuses an invalid policy", async || {
        match mesh.cluster.dry_run_policy(0, &invalid).await {
            Err(refusal) if format!("{refusal:#}").contains("denied the request") => Ok(()),
            other => Err(other),
        }
    })
    .await;
    Ok(())
}
