//! One namespace goes to rbacd and back, while its neighbours and Istio's gateway call it.

use std::{cell::Cell, time::Duration};

use rbacd_testkit::{
    RunningPod,
    Verdict::{Allow, Closed, Deny},
    eventually, isolated,
};
use serde_json::json;

use super::{Beside, HTTP, ISTIO, Side, TCP, UNCAPTURED, app, await_verdict, manifest, service};

const MOST_ROUNDS: usize = 5_000;
const PACE: Duration = Duration::from_millis(250);

/// It passes `/shop/X` on as `/X`.
async fn start_gateway(beside: &Beside) -> RunningPod {
    let server = json!({ "port": { "number": HTTP, "name": "http", "protocol": "HTTP" }, "hosts": ["*"] });
    let route = json!({
        "match": [{ "uri": { "prefix": "/shop/" } }], "rewrite": { "uri": "/" },
        "route": [{ "destination": { "host": "orders.shop.svc.cluster.local", "port": { "number": HTTP } } }],
    });
    beside
        .apply(&[
            service("edge", "gateway", "gateway", &[("http", HTTP)]),
            manifest("Gateway", "edge", "gateway", json!({ "selector": { "app": "gateway" }, "servers": [server] })),
            manifest(
                "VirtualService",
                "edge",
                "shop",
                json!({ "hosts": ["*"], "gateways": ["gateway"], "http": [route] }),
            ),
        ])
        .await;
    let mut pod = app("edge", "gateway", 1);
    pod["metadata"]["annotations"] = json!({ "inject.istio.io/templates": "gateway" });
    pod["spec"]["containers"] = json!([{ "name": "istio-proxy", "image": "auto" }]);
    beside.istio.run(&beside.mesh.cluster, &pod, &[]).await
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn a_namespace_moves_and_moves_back_with_no_failed_call_and_no_wrong_verdict() {
    isolated(async |node| {
        let mut beside = Beside::new(node).await;
        beside.apply(&[service("web", "front-db", "front", &[("tcp", TCP)])]).await;
        let ((first, front), gateway) = tokio::join!(beside.open_shop(), start_gateway(&beside));
        let root = async |beside: &Beside| beside.mesh.cluster.kube.get(&["secret/istio-ca-secret", "-n", ISTIO]).await;
        let root_before = root(&beside).await;
        beside.install("move", 1).await;
        let (beside, cluster) = (&beside, &beside.mesh.cluster);
        beside.istio.announce(cluster, &first).await;
        let (to_orders, orders_ip) = (beside.url("shop", "orders").await, cluster.cluster_ip("shop", "orders").await);
        let (outsider, to_gateway) = (cluster.node.outside_host().await, gateway.url(HTTP));
        await_verdict(&front, &format!("{to_orders}/orders"), Allow).await;
        eventually("the gateway routes", async || outsider.get(&format!("{to_gateway}shop/public")).await == Allow)
            .await;

        let (rounds, is_over) = (Cell::new(0), Cell::new(false));
        let traffic = async {
            while !is_over.get() {
                for (from, url, verdict) in [
                    (&*front, format!("{to_orders}/orders"), Allow),
                    (&*front, format!("{to_orders}/orders/admin"), Deny),
                    (&*front, format!("{to_orders}/public"), Deny),
                    (&outsider, format!("{to_gateway}shop/public"), Allow),
                    (&outsider, format!("{to_gateway}shop/orders"), Deny),
                ] {
                    let (got, body) = from.send("GET", &url).await;
                    assert_eq!(got, verdict, "{url}: {body}");
                }
                assert!(front.connect(&orders_ip, TCP).echoes().await, "a TCP call failed");
                rounds.set(rounds.get() + 1);
                assert!(rounds.get() < MOST_ROUNDS, "the move takes too long");
                tokio::time::sleep(PACE).await;
            }
        };
        // The first may have begun earlier.
        let one_whole_round = async || {
            let from = rounds.get();
            eventually("a whole round of calls", async || rounds.get() >= from + 2).await;
        };
        let replace = async |old: RunningPod, side, version| {
            beside.hand_shop_to(side).await;
            let new = beside.run(app("shop", "orders", version)).await;
            beside.istio.announce(cluster, &new).await;
            one_whole_round().await;
            beside.istio.delete(cluster, old, one_whole_round()).await;
            one_whole_round().await;
            assert!(new.requests(HTTP).await > 0);
            assert_eq!(outsider.get(&format!("{}orders", new.url(HTTP))).await, Closed, "plaintext under STRICT");
            calls_istios_pods(beside, &new).await;
            new
        };
        let moves = async {
            let moved = replace(first, Side::Rbacd, 2).await;
            lives_among_istios_pods(beside, &moved, &front).await;
            let back = replace(moved, Side::Istio, 3).await;
            is_over.set(true);
            // It must outlive the last round.
            back
        };
        tokio::join!(traffic, moves);
        assert_eq!(root(beside).await, root_before);
        beside.mesh.assert_nothing_was_forbidden();
    });
}

async fn calls_istios_pods(beside: &Beside, orders: &RunningPod) {
    let to_front = beside.url("web", "front").await;
    assert_eq!(orders.get(&format!("{to_front}/callback")).await, Allow);
    assert_eq!(orders.get(&format!("{to_front}/batch")).await, Deny);
    assert!(orders.connect(&beside.mesh.cluster.cluster_ip("web", "front-db").await, TCP).echoes().await);
}

async fn lives_among_istios_pods(beside: &Beside, moved: &RunningPod, front: &RunningPod) {
    let (mesh, to_orders) = (&beside.mesh, beside.url("shop", "orders").await);
    let peer = ["--header", "x-envoy-peer-metadata: a", "--header", "x-envoy-peer-metadata-id: b"];
    let (_, seen) = front.curl(&[&peer[..], &[&format!("{to_orders}/orders")]].concat()).await;
    assert!(seen.contains("URI=spiffe://cluster.local/ns/web/sa/front") && !seen.contains("peer-metadata"), "{seen}");

    // Neither expects mTLS.
    assert_eq!(moved.get(&format!("{}/shop/public", beside.url("edge", "gateway").await)).await, Allow);
    assert_eq!(moved.get(&front.url(UNCAPTURED)).await, Allow);

    // The commands know whose sidecar it is, and Istio's proxies hold nothing up.
    let spelling = "--port=8080 --from=cluster.local/ns/web/sa/front --path=/orders//admin";
    beside.answer(&format!("explain --workload=shop/{} {spelling}", moved.name()), |it| it["decision"] == "deny").await;
    assert_eq!(front.get(&format!("{to_orders}/orders//admin")).await, Deny);
    let waited = mesh.rbacd(&["wait", "istio-system/strict", "--timeout=100s"]).await.expect_success().stdout;
    assert!(waited.contains("enforced by 1 of 1 proxy") && waited.contains("Istio"), "{waited}");
    for (namespace, name, status) in [("shop", "orders", "True"), ("web", "front", "Unknown")] {
        let condition = format!("--for=condition=Enforced={status}");
        mesh.kubectl(&["wait", "authorizationpolicy", name, "-n", namespace, &condition, "--timeout=100s"]).await;
    }
    mesh.cluster.kube.kubectl(&["get", "configmap/rbacd-root-cert", "-n=web"], "").await.expect_code(1);
}
