//! Who gets no certificate, and who gets no configuration.

use rbacd_testkit::{Ca, Envoy, Identity, Loopback, Pod, eventually};
use serde_json::{Value, json};

use super::{
    cluster::{Agent, Cluster},
    read,
};

#[tokio::test]
async fn only_a_live_token_for_rbacd_earns_a_certificate() {
    let cluster = Cluster::start(&[]).await;
    let (good, roots) = (cluster.token("shop", "orders", "rbacd").await, cluster.published_bundle().await);
    let refused = async |token: &str, reason: &str, words: &str| {
        let before = cluster.refusals(reason).await;
        let agent = cluster.spawn_agent("shop/orders", token, &roots, &[]).await;
        agent.process.wait_for_log(words).await;
        assert!(cluster.refusals(reason).await > before, "{reason}");
        assert_eq!(agent.readiness().await, Err("not ready: there is no certificate yet\n".to_owned()));
        assert!(!agent.has_certificate());
        agent
    };
    refused("", "no_token", "has no bearer token").await;
    let marked = cluster.spawn_agent("shop/orders", &format!("\u{feff}{good}"), &roots, &[]).await;
    marked.process.wait_for_log("it must hold one token on one line, in plain ASCII").await;
    refused("not-a-token", "invalid_token", "does not accept the token").await;
    refused(&cluster.token("shop", "orders", "vault").await, "wrong_audience", "not issued for the audience").await;
    refused(&cluster.kubectl("create token orders -n shop").await, "wrong_audience", "not issued for the audience")
        .await;

    // The agent recovers by itself once the file holds a good token.
    let late = refused(&cluster.kube.expired(&good), "expired_token", "the token has expired").await;
    late.files.write("token", &good);
    late.wait_ready().await;
    drop(late);

    // The first use puts the token into TokenReview's cache.
    let pod = Pod::new("shop", "brief").service_account("brief");
    cluster.kube.create_pod(&pod).await;
    let token = cluster.token("shop", "brief", "rbacd").await;
    cluster.spawn_agent("shop/brief", &token, &roots, &[]).await.process.wait_for_log("got a certificate").await;
    cluster.kubectl("delete pod brief -n shop").await;
    refused(&token, "revoked_token", "was deleted or replaced").await;
    cluster.kube.create_pod(&pod).await;
    refused(&token, "revoked_token", "was deleted or replaced").await;

    // This one was never used, so TokenReview itself refuses it.
    let token = cluster.token("shop", "brief", "rbacd").await;
    cluster.kubectl("delete pod brief -n shop").await;
    refused(&token, "revoked_token", "was deleted or replaced").await;

    let doubting = cluster.spawn_agent("shop/orders", &good, &Ca::new().root_cert(), &[]).await;
    doubting.process.wait_for_log("UnknownIssuer").await;
    assert!(!doubting.has_certificate());
    let log = cluster.rbacd.process().log();
    assert!(!log.contains("eyJhbGci"), "a refused token is in the log");
}

#[tokio::test]
async fn a_proxy_gets_only_its_own_workload() {
    let cluster = Cluster::start(&[]).await;
    let (token, roots) = (cluster.token("shop", "orders", "rbacd").await, cluster.published_bundle().await);
    for other in ["shop/client", "bank/orders", "bank/missing"] {
        let before = cluster.refusals("other_workload").await;
        let agent = cluster.spawn_agent(other, &token, &roots, &[]).await;
        eventually(&format!("{other} is refused"), async || cluster.refusals("other_workload").await > before).await;
        // Another namespace must not even see such a proxy in its status.
        let is_listed = cluster.rbacd.get_text("/v1/proxies").await.contains(other);
        assert_eq!(is_listed, other.starts_with("shop/"));
        let reason = format!("its certificate is for account shop/orders, which {other} does not run as");
        cluster.rbacd.process().wait_for_log(&reason).await;
        if !is_listed {
            // Envoy logs a gRPC message as it was on the wire.
            agent.process.wait_for_log(&reason.replace(' ', "%20")).await;
        }
        assert!(agent.readiness().await.is_err());
        assert_eq!(agent.envoy_admin("/listeners").await.as_deref(), Some(""));
    }
}

#[tokio::test]
async fn ads_needs_this_meshs_certificate() {
    let (cluster, agent) = Cluster::with_orders().await;
    let foreign = Ca::new().issue("cluster.local/ns/shop/sa/orders");
    for (identity, reason) in [(None, "no_certificate"), (Some(foreign), "foreign_certificate")] {
        let envoy = Envoy::spawn(&bootstrap_with(&agent, identity)).await;
        eventually(reason, async || cluster.refusals(reason).await > 0.0).await;
        assert_eq!(envoy.admin_get("/listeners").await, "");
    }
}

#[tokio::test]
async fn envoy_checks_rbacds_name() {
    let (_cluster, agent) = Cluster::with_orders().await;
    let bootstrap = bootstrap_with(&agent, Some(agent.identity())).to_string();
    let envoy = Envoy::spawn(&serde_json::from_str(&bootstrap.replace("istio-system.svc", "other.svc")).unwrap()).await;
    eventually("Envoy refuses", async || envoy.stat("cluster.rbacd-xds.ssl.fail_verify_san").await > Some(0)).await;
    assert_eq!(envoy.admin_get("/listeners").await, "");
}

#[tokio::test]
async fn an_account_has_only_so_many_streams() {
    let cluster = Cluster::start(&["--max-streams-per-identity=1"]).await;
    let first = cluster.enrol("orders").await;
    let (token, roots) = (cluster.token("shop", "orders", "rbacd").await, cluster.published_bundle().await);
    let second = cluster.spawn_agent("shop/orders", &token, &roots, &[]).await;
    second.process.wait_for_log("--max-streams-per-identity").await;
    assert!(second.readiness().await.is_err());
    assert!(cluster.rbacd.metric("rbacd_limit_refusals_total", &[("limit", "streams_per_identity")]).await > Some(0.0));
    cluster.enrol("client").await;
    drop(first);
    second.wait_ready().await;
}

/// The agent's bootstrap for another Envoy, which shows `identity` to rbacd.
pub fn bootstrap_with(agent: &Agent, identity: Option<Identity>) -> Value {
    let mut bootstrap: Value = serde_json::from_str(&read(agent.work_dir().join("bootstrap.json"))).unwrap();
    bootstrap["admin"]["address"]["socket_address"]["address"] = json!(Loopback::unique().ip());
    let tls =
        &mut bootstrap["static_resources"]["clusters"][0]["transport_socket"]["typed_config"]["common_tls_context"];
    tls["tls_certificate_sds_secret_configs"] = json!([]);
    let inline = |Identity { cert_chain, key, .. }| json!({"certificate_chain": {"inline_string": cert_chain}, "private_key": {"inline_string": key}});
    tls["tls_certificates"] = identity.into_iter().map(inline).collect();
    bootstrap
}
