//! The resident memory of a sidecar's agent that has enrolled, and answers probes and scrapes.

use std::{path::Path, process::Command, time::Duration};

use anyhow::{Result, ensure};
use rbacd_testkit::{App, Client, Folder, Kube, Loopback, Pod, Process, Rbacd, Request, Tool, eventually};
use serde_json::json;

use crate::{report::Report, usage::Usage};

const APP_PORT: u16 = 8080;
/// Long enough for each of the agent's timers.
const SECONDS: u32 = 15;

pub async fn run(binary: &Path, report: &mut Report) -> Result<()> {
    let kube = Kube::start().await;
    kube.install_crds(concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/crds.yaml")).await;
    kube.create_namespace("istio-system").await;
    kube.create_pod(&Pod::new("shop", "orders").service_account("orders").port("http", APP_PORT)).await;
    let tls = ["--tls-xds-addr=127.0.0.1:15012", "--server-name=localhost"];
    let _rbacd = Rbacd::new(binary).kube(kube.kubeconfig()).args(tls).start().await;
    let kubectl = async |line: &str| kube.kubectl(&line.split(' ').collect::<Vec<_>>(), "").await.stdout;
    let roots = r"get configmap rbacd-root-cert -n istio-system -o=jsonpath={.data.root-cert\.pem}";
    let roots =
        eventually("the roots are published", async || Some(kubectl(roots).await).filter(|it| !it.is_empty())).await;
    let token =
        kubectl("create token orders -n shop --audience rbacd --bound-object-kind Pod --bound-object-name orders");

    let (host, files) = (Loopback::unique(), Folder::new());
    let _app = App::http(host.port(APP_PORT)).await;
    let routes = json!({
        "/app-health/app/readyz": { "httpGet": { "port": APP_PORT }, "timeoutSeconds": 60 },
        "/app-health/app/livez": { "tcpSocket": { "port": APP_PORT }, "timeoutSeconds": 60 },
    });
    let mut command = Command::new(binary);
    command.args(["agent", "--sidecar", "--workload=shop/orders", "--xds-addr=localhost:15012"]);
    command.args([format!("--pod-ip={host}"), format!("--status-addr={}", host.port(15021))]);
    command.arg(format!("--probes={}", json!({ "version": 1, "key": "k", "routes": routes })));
    command.arg(format!("--scrape={}", json!({ "port": APP_PORT, "path": "/metrics" })));
    command.arg("--token-file").arg(files.write("token", token.await));
    command.arg("--root-cert").arg(files.write("roots", roots));
    command.arg("--work-dir").arg(files.path().join("work")).arg("--envoy").arg(Tool::Envoy.path());
    let agent = Process::spawn(command.args(["--", "--concurrency", "2"]).env_remove("RUST_BACKTRACE"));

    let passes = async |path: &str| {
        let request = Request::get(path).header("x-rbacd-probe-key", "k");
        Client::plaintext().send(host.port(15021), &request).await.status() == Some(200)
    };
    agent.eventually("is ready", async || passes("/ready").await).await;
    for _ in 0..SECONDS {
        for path in ["/ready", "/app-health/app/readyz", "/app-health/app/livez", "/app-metrics"] {
            ensure!(passes(path).await, "{path} failed:\n{}", agent.log());
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    report.begin("Agent");
    report.add_with_goal("resident", format!("{:.1} MiB", Usage::of(&agent)?.resident_mb), "at most 10 MiB");
    ensure!(agent.terminate().await.success(), "the agent failed:\n{}", agent.log());
    Ok(())
}
