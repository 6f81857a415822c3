use rbacd_testkit::{
    Authorizer, Client, Loopback,
    Verdict::{Allow, Closed},
};
use serde_json::{Value, json};

use super::{FRONT, Feed, Proxy, from};
use crate::{
    evidence::reported,
    site::{TCP, resource},
};

/// The authorizer is not asked about it.
const TRUSTED: &str = "127.0.0.7";

fn custom(rules: Value) -> Value {
    resource("AuthorizationPolicy", "ask", json!({"action": "CUSTOM", "provider": {"name": "gate"}, "rules": rules}))
}

async fn start(proxy: Proxy, fail_open: bool) -> (Feed, Authorizer) {
    let authorizer = Authorizer::grpc(Loopback::unique().port(7002)).await;
    let service = json!({"service": authorizer.addr().ip(), "port": 7002, "failOpen": fail_open});
    let mesh = json!({"extensionProviders": [{"name": "gate", "envoyExtAuthzGrpc": service}]});
    let feed = Feed::start(proxy, mesh).await;
    feed.site.apply(&[custom(from(json!({"notIpBlocks": [TRUSTED]})))]).await;
    (feed, authorizer)
}

#[tokio::test]
async fn the_authorizer_decides_a_silent_caller() {
    let (feed, authorizer) = start(Proxy::Meshed, false).await;
    let front = feed.caller(FRONT).sni("db.shop.test");
    assert_eq!((feed.listen(&front, TCP).await, feed.dialled(), authorizer.calls()), (Closed, 0, 1));
    reported(&feed.site.rbacd, &["1 denied 9000 front istio-ext-authz-gate-[ask][0]"]).await;
    assert_eq!(
        (feed.listen(&front.clone().source_ip(TRUSTED.parse().unwrap()), TCP).await, authorizer.calls()),
        (Allow, 1)
    );

    authorizer.approve_tcp(true);
    let mut open = front.tcp(feed.site.host.proxy(TCP)).await;
    assert_eq!((open.greeting().await, open.round_trip().await), (Allow, Allow));
    let checks = authorizer.tcp_checks();
    assert_eq!(checks[1], checks[2], "the question before the dial is the one that Envoy's own filter asks");

    authorizer.stop().await;
    assert_eq!((feed.listen(&front, TCP).await, feed.dialled()), (Closed, 2));
    let modified = feed.envoy.stat("listener_manager.listener_modified").await;
    feed.site.apply(&[]).await;
    assert_eq!(open.round_trip().await, Allow);
    assert_eq!(feed.envoy.stat("listener_manager.listener_modified").await, modified, "widening drains nothing");
}

#[tokio::test]
async fn an_authorizer_that_fails_open_still_refuses_while_it_answers() {
    let (feed, authorizer) = start(Proxy::WithoutCertificates, true).await;
    let caller = Client::plaintext();
    assert_eq!((feed.listen(&caller, TCP).await, feed.dialled()), (Closed, 0));
    authorizer.approve_tcp(true);
    let mut open = caller.tcp(feed.site.host.proxy(TCP)).await;
    assert_eq!((open.greeting().await, open.round_trip().await), (Allow, Allow));
    let checks = authorizer.tcp_checks();
    assert_eq!(checks[1], checks[2]);
    authorizer.stop().await;
    assert_eq!(feed.listen(&caller, TCP).await, Allow);
}

#[tokio::test]
async fn an_envoy_without_internal_listeners_dials_only_once_it_has_asked_at_the_first_byte() {
    let (feed, authorizer) = start(Proxy::OfFormat1, false).await;
    for (approves, expected) in [(false, (Closed, 0)), (true, (Allow, 1))] {
        authorizer.approve_tcp(approves);
        let mut open = feed.caller(FRONT).tcp(feed.site.host.proxy(TCP)).await;
        assert_eq!((open.answer_to(b"hello").await, feed.dialled()), expected);
    }
}
