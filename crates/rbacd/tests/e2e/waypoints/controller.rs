//! What the leader makes of a Gateway, on a real API server.

use std::sync::Arc;

use rbacd_kube::{Cluster, Waypoints};
use rbacd_testkit::{Kube, eventually};
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::site::gateway;
use crate::site::list;

fn made_by(name: &str, labels: Value) -> Value {
    let pod = json!({"metadata": {"labels": {"app": name}}, "spec": {"containers": [{"name": "app", "image": "app"}]}});
    let spec = json!({"selector": {"matchLabels": {"app": name}}, "template": pod});
    let metadata = json!({"namespace": "shop", "name": name, "labels": labels});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec})
}

/// The Gateway, once its condition `Programmed` has this reason.
async fn with_reason(kube: &Kube, name: &str, reason: &str) -> Value {
    eventually(&format!("{name} is {reason}"), async || {
        let found = kube.get(&["gateway", name, "-n=shop"]).await;
        if found["status"]["conditions"][1]["reason"] == reason { Ok(found) } else { Err(found) }
    })
    .await
}

#[tokio::test]
async fn a_gateway_of_ours_gets_its_objects_and_its_status_and_no_other_is_touched() {
    let kube = Kube::start().await;
    kube.install_gateway_crd().await;
    kube.create_namespace("shop").await;
    let [ours, taken, mut deaf, istios, mut revised, mut ingress] =
        ["ours", "taken", "deaf", "istios", "revised", "ingress"].map(|name| gateway("shop", name));
    deaf["spec"]["listeners"][0]["protocol"] = "HTTP".into();
    revised["metadata"]["labels"]["istio.io/rev"] = "canary".into();
    ingress["spec"]["gatewayClassName"] = "istio".into();
    let of_istio = made_by("istios", json!({"gateway.istio.io/managed": "istio.io-mesh-controller"}));
    kube.apply(&list(&[of_istio, made_by("taken", json!({})), istios, revised, ingress, ours, taken, deaf])).await;
    let waypoints = Waypoints {
        cluster: Cluster::choose(Some(kube.kubeconfig()), None).await.unwrap(),
        revision: "default".to_owned(),
        pod_specs: Box::new(|_| Ok(json!({"containers": [{"name": "proxy", "image": "rbacd"}]}))),
    };
    let _leader = AbortOnDropHandle::new(tokio::spawn(Arc::new(waypoints).keep()));

    let pending = with_reason(&kube, "ours", "Pending").await;
    for kind in ["serviceaccount", "deployment", "service"] {
        let made = kube.get(&[kind, "ours", "-n=shop"]).await;
        assert_eq!(made["metadata"]["ownerReferences"][0]["uid"], pending["metadata"]["uid"], "{made}");
    }
    let address = &kube.get(&["service", "ours", "-n=shop"]).await["spec"]["clusterIP"];
    assert_eq!(&pending["status"]["addresses"][0]["value"], address);
    kube.kubectl(&["scale", "deployment/ours", "-n=shop", "--replicas=3"], "").await.expect_success();
    let ready = r#"-p={"status": {"replicas": 1, "readyReplicas": 1}}"#;
    kube.kubectl(&["patch", "deployment/ours", "-n=shop", "--subresource=status", ready], "").await.expect_success();
    with_reason(&kube, "ours", "Programmed").await;
    assert_eq!(kube.get(&["deployment", "ours", "-n=shop"]).await["spec"]["replicas"], 3);
    kube.kubectl(&["delete", "service/ours", "-n=shop"], "").await.expect_success();
    eventually("the Service is back", async || kube.kubectl(&["get", "service/ours", "-n=shop"], "").await.succeeded())
        .await;

    let refused = with_reason(&kube, "taken", "NoResources").await;
    assert!(refused["status"].to_string().contains("Deployment shop/taken exists"), "{refused}");
    assert_eq!(with_reason(&kube, "deaf", "Invalid").await["status"]["conditions"][0]["status"], "False");
    for name in ["taken", "istios"] {
        assert_eq!(kube.get(&["deployment", name, "-n=shop"]).await["metadata"]["generation"], 1);
    }
    for name in ["istios", "revised", "ingress"] {
        assert_eq!(kube.get(&["gateway", name, "-n=shop"]).await["status"], Value::Null);
        assert!(!kube.kubectl(&["get", "service", name, "-n=shop"], "").await.succeeded());
    }
}
