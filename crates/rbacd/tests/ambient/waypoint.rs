//! Waypoints and sidecars between real ztunnels.

use std::fs;

use rbacd_testkit::{
    RunningPod,
    Verdict::{self, Allow, Closed, Deny},
    eventually, isolated,
};
use serde_json::{Value, json};

use crate::{
    install::{pod, policy},
    path,
    site::Site,
};

const LAB: &str = "mesh-lab";
const CLIENT: &str = "cluster.local/ns/mesh-lab/sa/client";
const SELECTOR: &str = "  selector:\n    matchLabels:\n      app: orders-v1\n";
const TARGET: &str = "  targetRefs: [{ group: \"\", kind: Service, name: orders-v1 }]\n";

/// A policy of the lab, for the Service and its port in place of the Pods and theirs.
fn retargeted(file: &str) -> String {
    let text = fs::read_to_string(path(&format!("examples/lab-2/{file}"))).unwrap();
    assert!(text.contains(SELECTOR), "{text}");
    text.replace(SELECTOR, TARGET).replace("\"8080\"", "\"80\"")
}

#[test]
#[ignore = "needs root and ztunnel: run `make test-ambient`"]
fn lab_2_holds_at_a_waypoint_and_nobody_gets_round_it() {
    isolated(async |node| {
        let site = Site::start(node, 2).await;
        let (mesh, cluster) = (&site.mesh, &site.mesh.cluster);
        cluster.kube.install_gateway_crd().await;
        let workloads = fs::read_to_string(path("examples/lab-2/workloads.yaml")).unwrap();
        cluster.kube.apply(&workloads.replace("istio-injection: enabled", "istio.io/dataplane-mode: ambient")).await;
        let client = site.north.run(cluster, &cluster.pod_of(LAB, "client").await, &[]).await;
        let wrong_client = site.south.run(cluster, &cluster.pod_of(LAB, "wrong-client").await, &[]).await;
        let orders = [
            site.north.run(cluster, &cluster.pod_of(LAB, "orders-v1").await, &[8080]).await,
            site.south.run(cluster, &cluster.pod_of(LAB, "orders-v2").await, &[8080]).await,
        ];
        let (service, outside) = (cluster.cluster_ip(LAB, "orders-v1").await, cluster.node.outside_host().await);
        let url = format!("http://{service}/");
        let count = async || orders[0].requests(8080).await + orders[1].requests(8080).await;
        let handled = async |times, from: &RunningPod, method: &str, path: &str, expected: Verdict| {
            let before = count().await;
            for _ in 0..times {
                let (verdict, body) = from.send(method, &format!("http://{service}{path}")).await;
                assert_eq!(verdict, expected, "{method} {path} from {}: {body}", from.name());
            }
            count().await - before
        };
        let apply = async |file: &str| {
            cluster.kube.apply(&retargeted(file)).await;
            mesh.wait().await;
        };
        let nobody_gets_round = async || {
            let before = count().await;
            for pod in &orders {
                assert_eq!([client.get(&pod.url(8080)).await, outside.get(&pod.url(8080)).await], [Closed; 2]);
            }
            assert_eq!(count().await, before);
        };

        // 0. The waypoint is missing.
        mesh.wait().await;
        assert_eq!(handled(2, &client, "GET", "/", Allow).await, 2);
        mesh.kubectl(&["label", "-n", LAB, "service/orders-v1", "istio.io/use-waypoint=waypoint"]).await;
        mesh.wait().await;
        eventually("calls fail", async || client.get(&url).await == Closed).await;
        assert_eq!(handled(4, &wrong_client, "GET", "/", Closed).await, 0);
        nobody_gets_round().await;

        // 1. No policy.
        let waypoint = mesh.waypoint(LAB, "service").await;
        mesh.wait().await;
        for caller in [&client, &wrong_client] {
            eventually("calls pass", async || caller.get(&url).await == Allow).await;
        }
        assert_eq!(handled(40, &client, "GET", "/", Allow).await, 40);
        assert!(client.send("GET", &url).await.1.contains(&format!("URI=spiffe://{CLIENT}")));
        nobody_gets_round().await;

        // 2. Dry run.
        apply("deny-post-orders.yaml").await;
        assert_eq!(handled(4, &client, "POST", "/orders", Allow).await, 4);
        let total = |rows: &Value| -> u64 {
            let is_the_call = |row: &&Value| [&row["caller"], &row["method"]] == [CLIENT, "POST"];
            rows.as_array().unwrap().iter().filter(is_the_call).filter_map(|row| row["count"].as_u64()).sum()
        };
        eventually("each request left evidence", async || {
            let found = mesh.rbacd(&["decisions", "--outcome=would-deny", "-o=json"]).await.expect_success().json();
            if total(&found["decisions"]) == 4 { Ok(()) } else { Err(found) }
        })
        .await;
        let impact = mesh.rbacd(&["dry-run", "mesh-lab/deny-post-orders", "-o=json"]).await.expect_code(1).json();
        assert_eq!(total(&impact["changes"]), 4, "{impact:#}");

        // 3. Enforcement.
        mesh.kubectl(&["annotate", "-n", LAB, "ap/deny-post-orders", "istio.io/dry-run-"]).await;
        mesh.wait().await;
        let answers_of_step_3 = async || {
            assert_eq!(handled(4, &client, "POST", "/orders", Deny).await, 0);
            assert_eq!(handled(4, &wrong_client, "GET", "/", Allow).await, 4);
        };
        answers_of_step_3().await;
        let revision = mesh.rbacd(&["history", "-n", LAB, "-o=json"]).await.expect_success().json()["current"].take();

        // 4. Default deny.
        apply("allow-nothing.yaml").await;
        for caller in [&client, &wrong_client] {
            assert_eq!(handled(4, caller, "GET", "/", Deny).await, 0);
        }

        // 5. One caller, one operation.
        cluster.kube.apply(&retargeted("allow-client.yaml")).await;
        site.condition(LAB, "allow-client", "Enforced").await;
        assert_eq!(handled(100, &client, "GET", "/", Allow).await, 100);
        assert_eq!(handled(20, &wrong_client, "GET", "/", Deny).await, 0);
        assert_eq!(handled(20, &client, "POST", "/", Deny).await, 0);

        // 6. Rollback.
        let to = format!("--to={revision}");
        let rollback =
            mesh.rbacd(&["rollback", "-n", LAB, &to, "--timeout=100s", "-o=json"]).await.expect_success().json();
        assert_eq!(rollback["outcome"], "restored", "{rollback:#}");
        answers_of_step_3().await;

        // 7. The waypoint goes.
        waypoint.delete(cluster, async {}).await;
        mesh.kubectl(&["delete", "-n", LAB, "gateway/waypoint"]).await;
        assert_eq!(handled(4, &client, "POST", "/orders", Closed).await, 0);
        nobody_gets_round().await;
        mesh.assert_nothing_was_forbidden();
    });
}

#[test]
#[ignore = "needs root and ztunnel: run `make test-ambient`"]
fn sidecars_and_ambient_pods_call_each_other_by_name() {
    isolated(async |node| {
        let site = Site::start(node, 1).await;
        let (mesh, cluster) = (&site.mesh, &site.mesh.cluster);
        cluster.kube.install_gateway_crd().await;
        site.ambient_namespace("new").await;
        mesh.namespace("old", json!({"istio-injection": "enabled"})).await;
        let with_sidecar = async |name: &str| {
            cluster.kube.create_service_account("old", name).await;
            let mut manifest = pod("old", name, json!({"labels": {"app": name}}));
            manifest["spec"]["serviceAccountName"] = name.into();
            cluster.run(&manifest, &[8080, 8081, 9000]).await
        };
        let ambient =
            async |name: &str| site.pod(&site.north, "new", name, json!({"app": name}), &[8080, 8081, 9000]).await;
        let old = [with_sidecar("good").await, with_sidecar("bad").await];
        let new = [ambient("good").await, ambient("bad").await];
        for (namespace, other) in [("old", "new"), ("new", "old")] {
            let ports = json!([{"name": "http", "port": 80, "targetPort": 8080}, {"name": "tcp", "port": 9000}]);
            let (metadata, spec) =
                (json!({"namespace": namespace, "name": "good"}), json!({"selector": {"app": "good"}, "ports": ports}));
            mesh.apply(&json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})).await;
            let mut strict = policy(namespace, "strict", json!({"mtls": {"mode": "STRICT"}}));
            strict["kind"] = "PeerAuthentication".into();
            mesh.apply(&strict).await;
            let rule = json!({"from": [{"source": {"serviceAccounts": [format!("{other}/bad")]}}]});
            site.enforce(&policy(namespace, "not-bad", json!({"action": "DENY", "rules": [rule]}))).await;
        }

        for (callers, namespace, server) in [(&old, "new", &new[0]), (&new, "old", &old[0])] {
            let ([good, bad], service) = (callers, cluster.cluster_ip(namespace, "good").await);
            for url in [format!("http://{service}/"), server.url(8080), server.url(8081)] {
                eventually(&format!("{url} answers"), async || good.get(&url).await == Allow).await;
                let before = server.requests(8080).await + server.requests(8081).await;
                assert_ne!(bad.get(&url).await, Allow, "{url}");
                assert_eq!(server.requests(8080).await + server.requests(8081).await, before);
            }
            assert!(good.connect(&service, 9000).echoes().await && !bad.connect(&service, 9000).echoes().await);
        }
        let (_, seen) = new[0].send("GET", &old[0].url(8080)).await;
        assert!(seen.contains("URI=spiffe://cluster.local/ns/new/sa/good"), "{seen}");
        assert_eq!(new[1].get(&old[0].url(8080)).await, Deny);
        let modes =
            json!({"selector": {"matchLabels": {"app": "good"}}, "portLevelMtls": {"8081": {"mode": "DISABLE"}}});
        let mut without_mtls = policy("old", "plain-port", modes);
        without_mtls["kind"] = "PeerAuthentication".into();
        site.enforce(&without_mtls).await;
        assert_eq!([new[0].get(&old[0].url(8081)).await, new[1].get(&old[0].url(8081)).await], [Allow, Deny]);

        // A sidecar honours the waypoint of an ambient Service, and ztunnel that of a Service of sidecars.
        for (caller, namespace, server) in [(&old[0], "new", &new[0]), (&new[0], "old", &old[0])] {
            let _waypoint = mesh.waypoint(namespace, "service").await;
            mesh.kubectl(&["label", "-n", namespace, "service/good", "istio.io/use-waypoint=waypoint"]).await;
            let rule = json!({"from": [{"source": {"principals": ["*/sa/good"]}}], "to": [{"operation": {"methods": ["GET"]}}]});
            let target = json!([{"group": "", "kind": "Service", "name": "good"}]);
            mesh.apply(&policy(namespace, "gets", json!({"targetRefs": target, "rules": [rule]}))).await;
            site.condition(namespace, "gets", "Enforced").await;
            let url = format!("http://{}/", cluster.cluster_ip(namespace, "good").await);
            eventually("a POST is refused", async || caller.send("POST", &url).await.0 == Deny).await;
            eventually("a GET passes", async || caller.get(&url).await == Allow).await;
            eventually("the Pod refuses to be called straight", async || caller.get(&server.url(8080)).await != Allow)
                .await;
        }
        mesh.assert_nothing_was_forbidden();
    });
}
