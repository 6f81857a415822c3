//! `dry-run` and `suggest`, each checked by then enforcing the policy.

use rbacd_testkit::{Client, Request, Verdict};
use serde_json::{Value, json};

use super::{BATCH, FRONT, Meshed, counted, dry_run, lines};
use crate::site::{HTTP, OTHER_TCP, TCP, paths, policy};

async fn changes(mesh: &Meshed, name: &str, exit_code: i32) -> Vec<String> {
    lines(&mesh.site.rbacd.run(&["dry-run", name, "-o=json"]).await.expect_code(exit_code).json()["changes"])
}

fn from(caller: &str) -> Value {
    json!([{"from": [{"source": {"principals": [caller]}}]}])
}

#[tokio::test]
async fn a_dry_run_allow_beside_an_enforced_one_breaks_nothing() {
    let (front, batch) = (policy("front", "ALLOW", from(FRONT)), policy("batch", "ALLOW", from(BATCH)));
    let admin = policy("admin", "DENY", paths(&["/admin"]));
    let mesh = Meshed::start(&[front.clone(), dry_run(batch.clone()), admin.clone()]).await;
    assert_eq!(mesh.send(&mesh.front, "GET /").await, Verdict::Allow);
    assert_eq!(mesh.connect(&mesh.front, TCP).await, Verdict::Allow);
    assert_eq!(mesh.connect(&mesh.batch, TCP).await, Verdict::Closed);
    for (caller, line) in [(&mesh.batch, "GET /"), (&mesh.batch, "GET /admin"), (&Client::plaintext(), "GET /")] {
        assert_eq!(mesh.send(caller, line).await, Verdict::Deny);
    }
    counted(&mesh.site.rbacd, 6).await;
    let shadow_denied = mesh.envoy.stat("http.inbound_0.0.0.0_8080.rbac.istio_dry_run_allow_.shadow_denied").await;
    assert_eq!(shadow_denied, Some(2), "Envoy's own count includes the request of front");
    let admitted = ["1 allow 8080 batch GET / [batch][0]", "1 allow 9000 batch [batch][0]"];
    assert_eq!(changes(&mesh, "shop/batch", 0).await, admitted);
    assert_eq!(mesh.site.rbacd.get_json("/v1/decisions?outcome=would-deny").await["decisions"], json!([]));

    // Alone, the same policy turns default deny on. The same evidence shows it.
    mesh.site.apply(&[dry_run(batch.clone()), admin.clone()]).await;
    let refused = ["1 deny 8080 front GET /", "1 deny 8080 plaintext GET /", "1 deny 9000 front"];
    assert_eq!(changes(&mesh, "shop/batch", 1).await, refused);
    let text = mesh.site.rbacd.run(&["dry-run", "shop/batch"]).await.expect_code(1).stdout;
    assert!(text.contains("Enforcing it would refuse 3 requests") && text.contains(FRONT), "{text}");

    mesh.site.apply(&[batch, admin]).await;
    assert_eq!(
        [mesh.send(&mesh.front, "GET /").await, mesh.send(&mesh.batch, "GET /").await],
        [Verdict::Deny, Verdict::Allow]
    );
    for (name, complaint) in [("shop/batch", "istio.io/dry-run"), ("shop/typo", "there is no AuthorizationPolicy")] {
        assert!(mesh.site.rbacd.run(&["dry-run", name]).await.expect_code(1).stderr.contains(complaint));
    }
}

#[tokio::test]
async fn each_of_several_dry_runs_is_judged_by_itself() {
    let with_header = |value: &str| json!([{"when": [{"key": "request.headers[x-plan]", "values": [value]}]}]);
    let mesh = Meshed::start(&[
        dry_run(policy("a-free", "DENY", with_header("free"))),
        dry_run(policy("b-old", "DENY", paths(&["/old*"]))),
        dry_run(policy("c-older", "DENY", paths(&["/older"]))),
        dry_run(policy("d-trial", "DENY", with_header("trial"))),
        dry_run(policy("e-unused", "DENY", paths(&["/unused"]))),
    ])
    .await;
    let free = Request::get("/").header("x-plan", "free");
    assert_eq!(mesh.front.send(mesh.site.host.proxy(HTTP), &free).await.verdict(), Verdict::Allow);
    assert_eq!(mesh.send(&mesh.front, "GET /older").await, Verdict::Allow);
    counted(&mesh.site.rbacd, 2).await;
    assert_eq!(changes(&mesh, "shop/a-free", 1).await, ["1 deny 8080 front GET / [a-free][0]"]);
    assert_eq!(changes(&mesh, "shop/c-older", 1).await, ["1 deny 8080 front GET /older [c-older][0]"]);
    // Envoy stopped at an earlier rule, and the header is not kept.
    let doubtful = ["1 deny 8080 front GET / [d-trial][0] ?", "1 deny 8080 front GET /older [d-trial][0] ?"];
    assert_eq!(changes(&mesh, "shop/d-trial", 1).await, doubtful);
    let text = mesh.site.rbacd.run(&["dry-run", "shop/e-unused"]).await.expect_success().stdout;
    assert!(text.contains("selects 1 workload.\nEnforcing it would change no request"), "{text}");
}

#[tokio::test]
async fn suggested_policies_validate_and_admit_what_was_seen_and_little_else() {
    let admin = policy("admin", "DENY", paths(&["/admin"]));
    let mesh = Meshed::start(&[dry_run(policy("nothing", "ALLOW", json!([]))), admin]).await;
    let (rbacd, plaintext) = (&mesh.site.rbacd, Client::plaintext().source_ip([127, 0, 0, 9].into()));
    assert!(rbacd.run(&["suggest"]).await.expect_code(1).stderr.contains("no usable traffic"));

    let orders: Vec<String> = (1..=12).map(|id| format!("GET /orders/{id}?full=1")).collect();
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
    assert_eq!(changes(&mesh, "shop/allow-observed-orders", 1).await, ["1 deny 8080 front GET /admin"]);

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
