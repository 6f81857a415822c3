//! Each refusal has its cause.

use rbacd_testkit::{Authorizer, Ca, Client, Identity, JwtIssuer, Loopback, Rbacd, Request, Verdict, eventually};
use serde_json::{Value, json};

use super::{FRONT, Meshed, dry_run, strict};
use crate::site::{HTTP, OTHER_TCP, SNIFFED, TCP, paths, policy, resource};

/// Waits until the rows that `query` asks for are `expected`, as lines of `fields`.
async fn rows(rbacd: &Rbacd, query: &str, fields: &[&str], expected: &[impl ToString]) {
    let mut expected = Vec::from_iter(expected.iter().map(ToString::to_string));
    expected.sort();
    eventually("the evidence has come", async || {
        let answer = rbacd.get_json(&format!("/v1/decisions?{query}")).await;
        let line = |row: &Value| Vec::from_iter(fields.iter().map(|it| row[it].to_string().replace('"', ""))).join(" ");
        let mut found = Vec::from_iter(answer["decisions"].as_array().unwrap().iter().map(line));
        found.sort();
        if found == expected { Ok(()) } else { Err(found) }
    })
    .await;
}

fn plaintext_from(host: u8) -> Client {
    Client::plaintext().source_ip([127, 0, 0, host].into())
}

#[tokio::test]
async fn each_fault_of_a_token_has_a_row_of_its_own() {
    let issuer = JwtIssuer::new("https://issuer.example");
    let rule = json!({"issuer": issuer.issuer(), "jwks": issuer.jwks(), "audiences": ["shop"], "presence": "REQUIRED"});
    let mesh = Meshed::start(&[
        resource("RequestAuthentication", "tokens", json!({"jwtRules": [rule]})),
        policy("admin", "DENY", paths(&["/admin"])),
        policy("public", "ALLOW", paths(&["/"])),
    ])
    .await;
    let claims = json!({"aud": "shop"});
    let faults = [
        ("expired-token", issuer.expired_token(&claims)),
        ("early-token", issuer.token(&json!({"aud": "shop", "nbf": 9_000_000_000_u64}))),
        ("wrong-audience", issuer.token(&json!({"aud": "bank"}))),
        ("unknown-key", JwtIssuer::new(issuer.issuer()).token(&claims)),
        ("unknown-issuer", JwtIssuer::new("https://other.example").token(&claims)),
        ("bad-signature", issuer.badly_signed_token(&claims)),
        ("malformed-token", "junk".to_owned()),
    ];
    for (cause, token) in &faults {
        assert_ne!(mesh.request(Request::get("/").bearer(token)).await, Verdict::Allow, "{cause}");
    }
    assert_eq!(mesh.request(Request::get("/")).await, Verdict::Unauthenticated);
    for path in ["/admin", "/other", "/a/..%2Fadmin"] {
        assert_eq!(mesh.request(Request::get(path).bearer(&issuer.token(&claims))).await, Verdict::Deny);
    }
    let of_tokens = faults.iter().map(|(cause, _)| *cause).chain(["missing-token"]);
    let mut expected = Vec::from_iter(of_tokens.map(|cause| format!("1 unauthenticated {cause}")));
    expected.extend(["deny-rule", "no-allow-rule", "guard"].map(|cause| format!("1 denied {cause}")));
    rows(&mesh.site.rbacd, "", &["count", "outcome", "cause"], &expected).await;
    let text = mesh.site.rbacd.run(&["decisions", "--cause=unknown-key"]).await.expect_success().stdout;
    assert!(text.lines().count() == 2 && text.contains("unknown-key"), "{text}");
}

#[tokio::test]
async fn an_authorizer_that_refuses_is_told_from_one_that_is_down() {
    let authorizer = Authorizer::grpc(Loopback::unique().port(7002)).await;
    let provider = json!({"name": "gate", "envoyExtAuthzGrpc": {"service": authorizer.addr().ip(), "port": 7002}});
    let mesh = Meshed::configured(&json!({"extensionProviders": [provider]}), &[]).await;
    let ask = |provider: &str| {
        let custom = json!({"action": "CUSTOM", "provider": {"name": provider}, "rules": [{}]});
        [resource("AuthorizationPolicy", "ask", custom)]
    };
    let is_refused = async || {
        assert_eq!(mesh.send(&mesh.front, "GET /").await, Verdict::Deny);
        assert_eq!(mesh.connect(&mesh.front, TCP).await, Verdict::Closed);
        assert_eq!(mesh.front.tcp(mesh.site.host.proxy(OTHER_TCP)).await.greeting().await, Verdict::Closed);
    };
    mesh.site.apply(&ask("gate")).await;
    is_refused().await;
    authorizer.stop().await;
    is_refused().await;
    mesh.site.apply(&ask("misspelt")).await;
    is_refused().await;
    let causes = ["authorizer-refused", "authorizer-unavailable", "invalid-policy"];
    let expected = [HTTP, TCP, OTHER_TCP].map(|port| causes.map(|cause| format!("1 {port} {cause}")));
    rows(&mesh.site.rbacd, "", &["count", "port", "cause"], expected.as_flattened()).await;
}

#[tokio::test]
async fn plaintext_callers_are_seen_before_strict_and_after() {
    let without_identity = json!([{"from": [{"source": {"notPrincipals": ["*"]}}]}]);
    let mesh = Meshed::start(&[dry_run(policy("mtls-only", "DENY", without_identity))]).await;
    let (rbacd, host) = (&mesh.site.rbacd, &mesh.site.host);
    let call = async |caller: &Client| {
        let sniffed = caller.get(host.proxy(SNIFFED), "/").await.verdict();
        [mesh.send(caller, "GET /").await, mesh.connect(caller, TCP).await, sniffed]
    };
    assert_eq!([call(&mesh.front).await, call(&plaintext_from(8)).await], [[Verdict::Allow; 3]; 2]);
    let mut open = plaintext_from(9).tcp(host.proxy(OTHER_TCP)).await;
    let mut pooled = plaintext_from(7).http1(host.proxy(HTTP)).await;
    assert_eq!([open.round_trip().await, pooled.get("/").await.verdict()], [Verdict::Allow; 2]);
    let expected = ["8080 127.0.0.7", "8080 127.0.0.8", "9000 127.0.0.8", "7000 127.0.0.8", "9001 127.0.0.9"];
    rows(rbacd, "caller=plaintext", &["port", "sourceIp"], &expected).await;
    rbacd.run(&["dry-run", "shop/mtls-only", "--min-requests=1"]).await.expect_code(1);

    drop((open, pooled));
    mesh.site.apply(&[strict()]).await;
    assert_eq!([call(&mesh.front).await, call(&plaintext_from(8)).await], [[Verdict::Allow; 3], [Verdict::Closed; 3]]);
    let refused = [HTTP, TCP, SNIFFED].map(|port| format!("1 denied plaintext-refused {port} 127.0.0.8"));
    rows(rbacd, "outcome=denied", &["count", "outcome", "cause", "port", "sourceIp"], &refused).await;
    let text = rbacd.run(&["decisions", "--explain", "--cause=plaintext-refused"]).await.expect_success().stdout;
    assert!(text.contains("deny: the port was STRICT") && text.contains("plaintext at 127.0.0.8"), "{text}");
}

#[tokio::test]
async fn a_failed_handshake_says_whose_certificate_was_refused() {
    let mesh = Meshed::start(&[strict()]).await;
    let (trusted, foreign) = (mesh.ca.issue(FRONT), Ca::new().issue(FRONT));
    let untrusted = Client::mtls(&Identity { root_cert: trusted.root_cert.clone(), ..foreign.clone() });
    let distrustful = Client::mtls(&Identity { root_cert: foreign.root_cert, ..trusted });
    assert_ne!(mesh.send(&untrusted, "GET /").await, Verdict::Allow);
    assert_ne!(mesh.connect(&untrusted, TCP).await, Verdict::Allow);
    assert_ne!(mesh.send(&distrustful, "GET /").await, Verdict::Allow);
    let expected = ["1 8080 certificate-refused", "1 9000 certificate-refused", "1 8080 handshake-failed"];
    rows(&mesh.site.rbacd, "", &["count", "port", "cause"], &expected).await;
}
