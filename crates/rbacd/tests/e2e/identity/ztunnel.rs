//! What a ztunnel's token is good for, and what its acknowledgements count for.

use rbacd_testkit::{Identity, Output, Pod, ZtunnelClient, eventually, in_time};
use serde_json::{Value, json};

use super::cluster::Cluster;

const NORTH: &str = "istio-system/north";
const FRONT: &str = "spiffe://cluster.local/ns/store/sa/front";

/// A ztunnel on each of two nodes, each named as its node, and an ambient Pod on each.
async fn ambient_cluster() -> Cluster {
    let cluster = Cluster::start(&["--ambient", "--max-streams-per-identity=1"]).await;
    for (number, (namespace, name, account, node)) in (1..).zip([
        ("istio-system", "north", "ztunnel", "north"),
        ("istio-system", "south", "ztunnel", "south"),
        ("store", "front", "front", "north"),
        ("store", "back", "back", "south"),
        ("outside", "ztunnel", "ztunnel", "north"),
    ]) {
        let pod = Pod::new(namespace, name).service_account(account).node(node).ip([10, 244, 0, number].into());
        cluster.kube.create_pod(&pod).await;
    }
    cluster.kubectl("label namespace store istio.io/dataplane-mode=ambient").await;
    cluster.kubectl("annotate pods --all -n store ambient.istio.io/redirection=enabled").await;
    eventually("rbacd has seen the Pods", async || {
        let status = cluster.rbacd.get_json("/v1/proxies?namespace=store").await;
        status["missingProxies"].as_array().is_some_and(|missing| missing.len() == 2)
    })
    .await;
    cluster
}

async fn token(cluster: &Cluster, namespace: &str, pod: &str, audience: &str) -> String {
    let binding = format!("--bound-object-kind Pod --bound-object-name {pod}");
    cluster.kubectl(&format!("create token ztunnel -n {namespace} --audience {audience} {binding}")).await
}

async fn client(cluster: &Cluster, token: Option<&str>, certificate: Option<&Identity>) -> ZtunnelClient {
    let roots = cluster.published_bundle().await;
    ZtunnelClient::tls(cluster.tls_addr, "rbacd.istio-system.svc", &roots, token, certificate).await
}

async fn ztunnel(cluster: &Cluster, node: &str) -> ZtunnelClient {
    client(cluster, Some(&token(cluster, "istio-system", node, "rbacd").await), None).await
}

async fn refusal_of_stream(client: &ZtunnelClient, pod: &str, node: &str) -> String {
    let first = async { client.stream(pod, node, "").await?.accept().await };
    in_time("a refusal", first).await.expect_err("a refusal").message().to_owned()
}

#[tokio::test]
async fn a_token_is_good_only_for_its_own_nodes_ambient_pods() {
    let cluster = ambient_cluster().await;
    let north = ztunnel(&cluster, "north").await;
    let front = eventually("it signs", async || north.certificate(FRONT).await).await;
    assert_eq!(front.root_cert, cluster.published_bundle().await);
    for (uri, reason) in [
        ("spiffe://cluster.local/ns/store/sa/back", "no ambient Pod on this ztunnel's node"),
        ("spiffe://cluster.local/ns/outside/sa/ztunnel", "no ambient Pod on this ztunnel's node"),
        ("spiffe://other.example/ns/store/sa/front", "not of the trust domain"),
        ("front", "no SPIFFE identity"),
    ] {
        let refusal = north.certificate(uri).await.expect_err("a refusal");
        assert!(refusal.message().contains(reason), "{uri}: {refusal}");
    }

    // Wherever its chart is installed, it finds the roots to mount.
    cluster.kubectl("label pod ztunnel -n outside rbacd.io/control-plane=rbacd").await;
    let roots = ["get", "configmap", "rbacd-root-cert", "-n", "outside"];
    eventually("the roots are published", async || cluster.kube.kubectl(&roots, "").await.succeeded()).await;

    let unbound = cluster.kubectl("create token ztunnel -n istio-system --audience rbacd").await;
    for (token, reason) in [
        (unbound, "bound to no Pod"),
        (token(&cluster, "outside", "ztunnel", "rbacd").await, "--ztunnel-account"),
        (token(&cluster, "istio-system", "north", "istio-ca").await, "audience"),
    ] {
        let other = client(&cluster, Some(&token), None).await;
        eventually(reason, async || other.certificate(FRONT).await.is_err_and(|it| it.message().contains(reason)))
            .await;
        let refusal = refusal_of_stream(&other, NORTH, "north").await;
        assert!(refusal.contains(reason), "{refusal}");
    }
    assert!(refusal_of_stream(&north, "istio-system/south", "south").await.contains("opens only the stream"));
    let workload = client(&cluster, None, Some(&front)).await;
    assert!(refusal_of_stream(&workload, "store/front", "north").await.contains("must show its Pod's token"));
    assert!(refusal_of_stream(&client(&cluster, None, None).await, NORTH, "north").await.contains("certificate"));
}

async fn apply(cluster: &Cluster, kind: &str, name: &str, spec: Value) {
    let metadata = json!({"namespace": "store", "name": name});
    let object = json!({"apiVersion": "security.istio.io/v1", "kind": kind, "metadata": metadata, "spec": spec});
    cluster.kube.apply(&object.to_string()).await;
}

async fn await_condition(cluster: &Cluster, resource: &str, reason: &str, part: &str) {
    eventually(&format!("{resource} is {reason}"), async || {
        let condition = cluster.kube.get(&[resource, "-n", "store"]).await["status"]["conditions"][1].clone();
        let fits = condition["reason"] == reason && condition["message"].as_str().is_some_and(|it| it.contains(part));
        if fits { Ok(()) } else { Err(condition) }
    })
    .await;
}

async fn wait(cluster: &Cluster, policy: &str, timeout: &str) -> Output {
    cluster.rbacd.run(&["wait", policy, "--timeout", timeout]).await
}

#[tokio::test]
async fn a_pod_counts_through_its_nodes_ztunnel() {
    let cluster = ambient_cluster().await;
    let rules = json!([{"from": [{"source": {"namespaces": ["store"]}}]}, {"to": [{"operation": {"paths": ["/"]}}]}]);
    apply(&cluster, "AuthorizationPolicy", "callers", json!({"rules": rules})).await;
    let mut north = ztunnel(&cluster, "north").await.stream(NORTH, "north", "").await.unwrap();
    north.accept_during(await_condition(&cluster, "ap/callers", "Lagging", "1 of 2")).await;
    eventually("wait names the missing ztunnel", async || {
        let waited = format!("{:?}", wait(&cluster, "store/callers", "1s").await.expect_code(1));
        if waited.contains("its node's ztunnel is connected to no replica") { Ok(()) } else { Err(waited) }
    })
    .await;

    let mut south = ztunnel(&cluster, "south").await.stream("istio-system/south", "south", "").await.unwrap();
    let with_both = async {
        wait(&cluster, "store/callers", "100s").await.expect_success();
        await_condition(&cluster, "ap/callers", "Narrowed", "paths").await;
        let status = cluster.rbacd.get_json("/v1/proxies?namespace=store").await;
        let row = |it: &Value| format!("{} {} {}", it["id"], it["kind"], it["state"]).replace('"', "");
        let rows = Vec::from_iter(status["proxies"].as_array().unwrap().iter().map(row));
        assert_eq!(rows, ["ztunnel~south~back.store ambient SYNCED", "ztunnel~north~front.store ambient SYNCED"]);
        let unused = cluster.rbacd.run(&["unused", "-n", "store", "-o", "json"]).await;
        assert!(unused.stdout.contains("ztunnel, which reports nothing"), "{unused:?}");

        apply(&cluster, "RequestAuthentication", "tokens", json!({})).await;
        await_condition(&cluster, "requestauthentication/tokens", "Unprotected", "ztunnel").await;
        let targets = json!({"targetRefs": [{"group": "", "kind": "Service", "name": "front"}]});
        apply(&cluster, "AuthorizationPolicy", "of-service", targets).await;
        await_condition(&cluster, "ap/of-service", "NoWaypoint", "Service front").await;
        wait(&cluster, "store/of-service", "100s").await.expect_code(1);
    };
    north.accept_during(south.accept_during(with_both)).await;

    drop(south);
    north.accept_during(await_condition(&cluster, "ap/callers", "Lagging", "store/back (DISCONNECTED)")).await;
}
