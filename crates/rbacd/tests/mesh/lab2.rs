//! docs/lab-2.md, with the files of examples/lab-2.

use rbacd_testkit::{RunningPod, Verdict, eventually, isolated};
use serde_json::{Value, json};

use crate::{
    install::{Mesh, policy},
    path,
};

const LAB: &str = "mesh-lab";
const CLIENT: &str = "cluster.local/ns/mesh-lab/sa/client";
const DENY_RULE: &str = "ns[mesh-lab]-policy[deny-post-orders]-rule[0]";

struct Lab {
    orders: [RunningPod; 2],
    service: String,
    mesh: Mesh,
}

impl Lab {
    async fn apply(&self, file: &str) {
        self.mesh.kubectl(&["apply", "-f", &path(&format!("examples/lab-2/{file}"))]).await;
        self.mesh.wait().await;
    }

    /// Sends the same request `times`, expects one verdict for all, and tells how many the application handled.
    async fn handled(&self, times: u64, from: &RunningPod, method: &str, path: &str, expected: Verdict) -> u64 {
        let count = async || self.orders[0].requests(8080).await + self.orders[1].requests(8080).await;
        let before = count().await;
        for _ in 0..times {
            let (verdict, body) = from.send(method, &format!("http://{}{path}", self.service)).await;
            assert_eq!(verdict, expected, "{method} {path} from {}: {body}", from.name());
        }
        count().await - before
    }
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn from_observation_to_default_deny() {
    isolated(async |node| {
        let mesh = Mesh::install(node, 2, &["--set=meshConfig.accessLogFile=/dev/stdout"]).await;
        mesh.kubectl(&["apply", "-f", &path("examples/lab-2/workloads.yaml")]).await;
        let cluster = &mesh.cluster;
        let run = async |name, ports: &[u16]| cluster.run(&cluster.pod_of(LAB, name).await, ports).await;
        let (client, wrong_client, v1, v2) = tokio::join!(
            run("client", &[]),
            run("wrong-client", &[]),
            run("orders-v1", &[8080]),
            run("orders-v2", &[8080]),
        );
        cluster.route_services().await;
        let lab = Lab { orders: [v1, v2], service: cluster.cluster_ip(LAB, "orders-v1").await, mesh };
        let mesh = &lab.mesh;

        // 1. No policy.
        mesh.wait().await;
        let status = mesh.rbacd(&["status", "-o", "json"]).await.expect_success().json();
        let states: Vec<_> = status["proxies"].as_array().unwrap().iter().map(|proxy| &proxy["state"]).collect();
        assert_eq!(states, ["SYNCED"; 4], "{status:#}");
        let (verdict, body) = client.send("GET", &format!("http://{}/", lab.service)).await;
        assert_eq!(verdict, Verdict::Allow, "{body}");
        let seen: Value = serde_json::from_str(&body).unwrap();
        assert!(
            seen["headers"]["x-forwarded-client-cert"].as_str().is_some_and(|peer| peer.contains(CLIENT)),
            "{seen}"
        );

        // 2. Dry run.
        lab.apply("deny-post-orders.yaml").await;
        assert_eq!(lab.handled(4, &client, "POST", "/orders", Verdict::Allow).await, 4);
        let is_the_call = |row: &Value| {
            [&row["caller"], &row["method"], &row["path"], &row["rule"]] == [CLIENT, "POST", "/orders", DENY_RULE]
        };
        let total = |rows: &Value| -> u64 {
            rows.as_array().unwrap().iter().filter(|row| is_the_call(row)).filter_map(|row| row["count"].as_u64()).sum()
        };
        eventually("each request left evidence", async || {
            let found = mesh.rbacd(&["decisions", "--outcome=would-deny", "-o=json"]).await.expect_success().json();
            if total(&found["decisions"]) == 4 { Ok(()) } else { Err(found) }
        })
        .await;
        let impact = mesh.rbacd(&["dry-run", "mesh-lab/deny-post-orders", "-o=json"]).await.expect_code(1).json();
        assert_eq!(total(&impact["changes"]), 4, "{impact:#}");
        eventually("Envoy's own log names the rule too", async || {
            lab.orders.iter().any(|pod| pod.process("istio-proxy").log().contains(DENY_RULE))
        })
        .await;

        // 3. Enforcement.
        mesh.kubectl(&["annotate", "-n", LAB, "ap/deny-post-orders", "istio.io/dry-run-"]).await;
        mesh.wait().await;
        let answers_of_step_3 = async || {
            assert_eq!(lab.handled(4, &client, "POST", "/orders", Verdict::Deny).await, 0);
            assert_eq!(lab.handled(4, &wrong_client, "GET", "/", Verdict::Allow).await, 4);
        };
        answers_of_step_3().await;
        let read_history = async || mesh.rbacd(&["history", "-n", LAB, "-o=json"]).await.expect_success().json();
        let recorded = async || Some(read_history().await).filter(|history| !history["current"].is_null());
        let history = async || eventually("the present state is recorded", &recorded).await;
        let revision_of_step_3 = history().await["current"].take();

        // 4. Default deny.
        let preview = mesh.rbacd(&["diff", &path("examples/lab-2/allow-nothing.yaml")]).await.expect_code(1).stdout;
        assert!(preview.contains("orders-v1") && preview.contains("default deny"), "{preview}");
        lab.apply("allow-nothing.yaml").await;
        for caller in [&client, &wrong_client] {
            assert_eq!(lab.handled(4, caller, "GET", "/", Verdict::Deny).await, 0);
        }
        for pod in &lab.orders {
            assert!(pod.passes(&pod.object["spec"]["containers"][0], "/readinessProbe").await);
        }

        // 5. One caller, one operation.
        mesh.kubectl(&["apply", "-f", &path("examples/lab-2/allow-client.yaml")]).await;
        mesh.kubectl(&["wait", "-n", LAB, "ap/allow-client", "--for=condition=Enforced", "--timeout=100s"]).await;
        assert_eq!(lab.handled(100, &client, "GET", "/", Verdict::Allow).await, 100);
        assert_eq!(lab.handled(20, &wrong_client, "GET", "/", Verdict::Deny).await, 0);
        assert_eq!(lab.handled(20, &client, "POST", "/", Verdict::Deny).await, 0);

        // 6. Rollback.
        let to = format!("--to={revision_of_step_3}");
        let rollback =
            mesh.rbacd(&["rollback", "-n", LAB, &to, "--timeout=100s", "-o=json"]).await.expect_success().json();
        assert_eq!(
            (&rollback["outcome"], &rollback["proxies"]),
            (&json!("restored"), &json!({"current": 4, "total": 4}))
        );
        answers_of_step_3().await;
        assert_eq!(history().await["revisions"].as_array().unwrap().last().unwrap()["sameAs"], revision_of_step_3);

        // 7. Tenants.
        a_tenant_writes_policies_only_at_home(mesh).await;
        mesh.assert_nothing_was_forbidden();
    });
}

async fn a_tenant_writes_policies_only_at_home(mesh: &Mesh) {
    let kube = &mesh.cluster.kube;
    for namespace in ["tenant-a", "tenant-b", "istio-system"] {
        kube.create_namespace(namespace).await;
    }
    for tenant in ["tenant-a", "tenant-b"] {
        mesh.kubectl(&["apply", "-n", tenant, "-f", &path("deploy/tenant-role.yaml")]).await;
    }
    let kubeconfig = format!("--kubeconfig={}", kube.kubeconfig_for("tenant-a", "policy-deployer").await.display());
    let write = async |namespace| {
        kube.kubectl(&[&kubeconfig, "apply", "-f", "-"], &policy(namespace, "mine", json!({})).to_string()).await
    };
    eventually("the tenant may write at home", async || write("tenant-a").await.succeeded()).await;
    for namespace in ["tenant-b", "istio-system"] {
        assert!(write(namespace).await.expect_code(1).stderr.contains("Forbidden"));
    }
    let forgery = [&kubeconfig, "patch", "-n=tenant-a", "ap/mine", "--subresource=status", "--type=merge", "-p={}"];
    assert!(kube.kubectl(&forgery, "").await.expect_code(1).stderr.contains("Forbidden"));
}
