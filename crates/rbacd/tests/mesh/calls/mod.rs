//! What a caller's sidecar does with its application's calls.

mod destinations;
mod http;
mod sniffing;

use std::{net::SocketAddr, process::Command};

use rbacd_envoy::{Bootstrap, NodeDescription, Role};
use rbacd_testkit::{Ca, Client, Envoy, Folder, Rbacd, eventually, run};
use serde_json::{Value, json};
use tokio::net::{TcpSocket, TcpStream};

use crate::{RBACD, install::policy};

/// Only what comes from this address is captured.
const APPLICATION: [u8; 4] = [127, 6, 0, 1];
const CAPTURE: &str = "table ip capture { chain output { type nat hook output priority -100; \
    ip saddr 127.6.0.1 meta l4proto tcp redirect to :15001; }; }";
/// Declared HTTP, and without mTLS, so that an application gets just what the caller's sidecar sent.
const HTTP: u16 = 8080;
/// Declared TCP, and without mTLS.
const TCP: u16 = 5432;

fn service(port: u16) -> SocketAddr {
    ([127, 7, 1, 1], port).into()
}

fn pod_port(pod: u8, port: u16) -> SocketAddr {
    ([127, 7, 0, pod], port).into()
}

fn application() -> Client {
    Client::plaintext().source_ip(APPLICATION.into())
}

async fn dial(address: SocketAddr) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind((APPLICATION, 0).into()).unwrap();
    socket.connect(address).await.unwrap()
}

/// One sidecar, and a Service of meshed Pods that it can call.
struct Caller {
    envoy: Envoy,
    rbacd: Rbacd,
    ca: Ca,
    files: Folder,
    _others: [Folder; 2],
}

impl Caller {
    async fn start(pods: &[u8], mesh: Value) -> Self {
        let mut nft = Command::new("nft");
        nft.args(["-f", "-"]);
        run(nft, CAPTURE).await.expect_success();
        let (files, settings, certs, ca) = (Folder::new(), Folder::new(), Folder::new(), Ca::new());
        files.write("all.json", manifests(pods));
        ca.issue("cluster.local/ns/shop/sa/default").write_to(&certs);
        let rbacd = Rbacd::new(RBACD).files(files.path()).args(["--cluster-range=127.7.0.0/16", "--mesh-config"]);
        let rbacd = rbacd.args([settings.write("mesh.yaml", mesh.to_string())]).start().await;
        let mut node = NodeDescription::new("shop/caller".parse().unwrap(), Role::Sidecar);
        node.cert_dir = Some(certs.as_str().to_owned());
        let xds = rbacd.xds_addr().to_string().parse().unwrap();
        let envoy = Envoy::start(&Bootstrap::new(node, xds, ([127, 0, 0, 1], 15000).into()).to_json()).await;
        Self { envoy, rbacd, ca, files, _others: [settings, certs] }
    }

    async fn set_pods(&self, pods: &[u8]) {
        self.files.write("all.json", manifests(pods));
        self.wait().await;
    }

    async fn wait(&self) {
        // The other Pods have no proxy to wait for.
        self.rbacd.run(&["wait", "shop/caller", "--timeout=100s"]).await.expect_success();
        let is_synced = async || self.rbacd.get_json("/v1/proxies").await["proxies"][0]["state"] == "SYNCED";
        eventually("the sidecar holds all that it is sent", is_synced).await;
    }

    /// Waits until the sidecar has a cluster for `address`, or has none.
    async fn wait_holding(&self, address: SocketAddr, holds: bool) {
        let name = format!("outbound|{address}");
        let check = async || self.envoy.admin_get("/clusters").await.contains(&name) == holds;
        eventually(&format!("holding {name} is {holds}"), check).await;
    }
}

fn manifests(pods: &[u8]) -> String {
    let (labels, own) = (json!({"app": "web"}), json!({"app": "caller"}));
    let pod = |number: &u8| {
        let annotations = json!({"sidecar.istio.io/status": "{}"});
        let ready = json!([{"type": "Ready", "status": "True"}]);
        json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"namespace": "shop", "name": format!("web-{number}"), "labels": labels, "annotations": annotations},
            "status": {"phase": "Running", "podIP": pod_port(*number, 0).ip(), "conditions": ready},
        })
    };
    let off = json!({HTTP.to_string(): {"mode": "DISABLE"}, TCP.to_string(): {"mode": "DISABLE"}});
    let mut modes = policy("shop", "modes", json!({"selector": {"matchLabels": labels}, "portLevelMtls": off}));
    modes["kind"] = "PeerAuthentication".into();
    let ports = json!([{"name": "http", "port": HTTP}, {"name": "tcp", "port": TCP}]);
    let spec = json!({"selector": labels, "clusterIP": service(0).ip(), "ports": ports});
    let mut items = vec![
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "shop", "name": "caller", "labels": own}}),
        policy("shop", "caller", json!({"selector": {"matchLabels": own}})),
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "shop", "name": "web"}, "spec": spec}),
        modes,
    ];
    items.extend(pods.iter().map(pod));
    json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string()
}
