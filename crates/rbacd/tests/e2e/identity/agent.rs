//! The life of an agent, from refusal to drain.

use rbacd_testkit::{Client, Process, Request, Signal, Verdict, eventually};
use serde_json::json;

use super::{cluster::Cluster, read};

#[tokio::test]
async fn an_agent_enrols_and_its_envoy_enforces() {
    let (cluster, orders) = Cluster::with_orders().await;
    orders.wait_verdict(&orders.identity(), Verdict::Allow).await;
    let connection = Client::mtls(&orders.identity()).http1(orders.addr()).await;
    assert_eq!(connection.server_certificate().unwrap().uri_sans(), ["spiffe://cluster.local/ns/shop/sa/orders"]);
    assert_eq!(Client::plaintext().get(orders.addr(), "/").await.verdict(), Verdict::Deny);
    for certificate in ["root", "issuer", "server"] {
        let expiry =
            cluster.rbacd.metric("rbacd_certificate_expiry_timestamp_seconds", &[("certificate", certificate)]).await;
        assert!(expiry.unwrap() > jiff::Timestamp::now().as_second() as f64 + 3600.0, "{certificate}");
    }
}

#[tokio::test]
async fn an_agent_shows_its_traffic_and_nothing_else_of_envoy() {
    let (_cluster, orders) = Cluster::with_orders().await;
    orders.wait_verdict(&orders.identity(), Verdict::Allow).await;
    assert_eq!(Client::plaintext().get(orders.addr(), "/").await.verdict(), Verdict::Deny);
    let reply = orders.status_page("/stats/prometheus?filter=.&format=json").await;
    let samples = Vec::from_iter(reply.body().lines().filter(|line| !line.is_empty() && !line.starts_with('#')));
    let is_traffic = |line: &&str| line.starts_with("envoy_http_downstream_rq_") || line.starts_with("envoy_tcp_");
    assert!(samples.iter().all(is_traffic), "{}", reply.body());
    for (name, label) in [("total", ""), ("xx", r#"class="4""#), ("time_bucket", "le=")] {
        let name = format!("envoy_http_downstream_rq_{name}{{");
        let fits = |line: &&str| line.starts_with(&name) && line.contains(label) && line.contains(r#"port="8080""#);
        assert!(samples.iter().any(fits), "{name} is not in {}", reply.body());
    }
    for route in ["/stats", "/config_dump", "/stats/prometheus/../../certs"] {
        assert_eq!(orders.status_page(route).await.status(), Some(404), "{route}");
    }
}

#[tokio::test]
async fn an_agent_reports_its_counts_while_it_runs_and_before_it_ends() {
    let (cluster, orders) = Cluster::with_orders().await;
    let counted = async || cluster.rbacd.get_json("/v1/unused").await["used"][0]["requests"].clone();
    orders.wait_verdict(&orders.identity(), Verdict::Allow).await;
    eventually("the rule is in use", async || counted().await == 1).await;

    assert_eq!(Client::mtls(&orders.identity()).get(orders.addr(), "/").await.verdict(), Verdict::Allow);
    assert!(orders.process.terminate().await.success());
    assert_eq!(counted().await, 2);
}

#[tokio::test]
async fn two_agents_cannot_share_a_folder() {
    let (_cluster, mut orders) = Cluster::with_orders().await;
    let twin = Process::spawn(&mut orders.command);
    assert_eq!(twin.exited().await.code(), Some(1));
    assert!(twin.log().contains("another agent uses"), "{}", twin.log());
}

#[tokio::test]
async fn an_agent_outlives_rbacd_and_drains_when_stopped() {
    let (cluster, orders) = Cluster::with_orders().await;
    orders.wait_verdict(&orders.identity(), Verdict::Allow).await;
    let mut connection = Client::mtls(&orders.identity()).http1(orders.addr()).await;
    assert_eq!(connection.send(&Request::get("/")).await.verdict(), Verdict::Allow);
    assert!(cluster.rbacd.process().terminate().await.success());
    assert_eq!(orders.readiness().await, Ok(()), "Envoy enforces without rbacd");

    orders.process.signal(Signal::TERM);
    orders.process.eventually("drains", async || orders.readiness().await.is_err()).await;
    assert_eq!(connection.send(&Request::get("/")).await.verdict(), Verdict::Allow);
    drop(connection);
    assert!(orders.process.exited().await.success());
    assert!(!orders.process.log().contains("still open"), "it leaves with the last connection");
    assert_eq!(orders.envoy_admin("/ready").await, None);
}

/// The root is written between these two lines of the log.
#[tokio::test]
async fn a_server_killed_as_it_makes_the_root_leaves_one_or_none() {
    let mut cluster = Cluster::start(&[]).await;
    let stored_root = "get secret rbacd-ca -n istio-system --ignore-not-found -o=jsonpath={.data.root-cert\\.pem}";
    for moment in ["loaded", "made a self-signed root"] {
        cluster.rbacd.kill().await;
        cluster.kubectl("delete -n istio-system --ignore-not-found secret/rbacd-ca configmap/rbacd-root-cert").await;
        cluster.rbacd.respawn().await;
        cluster.rbacd.process().wait_for_log(moment).await;
        cluster.rbacd.kill().await;
        let left = cluster.kubectl(stored_root).await;
        cluster.rbacd.restart().await;
        assert!(cluster.kubectl(stored_root).await == left || (left.is_empty() && moment == "loaded"), "{moment}");
        cluster.published_bundle().await;
    }
}

#[tokio::test]
async fn a_rejected_first_filter_is_not_ready() {
    let cluster = Cluster::start(&[]).await;
    cluster.allow(json!({"namespaces": ["sho*"]})).await;
    // The policy's rule is a regex, and this Envoy accepts only the listener's own short one.
    let layer = json!({"name": "short-regex", "static_layer": {"re2.max_program_size.error_level": 10}});
    let overlay = json!({"layered_runtime": {"layers": [layer]}}).to_string();
    let (token, roots) = (cluster.token("shop", "client", "rbacd").await, cluster.published_bundle().await);
    let agent = cluster.spawn_agent("shop/client", &token, &roots, &["--config-yaml", &overlay]).await;
    let claims_to_be_ready = async || agent.envoy_admin("/ready").await.is_some_and(|state| state.trim() == "LIVE");
    agent.process.eventually("has a live Envoy", claims_to_be_ready).await;
    assert!(agent.readiness().await.unwrap_err().contains("rbacd.http.8080.update_success is 0"));

    cluster.allow(json!({"principals": ["cluster.local/ns/shop/sa/orders"]})).await;
    agent.wait_ready().await;
}

#[tokio::test]
async fn the_agent_and_envoy_end_together() {
    let cluster = Cluster::start(&[]).await;
    let mut agent = cluster.enrol("client").await;
    agent.signal_envoy(Signal::KILL);
    assert_eq!(agent.process.exited().await.code(), Some(1));
    assert!(agent.process.log().contains("Envoy ended by itself"));

    agent.process = Process::spawn(&mut agent.command);
    agent.wait_ready().await;
    agent.process.kill().await;
    eventually("Envoy is gone too", async || agent.envoy_admin("/ready").await.is_none()).await;
}

#[tokio::test]
async fn no_secret_is_shown() {
    let (cluster, agent) = Cluster::with_orders().await;
    agent.wait_verdict(&agent.identity(), Verdict::Allow).await;
    let (token, key) = (read(agent.files.path().join("token")), agent.identity().key);
    let secrets = [token.trim().rsplit('.').next().unwrap(), key.lines().nth(2).unwrap(), "PRIVATE KEY", "eyJhbGci"];
    for text in [
        cluster.rbacd.process().log(),
        cluster.rbacd.get_text("/v1/proxies").await,
        agent.process.log(),
        agent.envoy_admin("/config_dump").await.unwrap(),
    ] {
        assert_eq!(secrets.iter().position(|secret| text.contains(secret)), None);
    }
}
