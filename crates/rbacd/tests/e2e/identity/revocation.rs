//! `ca-crl.pem` in `cacerts`.

use std::net::SocketAddr;

use rbacd_testkit::{App, Client, Envoy, Folder, Identity, Loopback, OpensslCa, Rbacd, Verdict, eventually};

use super::{cluster::Cluster, lab::MANIFESTS, read, refusals::bootstrap_with};

const CLIENT: &str = "cluster.local/ns/shop/sa/client";
const ORDERS: &str = "cluster.local/ns/shop/sa/orders";

async fn put(cluster: &Cluster, ca: &OpensslCa, lists: Option<&str>) {
    cluster.kube.apply(&ca.secret("istio-system", lists).to_string()).await;
}

async fn cluster_under(ca: &OpensslCa) -> Cluster {
    let cluster = Cluster::start(&[]).await;
    put(&cluster, ca, None).await;
    let root = read(ca.folder.path().join("root-cert.pem"));
    eventually("the operator's root is published", async || cluster.published_bundle().await == root).await;
    cluster
}

async fn verdict(caller: &Identity, proxy: SocketAddr) -> Verdict {
    Client::mtls(caller).get(proxy, "/").await.verdict()
}

async fn wait_refused(caller: &Identity, proxy: SocketAddr) {
    eventually("the caller is refused", async || verdict(caller, proxy).await == Verdict::Closed).await;
}

/// An Envoy on plaintext ADS, whose cert dir has the three files and no more.
async fn hand_started(cluster: &Cluster, identity: &Identity) -> (SocketAddr, (Envoy, App, Folder)) {
    let (host, certs) = (Loopback::unique(), Folder::new());
    identity.write_to(&certs);
    let (app, listen) = (App::http(host.port(8080)).await, host.port(8443));
    let flags =
        format!("--workload=shop/orders --listen={listen}=8080 --app-host={host} --cert-dir={}", certs.as_str());
    let envoy = Envoy::start(&cluster.rbacd.bootstrap(&flags.split(' ').collect::<Vec<_>>()).await).await;
    (listen, (envoy, app, certs))
}

#[tokio::test]
async fn running_proxies_refuse_a_revoked_caller_and_end_its_connection() {
    let root = OpensslCa::root("root");
    let ca = root.intermediate("mesh");
    let cluster = cluster_under(&ca).await;
    let (good, stolen) = (ca.issue(CLIENT), ca.issue(CLIENT));
    let orders = cluster.enrol("orders").await;
    let (by_hand, _running) = hand_started(&cluster, &ca.issue(ORDERS)).await;
    let mut open = Client::mtls(&stolen).http1(orders.addr()).await;
    assert_eq!(open.get("/").await.verdict(), Verdict::Allow);
    assert_eq!(verdict(&stolen, by_hand).await, Verdict::Allow);

    ca.revoke(&stolen.cert_chain);
    put(&cluster, &ca, Some(&(root.list() + &ca.list()))).await;
    for proxy in [orders.addr(), by_hand] {
        wait_refused(&stolen, proxy).await;
        eventually("another caller passes", async || verdict(&good, proxy).await == Verdict::Allow).await;
    }
    eventually("its connection ends", async || open.get("/").await.verdict() == Verdict::Closed).await;
    eventually("both lists are published", async || {
        let published = cluster.kube.get(&["configmap/rbacd-root-cert", "-n=istio-system"]).await;
        published["data"]["ca-crl.pem"].as_str().is_some_and(|lists| lists.matches("BEGIN X509 CRL").count() == 2)
    })
    .await;
    let expiry = cluster.rbacd.metric("rbacd_certificate_expiry_timestamp_seconds", &[("certificate", "crl")]).await;
    assert!(expiry.unwrap() > jiff::Timestamp::now().as_second() as f64 + 86_400.0);

    let thief = Envoy::spawn(&bootstrap_with(&orders, Some(stolen))).await;
    eventually("ADS refuses it too", async || cluster.refusals("revoked_certificate").await > 0.0).await;
    assert_eq!(thief.admin_get("/listeners").await, "");
}

#[tokio::test]
async fn neither_a_restart_nor_a_broken_list_lets_a_revoked_caller_back_in() {
    let ca = OpensslCa::root("root");
    let mut cluster = cluster_under(&ca).await;
    let (good, stolen) = (ca.issue(CLIENT), ca.issue(CLIENT));
    ca.revoke(&stolen.cert_chain);
    put(&cluster, &ca, Some(&ca.list())).await;
    let (proxy, (envoy, _app, _certs)) = hand_started(&cluster, &ca.issue(ORDERS)).await;
    wait_refused(&stolen, proxy).await;
    cluster.rbacd.run(&["wait"]).await.expect_success();

    let listeners_changed = envoy.stat("listener_manager.listener_modified").await;
    cluster.rbacd.restart().await;
    cluster.rbacd.run(&["wait"]).await.expect_success();
    assert_eq!(envoy.stat("listener_manager.listener_modified").await, listeners_changed);

    put(&cluster, &ca, Some("")).await;
    cluster.rbacd.process().wait_for_log("ca-crl.pem: it holds no PEM revocation list").await;
    assert_eq!(cluster.rbacd.metric("rbacd_ca_secret_usable", &[]).await, Some(0.0));
    assert_eq!((verdict(&stolen, proxy).await, verdict(&good, proxy).await), (Verdict::Closed, Verdict::Allow));

    cluster.rbacd.kill().await;
    cluster.rbacd.respawn().await;
    assert_eq!(cluster.rbacd.process().exited().await.code(), Some(1));
    assert_eq!((verdict(&stolen, proxy).await, verdict(&good, proxy).await), (Verdict::Closed, Verdict::Allow));
}

#[tokio::test]
async fn an_agent_under_a_revoked_ca_gets_the_list_and_then_a_certificate_of_the_next() {
    let root = OpensslCa::root("root");
    let (old, new) = (root.intermediate("old"), root.intermediate("new"));
    let cluster = cluster_under(&old).await;
    let orders = cluster.enrol("orders").await;
    let forged = old.issue(CLIENT);
    assert_eq!(verdict(&forged, orders.addr()).await, Verdict::Allow);

    root.revoke(&old.certificate());
    put(&cluster, &old, Some(&(root.list() + &old.list()))).await;
    wait_refused(&forged, orders.addr()).await;
    orders.process.wait_for_log("the CA's certificate is revoked by ca-crl.pem").await;
    assert_eq!(cluster.rbacd.metric("rbacd_ca_secret_usable", &[]).await, Some(0.0));

    put(&cluster, &new, Some(&(root.list() + &new.list()))).await;
    eventually("the agent renews", async || orders.identity().cert_chain.contains(&new.certificate())).await;
    orders.wait_verdict(&new.issue(CLIENT), Verdict::Allow).await;
    assert_eq!(verdict(&forged, orders.addr()).await, Verdict::Closed);
}

/// The server here stands for one that was set up with the stolen key of a CA.
#[tokio::test]
async fn neither_the_agent_nor_envoy_trusts_an_rbacd_under_a_revoked_ca() {
    let root = OpensslCa::root("root");
    let ca = root.intermediate("stolen");
    let mut cluster = cluster_under(&ca).await;
    let orders = cluster.enrol("orders").await;
    root.revoke(&ca.certificate());
    orders.files.write("ca-crl.pem", root.list() + &ca.list());
    orders.process.wait_for_log("invalid peer certificate: Revoked").await;
    assert_eq!(cluster.rbacd.metric("rbacd_certificates_issued_total", &[]).await, Some(1.0));

    cluster.rbacd.restart().await;
    let failures = async || orders.envoy_admin("/stats?filter=rbacd-xds.ssl.fail_verify_error").await.unwrap();
    eventually("Envoy refuses", async || !failures().await.ends_with(": 0\n")).await;
    assert!(!cluster.rbacd.get_text("/v1/proxies").await.contains("shop/orders"));
}

#[tokio::test]
async fn a_cert_dir_from_a_lab_ca_carries_its_lists() {
    let (ca, policies, certs, host) = (OpensslCa::root("lab"), Folder::new(), Folder::new(), Loopback::unique());
    policies.write("shop.yaml", MANIFESTS);
    let rbacd = Rbacd::new(env!("CARGO_BIN_EXE_rbacd")).files(policies.path()).start().await;
    let (good, stolen) = (ca.issue(CLIENT), ca.issue(CLIENT));
    ca.revoke(&stolen.cert_chain);
    ca.folder.write("ca-crl.pem", ca.list());
    let issue = ["cert", "shop/orders", "--ca-dir", ca.folder.as_str(), "--cert-dir", certs.as_str()];
    rbacd.run(&issue).await.expect_success();
    let (_app, proxy) = (App::http(host.port(8080)).await, host.port(8443));
    let flags = format!("--workload=shop/orders --listen={proxy}=8080 --app-host={host} --cert-dir={}", certs.as_str());
    let _envoy = Envoy::start(&rbacd.bootstrap(&flags.split(' ').collect::<Vec<_>>()).await).await;
    assert_eq!((verdict(&stolen, proxy).await, verdict(&good, proxy).await), (Verdict::Closed, Verdict::Allow));
}
