//! Workloads that a policy selects, and that no proxy of ours guards.

use rbacd_testkit::{Client, Pod, Verdict, eventually};
use serde_json::{Value, json};

use super::{
    access::run_as,
    fleet::{Fleet, condition, deploy},
};
use crate::site::{HTTP, Host, paths, policy};

const ISTIOS_MARK: &str = r#"sidecar.istio.io/status={"volumes":["istio-envoy"]}"#;

/// Until both replicas count these, and no others.
async fn metric_is(fleet: &Fleet, gap: &str, count: f64) {
    for replica in &fleet.replicas {
        eventually(&format!("{count} workloads are {gap}"), async || {
            let all = replica.metric("rbacd_unprotected_workloads", &[]).await;
            let own = replica.metric("rbacd_unprotected_workloads", &[("gap", gap)]).await;
            if [all, own] == [Some(count); 2] { Ok(()) } else { Err([all, own]) }
        })
        .await;
    }
}

async fn wait_says(fleet: &Fleet, policy: &str, code: i32, words: &[&str]) {
    let timeout = if code == 0 { "--timeout=100s" } else { "--timeout=1s" };
    let args: Vec<&str> = ["wait", timeout, policy].into_iter().filter(|word| !word.is_empty()).collect();
    // A short wait may also fail for want of time to catch up.
    eventually(&format!("wait says {words:?}"), async || {
        let text = fleet.replicas[0].run(&args).await.expect_code(code).stdout;
        if words.iter().all(|word| text.contains(word)) { Ok(()) } else { Err(text) }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pod_without_a_sidecar_is_named_everywhere_until_that_is_accepted() {
    let (fleet, host) = (&Fleet::guarded().await, Host::start().await);
    fleet.kube.create_pod(&Pod::new("shop", "old").ip(host.ip.ip())).await;
    assert_eq!(Client::plaintext().get(host.ip.port(HTTP), "/admin").await.verdict(), Verdict::Allow);

    let unprotected =
        "Enforced=False Unprotected: 2 of 2 proxies enforce it. shop/old is unprotected: it has no sidecar";
    condition(&fleet.kube, "ap/guard", &format!("{unprotected}, since its namespace is not labelled")).await;
    metric_is(fleet, "outside-mesh", 1.0).await;

    fleet.kubectl("label namespace/shop istio-injection=enabled").await.expect_success();
    condition(&fleet.kube, "ap/guard", &format!("{unprotected}, being older than the label")).await;
    metric_is(fleet, "older-than-label", 1.0).await;
    for policy in ["shop/guard", ""] {
        wait_says(fleet, policy, 1, &["not enforced on 1 workload", "shop/old is unprotected", "restart it"]).await;
    }
    assert!(fleet.replicas[1].run(&["status"]).await.expect_success().stdout.contains("shop/old is unprotected"));
    let listed = &fleet.replicas[1].get_json("/v1/proxies").await["unprotected"];
    assert_eq!((&listed[0]["policies"], &listed[1]), (&json!(["shop/guard"]), &Value::Null));
    let audit = run_as(fleet.kube.kubeconfig(), "audit -n=shop").await.expect_code(1).stdout;
    assert!(audit.contains("unprotected: Workload shop/old: it is selected by shop/guard"), "{audit}");
    assert_eq!(
        audit.matches("unprotected: Workload").count(),
        1,
        "the Pods with standalone proxies are protected: {audit}"
    );

    for accepter in ["ap/guard", "pod/old"] {
        fleet.kubectl(&format!("annotate {accepter} rbacd.io/ignore=unprotected")).await.expect_success();
        condition(&fleet.kube, "ap/guard", "Enforced=True Enforced: 2 of 2").await;
        wait_says(fleet, "", 0, &["2 of 2"]).await;
        metric_is(fleet, "older-than-label", 0.0).await;
        fleet.kubectl(&format!("annotate {accepter} rbacd.io/ignore-")).await.expect_success();
        condition(&fleet.kube, "ap/guard", unprotected).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_to_either_replica_protects_all_but_an_excluded_port() {
    let fleet = &Fleet::guarded().await;
    for replica in &fleet.replicas {
        let question = json!({"workload": "shop/orders-1", "port": HTTP, "path": "/admin"});
        let (_, answer) = replica.post("/v1/explain", question.to_string()).await;
        assert_eq!(serde_json::from_str::<Value>(&answer).unwrap()["decision"], "deny", "{answer}");
        let graph = replica.get_text("/page/graph").await;
        assert!(graph.contains("shop/orders-1") && !graph.contains("unprotected"), "{graph}");
    }
    let exclude = format!("annotate pod/orders-1 traffic.sidecar.istio.io/excludeInboundPorts={HTTP},9090");
    fleet.kubectl(&exclude).await.expect_success();
    let words = "shop/orders-1 is unprotected on port 8080: the port is excluded";
    condition(&fleet.kube, "ap/guard", &format!("Enforced=False Unprotected: 2 of 2 proxies enforce it. {words}"))
        .await;
    wait_says(fleet, "shop/guard", 1, &[words]).await;
    metric_is(fleet, "excluded-port", 1.0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn istios_sidecars_hold_nothing_up_and_confirm_nothing() {
    let fleet = &Fleet::guarded().await;
    let theirs = Pod::new("shop", "theirs").label("app", "theirs").container("istio-proxy");
    fleet.kube.create_pod(&theirs.ip([10, 9, 0, 1].into())).await;
    fleet.kubectl(&format!("annotate pod/theirs {ISTIOS_MARK}")).await.expect_success();
    let mut only_theirs = policy("only-theirs", "DENY", paths(&["/admin"]));
    only_theirs["spec"]["selector"] = json!({"matchLabels": {"app": "theirs"}});
    fleet.kube.apply(&only_theirs.to_string()).await;

    condition(&fleet.kube, "ap/guard", "Enforced=True Enforced: 2 of 2 proxies enforce it; not confirmable: 1").await;
    wait_says(fleet, "shop/guard", 0, &["2 of 2", "not confirmable: 1 workload"]).await;
    condition(&fleet.kube, "ap/only-theirs", "Enforced=Unknown NotConfirmable").await;
    wait_says(fleet, "shop/only-theirs", 1, &["cannot be confirmed"]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tenant_hears_of_its_own_gaps_and_of_no_others() {
    let fleet = &Fleet::guarded().await;
    fleet.kubectl(&format!("apply -f {}", deploy("tenant-role.yaml").display())).await.expect_success();
    fleet.kubectl("delete ap/guard").await.expect_success();
    for (namespace, name, last) in [("shop", "old", 1), ("bank", "vault", 2)] {
        fleet.kube.create_pod(&Pod::new(namespace, name).label("tier", "old").ip([10, 9, 0, last].into())).await;
    }
    let mut root = policy("embargo", "DENY", paths(&["/admin"]));
    root["metadata"]["namespace"] = "istio-system".into();
    root["spec"]["selector"] = json!({"matchLabels": {"tier": "old"}});
    fleet.kube.create_namespace("istio-system").await;
    fleet.kube.apply(&root.to_string()).await;
    wait_says(fleet, "istio-system/embargo", 1, &["shop/old is unprotected", "bank/vault is unprotected"]).await;

    let tenant = fleet.kube.kubeconfig_for("shop", "policy-deployer").await;
    for (command, code) in [("wait --timeout=1s -o=json", 1), ("status -o=json", 0)] {
        eventually("the tenant hears of its gap", async || {
            let text = run_as(&tenant, command).await.expect_code(code).stdout;
            assert!(!text.contains("bank") && !text.contains("embargo"), "{text}");
            if text.contains("shop/old") { Ok(()) } else { Err(text) }
        })
        .await;
    }
    let status = eventually("the root policy has a status", async || {
        let status = fleet.kube.get(&["ap/embargo", "-n=istio-system"]).await["status"].to_string();
        if status.contains("2 in all") { Ok(status) } else { Err(status) }
    })
    .await;
    assert!(!status.contains("bank") && !status.contains("shop"), "{status}");
}
