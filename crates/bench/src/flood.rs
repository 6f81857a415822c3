//! What callers without credentials cost the server, and everyone else.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::future::join_all;
use rbacd_testkit::{Ca, Client, Envoy, Flood, Identity, Kube, Loopback, Pod, Rbacd, eventually, silent_stream};
use serde_json::json;

use crate::{
    report::{Report, Times},
    usage::Usage,
};

const CRDS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/crds.yaml");
const TLS_XDS_PORT: u16 = 15012;
const WEBHOOK_PORT: u16 = 15017;
const FLEET: usize = 10_000;
const PAUSE: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    /// How many probes and edits are timed under each flood
    #[arg(long, default_value_t = 20)]
    rounds: usize,
}

pub async fn run(binary: &Path, args: &Args, report: &mut Report) -> Result<()> {
    let kube = Kube::start().await;
    kube.install_crds(CRDS).await;
    kube.create_namespace("istio-system").await;
    kube.create_pod(&Pod::new("shop", "orders").port("http", 8080)).await;
    let (xds, http) = (15010, 15014);
    let floods = [
        ("No flood", http, 0, Vec::new()),
        ("150 unfinished webhook bodies", WEBHOOK_PORT, 150, Flood::unfinished_body("/validate", 8_000_000).into()),
        ("3,000 unfinished headers of 400 KB", http, 3_000, Flood::unfinished_headers("/metrics", 400_000).into()),
        ("3,000 unfinished headers of 60 KB", http, 3_000, Flood::unfinished_headers("/metrics", 60_000).into()),
        ("5,000 unfinished handshakes on TLS ADS", TLS_XDS_PORT, 5_000, vec![0x16, 3, 1]),
        ("12,000 connections without a stream on plaintext ADS", xds, 12_000, Flood::HTTP2_PREFACE.to_vec()),
    ];
    for (name, port, callers, start) in floods {
        report.begin(name);
        let rbacd = serve(binary, &kube).await;
        let listen = format!("--listen={}=8080", Loopback::unique().port(18080));
        let _envoy = Envoy::start(&rbacd.bootstrap(&["--workload=shop/orders", &listen]).await).await;
        let stranger = if port == WEBHOOK_PORT { trusting_rbacd(&kube).await? } else { Client::plaintext() };
        let target = (rbacd.http_addr().ip(), port).into();
        let _flood = stranger.source_ip(Loopback::unique().ip()).flood(target, callers, start).await;

        let (mut probes, mut edits) = (Times::default(), Times::default());
        for round in 0..args.rounds {
            let asked = Instant::now();
            rbacd.get_text("/ready").await;
            probes.push(asked.elapsed());
            edits.push(edit(&kube, &rbacd, round).await);
            tokio::time::sleep(PAUSE).await;
        }
        report.add_with_goal("peak memory", format!("{:.0} MB", Usage::of(rbacd.process())?.peak_mb), "under 1 GiB");
        report.add_with_goal("/ready", probes, "under 1 s");
        report.add("`rbacd wait` after an edit", edits);
        report.add("refusals", rbacd.metric("rbacd_limit_refusals_total", &[]).await.unwrap_or_default());
    }
    connect_fleet(&serve(binary, &kube).await, report).await;
    Ok(())
}

/// No limit may take a fleet behind one address for a flood.
async fn connect_fleet(rbacd: &Rbacd, report: &mut Report) {
    report.begin("10,000 streams from one address at once");
    let began = Instant::now();
    let streams = join_all((0..FLEET).map(|_| silent_stream(rbacd.xds_addr()))).await;
    report.add("time", format!("{:.1?}", began.elapsed()));
    report.add_with_goal("refused", streams.iter().filter(|stream| stream.is_err()).count(), "0");
}

async fn serve(binary: &Path, kube: &Kube) -> Rbacd {
    let rbacd = Rbacd::new(binary).kube(kube.kubeconfig());
    let ip = rbacd.http_addr().ip();
    let ports = [format!("--tls-xds-addr={ip}:{TLS_XDS_PORT}"), format!("--webhook-addr={ip}:{WEBHOOK_PORT}")];
    // One name, so that no server waits for the one before it.
    let names = ["--server-name=rbacd.istio-system.svc", "--sidecar-image=rbacd", "--replica-name=flooded"];
    rbacd.args(ports).args(names).start().await
}

async fn trusting_rbacd(kube: &Kube) -> Result<Client> {
    let get = ["get", "configmap/rbacd-root-cert", "-n=istio-system", "-o=json"];
    let published = eventually("the roots", async || Some(kube.kubectl(&get, "").await).filter(|it| it.succeeded()));
    let root_cert = published.await.json()["data"]["root-cert.pem"].as_str().context("no roots")?.to_owned();
    Ok(Client::mtls(&Identity { root_cert, ..Ca::new().issue_user("nobody") }))
}

async fn edit(kube: &Kube, rbacd: &Rbacd, round: usize) -> Duration {
    let policy = json!({
        "apiVersion": "security.istio.io/v1",
        "kind": "AuthorizationPolicy",
        "metadata": {"namespace": "shop", "name": "guard"},
        "spec": {"action": "DENY", "rules": [{"to": [{"operation": {"ports": ["8080"], "paths": [format!("/{round}")]}}]}]},
    });
    kube.apply(&policy.to_string()).await;
    let stored = Instant::now();
    rbacd.run(&["wait", "shop/guard", "--timeout=100s"]).await.expect_success();
    stored.elapsed()
}
