use std::collections::BTreeSet;

use rbacd_testkit::{Envoy, Kube, Pod, Rbacd, Verdict, eventually};
use serde_json::json;

use super::fleet::{condition, deploy};
use crate::site::{Host, RBACD, paths, policy};

async fn cluster() -> Kube {
    let kube = Kube::start().await;
    kube.install_crds(deploy("crds.yaml")).await;
    kube.create_pod(&Pod::new("shop", "orders").ip([10, 1, 2, 3].into())).await;
    kube.apply(&policy("early", "DENY", paths(&["/early"])).to_string()).await;
    kube
}

async fn mark_as_injected(kube: &Kube) {
    kube.kubectl(&["annotate", "pod/orders", "-n=shop", "sidecar.istio.io/status={}"], "").await.expect_success();
}

#[tokio::test]
async fn a_server_without_a_namespace_writes_status() {
    let kube = &cluster().await;
    let rbacd = Rbacd::new(RBACD).kube(kube.kubeconfig()).start().await;
    let envoy = Envoy::start(&Host::start().await.bootstrap(&rbacd, &[]).await).await;
    condition(kube, "ap/early", "Enforced=True Enforced: 1 of 1").await;
    rbacd.process().wait_for_log("as if it were the only one").await;
    envoy.process().kill().await;
    condition(
        kube,
        "ap/early",
        "Enforced=False Lagging: 0 of 1 proxies enforce it; lagging: shop/orders (DISCONNECTED)",
    )
    .await;
}

#[tokio::test]
async fn a_server_finds_the_ranges() {
    let kube = &cluster().await;
    let rbacd = Rbacd::new(RBACD).kube(kube.kubeconfig()).start().await;
    has_ranges(&rbacd, &["10.96.0.0/16"]).await;
    mark_as_injected(kube).await;
    has_ranges(&rbacd, &["10.1.2.0/24", "10.96.0.0/16"]).await;
    let node =
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "one"}, "spec": {"podCIDRs": ["10.1.0.0/20"]}});
    kube.apply(&node.to_string()).await;
    has_ranges(&rbacd, &["10.1.0.0/20", "10.96.0.0/16"]).await;
}

#[tokio::test]
async fn a_server_that_may_only_read_serves() {
    let kube = &cluster().await;
    mark_as_injected(kube).await;
    kube.create_service_account("shop", "reader").await;
    let kinds = "pods,services,configmaps,workloadentries.networking.istio.io,authorizationpolicies.security.istio.io,\
                 peerauthentications.security.istio.io,requestauthentications.security.istio.io";
    let (groups, resources): (BTreeSet<_>, Vec<_>) = kinds
        .split(',')
        .map(|kind| kind.split_once('.').unwrap_or((kind, "")))
        .map(|(kind, group)| (group, kind))
        .unzip();
    let rules = json!([{"apiGroups": groups, "resources": resources, "verbs": ["list", "watch"]}]);
    let role = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "reader"}, "rules": rules});
    kube.apply(&role.to_string()).await;
    let binding = ["create", "clusterrolebinding", "reader", "--clusterrole=reader", "--serviceaccount=shop:reader"];
    kube.kubectl(&binding, "").await.expect_success();

    let rbacd = Rbacd::new(RBACD).kube(kube.kubeconfig_for("shop", "reader").await).start().await;
    let host = Host::start().await;
    let _envoy = Envoy::start(&host.bootstrap(&rbacd, &[]).await).await;
    rbacd.run(&["wait", "--timeout=100s"]).await.expect_success();
    assert_eq!(host.get("/early").await, Verdict::Deny);
    rbacd.process().wait_for_log("may not patch the status").await;
    has_ranges(&rbacd, &["10.1.2.0/24", "10.96.0.0/24"]).await;
}

async fn has_ranges(rbacd: &Rbacd, ranges: &[&str]) {
    let expected = format!("[{}]", ranges.join(", "));
    eventually(&format!("the ranges are {expected}"), async || {
        let log = rbacd.process().log();
        let last = log.lines().rfind(|line| line.contains("the cluster's ranges are"));
        if last.is_some_and(|line| line.contains(&expected)) { Ok(()) } else { Err(log) }
    })
    .await;
}
