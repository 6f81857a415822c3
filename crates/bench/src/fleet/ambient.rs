//! Simulated ztunnels over plaintext ADS, against rbacd and against a server that does no work.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    num::NonZeroUsize,
    ops::Range,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use rbacd_testkit::{Process, Rbacd, ZtunnelClient};
use serde_json::{Value, json};
use tokio::{
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
    task::JoinSet,
    time::{sleep, timeout},
};

use super::{
    PATIENCE, Size,
    cluster::Cluster,
    concurrently, floor,
    marker::Marker,
    whole_hundreds,
    world::{App, CLUSTER_RANGE, Pod, Policy, ROOT_NAMESPACE, Shape},
};
use crate::{
    report::{Report, Times, ratio},
    results::Row,
    usage::Usage,
};

/// The smaller mesh, and the first group of ztunnels, are this many times smaller.
const FACTOR: usize = 10;
const NEW_PODS: usize = 10;
/// The acknowledgements of one edit are not to be charged to the next.
const PAUSE: Duration = Duration::from_millis(30);
/// After this long without a response, the ztunnels have all.
const QUIET: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// How many ambient Pods there are: a multiple of 100
    #[arg(long, default_value = "10000", value_parser = whole_hundreds)]
    pods: usize,
    /// How many nodes they are spread over
    #[arg(long, default_value = "200")]
    ztunnels: NonZeroUsize,
    /// How many edits are timed on each server
    #[arg(long, default_value = "300")]
    edits: NonZeroUsize,
}

pub fn run(binary: &Path, args: &Args) -> Result<Vec<Row>> {
    Report::of(async |report| {
        let (nodes, edits) = (args.ztunnels.get(), args.edits.get());
        let small = {
            let site = Site::start((args.pods / FACTOR).next_multiple_of(100), nodes.div_ceil(FACTOR)).await?;
            let rbacd = site.rbacd(binary).await;
            let mut ztunnels = Ztunnels::new(&site, rbacd.xds_addr());
            ztunnels.connect(0..site.nodes).await?;
            ztunnels.edit(rbacd.process(), edits).await?
        };
        let site = Site::start(args.pods, nodes).await?;
        let floor = {
            let (server, address) = floor::start(site.cluster.kubeconfig()).await?;
            let mut ztunnels = Ztunnels::new(&site, address);
            ztunnels.connect(0..nodes).await?;
            ztunnels.edit(&server, edits).await?
        };
        let rbacd = site.rbacd(binary).await;
        let (mut ztunnels, first) = (Ztunnels::new(&site, rbacd.xds_addr()), nodes.div_ceil(FACTOR));
        ztunnels.connect(0..first).await?;
        let with_first = Usage::of(rbacd.process())?;
        let time_to_connect = ztunnels.connect(first..nodes).await?;
        let with_all = Usage::of(rbacd.process())?;
        let own = ztunnels.edit(rbacd.process(), edits).await?;

        report.begin(&format!("{nodes} ztunnels and {} Pods", args.pods));
        let times = ratio(own.times.median(), floor.times.median());
        report.add_with_goal("an app's edit, against a server that does no work", times, "at most 1.5");
        report.add_with_goal("responses to ztunnels that did not need the edit", own.needless, "0");
        report.add_with_goal("CPU for the edit, against a tenth of the mesh", ratio(own.cpu, small.cpu), "about 1");
        report.add("a new Pod reaches all", ztunnels.add_pods().await?);
        report.add(&format!("{} connect at once, and have all", nodes - first), format!("{time_to_connect:.1?}"));
        report.add(&format!("rbacd with {first} ztunnels"), with_first);
        report.add_with_goal("rbacd with all", with_all, "far less than ten times the memory");
        Ok(())
    })
}

struct Site {
    cluster: Cluster,
    shape: Shape,
    nodes: usize,
}

impl Site {
    async fn start(pods: usize, nodes: usize) -> Result<Self> {
        let shape = Size { proxies: pods }.shape();
        let site = Self { cluster: Cluster::without_pods(shape).await?, shape, nodes };
        concurrently("Pods", shape.pods(), async |pod| site.create_pod(pod).await).await?;
        let root = format!("/api/v1/namespaces/{ROOT_NAMESPACE}");
        site.cluster.post(&format!("{root}/serviceaccounts"), json!({"metadata": {"name": "ztunnel"}})).await?;
        let create = async |node| {
            let name = node_name(node);
            let manifest = json!({"metadata": {"name": name}, "spec": pod_spec("ztunnel", node)});
            site.cluster.post(&format!("{root}/pods"), manifest).await
        };
        concurrently("ztunnels", 0..nodes, create).await?;
        Ok(site)
    }

    async fn create_pod(&self, pod: Pod) -> Result<()> {
        let metadata = json!({
            "name": pod.name(),
            "labels": {"app": pod.app.name(), "istio.io/dataplane-mode": "ambient"},
            "annotations": {"ambient.istio.io/redirection": "enabled"},
        });
        let manifest = json!({"metadata": metadata, "spec": pod_spec(&pod.app.name(), self.node_of(pod))});
        self.cluster.create_pod_from(pod, manifest).await
    }

    fn node_of(&self, pod: Pod) -> usize {
        pod.id % self.nodes
    }

    fn nodes_of(&self, app: App) -> BTreeSet<usize> {
        self.shape.pods().filter(|pod| pod.app == app).map(|pod| self.node_of(pod)).collect()
    }

    async fn rbacd(&self, binary: &Path) -> Rbacd {
        let flags = ["--ambient".to_owned(), format!("--cluster-range={CLUSTER_RANGE}")];
        Rbacd::new(binary).kube(self.cluster.kubeconfig()).args(flags).start().await
    }
}

fn node_name(node: usize) -> String {
    format!("node-{node}")
}

fn pod_spec(account: &str, node: usize) -> Value {
    json!({"serviceAccountName": account, "nodeName": node_name(node), "containers": [{"name": "app", "image": "app"}]})
}

/// A response that named something.
struct Arrival {
    node: usize,
    at: Instant,
    markers: Vec<Marker>,
    last_name: String,
}

struct Edits {
    times: Times,
    /// For each.
    cpu: Duration,
    needless: usize,
}

struct Ztunnels<'a> {
    site: &'a Site,
    server: SocketAddr,
    arrivals: (UnboundedSender<Arrival>, UnboundedReceiver<Arrival>),
    streams: JoinSet<Result<()>>,
}

impl<'a> Ztunnels<'a> {
    fn new(site: &'a Site, server: SocketAddr) -> Self {
        Self { site, server, arrivals: unbounded_channel(), streams: JoinSet::new() }
    }

    /// Returns how long it took until they had all.
    async fn connect(&mut self, nodes: Range<usize>) -> Result<Duration> {
        let (start, mut silent) = (Instant::now(), BTreeSet::from_iter(nodes.clone()));
        for node in nodes {
            let local = self.site.shape.pods().filter(|pod| self.site.node_of(*pod) == node);
            let named = |pod: Pod| {
                ((pod.app.namespace, pod.app.number), format!("{}/{}", pod.app.namespace_name(), pod.name()))
            };
            let apps = Vec::from_iter(BTreeMap::from_iter(local.map(named)).into_values()).join(",");
            self.streams.spawn(follow(self.server, node, apps, self.arrivals.0.clone()));
        }
        let mut last = start;
        loop {
            let arrival = match timeout(QUIET, self.next()).await {
                Ok(arrival) => arrival?,
                Err(_) if silent.is_empty() => return Ok(last - start),
                Err(_) => self.next().await?,
            };
            silent.remove(&arrival.node);
            last = arrival.at;
        }
    }

    async fn next(&mut self) -> Result<Arrival> {
        tokio::select! {
            arrival = timeout(PATIENCE, self.arrivals.1.recv()) => arrival.ok().flatten().context("no response came"),
            Some(ended) = self.streams.join_next() => bail!("a stream has ended: {ended:?}"),
        }
    }

    /// Each is timed from before the write to Kubernetes until the last ztunnel that needs it has it.
    async fn edit(&mut self, server: &Process, count: usize) -> Result<Edits> {
        let (shape, before) = (self.site.shape, Usage::of(server)?);
        let (mut times, mut needless) = (Times::default(), 0);
        for _ in 0..count {
            let app = shape.app(rand::random_range(0..shape.app_count()));
            let (policy, mut awaited) = (Policy::allow_tcp(app), self.site.nodes_of(app));
            let (written, mut last) = (Instant::now(), Instant::now());
            self.site.cluster.update_policy(&policy).await?;
            while !awaited.is_empty() {
                let arrival = self.next().await?;
                match arrival.markers.contains(&policy.marker) && awaited.remove(&arrival.node) {
                    true => last = last.max(arrival.at),
                    false => needless += 1,
                }
            }
            times.push(last - written);
            sleep(PAUSE).await;
        }
        needless += std::iter::from_fn(|| self.arrivals.1.try_recv().ok()).count();
        Ok(Edits { times, cpu: Usage::of(server)?.since(before).cpu / u32::try_from(count)?, needless })
    }

    async fn add_pods(&mut self) -> Result<Times> {
        let (shape, mut times) = (self.site.shape, Times::default());
        for number in 0..NEW_PODS {
            let (pod, written) = (Pod { app: shape.app(number), id: shape.pod_count() + number }, Instant::now());
            self.site.create_pod(pod).await?;
            let (mut reached, mut last) = (BTreeSet::new(), written);
            while let Ok(arrival) = timeout(QUIET, self.next()).await {
                let arrival = arrival?;
                if arrival.last_name.ends_with(&pod.name()) {
                    reached.insert(arrival.node);
                    last = last.max(arrival.at);
                }
            }
            ensure!(reached.len() == self.site.nodes, "a new Pod reached only {} ztunnels", reached.len());
            times.push(last - written);
        }
        Ok(times)
    }
}

/// `apps` tells the server that does no work what the node runs.
async fn follow(server: SocketAddr, node: usize, apps: String, arrivals: UnboundedSender<Arrival>) -> Result<()> {
    let name = node_name(node);
    let client = ZtunnelClient::plaintext(server).await;
    let mut stream = client.stream(&format!("{ROOT_NAMESPACE}/{name}"), &name, &apps).await?;
    loop {
        let response = stream.accept().await?;
        let (at, Some(last)) = (Instant::now(), response.resources.last()) else { continue };
        let policies = response.resources.iter().filter(|_| !response.type_url.ends_with("Address"));
        let markers = policies.flat_map(|it| &it.resource).flat_map(|body| Marker::all_in(&body.value)).collect();
        arrivals.send(Arrival { node, at, markers, last_name: last.name.clone() }).ok();
    }
}
