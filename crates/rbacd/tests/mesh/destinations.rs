//! What the addresses that a meshed Pod calls lead to, with no range stated.

use rbacd_testkit::{Host, Pod, RunningPod, Verdict, eventually, isolated, run};
use serde_json::{Value, json};

use crate::install::{Mesh, pod, policy};

const SHOP: &str = "shop";
const PORT: u16 = 8080;
const CUT_OFF: &str = "table inet cut { chain in { type filter hook input priority 0; tcp sport 15012 drop; }; }";

struct Shop {
    client: RunningPod,
    server: RunningPod,
    mesh: Mesh,
}

#[derive(Debug, PartialEq)]
enum Arrives {
    OverMtls,
    InPlaintext,
    Not,
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn meshed_pods_get_mtls_and_all_other_hosts_are_reached() {
    isolated(async |node| {
        let shop = Shop::start(Mesh::install(node, 2, &[]).await).await;
        let neighbour = shop.mesh.cluster.node.host().await;
        let _app = neighbour.app(&[PORT]).await;
        shop.a_host_among_the_pods_is_reached_until_a_meshed_pod_has_its_address().await;
        let newcomer = shop.the_first_pod_of_a_block_waits_for_its_callers().await;
        shop.a_slice_leads_to_a_strict_pod_and_to_a_plain_host(&neighbour).await;
        shop.a_service_keeps_a_caller_to_one_endpoint_or_to_its_node(&newcomer).await;
        shop.mesh.assert_nothing_was_forbidden();
        shop.other_subnets_and_known_neighbours_outlive_rbacd(&neighbour).await;
    });
}

fn web_pod(name: &str, node: &str) -> Value {
    let mut pod = pod(SHOP, name, json!({ "labels": { "app": if name == "client" { name } else { "web" } } }));
    pod["spec"]["nodeName"] = node.into();
    pod
}

impl Shop {
    async fn start(mesh: Mesh) -> Self {
        mesh.namespace(SHOP, json!({ "istio-injection": "enabled" })).await;
        let (client, server) = (web_pod("client", "node"), web_pod("server", "node"));
        let (client, server) = tokio::join!(mesh.cluster.run(&client, &[]), mesh.cluster.run(&server, &[PORT]));
        Self { client, server, mesh }
    }

    /// Only a sidecar that verified its caller adds this header.
    async fn call(&self, url: &str) -> Arrives {
        match self.client.send("GET", url).await {
            (Verdict::Allow, body) if body.contains("x-forwarded-client-cert") => Arrives::OverMtls,
            (Verdict::Allow, _) => Arrives::InPlaintext,
            _ => Arrives::Not,
        }
    }

    /// Returns its URL.
    async fn service(&self, name: &str, mut spec: Value) -> String {
        spec["ports"] = json!([{ "name": "http", "port": 80, "targetPort": PORT }]);
        let metadata = json!({ "namespace": SHOP, "name": name });
        self.mesh.apply(&json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec })).await;
        format!("http://{}/", self.mesh.cluster.cluster_ip(SHOP, name).await)
    }

    async fn a_host_among_the_pods_is_reached_until_a_meshed_pod_has_its_address(&self) {
        let host = self.mesh.cluster.node.host().await;
        let _app = host.app(&[PORT]).await;
        assert_eq!(self.call(&host.url(PORT)).await, Arrives::InPlaintext);
        assert_eq!(self.call(&self.server.url(PORT)).await, Arrives::OverMtls);

        self.mesh.cluster.kube.create_pod(&Pod::new(SHOP, "heir").ip(host.ip.into())).await;
        // The host has no proxy, so only plaintext can arrive.
        eventually("the address gets mTLS", async || self.call(&host.url(PORT)).await == Arrives::Not).await;
        self.mesh.kubectl(&["delete", "-n", SHOP, "pod/heir"]).await;
    }

    async fn the_first_pod_of_a_block_waits_for_its_callers(&self) -> RunningPod {
        let nft = async |rules: &str| {
            let mut command = self.client.command("nft");
            command.args(["-f", "-"]);
            run(command, rules).await.expect_success();
        };
        nft(CUT_OFF).await;
        self.mesh.cluster.node.give_pods([100, 64, 7]);
        let call_from_the_start = async {
            eventually("the new sidecar is held", async || {
                self.mesh.rbacd(&["status", "-o=json"]).await.stdout.contains("until other sidecars know")
            })
            .await;
            let stored = self.mesh.cluster.kube.get(&["pod", "newcomer", "-n", SHOP]).await;
            let url = format!("http://{}:{PORT}/", stored["status"]["podIP"].as_str().unwrap());
            assert_eq!(self.call(&url).await, Arrives::Not);
            nft("delete table inet cut").await;
            let first = async || Some(self.call(&url).await).filter(|it| *it != Arrives::Not);
            assert_eq!(eventually("a call arrives", first).await, Arrives::OverMtls);
        };
        let newcomer = web_pod("newcomer", "far");
        let (newcomer, ()) = tokio::join!(self.mesh.cluster.run(&newcomer, &[PORT]), call_from_the_start);
        newcomer
    }

    async fn a_slice_leads_to_a_strict_pod_and_to_a_plain_host(&self, neighbour: &Host) {
        let mut strict = policy(SHOP, "strict", json!({ "mtls": { "mode": "STRICT" } }));
        strict["kind"] = "PeerAuthentication".into();
        self.mesh.apply(&strict).await;
        let url = self.service("primary", json!({})).await;
        let list = async |hosts: &[&Host]| {
            let labels = json!({ "kubernetes.io/service-name": "primary" });
            let slice = json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
                "metadata": { "namespace": SHOP, "name": "primary-1", "labels": labels },
                "ports": [{ "name": "http", "port": PORT }],
                "endpoints": Vec::from_iter(hosts.iter().map(|host| json!({ "addresses": [host.ip] }))),
            });
            self.mesh.apply(&slice).await;
            self.mesh.wait().await;
        };
        list(&[&self.server]).await;
        assert_eq!(self.call(&url).await, Arrives::OverMtls);
        list(&[&self.server, neighbour]).await;
        for expected in [Arrives::InPlaintext, Arrives::OverMtls] {
            eventually(&format!("a call arrives {expected:?}"), async || self.call(&url).await == expected).await;
        }
    }

    async fn a_service_keeps_a_caller_to_one_endpoint_or_to_its_node(&self, newcomer: &RunningPod) {
        let spread = async |url: &str| {
            let count = async || [self.server.requests(PORT).await, newcomer.requests(PORT).await];
            let before = count().await;
            for _ in 0..10 {
                assert_eq!(self.call(url).await, Arrives::OverMtls);
            }
            let after = count().await;
            [after[0] - before[0], after[1] - before[1]]
        };
        let selector = json!({ "app": "web" });
        // Called at once, so that a replica may not have seen it yet.
        let sticky = self.service("sticky", json!({ "selector": selector, "sessionAffinity": "ClientIP" })).await;
        assert!(spread(&sticky).await.contains(&10));
        let local = self.service("local", json!({ "selector": selector, "internalTrafficPolicy": "Local" })).await;
        assert_eq!(spread(&local).await, [10, 0]);

        // No kubelet ends it, so it goes on terminating.
        self.mesh.kubectl(&["delete", "-n", SHOP, "pod/server", "--wait=false"]).await;
        self.mesh.wait().await;
        assert_eq!(spread(&sticky).await, [0, 10]);
        assert_eq!(spread(&local).await, [10, 0]);
    }

    async fn other_subnets_and_known_neighbours_outlive_rbacd(&self, neighbour: &Host) {
        assert_eq!(self.call(&neighbour.url(PORT)).await, Arrives::InPlaintext);
        for replica in &self.mesh.replicas {
            replica.process("rbacd").kill().await;
        }
        self.mesh.cluster.node.give_pods([100, 64, 8]);
        let database = self.mesh.cluster.node.host().await;
        let _app = database.app(&[PORT]).await;
        for host in [&database, neighbour] {
            assert_eq!(self.call(&host.url(PORT)).await, Arrives::InPlaintext);
        }
    }
}
