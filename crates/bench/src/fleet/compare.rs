//! rbacd against a server that does no work, one after the other on one cluster, over plaintext ADS.

use std::{
    net::SocketAddr,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use rbacd_testkit::{Process, Rbacd};
use tokio::runtime::Handle;

use super::{
    cluster::Cluster,
    edits::{Edit, Edits, Fleet},
    floor,
    link::Link,
    sidecar::{Commons, Sidecar},
    world::{CLUSTER_RANGE, Shape},
};
use crate::{
    report::{Report, ratio},
    usage::Usage,
};

const ROUNDS: usize = 5;
const ROOT_EDITS_FOR: Duration = Duration::from_secs(8);

struct Figures {
    start: Duration,
    edits: Edits,
    root_cpu: Duration,
    peak_mb: f64,
}

pub async fn run(binary: &Path, shape: Shape, report: &mut Report) -> Result<()> {
    let cluster = Cluster::start(shape).await?;
    let floor = {
        let started = Instant::now();
        let (server, address) = floor::start(cluster.kubeconfig()).await?;
        measure(&cluster, shape, &server, address, started).await?
    };
    let started = Instant::now();
    let server = Rbacd::new(binary).kube(cluster.kubeconfig()).args([format!("--cluster-range={CLUSTER_RANGE}")]);
    let server = server.start().await;
    let rbacd = measure(&cluster, shape, server.process(), server.xds_addr(), started).await?;

    report.begin(&format!("Against a server that does no work, at {} proxies", shape.pod_count()));
    for edit in [Edit::App, Edit::Namespace, Edit::Root] {
        report.add_with_goal(edit.label(), ratio(rbacd.edits.median(edit), floor.edits.median(edit)), "at most 1.5");
    }
    report.add_with_goal("CPU for a root-namespace edit", ratio(rbacd.root_cpu, floor.root_cpu), "at most 1.2");
    report.add("from start until all are configured", ratio(rbacd.start, floor.start));
    let (own, floor) = (rbacd.peak_mb, floor.peak_mb);
    report.add_with_goal(
        "peak memory",
        format!("{own:.0} MB against {floor:.0} MB: {:.2}", own / floor),
        "at most 0.6",
    );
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
    let before = Usage::of(server)?;
    let root_edits = commons.guard(Edit::Root.repeat(fleet, ROOT_EDITS_FOR)).await?;
    let usage = Usage::of(server)?.since(before);
    Ok(Figures { start, edits, root_cpu: usage.cpu / u32::try_from(root_edits.count())?, peak_mb: usage.peak_mb })
}
