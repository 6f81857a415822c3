//! The documented listeners in `examples/own-listeners`.

use rbacd_testkit::{
    App, Ca, Client, Envoy, Loopback, Request, Verdict,
    static_config::{credentials, extension},
};
use serde_json::{Value, json};

use crate::site::{HTTP, Site, TCP, paths, policy, proxy_in_state};

const EXAMPLE: &str = include_str!("../../../../examples/own-listeners/listeners.yaml");

pub async fn bootstrap(site: &Site) -> Value {
    let port = |port| site.host.proxy(port).port().to_string();
    let ours = EXAMPLE.replace("127.0.0.1", &site.host.ip.to_string()).replace("8110", &HTTP.to_string());
    let ours: Value = serde_saphyr::from_str(&ours.replace("10087", &port(HTTP)).replace("10088", &port(TCP))).unwrap();
    let mut bootstrap = site.rbacd.bootstrap(&["--workload=shop/orders"]).await;
    let resources = &mut bootstrap["static_resources"];
    resources["listeners"] = ours["static_resources"]["listeners"].clone();
    resources["clusters"]
        .as_array_mut()
        .unwrap()
        .extend(ours["static_resources"]["clusters"].as_array().unwrap().clone());
    bootstrap
}

#[tokio::test]
async fn no_spelling_gets_past_a_deny() {
    let no_delete = json!([{"to": [{"operation": {"ports": [HTTP.to_string()], "methods": ["DELETE"]}}]}]);
    let site = Site::start(&[policy("admin", "DENY", paths(&["/admin"])), policy("delete", "DENY", no_delete)]).await;
    let _envoy = Envoy::start(&bootstrap(&site).await).await;
    site.wait().await;
    assert_eq!(site.host.get("/").await, Verdict::Allow);
    for path in
        ["/admin", "/x/../admin", "/%61dmin", "//admin", "/x/..%2fadmin", "/x/%2e%2e/admin", "/admin#x", "/admin?x"]
    {
        assert_eq!(site.host.get(path).await, Verdict::Deny, "{path}");
    }
    let http2 = Client::plaintext().http2(site.host.proxy(HTTP)).await;
    assert_eq!(http2.send(&Request::new("delete", "/")).await.verdict(), Verdict::Deny);

    let connect = async || Client::plaintext().tcp(site.host.proxy(TCP)).await.round_trip().await;
    assert_eq!(connect().await, Verdict::Allow);
    site.apply(&[policy("admin", "ALLOW", json!([])), policy("delete", "ALLOW", json!([]))]).await;
    assert_eq!((connect().await, site.host.get("/").await), (Verdict::Closed, Verdict::Deny));
    assert!(site.rbacd.run(&["wait", "--drained"]).await.expect_code(1).stdout.contains("cannot drain"));
}

#[tokio::test]
async fn a_tcp_listener_that_leaves_out_a_filter_stays_closed() {
    let site = Site::start(&[]).await;
    let mut bootstrap = bootstrap(&site).await;
    bootstrap["static_resources"]["listeners"][1]["filter_chains"][0]["filters"].as_array_mut().unwrap().remove(3);
    let envoy = Envoy::spawn(&bootstrap).await;
    rbacd_testkit::eventually("status names the fault", async || {
        proxy_in_state(&site.rbacd, "STALE").await["message"]
            .as_str()
            .is_some_and(|message| message.contains("rbacd.tcp.9000.*"))
    })
    .await;
    assert!(!envoy.is_ready().await);
}

#[tokio::test]
async fn the_gate_decides_a_silent_caller_with_or_without_tls() {
    const FRONT: &str = "cluster.local/ns/web/sa/front";
    let from = json!([{"source": {"principals": [FRONT]}}, {"source": {"ipBlocks": ["127.0.0.7"]}}]);
    let (site, ca) = (Site::start(&[policy("feed", "ALLOW", json!([{"from": from}]))]).await, Ca::new());
    let app = App::greeting(Loopback::unique().port(TCP)).await;
    let tls = json!({"require_client_certificate": true, "common_tls_context": credentials(&ca.issue("a/b"))});
    let tls = extension("transport_sockets.tls.v3.DownstreamTlsContext", tls);
    for (socket, admitted, refused) in [
        (Value::Null, Client::plaintext().source_ip([127, 0, 0, 7].into()), Client::plaintext()),
        (tls, Client::mtls(&ca.issue(FRONT)), Client::mtls(&ca.issue("cluster.local/ns/a/sa/b"))),
    ] {
        let mut bootstrap = bootstrap(&site).await;
        let resources = &mut bootstrap["static_resources"];
        resources["listeners"][1]["filter_chains"][0]["transport_socket"] = socket;
        resources["clusters"][3] = rbacd_testkit::static_config::cluster("database", app.addr());
        let (envoy, before) = (Envoy::start(&bootstrap).await, app.connections());
        assert_eq!(refused.tcp(site.host.proxy(TCP)).await.greeting().await, Verdict::Closed);
        assert_eq!(admitted.tcp(site.host.proxy(TCP)).await.greeting().await, Verdict::Allow);
        assert_eq!(app.connections(), before + 1);
        envoy.process().kill().await;
    }
}

#[tokio::test]
async fn a_tcp_listener_without_the_gate_is_served() {
    let site = Site::start(&[]).await;
    let mut bootstrap = bootstrap(&site).await;
    bootstrap["static_resources"]["listeners"][1]["filter_chains"][0]["filters"].as_array_mut().unwrap().remove(0);
    let _envoy = Envoy::start(&bootstrap).await;
    site.wait().await;
    let connect = async || Client::plaintext().tcp(site.host.proxy(TCP)).await.round_trip().await;
    assert_eq!(connect().await, Verdict::Allow);
    site.apply(&[policy("nobody", "ALLOW", json!([]))]).await;
    assert_eq!(connect().await, Verdict::Closed);
}
