//! One installation from its beginning to its end.

use rbacd_testkit::{Kube, eventually, isolated};
use serde_json::json;

use crate::{
    admission,
    install::{Mesh, SYSTEM, policy},
    limits, path,
};

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn the_chart_installs_admits_upgrades_and_uninstalls() {
    isolated(async |node| {
        let mesh = Mesh::install(node, 1, &[]).await;
        the_account_has_no_more_than_it_needs(&mesh.cluster.kube).await;
        the_alerts_use_metrics_that_exist(&mesh).await;
        admission::labels_choose_the_pods(&mesh).await;
        admission::injected_pods_pass_quotas_and_a_second_admission(&mesh).await;
        admission::policies_are_validated(&mesh).await;
        admission::warnings_name_only_what_their_reader_may_read(&mesh).await;
        limits::requests_past_a_limit_are_refused_and_counted(&mesh).await;
        the_ca_bundle_is_repaired_and_survives_an_upgrade(&mesh).await;
        mesh.assert_nothing_was_forbidden();
        admission::only_deletions_and_status_pass_while_rbacd_is_down(&mesh).await;
        uninstalling_keeps_policies_and_the_ca(&mesh).await;
        crds_of_someone_else_are_left_alone(&mesh).await;
    });
}

async fn the_account_has_no_more_than_it_needs(kube: &Kube) {
    let account = format!("--as=system:serviceaccount:{SYSTEM}:rbacd");
    for (verb, resource, namespace) in [
        ("get", "secrets/cacerts", "default"),
        ("get", "secrets/other", SYSTEM),
        ("list", "secrets", SYSTEM),
        ("get", "configmaps/other", "default"),
        ("patch", "authorizationpolicies", "default"),
        ("patch", "pods", SYSTEM),
        ("patch", "mutatingwebhookconfigurations/other", "default"),
    ] {
        let answer = kube.kubectl(&["auth", "can-i", verb, resource, "-n", namespace, &account], "").await;
        assert_eq!(answer.stdout.trim(), "no", "{verb} {resource} in {namespace}");
    }
    let rules = kube.get(&["clusterrole/rbacd", "role/rbacd", "-n", SYSTEM]).await.to_string();
    assert!(!rules.contains("\"*\""), "{rules}");
}

async fn the_alerts_use_metrics_that_exist(mesh: &Mesh) {
    let metrics = mesh.metrics().await;
    let rules = std::fs::read_to_string(path("deploy/alerts.yaml")).unwrap();
    let words = rules.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
    let names: Vec<_> = words.filter(|word| word.starts_with("rbacd_")).collect();
    assert!(!names.is_empty());
    for name in names {
        let is_sample = |line: &str| line.split(['{', ' ']).next() == Some(name);
        assert!(metrics.lines().any(is_sample), "{name} is not among:\n{metrics}");
    }
}

async fn the_ca_bundle_is_repaired_and_survives_an_upgrade(mesh: &Mesh) {
    let configurations = ["mutatingwebhookconfiguration/rbacd", "validatingwebhookconfiguration/rbacd"];
    let bundles = async || {
        let template = "-o=jsonpath={.items[*].webhooks[*].clientConfig.caBundle}";
        mesh.kubectl(&["get", configurations[0], configurations[1], template]).await.stdout
    };
    let good = bundles().await;
    assert_eq!(good.split(' ').count(), 5);
    for configuration in configurations {
        let removal = r#"[{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}]"#;
        mesh.kubectl(&["patch", configuration, "--type=json", "-p", removal]).await;
    }
    eventually("the bundles are back", async || bundles().await == good).await;

    // Paused, rbacd cannot hide an upgrade that clears them.
    let server = mesh.replicas[0].process("rbacd");
    server.pause().await;
    mesh.helm("upgrade", &["--set=replicas=3"]).await.expect_success();
    assert_eq!(bundles().await, good);
    server.resume();
}

async fn uninstalling_keeps_policies_and_the_ca(mesh: &Mesh) {
    let kube = &mesh.cluster.kube;
    let policies = async || mesh.kubectl(&["get", "authorizationpolicies", "-A", "-o=name"]).await.stdout;
    let before = policies().await;
    assert!(!before.is_empty());
    mesh.helm("upgrade", &["--set=crds.install=false"]).await.expect_success();
    assert_eq!(policies().await, before);
    mesh.helm("upgrade", &[]).await.expect_success();
    kube.helm(&["uninstall", "rbacd", "-n", SYSTEM]).await.expect_success();
    assert_eq!(policies().await, before);
    kube.get(&["secret", "rbacd-ca", "-n", SYSTEM]).await;
    let late = policy("default", "late", json!({}));
    eventually("the webhook is gone", async || mesh.cluster.admit(&late).await.succeeded()).await;
}

async fn crds_of_someone_else_are_left_alone(mesh: &Mesh) {
    let crd = "crd/authorizationpolicies.security.istio.io";
    mesh.kubectl(&["annotate", "--overwrite", crd, "meta.helm.sh/release-name=istio-base"]).await;
    let before = mesh.cluster.kube.get(&[crd]).await;
    mesh.helm("install", &[]).await.expect_success();
    assert_eq!(mesh.cluster.kube.get(&[crd]).await, before);
}
