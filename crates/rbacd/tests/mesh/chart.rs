//! What the chart installs, upgrades and leaves behind.

use rbacd_testkit::eventually;
use serde_json::json;

use crate::{
    install::{Mesh, SYSTEM, in_mesh, policy},
    path,
};

/// No controller here ends the replica, which would outlive its role.
async fn uninstall(mesh: &Mesh) {
    mesh.replicas[0].process("rbacd").kill().await;
    mesh.cluster.kube.helm(&["uninstall", "rbacd", "-n", SYSTEM]).await.expect_success();
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn the_account_has_no_more_than_it_needs() {
    in_mesh(async |mesh| {
        let kube = &mesh.cluster.kube;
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
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn the_alerts_use_metrics_that_exist() {
    in_mesh(async |mesh| {
        let metrics = mesh.metrics().await;
        let rules = std::fs::read_to_string(path("deploy/alerts.yaml")).unwrap();
        let words = rules.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
        let names: Vec<_> = words.filter(|word| word.starts_with("rbacd_")).collect();
        assert!(!names.is_empty());
        for name in names {
            let is_sample = |line: &str| line.split(['{', ' ']).next() == Some(name);
            assert!(metrics.lines().any(is_sample), "{name} is not among:\n{metrics}");
        }
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn the_ca_bundle_is_repaired_and_survives_an_upgrade() {
    in_mesh(async |mesh| {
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
        let check = async || mesh.rbacd(&["check", "-o=json"]).await.json();
        eventually("every check is ok", async || {
            let report = check().await;
            report["checks"].as_array().unwrap().iter().all(|it| it["status"] == "ok").then_some(()).ok_or(report)
        })
        .await;

        // Paused, rbacd cannot hide an upgrade that clears them.
        let server = mesh.replicas[0].process("rbacd");
        server.pause().await;
        mesh.helm("upgrade", &["--set=replicas=3"]).await.expect_success();
        assert_eq!(bundles().await, good);
        server.resume();
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn uninstalling_keeps_policies_and_the_ca() {
    in_mesh(async |mesh| {
        let kube = &mesh.cluster.kube;
        mesh.apply(&policy("default", "kept", json!({}))).await;
        let policies = async || mesh.kubectl(&["get", "authorizationpolicies", "-A", "-o=name"]).await.stdout;
        let before = policies().await;
        assert!(!before.is_empty());
        mesh.helm("upgrade", &["--set=crds.install=false"]).await.expect_success();
        assert_eq!(policies().await, before);
        mesh.helm("upgrade", &[]).await.expect_success();
        uninstall(mesh).await;
        assert_eq!(policies().await, before);
        kube.get(&["secret", "rbacd-ca", "-n", SYSTEM]).await;
        let late = policy("default", "late", json!({}));
        eventually("the webhook is gone", async || mesh.cluster.admit(&late).await.succeeded()).await;
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn crds_of_someone_else_are_left_alone() {
    in_mesh(async |mesh| {
        uninstall(mesh).await;
        let crd = "crd/authorizationpolicies.security.istio.io";
        mesh.kubectl(&["annotate", "--overwrite", crd, "meta.helm.sh/release-name=istio-base"]).await;
        let before = mesh.cluster.kube.get(&[crd]).await;
        mesh.helm("install", &[]).await.expect_success();
        assert_eq!(mesh.cluster.kube.get(&[crd]).await, before);
    });
}
