//! Envoy's CPU on the listeners that rbacd serves, against the least hand-written ones with the same rules.

use std::{
    net::SocketAddr,
    num::NonZeroUsize,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use rbacd_testkit::{
    App, Ca, Client, Envoy, Folder, Identity, Loopback, Rbacd, Verdict, eventually,
    static_config::{cluster, credentials, extension, socket},
};
use serde_json::{Value, json};

use super::{
    CALLER, PORT, SERVER, TCP_PORT, WORKLOAD,
    load::Load,
    manifests, resource, statics,
    tcp_load::{self, GIGABYTE},
};
use crate::{
    report::{Report, Times},
    usage::Usage,
};

const SAMPLE: Duration = Duration::from_secs(1);
/// The hand-written Envoy's second HTTP listener, which has the DENY too.
const DENYING_PORT: u16 = 8081;
/// Its plaintext TCP listener.
const PLAINTEXT_PORT: u16 = 9101;

#[derive(clap::Args)]
pub struct Args {
    /// How often each side of each row is measured, for a second
    #[arg(long, default_value = "9")]
    rounds: NonZeroUsize,
}

#[derive(Clone, Copy)]
enum Work {
    Requests,
    Bytes,
    Connections,
}

/// An Envoy, and where its load goes in.
type Side<'a> = (&'a Envoy, SocketAddr);

pub async fn run(binary: &Path, args: &Args, report: &mut Report) -> Result<()> {
    let [apps, ours, theirs, entrances] = [(); 4].map(|()| Loopback::unique());
    let (ca, files, certs) = (Ca::new(), Folder::new(), Folder::new());
    let (server, caller) = (ca.issue(SERVER), ca.issue(CALLER));
    server.write_to(&certs);
    files.write("all.json", manifests(&policies(false)));
    let rbacd = Rbacd::new(binary).files(files.path()).start().await;
    let [http, tcp] = [PORT, TCP_PORT].map(|port| format!("--listen={}={port}", ours.port(port)));
    let flags = ["--workload", WORKLOAD, &http, &tcp, &format!("--app-host={apps}"), "--cert-dir", certs.as_str()];
    let served = Envoy::start(&rbacd.bootstrap(&flags).await).await;
    let by_hand = hand_written(theirs, apps, &server).await;

    let targets =
        [ours.port(PORT), ours.port(TCP_PORT), theirs.port(PORT), theirs.port(DENYING_PORT), theirs.port(TCP_PORT)];
    let doors = [8001, 8002, 8003, 8004, 8005].map(|port| entrances.port(port));
    let (mut listeners, clusters): (Vec<_>, _) =
        doors.into_iter().zip(targets).map(|(door, target)| statics::tunnel(door, target, &caller)).unzip();
    listeners.push(statics::answering(apps.port(PORT), Vec::new(), None));
    let (_others, _echo) = (statics::start(listeners, clusters).await, App::tcp(apps.port(TCP_PORT)).await);
    let [our_http, our_tcp, their_http, their_denying, their_tcp] = doors;

    report.begin("As served, against hand-written");
    let rounds = args.rounds.get();
    for (name, denies, theirs) in
        [("ALLOW by identity and path", false, their_http), ("also a DENY of a path", true, their_denying)]
    {
        files.write("all.json", manifests(&policies(denies)));
        ensure!(rbacd.run(&["wait"]).await.succeeded(), "the proxy did not take the policies");
        for door in [theirs, our_http] {
            let verdict = Client::plaintext().get(door, "/orders/admin/x").await.verdict();
            ensure!((verdict == Verdict::Deny) == denies, "{name}: the denied path got {verdict:?}");
        }
        let result = compare(Work::Requests, (&by_hand, theirs), (&served, our_http), rounds).await?;
        report.add_with_goal(&format!("HTTP request, {name}"), result, "1.15");
    }
    await_counts(&rbacd, 1).await;
    let plaintext = (theirs.port(PLAINTEXT_PORT), ours.port(TCP_PORT));
    for (name, work) in [("TCP throughput", Work::Bytes), ("TCP connections", Work::Connections)] {
        for (arrival, (theirs, ours)) in [("mTLS", (their_tcp, our_tcp)), ("plaintext", plaintext)] {
            report
                .add(&format!("{name}, {arrival}"), compare(work, (&by_hand, theirs), (&served, ours), rounds).await?);
        }
    }
    await_counts(&rbacd, 2).await;
    Ok(())
}

/// Otherwise the figures would be for less than rbacd serves.
async fn await_counts(rbacd: &Rbacd, rules: usize) {
    let used = async || rbacd.get_json("/v1/unused").await["used"].as_array().map(Vec::len);
    eventually("the rules that were measured are counted", async || used().await == Some(rules)).await;
}

/// The sides take turns, and each round gives a ratio, so that a busy spell of the machine spoils only its rounds.
async fn compare(work: Work, by_hand: Side<'_>, served: Side<'_>, rounds: usize) -> Result<String> {
    let (mut costs, mut rates) = ([Times::default(), Times::default()], [Vec::new(), Vec::new()]);
    let mut ratios = Vec::new();
    for round in 0..rounds {
        let mut cost = [Duration::ZERO; 2];
        for side in [round % 2, 1 - round % 2] {
            let rate;
            (cost[side], rate) = sample(work, [by_hand, served][side]).await?;
            costs[side].push(cost[side]);
            rates[side].push(rate);
        }
        ratios.push(cost[1].div_duration_f64(cost[0]));
    }
    let [before, after] = costs.map(|costs| costs.median());
    let [[_, rate_before, _], [_, rate_after, _]] = rates.map(quartiles);
    let rates = match work {
        Work::Bytes => format!("a GB each way; {rate_after:.2} GB a second against {rate_before:.2}"),
        _ => format!("each; {rate_after:.0} a second against {rate_before:.0}"),
    };
    let [low, ratio, high] = quartiles(ratios);
    Ok(format!("{ratio:.2} of the CPU (quartiles {low:.2}, {high:.2}): {after:.1?} against {before:.1?} {rates}"))
}

pub fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[values.len() * quarter / 4])
}

/// Envoy's CPU for a unit of the work, and the units in a second.
async fn sample(work: Work, (envoy, door): Side<'_>) -> Result<(Duration, f64)> {
    let (before, start) = (Usage::of(envoy.process())?, Instant::now());
    let units = match work {
        Work::Requests => {
            let load = Load::send(door, &[], SAMPLE.as_secs() as u32, envoy).await?;
            return Ok((load.cpu_per_request(), load.rate() as f64));
        }
        Work::Bytes => tcp_load::stream(door, SAMPLE).await? as f64 / GIGABYTE,
        Work::Connections => tcp_load::connect(door, SAMPLE).await? as f64,
    };
    let cpu = Usage::of(envoy.process())?.since(before).cpu;
    Ok((cpu.div_f64(units), units / start.elapsed().as_secs_f64()))
}

fn policies(denies: bool) -> Vec<Value> {
    let caller = json!({"source": {"principals": [CALLER]}});
    let on_paths = |path: &str| json!([{"operation": {"ports": [PORT.to_string()], "paths": [path]}}]);
    let on_tcp = json!([{"operation": {"ports": [TCP_PORT.to_string()]}}]);
    let local = json!({"source": {"ipBlocks": ["127.0.0.0/8"], "notPrincipals": ["*"]}});
    let rules = json!([{"from": [caller], "to": on_paths("/orders/*")}, {"from": [caller, local], "to": on_tcp}]);
    let deny = json!({"action": "DENY", "rules": [{"to": on_paths("/orders/admin/*")}]});
    let deny = denies.then(|| resource("AuthorizationPolicy", "deny", deny));
    deny.into_iter().chain([resource("AuthorizationPolicy", "allow", json!({"rules": rules}))]).collect()
}

async fn hand_written(host: Loopback, apps: Loopback, server: &Identity) -> Envoy {
    let rules = |action: &str, permission: Value, principal: &Value| json!({"action": action, "policies": {"rule": {"permissions": [permission], "principals": [principal]}}});
    let (anything, under) = (json!({"any": true}), |prefix: &str| json!({"url_path": {"path": {"prefix": prefix}}}));
    let caller = json!({"authenticated": {"principal_name": {"exact": format!("spiffe://{CALLER}")}}});
    let local = json!({"direct_remote_ip": {"address_prefix": "127.0.0.0", "prefix_len": 8}});
    let http = |rule_sets: &[Value]| {
        let rbac = rule_sets.iter().map(|rules| extension("filters.http.rbac.v3.RBAC", json!({"rules": rules})));
        let filters: Vec<Value> = rbac.chain([extension("filters.http.router.v3.Router", json!({}))]).collect();
        let host = json!({"name": "all", "domains": ["*"], "routes": [{"match": {"prefix": "/"}, "route": {"cluster": "http"}}]});
        let manager =
            json!({"stat_prefix": "http", "route_config": {"virtual_hosts": [host]}, "http_filters": filters});
        json!([extension("filters.network.http_connection_manager.v3.HttpConnectionManager", manager)])
    };
    let tcp = |principal| {
        let rbac = json!({"stat_prefix": "tcp", "rules": rules("ALLOW", anything.clone(), principal)});
        let proxy = json!({"stat_prefix": "tcp", "cluster": "tcp"});
        json!([
            extension("filters.network.rbac.v3.RBAC", rbac),
            extension("filters.network.tcp_proxy.v3.TcpProxy", proxy)
        ])
    };
    // As rbacd's, it resumes no session, or the rows for connections would compare handshakes.
    let context = json!({
        "require_client_certificate": true,
        "common_tls_context": credentials(server),
        "disable_stateless_session_resumption": true,
        "disable_stateful_session_resumption": true,
    });
    let tls = extension("transport_sockets.tls.v3.DownstreamTlsContext", context);
    let listener = |port, filters: Value, tls: &Value| json!({"address": socket(host.port(port)), "filter_chains": [{"filters": filters, "transport_socket": tls}]});
    let (allow, deny) = (rules("ALLOW", under("/orders/"), &caller), rules("DENY", under("/orders/admin/"), &anything));
    let listeners = vec![
        listener(PORT, http(std::slice::from_ref(&allow)), &tls),
        listener(DENYING_PORT, http(&[deny, allow]), &tls),
        listener(TCP_PORT, tcp(&caller), &tls),
        listener(PLAINTEXT_PORT, tcp(&local), &Value::Null),
    ];
    statics::start(listeners, vec![cluster("http", apps.port(PORT)), cluster("tcp", apps.port(TCP_PORT))]).await
}
