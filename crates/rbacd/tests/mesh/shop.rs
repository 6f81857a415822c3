//! A meshed client and server, a Pod without a sidecar, and a host outside the cluster.

use rbacd_testkit::{
    Host, RunningPod,
    Verdict::{self, Allow},
    isolated,
};
use serde_json::{Value, json};

use crate::install::{Mesh, pod};

pub const SHOP: &str = "shop";
pub const DECLARED: u16 = 8080;
pub const UNDECLARED: u16 = 8081;
pub const EXCLUDED: u16 = 9090;
pub const RAW: u16 = 5432;

pub struct Shop {
    pub client: RunningPod,
    pub server: RunningPod,
    /// Backs a Service together with `server`, and has no sidecar.
    pub legacy: RunningPod,
    pub outside: Host,
    pub mesh: Mesh,
}

#[derive(Debug, PartialEq)]
pub enum Arrives {
    OverMtls,
    InPlaintext,
    Not(Verdict),
}

/// Only a sidecar that verified its caller adds this header.
pub async fn arrives(from: &Host, url: &str) -> Arrives {
    match from.send("GET", url).await {
        (Allow, body) if body.contains("x-forwarded-client-cert") => Arrives::OverMtls,
        (Allow, _) => Arrives::InPlaintext,
        (verdict, _) => Arrives::Not(verdict),
    }
}

pub fn service(name: &str, selector: Value, address: &str) -> Value {
    let ports = json!([
        { "name": "http", "port": 80, "targetPort": DECLARED },
        { "name": "http-metrics", "port": EXCLUDED },
        { "name": "tcp", "port": RAW },
    ]);
    let spec = json!({ "selector": selector, "clusterIP": address, "ports": ports });
    json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "namespace": SHOP, "name": name }, "spec": spec })
}

pub fn in_shop(test: impl AsyncFnOnce(&mut Shop)) {
    isolated(async |node| {
        let mut shop = Shop::start(Mesh::install(node, 1, &[]).await).await;
        let _outside_app = shop.outside.app(&[80, 81]).await;
        test(&mut shop).await;
        shop.mesh.assert_nothing_was_forbidden();
    });
}

impl Shop {
    async fn start(mesh: Mesh) -> Self {
        let cluster = &mesh.cluster;
        cluster.kube.create_service_account(SHOP, "client").await;
        mesh.namespace(SHOP, json!({ "istio-injection": "enabled" })).await;
        for (name, selector, address) in [
            ("server", json!({ "app": "server" }), ""),
            ("headless", json!({ "tier": "back" }), "None"),
            ("mixed", json!({ "tier": "back" }), ""),
        ] {
            mesh.apply(&service(name, selector, address)).await;
        }

        let mut client = pod(SHOP, "client", json!({}));
        client["spec"]["serviceAccountName"] = "client".into();
        let annotations = json!({
            "traffic.sidecar.istio.io/excludeInboundPorts": EXCLUDED.to_string(),
            "rbacd.io/ignore": "unprotected"
        });
        let metadata = json!({ "labels": { "app": "server", "tier": "back" }, "annotations": annotations });
        let mut server = pod(SHOP, "server", metadata);
        let app = &mut server["spec"]["containers"][0];
        app["readinessProbe"] = json!({ "httpGet": { "path": "/health", "port": DECLARED }, "timeoutSeconds": 30 });
        app["livenessProbe"] = json!({ "tcpSocket": { "port": RAW }, "timeoutSeconds": 30 });
        app["startupProbe"] = json!({ "tcpSocket": { "port": 1 }, "timeoutSeconds": 30 });
        app["lifecycle"] = json!({ "preStop": { "httpGet": { "path": "/quit", "port": UNDECLARED } } });
        let mut legacy =
            pod(SHOP, "legacy", json!({ "labels": { "tier": "back", "sidecar.istio.io/inject": "false" } }));
        legacy["metadata"]["annotations"] = json!({ "rbacd.io/ignore": "unprotected" });
        let ports = [DECLARED, UNDECLARED, EXCLUDED, RAW];
        let (client, server, legacy) =
            tokio::join!(cluster.run(&client, &[]), cluster.run(&server, &ports), cluster.run(&legacy, &ports));
        cluster.route_services().await;
        mesh.wait().await;
        Self { client, server, legacy, outside: cluster.node.outside_host().await, mesh }
    }

    pub async fn service(&self, name: &str, port: u16) -> String {
        format!("http://{}:{port}/", self.mesh.cluster.cluster_ip(SHOP, name).await)
    }

    pub async fn enforce(&self, object: Value) {
        self.mesh.apply(&object).await;
        self.mesh.wait().await;
    }
}
