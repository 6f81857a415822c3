//! Certificates and roots change under traffic.

use std::{collections::HashSet, time::Duration};

use rbacd_testkit::{Client, Folder, Identity, Request, Verdict, eventually};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{
    cluster::{Agent, Cluster},
    identity_in, read,
};

const CLIENT: &str = "cluster.local/ns/shop/sa/client";
const REQUEST_INTERVAL: Duration = Duration::from_millis(25);

/// Takes a little over the minute in which the first certificates expire.
#[tokio::test]
async fn certificates_and_the_root_rotate_without_a_failed_request() {
    let cluster = Cluster::start(&["--workload-cert-ttl", "1m"]).await;
    cluster.allow(json!({"principals": [CLIENT]})).await;
    let (orders, client) = tokio::join!(cluster.enrol("orders"), cluster.enrol("client"));
    orders.wait_verdict(&client.identity(), Verdict::Allow).await;

    let done = CancellationToken::new();
    let changes = async {
        replace_the_root(&cluster, &orders, &client).await;
        done.cancel();
    };
    tokio::join!(changes, steady_traffic(&client, &orders, &done));
}

/// Until it is `done`, and each side has renewed twice. Without a renewal a certificate expires, and a request fails.
async fn steady_traffic(client: &Agent, server: &Agent, done: &CancellationToken) {
    let (mut served, mut shown, get) = (HashSet::new(), HashSet::new(), Request::get("/"));
    let kept_open = Client::mtls(&client.identity()).http2(server.addr()).await;
    let mut pace = tokio::time::interval(REQUEST_INTERVAL);
    while !done.is_cancelled() || served.len() < 3 || shown.len() < 3 {
        pace.tick().await;
        let identity = client.identity();
        let mut fresh = Client::mtls(&identity).http1(server.addr()).await;
        for reply in [fresh.send(&get).await, kept_open.send(&get).await] {
            assert_eq!(reply.verdict(), Verdict::Allow, "{reply:?}");
        }
        served.insert(fresh.server_certificate().unwrap().der.clone());
        shown.insert(identity.cert_chain);
    }
}

/// When the workload's present stream began.
async fn synced_since(cluster: &Cluster, workload: &str) -> Value {
    eventually("the proxy is in sync", async || {
        let status = cluster.rbacd.get_json("/v1/proxies").await;
        let proxy =
            status["proxies"].as_array()?.iter().find(|it| it["workload"] == workload && it["state"] == "SYNCED");
        proxy?.get("connectedSince").cloned()
    })
    .await
}

/// The steps of docs/identity.md.
async fn replace_the_root(cluster: &Cluster, orders: &Agent, client: &Agent) {
    let (first, old_root) = (client.identity(), cluster.published_bundle().await);
    let first_stream = synced_since(cluster, "shop/orders").await;
    let (new_ca, lab) = (Folder::new(), Folder::new());
    let issue = ["cert", "shop/client", "--ca-dir", new_ca.as_str(), "--cert-dir", lab.as_str()];
    cluster.rbacd.run(&issue).await.expect_success();
    let of_new_root = identity_in(lab.path());
    let (new_root, both) = (&of_new_root.root_cert, format!("{old_root}{}", of_new_root.root_cert));
    let use_new_ca = async |roots: &str| {
        let file = |name| read(new_ca.path().join(name));
        let data =
            json!({"ca-cert.pem": file("ca-cert.pem"), "ca-key.pem": file("ca-key.pem"), "root-cert.pem": roots});
        let metadata = json!({"namespace": "istio-system", "name": "cacerts"});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data});
        cluster.kube.apply(&secret.to_string()).await;
    };
    // As a kubelet would.
    let distribute = async |bundle: &str| {
        eventually("the bundle is published", async || cluster.published_bundle().await == bundle).await;
        for agent in [orders, client] {
            agent.files.write("roots", bundle);
            agent.process.eventually("takes up the bundle", async || agent.identity().root_cert == bundle).await;
        }
    };

    let patch = json!({"stringData": {"root-cert.pem": both}}).to_string();
    cluster
        .kube
        .kubectl(&["patch", "secret", "rbacd-ca", "-n", "istio-system", "-p", &patch], "")
        .await
        .expect_success();
    distribute(&both).await;
    orders.wait_verdict(&Identity { root_cert: both.clone(), ..of_new_root.clone() }, Verdict::Allow).await;

    use_new_ca(&both).await;
    orders.wait_verdict(&of_new_root, Verdict::Allow).await;
    orders.wait_verdict(&Identity { root_cert: both.clone(), ..first }, Verdict::Closed).await;
    // rbacd ends the stream that was opened with the first certificate, and Envoy comes back with the current one.
    eventually("Envoy reconnects", async || synced_since(cluster, "shop/orders").await != first_stream).await;

    use_new_ca(new_root).await;
    distribute(new_root).await;
    let outsider = orders.identity();
    orders.wait_verdict(&outsider, Verdict::Deny).await;
    cluster.allow(json!({"principals": [CLIENT, "cluster.local/ns/shop/sa/orders"]})).await;
    orders.wait_verdict(&outsider, Verdict::Allow).await;
}
