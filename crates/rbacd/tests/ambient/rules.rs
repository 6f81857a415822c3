//! The places where ztunnel under istiod lets a caller through by accident.

use rbacd_testkit::{
    RunningPod,
    Verdict::{Allow, Closed},
    eventually, isolated,
};
use serde_json::{Value, json};

use crate::{
    install::{SYSTEM, policy},
    site::Site,
};

const PORT: u16 = 8080;

/// A client on one node, and a server on the other.
async fn shop(site: &Site) -> (RunningPod, RunningPod) {
    site.ambient_namespace("shop").await;
    let client = site.pod(&site.north, "shop", "client", json!({}), &[]).await;
    let server = site.pod(&site.south, "shop", "server", json!({"app": "server"}), &[PORT]).await;
    site.mesh.wait().await;
    (client, server)
}

fn allow(name: &str, label: (&str, &str), account: &str) -> Value {
    let rule = json!({"from": [{"source": {"serviceAccounts": [account]}}]});
    policy("shop", name, json!({"selector": {"matchLabels": {label.0: label.1}}, "rules": [rule]}))
}

#[test]
#[ignore = "needs root and ztunnel: run `make test-ambient`"]
fn what_ztunnel_cannot_check_fails_closed() {
    isolated(async |node| {
        let site = Site::start(node, 1).await;
        let (client, server) = shop(&site).await;
        let deny = |rule: Value| json!({"action": "DENY", "rules": [rule]});
        let from = |source: Value| json!({"from": [{"source": source}]});
        for (spec, expected) in [
            (deny(json!({"to": [{"operation": {"methods": ["POST"]}}]})), Closed),
            (deny(json!({"when": [{"key": "request.headers[x-role]", "values": ["guest"]}]})), Closed),
            (deny(from(json!({"trustDomains": ["cluster.local"]}))), Closed),
            (deny(from(json!({"trustDomains": ["other.example"]}))), Allow),
            (json!({"rules": [from(json!({"trustDomains": ["other.example"]}))]}), Closed),
            (json!({"rules": [from(json!({"trustDomains": ["cluster.local"]}))]}), Allow),
            (json!({"action": "CUSTOM", "provider": {"name": "judge"}, "rules": [{}]}), Closed),
            (json!({"selector": {}, "action": "DENY", "rules": [{}]}), Closed),
        ] {
            site.enforce(&policy("shop", "trial", spec.clone())).await;
            assert_eq!(client.get(&server.url(PORT)).await, expected, "{spec}");
        }

        site.mesh.kubectl(&["delete", "-n", "shop", "ap/trial"]).await;
        let metadata = json!({"namespace": "shop", "name": "server", "labels": {"istio.io/use-waypoint": "absent"}});
        let spec = json!({"selector": {"app": "server"}, "ports": [{"port": 80, "targetPort": PORT}]});
        site.enforce(&json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})).await;
        for url in [format!("http://{}/", site.mesh.cluster.cluster_ip("shop", "server").await), server.url(PORT)] {
            assert_eq!(client.get(&url).await, Closed, "{url}, whose waypoint is missing");
        }
    });
}

#[test]
#[ignore = "needs root and ztunnel: run `make test-ambient`"]
fn a_revocation_closes_open_connections_and_nothing_else_does() {
    isolated(async |node| {
        let mut site = Site::start(node, 1).await;
        let (client, server) = shop(&site).await;
        let (address, stranger) = (server.ip.to_string(), site.mesh.cluster.node.host().await);
        let (mut tunnelled, mut plain) = (client.connect(&address, PORT), stranger.connect(&address, PORT));
        assert!(tunnelled.echoes().await && plain.echoes().await);

        // The first policy with a selector.
        site.enforce(&allow("first", ("app", "server"), "shop/client")).await;
        eventually("the plaintext connection is closed", async || !plain.echoes().await).await;
        assert!(tunnelled.echoes().await);

        // An equal one under another name, and another replica of rbacd.
        site.enforce(&allow("second", ("app", "server"), "shop/client")).await;
        site.mesh.kubectl(&["delete", "-n", "shop", "ap/first"]).await;
        let old = site.mesh.replicas.remove(0);
        site.mesh.add_replica().await;
        old.delete(&site.mesh.cluster, async {}).await;
        site.enforce(&allow("others", ("app", "retired"), "shop/nobody")).await;
        assert!(tunnelled.echoes().await);

        // A label that brings the Pod under another policy.
        site.mesh.kubectl(&["label", "-n", "shop", "pod/server", "app=retired", "--overwrite"]).await;
        site.mesh.wait().await;
        eventually("the tunnelled connection is closed", async || !tunnelled.echoes().await).await;

        // The ztunnel that has gone holds nothing up.
        site.south = site.south.replace(&site.mesh.cluster, SYSTEM).await;
        assert_eq!(client.get(&server.url(PORT)).await, Closed);
        site.enforce(&allow("others", ("app", "retired"), "shop/client")).await;
        site.condition("shop", "others", "Enforced").await;
        assert_eq!((client.get(&server.url(PORT)).await, stranger.get(&server.url(PORT)).await), (Allow, Closed));
    });
}

#[test]
#[ignore = "needs root and ztunnel: run `make test-ambient`"]
fn a_node_local_service_keeps_callers_to_their_own_node() {
    isolated(async |node| {
        let site = Site::start(node, 1).await;
        let (client, far) = shop(&site).await;
        let ports = json!([{"port": 80, "targetPort": PORT}]);
        let spec = json!({"selector": {"app": "server"}, "internalTrafficPolicy": "Local", "ports": ports});
        let metadata = json!({"namespace": "shop", "name": "server"});
        site.enforce(&json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})).await;
        let url = format!("http://{}/", site.mesh.cluster.cluster_ip("shop", "server").await);
        assert_eq!(client.get(&url).await, Closed);
        let _near = site.pod(&site.north, "shop", "near", json!({"app": "server"}), &[PORT]).await;
        eventually("the Pod on its own node answers", async || client.get(&url).await == Allow).await;
        for _ in 0..10 {
            assert_eq!(client.get(&url).await, Allow);
        }
        assert_eq!(far.requests(PORT).await, 0);
    });
}
