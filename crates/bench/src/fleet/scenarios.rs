//! What happens to one connected fleet.

use std::{
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use rbacd_testkit::run;
use tokio::{sync::SetOnce, time::sleep, try_join};

use super::{
    churn::Churn,
    concurrently,
    edits::{Edit, Edits},
    marker::Scope,
    mesh::{Mesh, is_freezable},
    replica::Replica,
    world::{Pod, Policy},
};
use crate::report::{Report, Times, ratio};

const PODS_PER_SECOND: u32 = 100;
const BULK_POLICIES: usize = 1000;
const POLL_PAUSE: Duration = Duration::from_secs(1);
const QUICK: &str = "at most 0.2 s";
const PAGE_ROUTES: [&str; 3] = ["/", "/page/view", "/page/graph?view=graph"];

/// In the order in which they run.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Scenario {
    /// Edits alone
    Quiet,
    /// An app's edits while `status`, `wait` and the page are polled
    Polling,
    /// Edits while one proxy in ten does not read
    Frozen,
    /// Edits while 100 Pods a second come and go
    Churn,
    /// Every Pod has a new key signed
    Renewal,
    /// 1,000 new policies at once
    Bulk,
    /// The replica is killed, and its proxies reconnect to another
    Failover,
}

impl Scenario {
    pub async fn run(self, binary: &Path, mesh: &Mesh, duration: Duration, report: &mut Report) -> Result<()> {
        let (start, usage, broken_streams) = (Instant::now(), mesh.replica.usage()?, mesh.commons.broken_streams());
        match self {
            Self::Quiet => quiet(mesh, duration, report).await?,
            Self::Polling => polling(mesh, duration, report).await?,
            Self::Frozen => frozen(mesh, duration, report).await?,
            Self::Churn => churn(mesh, duration, report).await?,
            Self::Renewal => renewal(mesh, report).await?,
            Self::Bulk => bulk(mesh, report).await?,
            Self::Failover => return failover(binary, mesh, report).await,
        }
        mesh.replica.await_synced(mesh.sidecars.len()).await?;
        report.add(&format!("rbacd over {:.0?}", start.elapsed()), mesh.replica.usage()?.since(usage));
        match mesh.commons.broken_streams() - broken_streams {
            0 => {}
            broken => report.add("broken streams", broken),
        }
        Ok(())
    }
}

async fn quiet(mesh: &Mesh, duration: Duration, report: &mut Report) -> Result<()> {
    report.begin("Quiet");
    Edits::make(mesh.fleet(), duration, |_| true).await?.report(report);
    Ok(())
}

async fn polling(mesh: &Mesh, duration: Duration, report: &mut Report) -> Result<()> {
    report.begin("Polled");
    let rbacd = &mesh.replica.rbacd;
    let command = async |args: &[&str]| {
        let output = run(as_if_elsewhere(&rbacd.command(args)), "").await;
        ensure!(output.succeeded(), "`rbacd {}` failed: {}{}", args.join(" "), output.stdout, output.stderr);
        Ok(())
    };
    let page = async || {
        for route in PAGE_ROUTES {
            rbacd.get_text(route).await;
        }
        Ok(())
    };
    let idle = Edit::App.repeat(mesh.fleet(), duration).await?;
    let (polled, summary, wait, page) = try_join!(
        Edit::App.repeat(mesh.fleet(), duration),
        poll(duration, async || command(&["status", "--summary"]).await),
        poll(duration, async || command(&["wait", "--timeout=100s"]).await),
        poll(duration, page),
    )?;
    report.add_with_goal("an app's edit", ratio(polled.median(), idle.median()), "at most 1.2 times idle");
    report.add_with_goal("`rbacd status --summary`", summary, QUICK);
    report.add_with_goal("`rbacd wait`", wait, QUICK);
    report.add_with_goal("the page and its data", page, QUICK);
    report.add("`rbacd status`, all its pages", poll(duration / 2, async || command(&["status"]).await).await?);
    Ok(())
}

/// Users run commands on their own machines, so here these get only the CPU that is left over.
fn as_if_elsewhere(command: &Command) -> Command {
    let mut idle = Command::new("chrt");
    idle.args(["--idle", "0"]).arg(command.get_program()).args(command.get_args());
    idle.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    idle
}

async fn poll(duration: Duration, ask: impl AsyncFn() -> Result<()>) -> Result<Times> {
    let (start, mut times) = (Instant::now(), Times::default());
    while start.elapsed() < duration {
        let asked = Instant::now();
        ask().await?;
        times.push(asked.elapsed());
        sleep(POLL_PAUSE).await;
    }
    Ok(times)
}

async fn frozen(mesh: &Mesh, duration: Duration, report: &mut Report) -> Result<()> {
    report.begin("One in ten not reading");
    let frozen = mesh.freeze().await?;
    let edits = Edits::make(mesh.fleet(), duration, |pod| !is_freezable(pod)).await?;
    edits.report(report);
    let caught_up = mesh.commons.arrivals.expect(edits.last_marker, mesh.fleet().pod_ids(Scope::Root, is_freezable));
    let thawed = Instant::now();
    drop(frozen);
    report.add("they read again and catch up", format!("{:.1?}", caught_up.await? - thawed));
    Ok(())
}

async fn churn(mesh: &Mesh, duration: Duration, report: &mut Report) -> Result<()> {
    report.begin("Pod churn");
    let (edits, churn) =
        try_join!(Edits::make(mesh.fleet(), duration, |_| true), Churn::make(mesh, PODS_PER_SECOND, duration))?;
    edits.report(report);
    churn.report(report);
    Ok(())
}

async fn renewal(mesh: &Mesh, report: &mut Report) -> Result<()> {
    report.begin("Renewal");
    let with_token = async |pod| Ok((pod, mesh.cluster.token(pod).await?));
    let tokens = concurrently("tokens", mesh.shape.pods(), with_token).await?;
    let renew = async |(pod, token): (Pod, String)| {
        let (identity, refusals) = mesh.commons.link.enrol(pod, &token).await?;
        mesh.sidecars[pod.id].set_identity(identity);
        Ok(refusals)
    };
    let start = Instant::now();
    let finished = SetOnce::new();
    let renew_all = async {
        let refusals = concurrently("certificates", tokens, renew).await?;
        _ = finished.set(());
        Ok((refusals, start.elapsed()))
    };
    let (edits, (refusals, time)) =
        try_join!(Edits::make_until(mesh.fleet(), |_| finished.initialized(), |_| true), renew_all)?;
    edits.report(report);
    let (rate, refusals) = (refusals.len() as f64 / time.as_secs_f64(), refusals.iter().sum::<u32>());
    report.add("all certificates", format!("{time:.1?}, {rate:.0} a second, {refusals} requests put off"));
    Ok(())
}

async fn bulk(mesh: &Mesh, report: &mut Report) -> Result<()> {
    report.begin("1,000 policies at once");
    let shape = mesh.shape;
    let policy = |turn| shape.allow_http(shape.app(turn), shape.policies_per_app + turn / shape.app_count());
    let expect = |policy: Policy| {
        (mesh.commons.arrivals.expect(policy.marker, mesh.fleet().pod_ids(policy.marker.scope, |_| true)), policy)
    };
    let policies: Vec<_> = (0..BULK_POLICIES).map(policy).map(expect).collect();
    let (start, resources) = (Instant::now(), mesh.commons.resources());
    let writes = concurrently("policies", policies, async |(arrived, policy)| {
        let written = Instant::now();
        mesh.cluster.create_policy(&policy).await?;
        Ok(async move { anyhow::Ok((written, arrived.await?)) })
    })
    .await?;
    let time_to_write = start.elapsed();
    let spans = try_join_all(writes).await?;
    let total = spans.iter().map(|(_, arrived)| *arrived - start).max().unwrap_or_default();
    report.add("first write to last proxy", format!("{total:.2?}; the writes took {time_to_write:.2?}"));
    report.add("each policy", spans.iter().map(|(written, arrived)| *arrived - *written).collect::<Times>());
    report.add("resources sent", mesh.commons.resources() - resources);
    Ok(())
}

async fn failover(binary: &Path, mesh: &Mesh, report: &mut Report) -> Result<()> {
    report.begin("A replica dies");
    let survivor = Replica::start(binary, &mesh.cluster).await;
    mesh.commons.link.redirect(survivor.tls_address());
    let (start, usage, resources) = (Instant::now(), survivor.usage()?, mesh.commons.resources());
    mesh.replica.rbacd.kill().await;
    survivor.await_synced(mesh.sidecars.len()).await.inspect_err(|_| survivor.show_end_of_log())?;
    report.add("all are SYNCED on another", format!("{:.1?}", start.elapsed()));
    report.add_with_goal("resources sent", mesh.commons.resources() - resources, "0");
    report.add("the other replica", survivor.usage()?.since(usage));
    Edits::make(mesh.fleet(), Duration::ZERO, |_| true).await?.report(report);
    Ok(())
}
