//! rbacd beside Istio: a stand-in, or under `make test-istio` a real istiod.

mod guards;
mod moving;
mod watching;

use futures::future::join_all;
use rbacd_testkit::{Cluster, Families, Istio, Node, RunningPod, Verdict, eventually};
use serde_json::{Value, json};

use crate::{
    RBACD,
    install::{Mesh, SYSTEM, pod, policy},
};

const HTTP: u16 = 8080;
const TCP: u16 = 5432;
/// Of the metrics of Istio's sidecar.
const UNCAPTURED: u16 = 15020;
const ISTIO: &str = "istio-system";

/// A cluster that runs Istio, with the namespaces `shop`, `web` and `edge` in its mesh.
struct Beside {
    istio: Istio,
    mesh: Mesh,
}

fn manifest(kind: &str, namespace: &str, name: &str, spec: Value) -> Value {
    let version = match kind {
        "Service" => "v1",
        "PeerAuthentication" => "security.istio.io/v1",
        "Telemetry" => "telemetry.istio.io/v1",
        _ => "networking.istio.io/v1",
    };
    json!({ "apiVersion": version, "kind": kind, "metadata": { "namespace": namespace, "name": name }, "spec": spec })
}

fn service(namespace: &str, name: &str, app: &str, ports: &[(&str, u16)]) -> Value {
    let ports = Value::from_iter(ports.iter().map(|(name, port)| json!({ "name": name, "port": port })));
    manifest("Service", namespace, name, json!({ "selector": { "app": app }, "ports": ports }))
}

/// `caller` is `NAMESPACE/ACCOUNT`.
fn rule(caller: &str, operation: Value) -> Value {
    let principal = format!("cluster.local/ns/{}", caller.replace('/', "/sa/"));
    json!({ "from": [{ "source": { "principals": [principal] } }], "to": [{ "operation": operation }] })
}

fn deny(name: &str, path: &str) -> Value {
    let operation = json!({ "ports": [HTTP.to_string()], "paths": [path] });
    policy("shop", name, json!({ "action": "DENY", "rules": [{ "to": [{ "operation": operation }] }] }))
}

fn app(namespace: &str, app: &str, version: u8) -> Value {
    let mut pod = pod(namespace, &format!("{app}-{version}"), json!({ "labels": { "app": app } }));
    pod["spec"]["serviceAccountName"] = app.into();
    pod
}

impl Beside {
    async fn new(node: Node) -> Self {
        let mesh = Mesh { replicas: Vec::new(), cluster: Cluster::start(node.with(Families::Ipv4), RBACD).await };
        let istio = Istio::install(&mesh.cluster).await;
        for (namespace, account) in [("shop", "orders"), ("web", "front"), ("edge", "gateway")] {
            mesh.namespace(namespace, json!({ "istio-injection": "enabled" })).await;
            mesh.cluster.kube.create_service_account(namespace, account).await;
        }
        mesh.namespace(SYSTEM, json!({ "pod-security.kubernetes.io/enforce": "restricted" })).await;
        Self { istio, mesh }
    }

    async fn apply(&self, objects: &[Value]) {
        self.mesh.apply(&json!({ "apiVersion": "v1", "kind": "List", "items": objects })).await;
    }

    /// `shop/orders` and `web/front` call each other, under STRICT and rules that name their identities.
    async fn open_shop(&self) -> (RunningPod, RunningPod) {
        let (path, tcp) = (|path: &str| json!({ "paths": [path] }), json!({ "ports": [TCP.to_string()] }));
        let to_orders = [
            rule("web/front", path("/orders*")),
            rule("edge/gateway", path("/public")),
            rule("web/front", tcp.clone()),
            rule("shop/batch", tcp.clone()),
        ];
        let to_front =
            [rule("shop/orders", path("/callback")), rule("shop/batch", path("/batch")), rule("shop/orders", tcp)];
        self.apply(&[
            manifest("PeerAuthentication", ISTIO, "strict", json!({ "mtls": { "mode": "STRICT" } })),
            service("shop", "orders", "orders", &[("http", HTTP), ("tcp", TCP)]),
            service("web", "front", "front", &[("http", HTTP)]),
            policy("shop", "orders", json!({ "rules": to_orders })),
            policy("web", "front", json!({ "rules": to_front })),
            deny("no-admin", "/orders/admin"),
        ])
        .await;
        let (orders, front) = tokio::join!(self.run(app("shop", "orders", 1)), self.run(app("web", "front", 1)));
        for pod in [&orders, &front] {
            self.istio.announce(&self.mesh.cluster, pod).await;
        }
        (orders, front)
    }

    async fn run(&self, pod: Value) -> RunningPod {
        self.istio.run(&self.mesh.cluster, &pod, &[HTTP, TCP, UNCAPTURED]).await
    }

    async fn url(&self, namespace: &str, service: &str) -> String {
        format!("http://{}:{HTTP}", self.mesh.cluster.cluster_ip(namespace, service).await)
    }

    /// Installs or upgrades the chart, and replaces its replicas with this many new ones.
    async fn roll_out(&mut self, values: &str, replicas: usize) {
        self.mesh.assert_nothing_was_forbidden();
        for old in std::mem::take(&mut self.mesh.replicas) {
            old.process("rbacd").terminate().await;
            self.mesh.kubectl(&["delete", "pod", old.name(), "-n", SYSTEM]).await;
        }
        self.mesh.helm("upgrade", &["--install", "--set", values]).await.expect_success();
        let cluster = &self.mesh.cluster;
        let template = cluster.pod_of(SYSTEM, "rbacd").await;
        self.mesh.replicas = join_all((0..replicas).map(|_| cluster.run(&template, &[]))).await;
        cluster.route_services().await;
    }

    /// Returns once istiod has signed for each replica.
    async fn install(&mut self, mode: &str, replicas: usize) {
        self.roll_out(&format!("istio.mode={mode}"), replicas).await;
        for replica in &self.mesh.replicas {
            replica.process("rbacd").wait_for_log("taking the reports of Istio's sidecars").await;
        }
    }

    /// Returns once new Pods of `shop` get the sidecar of that side.
    async fn hand_shop_to(&self, side: Side) {
        let (labels, volume) = match side {
            Side::Rbacd => (["istio-injection-", "istio.io/rev=rbacd"], "rbacd-work"),
            Side::Istio => (["istio-injection=enabled", "istio.io/rev-"], "istio-envoy"),
        };
        self.mesh.kubectl(&["label", "namespace/shop", "--overwrite", labels[0], labels[1]]).await;
        eventually("the webhooks follow the labels", async || {
            let admitted = self.istio.admit(&self.mesh.cluster, &app("shop", "orders", 0)).await;
            if admitted.stdout.contains(volume) { Ok(()) } else { Err(admitted) }
        })
        .await;
    }

    /// The JSON of a command, once `is_right` holds of it.
    async fn answer(&self, command: &str, is_right: impl Fn(&Value) -> bool) -> Value {
        let args = Vec::from_iter(command.split(' ').chain(["-o=json"]));
        eventually(command, async || {
            let output = self.mesh.rbacd(&args).await;
            serde_json::from_str(&output.stdout).ok().filter(&is_right).ok_or(output)
        })
        .await
    }
}

#[derive(Clone, Copy)]
enum Side {
    Rbacd,
    Istio,
}

async fn await_verdict(from: &RunningPod, url: &str, verdict: Verdict) {
    let call = async || Some(from.send("GET", url).await).filter(|answer| answer.0 != verdict).map_or(Ok(()), Err);
    eventually(&format!("{url} gives {verdict:?}"), call).await;
}
