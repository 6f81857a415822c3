mod forward;
mod holdings;

use std::{net::SocketAddr, process::ExitCode};

use anyhow::{Context, Result, bail, ensure};
use forward::Forward;
use futures::{StreamExt, stream};
use holdings::{Filter, Holdings};
use rbacd_kube::read_pods;
use rbacd_policy::{Catalog, Name, WorkloadRef};
use rbacd_sidecar::agent::Admin;
use serde_json::{Value, json};

use crate::{
    cluster::ClusterFlags,
    output::{self, Format, escape, listed, table},
    selection::{WORKLOAD, parse_namespace},
};

const CONCURRENT_PODS: usize = 8;
const CONNECTED: &str = "^control_plane.connected_state$";

#[derive(clap::Args)]
#[command(after_help = "It asks Envoy and not rbacd, so it also works while rbacd is down.")]
pub struct Args {
    /// The sidecar of this Pod, or those of this Deployment or other owner, through `kubectl port-forward`
    #[arg(long, value_name = WORKLOAD)]
    workload: Option<WorkloadRef>,
    /// The namespace of a workload that names none [default: the context's]
    #[arg(short, long, value_name = "NS", value_parser = parse_namespace, requires = "workload")]
    namespace: Option<String>,
    /// Use the cluster of the usual kubeconfig, as --workload does anyway
    #[arg(long, requires = "workload")]
    kube: bool,
    #[command(flatten)]
    cluster: ClusterFlags,
    /// In place of --workload, the admin interface of an Envoy that this machine can reach
    #[arg(long, value_name = "ADDR", required_unless_present = "workload")]
    #[arg(conflicts_with_all = ["workload", "context", "kubeconfig"])]
    admin_addr: Option<SocketAddr>,
    /// Print Envoy's whole configuration, of one proxy
    #[arg(long, conflicts_with = "output")]
    dump: bool,
    /// The format of the result
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
}

/// A proxy, and the way to it.
enum Place {
    Address(SocketAddr),
    Pod(Name),
}

pub async fn run(args: Args) -> Result<ExitCode> {
    let places = match &args.workload {
        Some(workload) => args.pods(workload).await?,
        None => Vec::from_iter(args.admin_addr.map(Place::Address)),
    };
    if args.dump {
        let [place] = &places[..] else { bail!("--dump is for one proxy; name a Pod") };
        output::print_json(&args.ask(place).await?.0)?;
        return Ok(ExitCode::SUCCESS);
    }
    let asked = stream::iter(&places).map(async |place| args.ask(place).await.map(|(_, holdings)| holdings));
    let (mut proxies, mut errors) = (Vec::new(), Vec::new());
    for answer in asked.buffered(CONCURRENT_PODS).collect::<Vec<_>>().await {
        match answer {
            Ok(holdings) => proxies.push(holdings),
            Err(error) => errors.push(format!("{error:#}")),
        }
    }
    match args.output {
        Format::Json => output::print_json(&json!({"proxies": proxies, "errors": errors}))?,
        Format::Text => output::print(describe(&proxies))?,
    }
    errors.iter().for_each(|error| output::note(format_args!("error: {}\n", escape(error))));
    Ok(output::exit_code(!errors.is_empty()))
}

impl Args {
    async fn pods(&self, workload: &WorkloadRef) -> Result<Vec<Place>> {
        let cluster = self.cluster.open().await?;
        let namespace = self.namespace.as_deref().unwrap_or(cluster.default_namespace());
        let mut pods = read_pods(&cluster, &workload.name_in(namespace).namespace).await;
        // Its first part may be a namespace that is called like a kind.
        if let Some(literal) = workload.literal().filter(|_| !workload.has_namespace())
            && let Ok(more) = read_pods(&cluster, &literal.namespace).await
            && !more.is_empty()
        {
            pods = Ok([pods.unwrap_or_default(), more].concat());
        }
        let catalog = Catalog::default().with(pods?);
        let members = catalog.members(&catalog.resolve(workload, namespace)?)?;
        Ok(members.iter().map(|pod| Place::Pod(pod.name.clone())).collect())
    }

    async fn ask(&self, place: &Place) -> Result<(Value, Holdings)> {
        match place {
            Place::Address(address) => read(*address).await.with_context(|| format!("no Envoy answers on {address}")),
            Place::Pod(pod) => {
                let forward = Forward::open(&self.cluster, pod).await.with_context(|| pod.to_string())?;
                read(forward.address).await.with_context(|| format!("no sidecar answers in {pod}"))
            }
        }
    }
}

async fn read(address: SocketAddr) -> Result<(Value, Holdings)> {
    let admin = Admin::new(address)?;
    let (dump, certs) = (admin.json("config_dump").await?, admin.json("certs").await?);
    ensure!(dump["configs"].is_array(), "its answer is no configuration dump");
    let connected = admin.stats(CONNECTED).await?.iter().any(|(_, state)| *state == 1);
    let holdings = Holdings::read(&dump, &certs, connected);
    Ok((dump, holdings))
}

/// Proxies that hold the same filters share one table.
fn describe(proxies: &[Holdings]) -> String {
    let mut groups: Vec<Vec<&Holdings>> = Vec::new();
    for proxy in proxies {
        match groups.iter_mut().find(|group| group[0].filters == proxy.filters) {
            Some(group) => group.push(proxy),
            None => groups.push(vec![proxy]),
        }
    }
    let section = |group: &Vec<&Holdings>| {
        String::from_iter(group.iter().map(|it| heading(it))) + "\n" + &rules(&group[0].filters)
    };
    let verdict = (groups.len() > 1).then(|| format!("The proxies hold {} different sets of filters.\n", groups.len()));
    Vec::from_iter(groups.iter().map(section).chain(verdict)).join("\n")
}

fn heading(proxy: &Holdings) -> String {
    let stream = if proxy.connected { "connected" } else { "NOT connected, so it gets no edits" };
    let mut lines = vec![format!("{}: {stream}", proxy.id)];
    lines.extend(proxy.certificates.iter().map(|it| format!("  certificate  {} until {}", it.identity, it.expires)));
    let (settled, others): (Vec<_>, Vec<_>) =
        proxy.listeners.iter().partition(|it| ["active", "static"].contains(&it.state));
    let names = Vec::from_iter(settled.iter().map(|it| &it.name));
    lines.push(format!("  listeners    {}", if names.is_empty() { "none".to_owned() } else { listed(&names) }));
    lines.extend(others.iter().map(|it| format!("  listener     {} is {}", it.name, it.state)));
    lines.extend(
        proxy.listeners.iter().filter_map(|it| Some(format!("  rejected     {}: {}", it.name, it.error.as_ref()?))),
    );
    lines.iter().map(|line| escape(line) + "\n").collect()
}

fn rules(filters: &[Filter]) -> String {
    let mut rows = Vec::new();
    for filter in filters {
        for (effect, rules) in &filter.rules {
            let row = |rule: &str| [filter.name.clone(), effect.clone(), rule.to_owned()];
            rows.extend(rules.iter().map(|rule| row(rule)));
            rows.extend((rules.is_empty() && effect.ends_with("ALLOW")).then(|| row("none, so nothing passes")));
        }
    }
    if rows.is_empty() { "It holds no rules.\n".to_owned() } else { table(["FILTER", "EFFECT", "RULE"], rows) }
}
