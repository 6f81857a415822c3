use rbacd_testkit::{
    App, Client,
    Verdict::{Allow, Closed},
    client_hello, eventually, in_time,
};
use serde_json::json;
use tokio::io::AsyncReadExt;

use super::{FRONT, Shop, Wire};
use crate::site::{OTHER_TCP, SNIFFED, TCP, policy, resource};

async fn database() -> (Shop, App) {
    let shop = Shop::start_with(|_, service| service["spec"]["ports"][1]["name"] = "mysql".into()).await;
    let app = App::greeting(shop.apps.port(TCP)).await;
    (shop, app)
}

#[tokio::test]
async fn a_silent_plaintext_caller_is_greeted_if_the_policy_admits_plaintext() {
    let (shop, app) = database().await;
    let listen = async |caller: Client| caller.tcp(shop.site.host.proxy(TCP)).await.greeting().await;
    assert_eq!((listen(Client::plaintext()).await, listen(shop.front()).await), (Allow, Allow));
    let notes = shop.explain(TCP, &[]).await["notes"].to_string();
    assert!(notes.contains("hears it after 1s") && !notes.contains("hangs"), "{notes}");
    assert!(shop.explain(TCP, &["--verdicts=istio"]).await["notes"].to_string().contains("hangs"));

    shop.site.apply(&[policy("front", "ALLOW", json!([{"from": [{"source": {"principals": [FRONT]}}]}]))]).await;
    assert_eq!((listen(Client::plaintext()).await, app.connections()), (Closed, 2));
    assert_eq!(listen(shop.front()).await, Allow);
}

#[tokio::test]
async fn a_late_handshake_gains_nothing() {
    let (shop, app) = database().await;
    let hello = client_hello("console.test", 0);
    let record = [&[22, 3, 1, 0, hello.len() as u8], &hello[..]].concat();
    for (action, rule) in [
        ("ALLOW", json!({"from": [{"source": {"principals": ["*"]}}]})),
        ("DENY", json!({"when": [{"key": "connection.sni", "values": ["console.test"]}]})),
    ] {
        shop.site.apply(&[policy("rule", action, json!([rule]))]).await;
        let timeouts = format!("listener.{}_{}.downstream_pre_cx_timeout", shop.site.host.ip, TCP + 10_000);
        let before = shop.envoy.stat(&timeouts).await;
        let mut late = Client::plaintext().tcp(shop.site.host.proxy(TCP)).await;
        late.send(&record[..3]).await;
        eventually("the proxy stops waiting", async || shop.envoy.stat(&timeouts).await > before).await;
        late.send(&record[3..]).await;
        assert_eq!((late.greeting().await, app.connections()), (Closed, 0), "{action}");
    }
}

#[tokio::test]
async fn a_caller_that_sends_and_closes_at_once_is_heard() {
    let shop = Shop::start().await;
    let spec = json!({"selector": {"matchLabels": {"app": "orders"}}, "portLevelMtls": {"9001": {"mode": "DISABLE"}}});
    let ours = policy("ours", "ALLOW", json!([{"from": [{"source": {"ipBlocks": ["127.0.0.0/8"]}}]}]));
    shop.site.apply(&[resource("PeerAuthentication", "off", spec), ours]).await;
    for (caller, port) in [(shop.front(), SNIFFED), (shop.front(), TCP), (Client::plaintext(), OTHER_TCP)] {
        let app = shop.listen(port).await;
        // The last is larger than what the proxy reads before it dials.
        for size in [1, 5, 100, 40_000].repeat(5) {
            let (message, mut heard) = (vec![b'x'; size], Vec::new());
            caller.tcp(shop.site.host.proxy(port)).await.send(&message).await;
            in_time("the message", Wire::accept(&app).await.0.read_to_end(&mut heard)).await.unwrap();
            assert_eq!(heard.len(), size, "{port}");
        }
    }
}
