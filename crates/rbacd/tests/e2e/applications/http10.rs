use rbacd_testkit::{App, JwtIssuer};
use serde_json::{Value, json};

use super::{Shop, Wire};
use crate::site::{HTTP, SNIFFED, policy, resource};

#[tokio::test]
async fn http_1_0_meets_the_same_rules() {
    let shop = Shop::start().await;
    let _apps = (App::http(shop.apps.port(HTTP)).await, App::http(shop.apps.port(SNIFFED)).await);
    let to = |operations: Value| json!([{"to": operations}]);
    let open = to(json!([{"operation": {"hosts": ["shop.test", "localhost"]}}, {"operation": {"paths": ["/health"]}}]));
    let closed = to(json!([{"operation": {"paths": ["/admin"]}}, {"operation": {"hosts": ["admin.test"]}}]));
    shop.site.apply(&[policy("open", "ALLOW", open), policy("closed", "DENY", closed)]).await;
    for port in [HTTP, SNIFFED] {
        for (head, status) in [
            ("GET /health HTTP/1.0\r\n", 200),
            ("GET / HTTP/1.0\r\nhost: shop.test\r\n", 200),
            ("GET / HTTP/1.0\r\n", 403),
            ("GET /x/../admin HTTP/1.0\r\nhost: shop.test\r\n", 403),
            ("GET /health HTTP/1.0\r\nhost: admin.test\r\n", 403),
            ("GET http://admin.test/health HTTP/1.0\r\n", 403),
            ("GET http://admin.test/ HTTP/1.0\r\nhost: shop.test\r\n", 403),
            ("GET /admin\r\n", 403),
            ("GET /health HTTP/1.1\r\n", 400),
        ] {
            assert_eq!(shop.call(port, &format!("{head}\r\n")).await.status().await, Some(status), "{port}: {head}");
        }
    }

    let rule = json!({"issuer": "login", "jwks": JwtIssuer::new("login").jwks(), "presence": "REQUIRED"});
    shop.site.apply(&[resource("RequestAuthentication", "login", json!({"jwtRules": [rule]}))]).await;
    assert_eq!(shop.call(SNIFFED, "GET / HTTP/1.0\r\n\r\n").await.status().await, Some(401));
}

#[tokio::test]
async fn the_application_gets_the_host_that_the_rules_saw() {
    let shop = Shop::start().await;
    let app = shop.listen(SNIFFED).await;
    let _caller = shop.call(SNIFFED, "GET / HTTP/1.0\r\nx-forwarded-client-cert: forged\r\n\r\n").await;
    let head = Wire::accept(&app).await.head().await;
    assert!(head.contains("host: no-host.invalid\r\n") && !head.contains("forged"), "{head}");
}
