//! `dry-run`, checked by then enforcing the policy.

use rbacd_testkit::{Client, Envoy, Loopback, Request, StreamKind, Verdict, eventually};
use serde_json::{Value, json};

use super::{BATCH, FRONT, Meshed, counted, dry_run, judged, lines};
use crate::site::{HTTP, TCP, paths, policy};

async fn changes(mesh: &Meshed, name: &str, exit_code: i32) -> Vec<String> {
    let output = mesh.site.rbacd.run(&["dry-run", name, "--min-requests=1", "-o=json"]).await;
    lines(&output.expect_code(exit_code).json()["changes"])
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

    // Alone, the same policy turns default deny on, of which that evidence says nothing.
    mesh.site.apply(&[dry_run(batch.clone()), admin.clone()]).await;
    assert_eq!(changes(&mesh, "shop/batch", 1).await, [""; 0]);
    for caller in [&mesh.front, &Client::plaintext()] {
        assert_eq!(mesh.send(caller, "GET /").await, Verdict::Allow);
    }
    assert_eq!(mesh.connect(&mesh.front, TCP).await, Verdict::Allow);
    judged(&mesh.site.rbacd, "shop/batch", 3).await;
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
    assert_eq!(changes(&mesh, "shop/e-unused", 0).await, [""; 0]);
}

#[tokio::test]
async fn without_enough_traffic_there_is_no_all_clear() {
    let mesh = Meshed::start(&[dry_run(policy("old", "DENY", paths(&["/old"])))]).await;
    let rbacd = &mesh.site.rbacd;
    let text = rbacd.run(&["dry-run", "shop/old"]).await.expect_code(1).stdout;
    assert!(
        text.contains("Judged 0 requests.") && text.contains("no traffic") && !text.contains("no request of"),
        "{text}"
    );

    for _ in 0..9 {
        assert_eq!(mesh.send(&mesh.front, "GET /new").await, Verdict::Allow);
    }
    judged(rbacd, "shop/old", 9).await;
    assert!(rbacd.run(&["dry-run", "shop/old"]).await.expect_code(1).stdout.contains("only 9 of 10 requests"));
    rbacd.run(&["dry-run", "shop/old", "--min-requests=9"]).await.expect_success();
    mesh.send(&mesh.batch, "POST /new").await;
    assert_eq!(judged(rbacd, "shop/old", 10).await["traffic"][0]["workload"], "shop/orders");
    let text = rbacd.run(&["dry-run", "shop/old"]).await.expect_success().stdout;
    assert!(text.contains("Judged 10 requests over") && text.contains("would change no request"), "{text}");
    assert!(rbacd.run(&["dry-run", "shop/old", "--min-duration=1h"]).await.expect_code(1).stdout.contains("of 3600 s"));
    assert_eq!(rbacd.get_json("/v1/decisions").await["decisions"], json!([]));

    // Both a manifest and a proxy that describes itself make a workload.
    let idle = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "idle", "namespace": "shop"}});
    mesh.site.folder.write("idle.json", idle.to_string());
    let listen = format!("--listen={}=8080", Loopback::unique().port(18080));
    let _guest = Envoy::start(&rbacd.bootstrap(&["--workload=shop/guest", "--label=app=guest", &listen]).await).await;
    let answer = rbacd.run(&["dry-run", "shop/old", "-o=json"]).await.expect_code(1).json();
    let lacking = answer["traffic"].as_array().unwrap().iter().filter(|it| it["shortfall"]["code"] == "no-traffic");
    assert_eq!(Vec::from_iter(lacking.map(|it| &it["workload"])), ["shop/guest", "shop/idle"], "{answer}");
}

#[tokio::test]
async fn a_set_is_judged_as_one() {
    let (front, batch) = (policy("front", "ALLOW", from(FRONT)), policy("batch", "ALLOW", from(BATCH)));
    let mesh = Meshed::start(&[dry_run(front.clone()), dry_run(batch.clone())]).await;
    let traffic = async || {
        assert_eq!(mesh.send(&mesh.front, "GET /").await, Verdict::Allow);
        assert_eq!(mesh.connect(&mesh.batch, TCP).await, Verdict::Allow);
    };
    traffic().await;
    judged(&mesh.site.rbacd, "shop/front,shop/batch", 2).await;
    assert_eq!(changes(&mesh, "shop/front", 1).await, ["1 deny 9000 batch"]);
    assert_eq!(changes(&mesh, "shop/batch", 1).await, ["1 deny 8080 front GET /"]);
    let both = mesh.site.rbacd.run(&["dry-run", "shop/front", "shop/batch", "--min-requests=2"]).await.expect_success();
    assert!(both.stdout.contains("Enforcing them together would change no request"), "{}", both.stdout);
    mesh.site.apply(&[front, batch]).await;
    traffic().await;
}

#[tokio::test]
async fn a_report_is_judged_by_the_policies_that_its_proxy_held() {
    let version = |plan: &str, caller: &str| {
        let by_header = json!({"to": [{"operation": {"ports": [HTTP.to_string()]}}], "when": [{"key": "request.headers[x-plan]", "values": [plan]}]});
        dry_run(policy("plans", "DENY", json!([by_header, {"from": [{"source": {"principals": [caller]}}]}])))
    };
    let mesh = Meshed::start(&[version("trial", BATCH)]).await;
    let (rbacd, free) = (&mesh.site.rbacd, Request::get("/").header("x-plan", "free"));
    // The new version is in rbacd before it hears of a request that met the old one.
    let mut open = mesh.front.tcp(mesh.site.host.proxy(TCP)).await;
    assert_eq!(open.round_trip().await, Verdict::Allow);
    assert_eq!(mesh.front.send(mesh.site.host.proxy(HTTP), &free).await.verdict(), Verdict::Allow);
    mesh.site.apply(&[version("free", "cluster.local/ns/a/sa/other")]).await;
    drop(open);
    eventually("both count as outdated", async || {
        let answer = rbacd.run(&["dry-run", "shop/plans", "--min-requests=1", "-o=json"]).await.expect_code(1).json();
        assert_eq!((&answer["judged"], &answer["changes"]), (&json!(0), &json!([])));
        answer["outdated"] == 2
    })
    .await;

    assert_eq!(mesh.front.send(mesh.site.host.proxy(HTTP), &free).await.verdict(), Verdict::Allow);
    judged(rbacd, "shop/plans", 1).await;
    assert_eq!(changes(&mesh, "shop/plans", 1).await, ["1 deny 8080 front GET / [plans][0]"]);
}

#[tokio::test]
async fn a_path_that_the_guard_would_refuse_is_a_change() {
    let admin = policy("admin", "DENY", paths(&["/admin"]));
    let mesh = Meshed::start(&[dry_run(admin.clone())]).await;
    assert_eq!(mesh.send(&mesh.front, "GET /a/..%2Fb").await, Verdict::Allow);
    judged(&mesh.site.rbacd, "shop/admin", 1).await;
    assert_eq!(changes(&mesh, "shop/admin", 1).await, ["1 deny 8080 front GET /a/..%2Fb rbacd-hidden-dot-segment"]);
    mesh.site.apply(&[admin]).await;
    assert_eq!(mesh.send(&mesh.front, "GET /a/..%2Fb").await, Verdict::Deny);
}

#[tokio::test]
async fn a_stream_is_judged_while_it_is_open_and_counts_once() {
    let mesh = Meshed::start(&[dry_run(policy("feed", "DENY", paths(&["/feed"])))]).await;
    let rbacd = &mesh.site.rbacd;
    let stream = mesh.front.open(mesh.site.host.proxy(HTTP), StreamKind::WebSocket, &Request::get("/feed")).await;
    judged(rbacd, "shop/feed", 1).await;
    let refused = ["1 deny 8080 front GET /feed [feed][0]"];
    assert_eq!((changes(&mesh, "shop/feed", 1).await, stream.is_open()), (refused.map(String::from).into(), true));

    let cursor = rbacd.get_json("/v1/decisions").await["cursor"].take();
    drop(stream);
    let since = format!("/v1/decisions?after={}", cursor.as_str().unwrap());
    eventually("its end is reported", async || rbacd.get_json(&since).await["decisions"] != json!([])).await;
    assert_eq!(changes(&mesh, "shop/feed", 1).await, refused);
}
