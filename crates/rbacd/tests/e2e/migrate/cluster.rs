use std::path::Path;

use rbacd_testkit::{Folder, Kube, Rbacd};
use serde_json::{Value, json};

use super::{changed, deny, deployment, findings, list, mesh_config_map, namespace, pinned, resource};
use crate::site::RBACD;

fn crd(kind: &str, version: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.networking.istio.io")},
        "spec": {
            "group": "networking.istio.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        },
    })
}

fn pod(name: &str, status: Value) -> Value {
    let containers = json!([{"name": "app", "image": "app"}, {"name": "istio-proxy", "image": "proxy"}]);
    let mut pod = resource("Pod", &format!("shop/{name}"), json!({"containers": containers}));
    pod["metadata"]["labels"] = json!({"app": name});
    pod["metadata"]["annotations"] =
        json!({"sidecar.istio.io/status": status.to_string(), "sidecar.istio.io/logLevel": "debug"});
    pod
}

#[tokio::test]
async fn the_revision_of_the_running_pods_chooses_their_policies_and_mesh_config() {
    let (kube, files) = (Kube::start().await, Folder::new());
    kube.install_crds(concat!(env!("CARGO_MANIFEST_DIR"), "/../../deploy/crds.yaml")).await;
    kube.install_crds(files.write("crds.json", list(&[crd("VirtualService", "v1"), crd("EnvoyFilter", "v1alpha3")])))
        .await;
    kube.apply(&list(&[namespace("shop", json!({"istio.io/rev": "stable"})), namespace("istio-system", json!({}))]))
        .await;
    kube.create_service_account("shop", "default").await;
    kube.apply(&list(&[
        pod("orders", json!({"revision": "1-30", "volumes": ["istio-envoy"]})),
        pod("moved", json!({"revision": "rbacd", "volumes": ["rbacd-token"]})),
        deployment("shop/idle", json!({})),
        mesh_config_map("istio", "{}"),
        pinned(deny("shop/closed", "idle", json!({})), "1-30"),
        pinned(deny("shop/next", "orders", json!({})), "1-31"),
        resource("VirtualService", "istio-system/routes", json!({"hosts": ["a.test"]})),
        resource("EnvoyFilter", "shop/lua", json!({"workloadSelector": {"labels": {"app": "orders"}}})),
        pinned(resource("EnvoyFilter", "shop/next", json!({})), "1-31"),
    ]))
    .await;
    let migrate = async |kubeconfig: &Path| {
        Rbacd::new(RBACD).env("KUBECONFIG", kubeconfig).run(&["migrate", "-n=shop", "-o=json"]).await.expect_code(1)
    };
    let without = migrate(kube.kubeconfig()).await;
    assert!(without.stderr.contains("no MeshConfig in the ConfigMap istio-system/istio-1-30"), "{without:#?}");

    kube.apply(&mesh_config_map("istio-1-30", "outbound_traffic_policy: {mode: REGISTRY_ONLY}").to_string()).await;
    let output = migrate(kube.kubeconfig()).await;
    assert_eq!(
        findings(&output),
        [
            "opens MeshConfig outboundTrafficPolicy shop/idle shop/orders",
            "blocks AuthorizationPolicy shop/closed shop/idle",
            "unknown EnvoyFilter shop/lua shop/orders",
            "loses Annotation sidecar.istio.io/logLevel shop/orders",
            "loses VirtualService istio-system/routes shop/idle shop/orders",
        ]
    );
    assert_eq!(changed(&output, "gain"), ["shop/idle"]);

    kube.kubectl(&["delete", "pod", "-n=shop", "orders"], "").await.expect_success();
    let by_label = migrate(kube.kubeconfig()).await;
    assert!(by_label.stderr.contains("no MeshConfig in the ConfigMap istio-system/istio-stable"), "{by_label:#?}");

    let tenant = migrate(&kube.kubeconfig_for("shop", "default").await).await;
    assert!(tenant.stdout.is_empty() && tenant.stderr.contains("a partial check would mislead"), "{tenant:#?}");
}
