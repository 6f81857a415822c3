//! `suggest`, checked by then enforcing what it prints.

use rbacd_testkit::{Client, JwtIssuer, Request, Verdict};
use serde_json::json;

use super::{FRONT, Meshed, counted, dry_run, judged};
use crate::site::{HTTP, OTHER_TCP, TCP, paths, policy, resource};

#[tokio::test]
async fn suggested_policies_validate_and_admit_what_was_seen_and_little_else() {
    let admin = policy("admin", "DENY", paths(&["/admin"]));
    let mesh = Meshed::start(&[dry_run(policy("nothing", "ALLOW", json!([]))), admin]).await;
    let (rbacd, plaintext) = (&mesh.site.rbacd, Client::plaintext().source_ip([127, 0, 0, 9].into()));
    assert!(rbacd.run(&["suggest"]).await.expect_code(1).stderr.contains("no usable traffic"));

    let orders: Vec<String> = (1..=6).map(|id| format!("GET /orders/{id}?full=1")).collect();
    let mut seen = vec![(&mesh.front, "POST /orders"), (&mesh.batch, "GET /*"), (&mesh.batch, "GET /{**}")];
    seen.extend([(&mesh.batch, "PUT /report;v=2"), (&plaintext, "GET /health")]);
    seen.extend(orders.iter().map(|line| (&mesh.front, line.as_str())));
    let replay = async || {
        for (caller, line) in &seen {
            assert_eq!(mesh.send(caller, line).await, Verdict::Allow, "{line}");
        }
        assert_eq!(mesh.connect(&mesh.batch, TCP).await, Verdict::Allow);
    };
    replay().await;
    assert_eq!(mesh.send(&mesh.front, "GET /admin").await, Verdict::Deny);
    counted(rbacd, seen.len() as u64 + 2).await;

    let list = rbacd.run(&["suggest", "-n=shop", "--dry-run", "-o=json"]).await.expect_success().json();
    mesh.site.apply(list["items"].as_array().unwrap()).await;
    replay().await;
    let tried = judged(rbacd, "shop/allow-observed-orders", seen.len() as u64 + 1).await;
    assert_eq!((&tried["changes"], &tried["enough"]), (&json!([]), &json!(true)));

    let suggested = rbacd.run(&["suggest", "--workload=shop/orders"]).await.expect_success();
    assert!(suggested.stderr.contains("admits /orders/{*}, which is more than was seen"), "{}", suggested.stderr);
    mesh.site.folder.write("suggested.yaml", &suggested.stdout);
    mesh.site.apply(&[]).await;
    rbacd.run(&["validate", "-f", mesh.site.folder.as_str()]).await.expect_success();
    replay().await;
    let unseen = ["DELETE /orders", "POST /orders/1", "GET /orders/1/card", "GET /admin", "GET /health"];
    for (caller, line) in unseen.map(|line| (&mesh.front, line)).into_iter().chain([(&mesh.batch, "GET /orders/1")]) {
        assert_eq!(mesh.send(caller, line).await, Verdict::Deny, "{line}\n{}", suggested.stdout);
    }
    assert_eq!(
        [mesh.connect(&mesh.front, TCP).await, mesh.connect(&mesh.batch, OTHER_TCP).await],
        [Verdict::Closed; 2]
    );
}

#[tokio::test]
async fn a_path_keeps_the_token_that_guarded_it() {
    let issuer = JwtIssuer::new("https://issuer.example");
    let tokens = json!({"jwtRules": [{"issuer": issuer.issuer(), "jwks": issuer.jwks()}]});
    let tokens = resource("RequestAuthentication", "tokens", tokens);
    let to = |paths: &[&str]| json!([{"operation": {"ports": [HTTP.to_string()], "paths": paths}}]);
    let admins = json!({"from": [{"source": {"requestPrincipals": ["*"]}}], "to": to(&["/admin/*"]),
        "when": [{"key": "request.auth.claims[role]", "values": ["admin"]}]});
    let front = json!({"from": [{"source": {"principals": [FRONT]}}], "to": to(&["/orders/*", "/billing"])});
    let anonymous = json!({"from": [{"source": {"notRequestPrincipals": ["*"]}}], "to": to(&["/billing"])});
    let enforced =
        [tokens, policy("access", "ALLOW", json!([admins, front])), policy("login", "DENY", json!([anonymous]))];
    let mesh = Meshed::start(&[&enforced[..], &[dry_run(policy("observe", "ALLOW", json!([])))]].concat()).await;
    let metadata = json!({"name": "idle", "namespace": "shop", "annotations": {"rbacd.io/ignore": "unprotected"}});
    let idle = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata});
    mesh.site.folder.write("idle.json", idle.to_string());

    let [admin, guest] = ["admin", "guest"].map(|role| issuer.token(&json!({"sub": "a", "role": role})));
    let requests = [
        (Request::get("/admin/x").bearer(&admin), Verdict::Allow),
        (Request::get("/admin/x").bearer(&guest), Verdict::Deny),
        (Request::get("/admin/x"), Verdict::Deny),
        (Request::get("/billing").bearer(&guest), Verdict::Allow),
        (Request::get("/billing"), Verdict::Deny),
        (Request::get("/orders/3f2b8c1e-9d4a-4e6f-8a70-5c1d2e3f4a5b"), Verdict::Allow),
    ];
    let replay = async || {
        for (number, (request, verdict)) in requests.iter().enumerate() {
            assert_eq!(mesh.front.send(mesh.site.host.proxy(HTTP), request).await.verdict(), *verdict, "{number}");
        }
    };
    replay().await;
    counted(&mesh.site.rbacd, 6).await;
    let suggested = mesh.site.rbacd.run(&["suggest", "-n=shop"]).await.expect_success();
    assert!(suggested.stderr.contains("shop/idle had no traffic"), "{}", suggested.stderr);

    mesh.site.folder.write("suggested.yaml", &suggested.stdout);
    for others in [&enforced[..], &enforced[..1]] {
        mesh.site.apply(others).await;
        replay().await;
    }
    assert_eq!(mesh.send(&mesh.front, "GET /orders/00000000-9d4a-4e6f-8a70-5c1d2e3f4a5b").await, Verdict::Allow);
}
