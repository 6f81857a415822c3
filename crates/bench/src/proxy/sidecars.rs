//! A call through two sidecars, against the least pair of Envoys with the same mTLS, balancing and rule.
//!
//! The callers' Envoys run beside this program, and the servers' in a network namespace that stands for the Pod.

use std::{
    net::SocketAddr,
    num::NonZeroUsize,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use rbacd_testkit::{
    Ca, Client, Envoy, Folder, Host, Identity, Process, Rbacd, Tool, eventually, isolate_program,
    static_config::{cluster, credentials, extension, socket},
};
use serde_json::{Value, json};

use super::{CALLER, PORT, SERVER, WORKLOAD, overhead::quartiles, resource, statics};
use crate::{
    report::{Report, Times},
    usage::Usage,
};

const SAMPLE: Duration = Duration::from_secs(2);
const SERVICE: ([u8; 4], u16) = ([10, 96, 0, 10], PORT);
const HAND_WRITTEN_CALLER: ([u8; 4], u16) = ([127, 0, 0, 1], 8001);
const HAND_WRITTEN_PORT: u16 = 8002;
/// Where the Pod reaches rbacd.
const GATEWAY: ([u8; 4], u16) = ([169, 254, 1, 1], 15010);

#[derive(clap::Args)]
pub struct Args {
    /// How often each pair is measured, for two seconds
    #[arg(long, default_value = "9")]
    rounds: NonZeroUsize,
}

struct Pair {
    entrance: SocketAddr,
    caller: Envoy,
    server: Process,
}

pub async fn run(binary: &Path, args: &Args, report: &mut Report) -> Result<()> {
    let pod = isolate_program().await.host().await;
    capture(Command::new("nft"), "output", "ip daddr 10.96.0.0/16 meta l4proto tcp redirect to :15001").await;
    capture(pod.command("nft"), "prerouting", &format!("tcp dport {PORT} redirect to :15006")).await;
    let (ca, files, configs) = (Ca::new(), Folder::new(), Folder::new());
    files.write("all.json", manifests(&pod));
    let ranges = ["10.244.0.0/16", "10.96.0.0/16"].map(|range| format!("--cluster-range={range}"));
    let rbacd = Rbacd::new(binary).files(files.path()).args(ranges).start().await;
    capture(Command::new("nft"), "prerouting", &format!("tcp dport {} dnat to {}", GATEWAY.1, rbacd.xds_addr())).await;
    let in_pod = |name: &str, bootstrap: Value| {
        let mut command = pod.command(Tool::Envoy.command().get_program());
        command.arg("-c").arg(configs.write(&format!("{name}.json"), bootstrap.to_string()));
        Process::spawn(command.args(["--disable-hot-restart", "--concurrency", "1", "--log-level", "warn"]))
    };
    let app = statics::answering((pod.ip, PORT).into(), Vec::new(), None);
    let _app = in_pod("app", json!({"static_resources": {"listeners": [app]}}));

    let (caller, server, certs) = (ca.issue(CALLER), ca.issue(SERVER), [Folder::new(), Folder::new()]);
    caller.write_to(&certs[0]);
    server.write_to(&certs[1]);
    let served = Pair {
        entrance: SERVICE.into(),
        caller: Envoy::start(&sidecar(&rbacd, rbacd.xds_addr(), "web/front", &certs[0]).await).await,
        server: in_pod("sidecar", sidecar(&rbacd, GATEWAY.into(), WORKLOAD, &certs[1]).await),
    };
    let (listener, cluster) = hand_written_caller(&pod, &caller);
    let by_hand = Pair {
        entrance: HAND_WRITTEN_CALLER.into(),
        caller: statics::start(vec![listener], vec![cluster]).await,
        server: in_pod("by-hand", hand_written_server(&pod, &server)),
    };
    for pair in [&by_hand, &served] {
        let answers = async || Client::plaintext().get(pair.entrance, "/").await.status() == Some(200);
        eventually("the pair answers", answers).await;
    }
    ensure!(Client::plaintext().get((pod.ip, PORT).into(), "/").await.status().is_none(), "plaintext got through");

    // The pairs take turns, and each round gives a ratio, so that a busy spell of the machine spoils only its rounds.
    let mut rounds = Vec::new();
    for round in 0..args.rounds.get() {
        let mut samples = [[Duration::ZERO; 2]; 2];
        for side in [round % 2, 1 - round % 2] {
            samples[side] = [&by_hand, &served][side].sample().await?;
        }
        rounds.push(samples);
    }
    report.begin("Through two sidecars, against a hand-written pair");
    for (index, measure) in ["CPU of both for a request", "median latency"].into_iter().enumerate() {
        let ratios = rounds.iter().map(|[theirs, ours]| ours[index].div_duration_f64(theirs[index]));
        let [low, ratio, high] = quartiles(ratios.collect());
        let [theirs, ours] = [0, 1].map(|side| rounds.iter().map(|it| it[side][index]).collect::<Times>().median());
        let result = format!("{ratio:.2} (quartiles {low:.2}, {high:.2}): {ours:.1?} against {theirs:.1?}");
        report.add_with_goal(measure, result, "1.15");
    }
    Ok(())
}

impl Pair {
    /// The CPU for a request and the median latency, with one request at a time on a kept connection.
    async fn sample(&self) -> Result<[Duration; 2]> {
        let cpu = || anyhow::Ok(Usage::of(self.caller.process())?.cpu + Usage::of(&self.server)?.cpu);
        let mut connection = Client::plaintext().http1(self.entrance).await;
        let (before, start, mut latencies) = (cpu()?, Instant::now(), Vec::new());
        while start.elapsed() < SAMPLE {
            let sent = Instant::now();
            let reply = connection.get("/").await;
            latencies.push(sent.elapsed());
            ensure!(reply.status() == Some(200), "a request failed: {reply:?}");
        }
        Ok([(cpu()? - before).div_f64(latencies.len() as f64), Times::from_iter(latencies).median()])
    }
}

async fn capture(mut nft: Command, hook: &str, rule: &str) {
    nft.args(["-f", "-"]);
    let table = format!("table ip capture {{ chain at_{hook} {{ type nat hook {hook} priority -100; {rule}; }}; }}");
    rbacd_testkit::run(nft, &table).await.expect_success();
}

async fn sidecar(rbacd: &Rbacd, xds: SocketAddr, workload: &str, certs: &Folder) -> Value {
    let xds = format!("--xds-addr={xds}");
    let mut bootstrap = rbacd.bootstrap(&["--workload", workload, "--listen=127.0.0.1:1=2", &xds]).await;
    bootstrap["node"]["metadata"]["rbacd"] =
        json!({"format": 2, "kind": "sidecar", "workload": workload, "certDir": certs.as_str()});
    bootstrap
}

fn manifests(pod: &Host) -> String {
    let labels = json!({"app": "orders"});
    let annotations = json!({"sidecar.istio.io/status": "{}"});
    let metadata = json!({"name": "orders", "namespace": "shop", "labels": labels, "annotations": annotations});
    let status = json!({"phase": "Running", "podIP": pod.ip, "conditions": [{"type": "Ready", "status": "True"}]});
    let address = SocketAddr::from(SERVICE).ip();
    let service = json!({"selector": labels, "clusterIP": address, "ports": [{"name": "http", "port": PORT}]});
    let items = [
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "front", "namespace": "web"}}),
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"serviceAccountName": "orders"}, "status": status}),
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service}),
        resource("PeerAuthentication", "strict", json!({"mtls": {"mode": "STRICT"}})),
        resource("AuthorizationPolicy", "allow", json!({"rules": [{"from": [{"source": {"principals": [CALLER]}}]}]})),
    ];
    json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()
}

fn hand_written_caller(pod: &Host, identity: &Identity) -> (Value, Value) {
    let mut cluster = cluster("next", (pod.ip, HAND_WRITTEN_PORT).into());
    let context = json!({"common_tls_context": credentials(identity)});
    cluster["transport_socket"] = extension("transport_sockets.tls.v3.UpstreamTlsContext", context);
    (forwarding(HAND_WRITTEN_CALLER.into(), Vec::new(), Value::Null), cluster)
}

fn hand_written_server(pod: &Host, identity: &Identity) -> Value {
    let caller = json!({"authenticated": {"principal_name": {"exact": format!("spiffe://{CALLER}")}}});
    let rules = json!({"policies": {"rule": {"permissions": [{"any": true}], "principals": [caller]}}});
    let context = json!({"require_client_certificate": true, "common_tls_context": credentials(identity)});
    let listener = forwarding(
        (pod.ip, HAND_WRITTEN_PORT).into(),
        vec![extension("filters.http.rbac.v3.RBAC", json!({"rules": rules}))],
        extension("transport_sockets.tls.v3.DownstreamTlsContext", context),
    );
    json!({"static_resources": {"listeners": [listener], "clusters": [cluster("next", (pod.ip, PORT).into())]}})
}

/// A listener that sends each request that passes `filters` to the cluster `next`.
fn forwarding(address: SocketAddr, mut filters: Vec<Value>, tls: Value) -> Value {
    filters.push(extension("filters.http.router.v3.Router", json!({})));
    let route = json!({"match": {"prefix": "/"}, "route": {"cluster": "next"}});
    let routes = json!({"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]});
    let manager = json!({"stat_prefix": "http", "route_config": routes, "http_filters": filters});
    let manager = extension("filters.network.http_connection_manager.v3.HttpConnectionManager", manager);
    json!({"address": socket(address), "filter_chains": [{"filters": [manager], "transport_socket": tls}]})
}
