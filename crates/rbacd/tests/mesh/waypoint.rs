//! Sidecars on both sides of a waypoint that the chart's rbacd has deployed.

use rbacd_testkit::{
    Verdict::{Allow, Closed, Deny, Status},
    eventually, isolated,
};
use serde_json::json;

use crate::{
    install::{Mesh, pod, policy},
    shop::{DECLARED, RAW, SHOP, UNDECLARED, service},
};

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn sidecars_call_through_the_waypoint_and_refuse_what_goes_round_it() {
    isolated(async |node| {
        let mesh = Mesh::install(node, 1, &["--set=ambient.enabled=true"]).await;
        mesh.cluster.kube.install_gateway_crd().await;
        let cluster = &mesh.cluster;
        mesh.namespace(SHOP, json!({"istio-injection": "enabled"})).await;
        let using = json!({"app": "server", "istio.io/use-waypoint": "waypoint"});
        let mut fronted = service("server", json!({"app": "server"}), "");
        fronted["metadata"]["labels"] = using.clone();
        mesh.apply(&fronted).await;
        let (client, server) = (pod(SHOP, "client", json!({})), pod(SHOP, "server", json!({"labels": using})));
        let ports = [DECLARED, UNDECLARED, RAW];
        let (client, server) = tokio::join!(cluster.run(&client, &[]), cluster.run(&server, &ports));
        let address = cluster.cluster_ip(SHOP, "server").await;
        let url = format!("http://{address}/");
        assert!(matches!(client.get(&url).await, Status(503) | Closed), "there is no waypoint");
        assert_eq!(server.requests(DECLARED).await, 0);

        let _waypoint = mesh.waypoint(SHOP, "all").await;
        let target = json!([{"group": "gateway.networking.k8s.io", "kind": "Gateway", "name": "waypoint"}]);
        let rule = json!({"from": [{"source": {"namespaces": [SHOP]}}], "to": [{"operation": {"methods": ["POST"], "ports": ["80", UNDECLARED.to_string()]}}]});
        mesh.apply(&policy(SHOP, "no-posts", json!({"targetRefs": target, "action": "DENY", "rules": [rule]}))).await;
        mesh.wait().await;
        // The waypoint reaches the first by mTLS, and the second, which no Service declares, by a tunnel.
        for url in [url, server.url(UNDECLARED)] {
            eventually("the caller has heard of the waypoint", async || client.get(&url).await == Allow).await;
            let (_, seen) = client.send("GET", &url).await;
            assert!(seen.contains("URI=spiffe://cluster.local/ns/shop/sa/waypoint"), "{url}: {seen}");
            assert_eq!(client.send("POST", &url).await.0, Deny, "{url}");
        }
        assert!(client.connect(&address, RAW).echoes().await);
        assert_eq!(cluster.node.outside_host().await.get(&server.url(DECLARED)).await, Deny);
        mesh.assert_nothing_was_forbidden();
    });
}
