//! The steps of docs/lab-2.md in ambient mode, without a waypoint.

use std::fs;

use rbacd_testkit::{
    RunningPod,
    Verdict::{self, Allow, Closed},
    isolated,
};
use serde_json::{Value, json};

use crate::{install::policy, path, site::Site};

const LAB: &str = "mesh-lab";

#[test]
#[ignore = "needs root and ztunnel: run `make test-ambient`"]
fn without_a_waypoint_http_rules_fail_closed_and_connection_rules_hold() {
    isolated(async |node| {
        let site = Site::start(node, 2).await;
        let (mesh, cluster) = (&site.mesh, &site.mesh.cluster);
        let workloads = fs::read_to_string(path("examples/lab-2/workloads.yaml")).unwrap();
        cluster.kube.apply(&workloads.replace("istio-injection: enabled", "istio.io/dataplane-mode: ambient")).await;
        let client = site.north.run(cluster, &cluster.pod_of(LAB, "client").await, &[]).await;
        let wrong_client = site.south.run(cluster, &cluster.pod_of(LAB, "wrong-client").await, &[]).await;
        let orders = [
            site.north.run(cluster, &cluster.pod_of(LAB, "orders-v1").await, &[8080]).await,
            site.south.run(cluster, &cluster.pod_of(LAB, "orders-v2").await, &[8080]).await,
        ];
        let service = cluster.cluster_ip(LAB, "orders-v1").await;
        let handled = async |times, from: &RunningPod, method: &str, path: &str, expected: Verdict| {
            let count = async || orders[0].requests(8080).await + orders[1].requests(8080).await;
            let before = count().await;
            for _ in 0..times {
                let (verdict, body) = from.send(method, &format!("http://{service}{path}")).await;
                assert_eq!(verdict, expected, "{method} {path} from {}: {body}", from.name());
            }
            count().await - before
        };
        let apply = async |file: &str| {
            mesh.kubectl(&["apply", "-f", &path(&format!("examples/lab-2/{file}"))]).await;
            mesh.wait().await;
        };

        // 1. No policy. Nothing but ztunnel knows where the Service leads.
        mesh.wait().await;
        let status = mesh.rbacd(&["status", "-o", "json"]).await.expect_success().json();
        let row = |it: &Value| format!("{} {}", it["kind"].as_str().unwrap(), it["state"].as_str().unwrap());
        let rows = Vec::from_iter(status["proxies"].as_array().unwrap().iter().map(row));
        assert_eq!(rows, [&["ztunnel SYNCED"; 2][..], &["ambient SYNCED"; 4]].concat(), "{status:#}");
        assert_eq!(handled(40, &client, "GET", "/", Allow).await, 40);
        assert!(orders[0].requests(8080).await > 0 && orders[1].requests(8080).await > 0);
        site.south.process.wait_for_log("src.identity=\"spiffe://cluster.local/ns/mesh-lab/sa/client\"").await;
        let history = async || mesh.rbacd(&["history", "-n", LAB, "-o=json"]).await.expect_success().json();

        // 2. Dry run.
        apply("deny-post-orders.yaml").await;
        assert_eq!(handled(4, &client, "POST", "/orders", Allow).await, 4);
        let impact = mesh.rbacd(&["dry-run", "mesh-lab/deny-post-orders"]).await;
        assert!(!impact.succeeded() && format!("{impact:?}").contains("ztunnel enforces it, and reports nothing"));
        assert!(site.condition(LAB, "deny-post-orders", "DryRun").await.contains("reports nothing"));
        let revision_of_step_2 = history().await["current"].take();

        // 3. Enforcement. ztunnel cannot tell a POST from a GET.
        mesh.kubectl(&["annotate", "-n", LAB, "ap/deny-post-orders", "istio.io/dry-run-"]).await;
        mesh.wait().await;
        assert_eq!(handled(4, &client, "POST", "/orders", Closed).await, 0);
        assert_eq!(handled(4, &client, "GET", "/", Closed).await, 0);
        assert!(site.condition(LAB, "deny-post-orders", "Narrowed").await.contains("methods"));
        mesh.kubectl(&["delete", "-n", LAB, "ap/deny-post-orders"]).await;

        // 4. Default deny.
        apply("allow-nothing.yaml").await;
        for caller in [&client, &wrong_client] {
            assert_eq!(handled(4, caller, "GET", "/", Closed).await, 0);
        }

        // 5. One caller. The lab's rule names an operation, and so allows nothing here.
        apply("allow-client.yaml").await;
        assert!(site.condition(LAB, "allow-client", "Narrowed").await.contains("paths"));
        assert_eq!(handled(4, &client, "GET", "/", Closed).await, 0);
        let rule = json!({"from": [{"source": {"serviceAccounts": ["mesh-lab/client"]}}]});
        let spec = json!({"selector": {"matchLabels": {"app": "orders-v1"}}, "rules": [rule]});
        mesh.apply(&policy(LAB, "allow-client", spec)).await;
        site.condition(LAB, "allow-client", "Enforced").await;
        assert_eq!(handled(100, &client, "GET", "/", Allow).await, 100);
        assert_eq!(handled(20, &wrong_client, "GET", "/", Closed).await, 0);
        assert!(mesh.rbacd(&["unused", "-n", LAB, "-o=json"]).await.stdout.contains("ztunnel, which reports nothing"));

        // 6. Rollback.
        let to = format!("--to={revision_of_step_2}");
        let rollback =
            mesh.rbacd(&["rollback", "-n", LAB, &to, "--timeout=100s", "-o=json"]).await.expect_success().json();
        assert_eq!(rollback["outcome"], "restored", "{rollback:#}");
        assert_eq!(handled(4, &wrong_client, "POST", "/orders", Allow).await, 4);
        mesh.assert_nothing_was_forbidden();
    });
}
