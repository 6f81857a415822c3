//! The CA's Secret goes missing.

use rbacd_testkit::{OpensslCa, Rbacd, Verdict, eventually};
use serde_json::json;

use super::cluster::Cluster;

async fn wait_usable(rbacd: &Rbacd, usable: f64) {
    eventually("the metric says so", async || rbacd.metric("rbacd_ca_secret_usable", &[]).await == Some(usable)).await;
}

async fn restart_and_see_it_wait(cluster: &mut Cluster, secret: &str) {
    cluster.rbacd.kill().await;
    cluster.rbacd.respawn().await;
    cluster.rbacd.process().wait_for_log(&format!("Secret istio-system/{secret} is missing")).await;
    wait_usable(&cluster.rbacd, 0.0).await;
    assert_eq!(cluster.rbacd.try_get("/ready").await.unwrap().0, 503);
}

#[tokio::test]
async fn no_root_is_made_while_one_is_published() {
    let mut cluster = Cluster::start(&[]).await;
    cluster.kubectl("label namespace shop istio-injection=enabled").await;
    let (root, orders) = (cluster.published_bundle().await, cluster.enrol("orders").await);
    let mut backup = cluster.kube.get(&["secret/rbacd-ca", "-n=istio-system"]).await;
    backup["metadata"] = json!({"namespace": "istio-system", "name": "rbacd-ca"});

    cluster.kubectl("delete secret rbacd-ca -n istio-system").await;
    cluster.rbacd.process().wait_for_log("Secret istio-system/rbacd-ca is missing").await;
    wait_usable(&cluster.rbacd, 0.0).await;
    orders.wait_verdict(&cluster.enrol("client").await.identity(), Verdict::Allow).await;

    // As after the deletion of rbacd's whole namespace, only another's copy is left.
    cluster.kubectl("wait --for=create configmap/rbacd-root-cert -n shop").await;
    cluster.rbacd.kill().await;
    cluster.kubectl("delete configmap rbacd-root-cert -n istio-system").await;
    restart_and_see_it_wait(&mut cluster, "rbacd-ca").await;
    assert_eq!(cluster.kubectl("get secrets -n istio-system -o name").await, "");

    cluster.kube.apply(&backup.to_string()).await;
    cluster.rbacd.wait_ready().await;
    wait_usable(&cluster.rbacd, 1.0).await;
    assert_eq!(cluster.published_bundle().await, root);
}

#[tokio::test]
async fn rbacds_own_ca_stands_in_only_with_the_same_bundle() {
    let mut cluster = Cluster::start(&[]).await;
    let (own_root, ca) = (cluster.published_bundle().await, OpensslCa::root("operator"));
    let both = own_root + &ca.certificate();
    ca.folder.write("root-cert.pem", &both);
    cluster.kube.apply(&ca.secret("istio-system", None).to_string()).await;
    eventually("both roots are published", async || cluster.published_bundle().await == both).await;

    cluster.kubectl("delete secret cacerts -n istio-system").await;
    wait_usable(&cluster.rbacd, 0.0).await;
    restart_and_see_it_wait(&mut cluster, "cacerts").await;
    assert_eq!(cluster.published_bundle().await, both);

    let patch = json!({"stringData": {"root-cert.pem": both}}).to_string();
    cluster.kube.kubectl(&["patch", "secret/rbacd-ca", "-n=istio-system", "-p", &patch], "").await.expect_success();
    cluster.rbacd.process().wait_for_log("signing with the CA in Secret istio-system/rbacd-ca").await;
    assert_eq!(cluster.published_bundle().await, both);
}
