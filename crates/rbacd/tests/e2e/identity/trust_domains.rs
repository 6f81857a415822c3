//! The MeshConfig's trust domains change while rbacd runs.

use rbacd_testkit::{Client, eventually};
use serde_json::{Value, json};

use super::cluster::Cluster;

async fn configure(cluster: &Cluster, mesh: Value) {
    let metadata = json!({"namespace": "istio-system", "name": "istio"});
    let map =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"mesh": mesh.to_string()}});
    cluster.kube.apply(&map.to_string()).await;
}

#[tokio::test]
async fn a_proxy_of_a_removed_alias_loses_its_stream_and_renews() {
    let cluster = Cluster::start(&[]).await;
    let orders = cluster.enrol("orders").await;
    configure(&cluster, json!({"trustDomain": "new.example", "trustDomainAliases": ["cluster.local"]})).await;
    cluster.rbacd.run(&["wait"]).await.expect_success();
    assert_eq!(cluster.refusals("foreign_certificate").await, 0.0);

    let before = orders.identity().cert_chain;
    configure(&cluster, json!({"trustDomain": "new.example"})).await;
    cluster.rbacd.process().wait_for_log("spiffe://cluster.local/ns/shop/sa/orders is of another trust domain").await;
    eventually("the agent renews", async || orders.identity().cert_chain != before).await;
    cluster.rbacd.run(&["wait", "--timeout=100s"]).await.expect_success();
    let connection = Client::mtls(&orders.identity()).http1(orders.addr()).await;
    assert_eq!(connection.server_certificate().unwrap().uri_sans(), ["spiffe://new.example/ns/shop/sa/orders"]);
}
