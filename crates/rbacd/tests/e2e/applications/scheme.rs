use rbacd_testkit::{App, Request, Verdict};
use serde_json::json;

use super::{FRONT, Shop, when};
use crate::site::{HTTP, SNIFFED, policy};

const HEADER: &str = "x-forwarded-proto";

#[tokio::test]
async fn a_meshed_call_is_plain_http_unless_an_ingress_says_otherwise() {
    for (annotations, relayed) in [
        (json!({}), "https"),
        (json!({"rbacd.io/trusted-proxy-hops": "1"}), "https"),
        (json!({"rbacd.io/trusted-proxy-hops": "0"}), "http"),
    ] {
        let shop = Shop::annotated(annotations).await;
        let _apps = (App::http(shop.apps.port(HTTP)).await, App::http(shop.apps.port(SNIFFED)).await);
        let (proxy, front) = (|port| shop.site.host.proxy(port), shop.front());
        let only_tcp = front.clone().alpn(&["istio"]);
        for (request, expected) in [(Request::get("/"), "http"), (Request::get("/").header(HEADER, "https"), relayed)] {
            for reply in [
                front.send(proxy(HTTP), &request).await,
                front.send(proxy(SNIFFED), &request).await,
                only_tcp.send(proxy(HTTP), &request).await,
                only_tcp.http2(proxy(HTTP)).await.send(&request).await,
            ] {
                assert_eq!(reply.json()["headers"][HEADER], expected);
            }
        }

        for name in [HEADER, ":scheme"] {
            shop.site.apply(&[policy("plain", "DENY", when(name, "values", "http"))]).await;
            assert_eq!(front.get(proxy(HTTP), "/").await.verdict(), Verdict::Deny, "{name}");
            assert_eq!(shop.explain(HTTP, &["--from", FRONT]).await["decision"], "deny", "{name}");
        }
    }
}
