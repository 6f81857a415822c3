//! The log of `accessLogFile`.

use rbacd_testkit::{Authorizer, Client, Folder, JwtIssuer, Loopback, Request, Verdict, eventually};
use serde_json::{Value, json};

use super::{BATCH, FRONT, Meshed, strict};
use crate::site::{HTTP, OTHER_TCP, SNIFFED, TCP, paths, policy, resource};

/// What a token's subject might try, in order to pass for a line or a field of its own.
const SUBJECT: &str = "ana\" cause=none\n\u{1b}[2J";
const LINES: usize = 12;

/// Has each kind of decision made once, and returns the log.
async fn logged(encoding: &str) -> String {
    let (folder, issuer) = (Folder::new(), JwtIssuer::new("https://issuer.example"));
    let authorizer = Authorizer::grpc(Loopback::unique().port(7002)).await;
    let provider = json!({"name": "gate", "envoyExtAuthzGrpc": {"service": authorizer.addr().ip(), "port": 7002}});
    let file = folder.path().join("access.log");
    let config = json!({"accessLogFile": file, "accessLogEncoding": encoding, "extensionProviders": [provider]});
    let mesh = Meshed::configured(&config, &[]).await;
    let on_ports = |ports: &[u16]| json!([{"operation": {"ports": Vec::from_iter(ports.iter().map(u16::to_string))}}]);
    let from = |caller: &str| json!([{"source": {"principals": [caller]}}]);
    let asked = json!([paths(&["/ask"])[0], {"to": on_ports(&[OTHER_TCP])}]);
    let custom = json!({"action": "CUSTOM", "provider": {"name": "gate"}, "rules": asked});
    let tokens = json!({"jwtRules": [{"issuer": issuer.issuer(), "jwks": issuer.jwks()}]});
    let policies = [
        strict(),
        resource("RequestAuthentication", "tokens", tokens),
        resource("AuthorizationPolicy", "ask", custom),
        policy("admin", "DENY", json!([paths(&["/admin"])[0], {"from": from(BATCH), "to": on_ports(&[TCP])}])),
        policy("front", "ALLOW", json!([{"from": from(FRONT)}])),
        policy("watch", "AUDIT", json!([paths(&["/pay"])[0], {"to": on_ports(&[TCP])}])),
    ];
    mesh.site.apply(&policies).await;

    let token = issuer.token(&json!({"sub": SUBJECT, "pin": "secret"}));
    let pay = Request::post("/pay?key=secret").host("pay.shop").bearer(&token).header("x-request-id", "r-1");
    assert_eq!(mesh.request(pay).await, Verdict::Allow);
    assert_eq!(mesh.request(Request::get("/cart;session=secret").header("cookie", "secret")).await, Verdict::Allow);
    assert_eq!(mesh.request(Request::get("/admin")).await, Verdict::Deny);
    assert_eq!(mesh.request(Request::get("/ask")).await, Verdict::Deny);
    mesh.request(Request::get("/old").bearer(&issuer.expired_token(&json!({})))).await;
    mesh.request(Request::get("/part#secret")).await;
    mesh.request(Request::get("/user").host("me:secret@shop")).await;
    assert_eq!(mesh.send(&mesh.batch, "GET /other").await, Verdict::Deny);
    assert_eq!(mesh.connect(&mesh.front, TCP).await, Verdict::Allow);
    assert_eq!(mesh.batch.tcp(mesh.site.host.proxy(TCP)).await.greeting().await, Verdict::Closed);
    assert_eq!(mesh.connect(&mesh.front, OTHER_TCP).await, Verdict::Closed);
    assert_eq!(mesh.connect(&Client::plaintext(), SNIFFED).await, Verdict::Closed);

    let log = eventually("each has its line", async || {
        let log = std::fs::read_to_string(&file).unwrap_or_default();
        if log.lines().count() == LINES && log.ends_with('\n') { Ok(log) } else { Err(log) }
    })
    .await;
    assert!(!log.contains("secret") && !log.contains(&token[..20]) && !log.contains('\u{1b}'), "{log}");
    log
}

#[tokio::test]
async fn json_has_what_a_siem_needs_and_no_secret() {
    let log = logged("JSON").await;
    let lines = Vec::from_iter(log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let (front, batch) = (format!("spiffe://{FRONT}"), format!("spiffe://{BATCH}"));
    let rule = |name: &str, index: u8| format!("ns[shop]-policy[{name}]-rule[{index}]");
    let asking = |index| format!("istio-ext-authz-gate-{}", rule("ask", index));
    for (port, expected) in [
        (
            HTTP,
            json!({
                "method": "POST", "path": "/pay", "authority": "pay.shop", "request_id": "r-1", "response_code": 200,
                "caller": front, "server": "spiffe://cluster.local/ns/shop/sa/orders",
                "token_issuer": "https://issuer.example", "token_subject": SUBJECT,
                "rule": rule("front", 0), "cause": null, "audit": true, "audit_rule": rule("watch", 0),
            }),
        ),
        (HTTP, json!({"path": "/cart;", "audit": false, "audit_rule": null, "token_subject": null})),
        (HTTP, json!({"path": "/admin", "rule": rule("admin", 0), "cause": "deny-rule", "response_code": 403})),
        (HTTP, json!({"path": "/ask", "rule": asking(0), "cause": "authorizer-refused"})),
        (HTTP, json!({"path": "/old", "rule": null, "cause": "expired-token"})),
        (HTTP, json!({"path": "/other", "caller": batch, "rule": null, "cause": "no-allow-rule"})),
        (TCP, json!({"caller": front, "rule": rule("front", 0), "cause": null, "audit_rule": rule("watch", 1)})),
        (TCP, json!({"caller": batch, "rule": rule("admin", 1), "cause": "deny-rule", "audit": true})),
        (OTHER_TCP, json!({"rule": asking(1), "cause": "authorizer-refused", "audit": false})),
        (SNIFFED, json!({"caller": null, "cause": "plaintext-refused"})),
    ] {
        let fits = |line: &Value| {
            line["downstream_local_address"].as_str().unwrap().ends_with(&port.to_string()[1..])
                && expected.as_object().unwrap().iter().all(|(key, value)| line[key] == *value)
        };
        assert!(lines.iter().any(fits), "{port} {expected} is not in\n{log}");
    }
}

#[tokio::test]
async fn text_marks_an_audit_and_quotes_what_a_caller_chose() {
    let log = logged("TEXT").await;
    for part in [
        " method=POST path=/pay status=200 ",
        " rule=ns[shop]-policy[front]-rule[0] cause=- audit=true audit_rule=ns[shop]-policy[watch]-rule[0] host=pay.shop ",
        r#" request_id=r-1 issuer=https://issuer.example subject="ana\" cause=none\n\x1b[2J" server=spiffe://"#,
        " rule=- cause=expired-token audit=false ",
        " rule=ns[shop]-policy[admin]-rule[1] cause=deny-rule audit=true ",
        " cause=plaintext-refused ",
    ] {
        assert!(log.contains(part), "{part} is not in\n{log}");
    }
}
