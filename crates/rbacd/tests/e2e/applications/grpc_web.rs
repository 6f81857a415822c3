use rbacd_testkit::{App, Client, Request};
use serde_json::Value;

use super::{Shop, when};
use crate::site::{HTTP, SNIFFED, paths, policy};

const GRPC: &str = "application/grpc";
const WEB: &str = "application/grpc-web+proto";

async fn start() -> Shop {
    Shop::start_with(|_, service| service["spec"]["ports"][0]["name"] = "grpc-web-ui".into()).await
}

fn call(content_type: &str) -> Request {
    Request::post("/shop.Orders/List").header("content-type", content_type).header("content-length", "0")
}

#[tokio::test]
async fn only_a_declared_port_translates() {
    let shop = start().await;
    let _apps = (App::http(shop.apps.port(HTTP)).await, App::http(shop.apps.port(SNIFFED)).await);
    let reply = Client::plaintext().send(shop.site.host.proxy(HTTP), &call(WEB)).await;
    assert_eq!(reply.header("content-type"), Some(WEB));
    // Envoy moves an answer that is not gRPC into this header.
    let seen: Value = serde_json::from_str(reply.header("grpc-message").unwrap()).unwrap();
    assert_eq!(seen["headers"]["content-type"], GRPC);

    let reply = Client::plaintext().send(shop.site.host.proxy(SNIFFED), &call(WEB)).await;
    assert_eq!(reply.json()["headers"]["content-type"], WEB);
}

#[tokio::test]
async fn a_call_is_blocked_as_it_was_sent_and_as_it_would_arrive() {
    let shop = start().await;
    let app = App::http(shop.apps.port(HTTP)).await;
    for (action, rules, passes) in [
        ("DENY", paths(&["/shop.Orders/*"]), false),
        ("DENY", when("content-type", "values", GRPC), false),
        ("DENY", when("Content-Type", "values", "*/grpc"), false),
        ("DENY", when("content-type", "values", "application/grpc-web*"), false),
        ("DENY", when("content-type", "notValues", "application/grpc-web*"), true),
        ("ALLOW", when("content-type", "notValues", GRPC), false),
        ("ALLOW", when("content-type", "values", "application/grpc-web*"), true),
    ] {
        shop.site.apply(&[policy("types", action, rules.clone())]).await;
        for content_type in [WEB, "application/grpc-web-text"] {
            let before = app.requests();
            let reply = Client::plaintext().send(shop.site.host.proxy(HTTP), &call(content_type)).await;
            let header = format!("--header=content-type: {content_type}");
            let answer = shop.explain(HTTP, &["--method=POST", "--path=/shop.Orders/List", &header]).await;
            let expected = if passes { (Some(200), 1, Some("allow")) } else { (Some(403), 0, Some("deny")) };
            let real = (reply.status(), app.requests() - before, answer["decision"].as_str());
            assert_eq!(real, expected, "{action} {rules} {content_type}");
        }
    }
}
