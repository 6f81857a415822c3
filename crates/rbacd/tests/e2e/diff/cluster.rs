//! `rbacd diff --kube`.

use rbacd_testkit::{Folder, Kube};
use serde_json::{Value, json};

use super::{allow_namespaces, rbacd};

const POD: &str = "orders-5d8f7c-x2x4z";

fn namespace(name: &str, labels: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
}

fn deployment(labels: Value) -> Value {
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "app", "image": "app"}]}});
    let metadata = json!({"namespace": "shop", "name": "orders"});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": {"template": template}})
}

/// `shop` and `bank` each have an injected Pod of a Deployment, which the namespace `a` may call.
async fn cluster() -> Kube {
    let kube = Kube::start().await;
    kube.install_crds(concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/crds.yaml")).await;
    for name in ["shop", "bank"] {
        kube.apply(&namespace(name, json!({"istio-injection": "enabled"})).to_string()).await;
        kube.create_service_account(name, "default").await;
        let metadata = json!({
            "namespace": name, "name": POD, "labels": {"app": "orders", "pod-template-hash": "5d8f7c"},
            "annotations": {"sidecar.istio.io/status": "{}"},
        });
        let spec = json!({"containers": [{"name": "app", "image": "app"}]});
        let mut allow = allow_namespaces(&["a"]);
        allow["metadata"]["namespace"] = json!(name);
        for object in [json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}), allow] {
            kube.apply(&object.to_string()).await;
        }
    }
    kube
}

/// The effect on each workload, without repeats.
async fn effects(kube: &Kube, new: &[Value], flags: &[&str]) -> Vec<String> {
    let folder = Folder::new();
    folder.write("all.json", json!(new).to_string());
    let rbacd = rbacd().env("KUBECONFIG", kube.kubeconfig());
    let diff = rbacd.run(&[&["diff", "--kube", folder.as_str(), "-o", "json"], flags].concat()).await.json();
    assert_eq!(diff["unknown"], json!([]));
    let effect = |change: &Value| format!("{} {}", change["effect"], change["workload"]).replace('"', "");
    let mut effects = Vec::from_iter(diff["changes"].as_array().expect("changes").iter().map(effect));
    effects.dedup();
    effects
}

#[tokio::test]
async fn a_folder_is_compared_with_the_cluster() {
    let (kube, same) = (cluster().await, [allow_namespaces(&["a"])]);
    assert_eq!(effects(&kube, &same, &[]).await, [""; 0]);
    assert_eq!(effects(&kube, &same, &["--all-namespaces"]).await, [format!("gain bank/{POD}")]);
    assert_eq!(effects(&kube, &[allow_namespaces(&["a", "b"])], &[]).await, [format!("gain shop/{POD}")]);
}

#[tokio::test]
async fn a_policy_inside_another_resource_is_not_passed_over() {
    let (kube, folder) = (cluster().await, Folder::new());
    let objects = [allow_namespaces(&["*"])];
    let template = json!({"apiVersion": "template.openshift.io/v1", "kind": "Template", "objects": objects});
    folder.write("all.json", json!([allow_namespaces(&["a"]), template]).to_string());
    let refused = rbacd().env("KUBECONFIG", kube.kubeconfig()).run(&["diff", "--kube", folder.as_str()]).await;
    let stderr = refused.expect_code(1).stderr;
    assert!(stderr.contains("a policy of NEW is inside another resource"), "{stderr}");
}

#[tokio::test]
async fn a_folders_workloads_and_namespaces_count_against_the_cluster() {
    let (kube, allow, orders) = (cluster().await, allow_namespaces(&["a"]), deployment(json!({"app": "orders"})));
    let labelled = namespace("shop", json!({"istio-injection": "enabled"}));
    assert_eq!(effects(&kube, &[allow.clone(), orders.clone(), labelled], &[]).await, [""; 0]);

    let mut elsewhere = allow.clone();
    elsewhere["metadata"]["namespace"] = json!("bank");
    for new in [
        [elsewhere, orders],
        [allow.clone(), deployment(json!({"app": "orders", "sidecar.istio.io/inject": "false"}))],
        [allow, namespace("shop", json!({}))],
    ] {
        assert_eq!(effects(&kube, &new, &[]).await, [format!("gain shop/{POD}")], "{new:?}");
    }
}

#[tokio::test]
async fn a_manifest_counts_for_the_pods_that_it_owns_whatever_their_names() {
    let kube = cluster().await;
    let owner =
        json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "cart-7c9", "uid": "1", "controller": true});
    let metadata = json!({
        "namespace": "shop", "name": "cart-7c9-x2x4z", "labels": {"rollouts-pod-template-hash": "7c9"},
        "annotations": {"sidecar.istio.io/status": "{}"}, "ownerReferences": [owner],
    });
    let spec = json!({"containers": [{"name": "app", "image": "app"}]});
    kube.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}).to_string()).await;
    let mut rollout = deployment(json!({"sidecar.istio.io/inject": "false"}));
    (rollout["apiVersion"], rollout["kind"]) = ("argoproj.io/v1alpha1".into(), "Rollout".into());
    rollout["metadata"]["name"] = "cart".into();
    assert_eq!(effects(&kube, &[allow_namespaces(&["a"]), rollout], &[]).await, ["gain shop/cart-7c9-x2x4z"]);
}

#[tokio::test]
async fn a_new_version_changes_the_label_that_injection_derives_from_it() {
    let kube = cluster().await;
    let labels = ["service.istio.io/canonical-name=orders", "service.istio.io/canonical-revision=v1"];
    kube.kubectl(&[&["label", "-n=shop", "pod", POD], &labels[..]].concat(), "").await.expect_success();
    let mut allow = allow_namespaces(&["a"]);
    allow["spec"]["selector"] = json!({"matchLabels": {"service.istio.io/canonical-revision": "v1"}});
    kube.apply(&allow.to_string()).await;
    for (version, gains) in [("v1", 0), ("v2", 1)] {
        let new = [allow.clone(), deployment(json!({"app": "orders", "version": version}))];
        assert_eq!(effects(&kube, &new, &[]).await, vec![format!("gain shop/{POD}"); gains]);
    }
}
