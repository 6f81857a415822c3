//! Explaining a row never contradicts what happened.

use rbacd_testkit::{JwtIssuer, Request, Verdict};
use serde_json::{Value, json};

use super::{Meshed, counted};
use crate::site::{HTTP, policy, resource};

fn when(path: &str, key: &str, value: &str) -> Value {
    let to = json!([{"operation": {"ports": [HTTP.to_string()], "paths": [path]}}]);
    json!({"to": to, "when": [{"key": key, "values": [value]}]})
}

async fn explained(mesh: &Meshed, path: &str) -> Value {
    let args = ["decisions", "--explain", "--path", path, "-o=json"];
    mesh.site.rbacd.run(&args).await.expect_success().json()
}

/// The decision, the deciding rule, and each rule that hangs on what was not kept.
fn gist(answer: &Value) -> Value {
    let hanging = answer["hangsOn"].as_array().unwrap().iter().map(|it| json!([it["rule"]["index"], it["unknown"]]));
    json!([answer["decision"], answer["rule"]["index"], Value::from_iter(hanging), answer["outdated"]])
}

#[tokio::test]
async fn a_refusal_names_envoy_s_rule_whatever_it_read() {
    let issuer = JwtIssuer::new("https://issuer.example");
    let tokens = json!({"jwtRules": [{"issuer": issuer.issuer(), "jwks": issuer.jwks()}]});
    let on_port =
        |operation: &str, value: &str| json!({"to": [{"operation": {"ports": ["8080"], operation: [value]}}]});
    let rules = json!([
        on_port("hosts", "admin.shop"),
        when("/header", "request.headers[x-debug]", "on"),
        when("/claim", "request.auth.claims[team]", "red"),
        when("/address", "source.ip", "127.0.0.9"),
        on_port("paths", "*.bak"),
    ]);
    let mesh =
        Meshed::start(&[policy("guard", "DENY", rules), resource("RequestAuthentication", "tokens", tokens)]).await;
    let long_path = format!("/long/{}.bak", "x".repeat(300));
    for request in [
        Request::get("/host").host("admin.shop"),
        Request::get("/header").header("x-debug", "on"),
        Request::get("/claim").bearer(&issuer.token(&json!({"team": "red"}))),
        Request::get(&long_path),
    ] {
        assert_eq!(mesh.request(request).await, Verdict::Deny);
    }
    assert_eq!(mesh.send(&mesh.front.clone().source_ip([127, 0, 0, 9].into()), "GET /address").await, Verdict::Deny);
    mesh.request(Request::get("/expired").bearer(&issuer.expired_token(&json!({})))).await;
    counted(&mesh.site.rbacd, 6).await;

    for (path, expected) in [
        ("/host", json!(["deny", 0, [], false])),
        ("/header", json!(["deny", 1, [[1, ["request.headers[x-debug]"]]], false])),
        ("/claim", json!(["deny", 2, [[2, ["request.auth.claims[team]"]]], false])),
        ("/address", json!(["deny", 3, [], false])),
        (&long_path, json!(["deny", 4, [[4, ["paths"]]], false])),
        ("/expired", json!(["unauthenticated", null, [], false])),
    ] {
        let answer = explained(&mesh, path).await;
        assert_eq!(gist(&answer), expected, "{answer:#}");
    }
    assert_eq!(explained(&mesh, "/host").await["request"]["host"], "admin.shop");
    assert_eq!(explained(&mesh, "/address").await["request"]["sourceIp"], "127.0.0.9");

    mesh.site.apply(&[]).await;
    assert_eq!(gist(&explained(&mesh, "/host").await), json!(["deny", null, [], true]));
}

#[tokio::test]
async fn a_miss_names_the_allow_rules_that_hang_on_what_was_not_kept() {
    let rules = json!([when("/keyed", "request.headers[x-key]", "1"), when("/office", "source.ip", "192.0.2.0/24")]);
    let mesh = Meshed::start(&[policy("some", "ALLOW", rules), policy("all", "AUDIT", json!([{}]))]).await;
    assert_eq!(mesh.send(&mesh.front, "POST /keyed").await, Verdict::Deny);
    assert_eq!(mesh.send(&mesh.front, "GET /office").await, Verdict::Deny);
    let rbacd = &mesh.site.rbacd;
    counted(rbacd, 2).await;
    let hanging = json!([[0, ["request.headers[x-key]"]]]);
    assert_eq!(gist(&explained(&mesh, "/keyed").await), json!(["deny", null, hanging, false]));
    let text = rbacd.run(&["decisions", "--explain", "--path=/keyed"]).await.expect_success().stdout;
    assert!(text.contains("rule 0 of ALLOW shop/some") && text.contains("request.headers[x-key]"), "{text}");
    let office = explained(&mesh, "/office").await;
    assert_eq!(gist(&office), json!(["deny", null, [], false]));
    assert_eq!(office["nearest"]["failed"][0]["field"], "source.ip", "{office:#}");

    assert_eq!(mesh.request(Request::get("/keyed").header("x-key", "1")).await, Verdict::Allow);
    counted(rbacd, 3).await;
    assert_eq!(gist(&explained(&mesh, "/keyed").await), json!(["allow", null, hanging, false]));

    let mut row = rbacd.get_json("/v1/decisions").await["decisions"][0].take();
    assert_eq!(rbacd.post("/v1/explain-decision", row.to_string()).await.0, 200);
    (row["workload"], row["owner"]) = ("shop/gone".into(), "shop/orders".into());
    let (status, body) = rbacd.post("/v1/explain-decision", row.to_string()).await;
    assert!(status == 200 && body.contains("shop/orders stands for it"), "{body}");
    row["owner"] = "shop/gone".into();
    assert_eq!(rbacd.post("/v1/explain-decision", row.to_string()).await.0, 404);
    rbacd.run(&["decisions", "--explain", "--path=/never"]).await.expect_code(1);
}
