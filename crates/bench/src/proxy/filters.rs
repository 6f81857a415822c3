//! Envoy's CPU per request under many rules, as Istio writes them and as rbacd serves them.

use std::{num::NonZeroUsize, path::Path};

use anyhow::{Context, Result};
use rbacd_testkit::{Ca, Folder, Loopback, Rbacd, static_config::extension};
use serde_json::{Value, json};

use super::{CALLER, PORT, SERVER, WORKLOAD, allow_policies, load::Load, manifests, namespace, statics};
use crate::report::{Report, Times};

const SECONDS: u32 = 2;
/// Each field with what stands before and after the namespace in its values.
const FIELDS: [(&str, &str, &str); 3] =
    [("namespaces", "", ""), ("serviceAccounts", "", "/front"), ("principals", "cluster.local/ns/", "/sa/front")];

#[derive(clap::Args)]
pub struct Args {
    /// How many rules there are, of which the last matches
    #[arg(long, default_value = "1000")]
    rules: NonZeroUsize,
    /// How often each shape is measured
    #[arg(long, default_value = "5")]
    rounds: NonZeroUsize,
}

pub async fn run(binary: &Path, args: &Args, report: &mut Report) -> Result<()> {
    let mut chains = vec![vec![extension("filters.http.rbac.v3.RBAC", json!({}))]];
    for (field, before, after) in FIELDS {
        let rule = |other| json!({"from": [{"source": {field: [format!("{before}{}{after}", namespace(other))]}}]});
        let policies = allow_policies(args.rules.get(), rule);
        chains.push(render(binary, &policies, &[]).await?);
        chains.push(render(binary, &policies, &["--port", &PORT.to_string()]).await?);
    }
    let times = cpu_per_request(chains, args.rounds.get()).await?;

    report.begin(&format!("CPU per request under {} rules", args.rules));
    let empty = times[0].median();
    report.add("an empty filter", format!("{empty:.1?}"));
    for ((field, ..), shapes) in FIELDS.into_iter().zip(times[1..].chunks(2)) {
        let (istio, served) = (shapes[0].median(), shapes[1].median());
        let (of_istio, of_empty) = (served.div_duration_f64(istio), served.div_duration_f64(empty));
        report.add(&format!("{field}, Istio's shape"), format!("{istio:.1?}"));
        let result = format!("{served:.1?}: {of_istio:.2} of Istio's shape, {of_empty:.2} of empty");
        report.add_with_goal(&format!("{field}, as served"), result, "0.5 of Istio's shape; aim: 1.5 of empty");
    }
    Ok(())
}

async fn render(binary: &Path, policies: &[Value], flags: &[&str]) -> Result<Vec<Value>> {
    let folder = Folder::new();
    folder.write("all.json", manifests(policies));
    let args = [&["render", "-f", folder.as_str(), "--workload", WORKLOAD, "-o=json"], flags].concat();
    let output = Rbacd::new(binary).run(&args).await.expect_success();
    serde_json::from_str(&output.stdout).context("`rbacd render` printed no filters")
}

/// The chains take turns, so that a busy spell of the machine hits all alike.
async fn cpu_per_request(chains: Vec<Vec<Value>>, rounds: usize) -> Result<Vec<Times>> {
    let ca = Ca::new();
    let (server, caller) = (ca.issue(SERVER), ca.issue(CALLER));
    let hosts: Vec<Loopback> = chains.iter().map(|_| Loopback::unique()).collect();
    let answering = |(host, chain): (&Loopback, _)| statics::answering(host.port(PORT), chain, Some(&server));
    let envoy = statics::start(hosts.iter().zip(chains).map(answering).collect(), Vec::new()).await;
    let entrance = |host: &Loopback| host.port(PORT + 1);
    let (listeners, clusters) =
        hosts.iter().map(|host| statics::tunnel(entrance(host), host.port(PORT), &caller)).unzip();
    let _tunnels = statics::start(listeners, clusters).await;

    let mut times: Vec<Times> = hosts.iter().map(|_| Times::default()).collect();
    for round in 1..=rounds {
        eprintln!("round {round} of {rounds}");
        for (host, times) in hosts.iter().zip(&mut times) {
            times.push(Load::send(entrance(host), &[], SECONDS, &envoy).await?.cpu_per_request());
        }
    }
    Ok(times)
}
