//! Both webhooks, as the API server calls them.

use rbacd_testkit::{Output, eventually};
use serde_json::{Value, json};

use crate::{
    install::{Mesh, in_mesh, pod, policy},
    path,
};

const INJECT: &str = "sidecar.istio.io/inject";
const REVISION: &str = "istio.io/rev";

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn labels_choose_the_pods() {
    in_mesh(async |mesh| {
        for (namespace, labels) in [
            ("enabled", json!({ "istio-injection": "enabled" })),
            ("disabled", json!({ "istio-injection": "disabled", REVISION: "default" })),
            ("ours", json!({ REVISION: "default" })),
            ("theirs", json!({ REVISION: "canary" })),
            ("kube-system", json!({ "istio-injection": "enabled" })),
        ] {
            mesh.namespace(namespace, labels).await;
        }
        for (namespace, metadata, expected) in [
            ("enabled", json!({}), true),
            ("enabled", json!({ "labels": { INJECT: "false" } }), false),
            ("enabled", json!({ "annotations": { INJECT: "false" } }), false),
            ("enabled", json!({ "annotations": { "sidecar.istio.io/status": "{}" } }), true),
            ("enabled", json!({ "labels": { REVISION: "canary" } }), true),
            ("disabled", json!({ "labels": { INJECT: "true" } }), false),
            ("ours", json!({}), true),
            ("theirs", json!({ "labels": { INJECT: "true" } }), false),
            ("default", json!({}), false),
            ("default", json!({ "labels": { INJECT: "true" } }), true),
            ("default", json!({ "labels": { REVISION: "default" } }), true),
            ("default", json!({ "labels": { INJECT: "true", REVISION: "canary" } }), false),
            ("kube-system", json!({}), false),
        ] {
            let admitted = mesh.cluster.admit(&pod(namespace, "p", metadata.clone())).await.expect_success().json();
            assert_eq!(
                admitted["spec"]["initContainers"][1]["name"] == "istio-proxy",
                expected,
                "{namespace} {metadata}"
            );
        }
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn injected_pods_pass_quotas_and_a_second_admission() {
    in_mesh(async |mesh| {
        mesh.namespace("enabled", json!({ "istio-injection": "enabled" })).await;
        let hard = json!({ "requests.cpu": "1", "requests.memory": "1Gi", "limits.cpu": "4", "limits.memory": "2Gi" });
        let metadata = json!({ "namespace": "enabled", "name": "q" });
        mesh.apply(
            &json!({ "apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": { "hard": hard } }),
        )
        .await;
        let used = json!({ "requests.cpu": "0", "requests.memory": "0", "limits.cpu": "0", "limits.memory": "0" });
        let status = json!({ "status": { "hard": hard, "used": used } }).to_string();
        mesh.kubectl(&["patch", "quota/q", "-n=enabled", "--subresource=status", "-p", &status]).await;
        let limits = json!({ "limits": [{ "type": "Container", "min": { "cpu": "10m" }, "maxLimitRequestRatio": { "cpu": 50 } }] });
        mesh.apply(&json!({ "apiVersion": "v1", "kind": "LimitRange", "metadata": metadata, "spec": limits })).await;

        let mut pod = pod("enabled", "p", json!({}));
        eventually("the quota holds", async || !mesh.cluster.admit(&pod).await.succeeded()).await;
        pod["spec"]["containers"][0]["resources"] = json!({ "limits": { "cpu": "100m", "memory": "64Mi" } });
        pod["spec"]["containers"][0]["livenessProbe"] = json!({ "grpc": { "port": 9000 } });
        let once = mesh.cluster.admit(&pod).await.expect_success().json();
        let twice = mesh.cluster.admit(&once).await.expect_success().json();
        assert_eq!(without_api_token(&twice), without_api_token(&once));

        pod["metadata"]["annotations"]["traffic.sidecar.istio.io/excludeInboundPorts"] = "80; flush ruleset".into();
        assert!(mesh.cluster.admit(&pod).await.expect_code(1).stderr.contains("is not a port"));
    });
}

/// Kubernetes mounts it into every container that it finds.
fn without_api_token(pod: &Value) -> Value {
    let mut spec = pod["spec"].clone();
    for container in spec["initContainers"].as_array_mut().unwrap() {
        let mounts = container["volumeMounts"].as_array().cloned().unwrap_or_default();
        let is_own = |mount: &Value| !mount["name"].as_str().unwrap().starts_with("kube-api-access");
        container["volumeMounts"] = mounts.into_iter().filter(is_own).collect();
    }
    spec
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn policies_are_validated() {
    in_mesh(async |mesh| {
        let admit = async |spec| mesh.cluster.admit(&policy("default", "p", spec)).await;
        let bad_port = admit(json!({ "rules": [{ "to": [{ "operation": { "ports": ["70000"] } }] }] })).await;
        assert!(bad_port.expect_code(1).stderr.contains("70000"));
        let misspelt = admit(json!({ "rules": [{ "form": [] }] })).await;
        assert!(misspelt.expect_code(1).stderr.contains("form"));

        let closes_tcp = json!({ "action": "DENY", "rules": [{ "to": [{ "operation": { "paths": ["/a"] } }] }] });
        let said = once_linted(async || admit(closes_tcp.clone()).await).await;
        assert!(said.starts_with("Warning: ") && said.contains("TCP"), "{said}");

        // Lints see the cluster: the same selector is a finding only while nothing has its label.
        let selecting = json!({ "selector": { "matchLabels": { "app": "web" } } });
        mesh.apply(&pod("default", "other", json!({ "labels": { "app": "other" } }))).await;
        eventually("the selector is reported", async || admit(selecting.clone()).await.stderr.contains("select")).await;
        mesh.apply(&pod("default", "web", json!({ "labels": { "app": "web" } }))).await;
        eventually("the selector is fine", async || !admit(selecting.clone()).await.stderr.contains("select")).await;
    });
}

/// The webhook lets it by, since it is for another revision.
async fn store_invalid_policy(mesh: &Mesh) {
    let mut stored = policy("default", "stored", json!({ "rules": [{ "form": [] }] }));
    stored["metadata"]["labels"] = json!({ REVISION: "canary" });
    stored["metadata"]["finalizers"] = json!(["example.test/hold"]);
    mesh.apply(&stored).await;
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn a_stored_invalid_policy_may_be_labelled_but_not_made_into_another() {
    in_mesh(async |mesh| {
        store_invalid_policy(mesh).await;
        let labelled = mesh.kubectl(&["label", "ap/stored", &format!("{REVISION}-")]).await;
        assert!(labelled.stderr.contains("form"), "{labelled:#?}");
        let change = ["patch", "ap/stored", "--type=merge", "-p", r#"{"spec": {"action": "DENY"}}"#];
        mesh.cluster.kube.kubectl(&change, "").await.expect_code(1);
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn warnings_name_only_what_their_reader_may_read() {
    in_mesh(async |mesh| {
        mesh.kubectl(&["apply", "-n=default", "-f", &path("deploy/tenant-role.yaml")]).await;
        mesh.namespace("bank", json!({})).await;
        mesh.apply(&pod("default", "web", json!({}))).await;
        mesh.apply(&pod("bank", "ledger", json!({ "labels": { "tier": "vault" } }))).await;
        let trial = policy("default", "p", json!({ "selector": { "matchLabels": { "tier": "vault" } } }));
        eventually("an administrator is told", async || mesh.cluster.admit(&trial).await.stderr.contains("ledger"))
            .await;
        let as_tenant = ["create", "--dry-run=server", "--as=system:serviceaccount:default:policy-deployer", "-f", "-"];
        let said = once_linted(async || mesh.cluster.kube.kubectl(&as_tenant, &trial.to_string()).await).await;
        assert!(said.contains("selects-nothing") && !said.contains("ledger"), "{said}");

        // A Pod that calls the port itself is not believed about who is asking.
        let kind = json!({ "group": "security.istio.io", "version": "v1", "kind": "AuthorizationPolicy" });
        let resource = json!({ "group": "security.istio.io", "version": "v1", "resource": "authorizationpolicies" });
        let request = json!({
            "uid": "1", "kind": kind, "resource": resource, "name": "p", "operation": "CREATE", "dryRun": true,
            "userInfo": { "username": "admin", "groups": ["system:masters"] }, "object": trial,
        });
        let review = json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request });
        let (replica, review) = (&mesh.replicas[0], review.to_string());
        let url = format!("https://{}:15017/validate", replica.ip);
        let (_, said) =
            replica.curl(&["--insecure", "--header", "content-type: application/json", "--data", &review, &url]).await;
        assert!(said.contains(r#""allowed":true"#) && !said.contains("selects-nothing"), "{said}");
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn only_deletions_and_status_pass_while_rbacd_is_down() {
    in_mesh(async |mesh| {
        mesh.namespace("ours", json!({ REVISION: "default" })).await;
        store_invalid_policy(mesh).await;
        mesh.kubectl(&["label", "ap/stored", &format!("{REVISION}-")]).await;
        mesh.replicas[0].process("rbacd").kill().await;
        for object in [pod("ours", "p", json!({})), policy("default", "p", json!({}))] {
            assert!(mesh.cluster.admit(&object).await.expect_code(1).stderr.contains("failed calling webhook"));
        }
        mesh.cluster.admit(&pod("default", "p", json!({}))).await.expect_success();
        mesh.kubectl(&["patch", "ap/stored", "--subresource=status", "--type=merge", "-p", r#"{"status": {"a": 1}}"#])
            .await;
        mesh.kubectl(&["delete", "ap/stored", "--wait=false"]).await;
        mesh.kubectl(&["patch", "ap/stored", "--type=merge", "-p", r#"{"metadata": {"finalizers": null}}"#]).await;
        mesh.cluster.kube.kubectl(&["get", "ap/stored"], "").await.expect_code(1);
    });
}

/// The warnings of an admission. A busy webhook leaves its lints out.
async fn once_linted(admit: impl AsyncFn() -> Output) -> String {
    let linted = async || Some(admit().await.expect_success().stderr).filter(|said| !said.contains("had no time"));
    eventually("the lints have run", linted).await
}
