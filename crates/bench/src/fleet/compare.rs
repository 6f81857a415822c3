//! rbacd against a server that does no work, one after the other on one cluster, over plaintext ADS.

use std::{
    env,
    net::SocketAddr,
    path::Path,
    process::Command,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use rbacd_testkit::{Loopback, Process, Rbacd};
use tokio::runtime::Handle;

use super::{
    cluster::Cluster,
    edits::{Edit, Edits, Fleet},
    floor,
    link::Link,
    sidecar::{Commons, Sidecar},
    world::{CLUSTER_RANGE, Shape},
};
use crate::{report::Report, usage::Usage};

const ROUNDS: usize = 5;

struct Figures {
    start: Duration,
    edits: Edits,
    peak_mb: f64,
}

pub async fn run(binary: &Path, shape: Shape, report: &mut Report) -> Result<()> {
    let cluster = Cluster::start(shape).await?;
    let floor = {
        let (address, started) = (Loopback::unique().port(15010), Instant::now());
        let mut command = Command::new(env::current_exe()?);
        command.args(["floor", &format!("--xds-addr={address}")]);
        let server = Process::spawn(command.env("KUBECONFIG", cluster.kubeconfig()).env("NO_PROXY", "127.0.0.0/8"));
        server.wait_for_log(floor::READY_LINE).await;
        measure(&cluster, shape, &server, address, started).await?
    };
    let started = Instant::now();
    let server = Rbacd::new(binary).kube(cluster.kubeconfig()).args([format!("--cluster-range={CLUSTER_RANGE}")]);
    let server = server.start().await;
    let rbacd = measure(&cluster, shape, server.process(), server.xds_addr(), started).await?;

    report.begin(&format!("Against a server that does no work, at {} proxies", shape.pod_count()));
    let times =
        |own: Duration, floor: Duration| format!("{own:.1?} against {floor:.1?}: {:.2}", own.div_duration_f64(floor));
    for edit in [Edit::App, Edit::Namespace, Edit::Root] {
        report.add_with_goal(edit.label(), times(rbacd.edits.median(edit), floor.edits.median(edit)), "at most 1.5");
    }
    report.add("from start until all are configured", times(rbacd.start, floor.start));
    let (own, floor) = (rbacd.peak_mb, floor.peak_mb);
    report.add("peak memory", format!("{own:.0} MB against {floor:.0} MB: {:.2}", own / floor));
    Ok(())
}

async fn measure(
    cluster: &Cluster,
    shape: Shape,
    server: &Process,
    address: SocketAddr,
    started: Instant,
) -> Result<Figures> {
    let commons = Arc::new(Commons::new(Link::plaintext(address)));
    let connect = |pod| Sidecar::start(pod, None, commons.clone(), &Handle::current());
    let sidecars: Vec<Sidecar> = shape.pods().map(connect).collect();
    for sidecar in &sidecars {
        sidecar.configured().await?;
    }
    let start = started.elapsed();
    let fleet = Fleet { shape, cluster, commons: &commons, sidecars: &sidecars };
    let edits = commons.guard(Edits::make_until(fleet, |rounds| rounds == ROUNDS, |_| true)).await?;
    Ok(Figures { start, edits, peak_mb: Usage::of(server)?.peak_mb })
}
