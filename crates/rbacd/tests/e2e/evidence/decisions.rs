use std::process::Stdio;

use rbacd_testkit::{Authorizer, Client, JwtIssuer, Loopback, Process, Request, Verdict, in_time};
use serde_json::{Value, json};

use super::{BATCH, FRONT, Meshed, counted, dry_run, judged, lines, reported};
use crate::site::{HTTP, OTHER_TCP, SNIFFED, Site, TCP, paths, policy, resource};

fn on_port(port: u16, caller: &str) -> Value {
    json!([{"from": [{"source": {"principals": [caller]}}], "to": [{"operation": {"ports": [port.to_string()]}}]}])
}

#[tokio::test]
async fn requests_are_reported_with_their_rule_and_without_their_secrets() {
    let issuer = JwtIssuer::new("https://issuer.example");
    let tokens = json!({"jwtRules": [{"issuer": issuer.issuer(), "jwks": issuer.jwks()}]});
    let mesh = Meshed::start(&[
        policy("admin", "DENY", paths(&["/admin*"])),
        dry_run(policy("legacy", "DENY", paths(&["/v1/*"]))),
        policy("payments", "AUDIT", paths(&["/pay", "/admin/pay"])),
        policy("front", "ALLOW", on_port(HTTP, FRONT)),
        resource("RequestAuthentication", "tokens", tokens),
    ])
    .await;
    let (rbacd, address) = (&mesh.site.rbacd, mesh.site.host.proxy(HTTP));
    assert!(rbacd.run(&["decisions"]).await.expect_success().stdout.starts_with("Nothing was reported since 2"));

    for line in ["GET /", "GET /v1/a?key=secret", "GET /v1/a?key=other", "PROPFIND /v1/b;session=secret", "POST /pay"] {
        assert_eq!(mesh.send(&mesh.front, line).await, Verdict::Allow, "{line}");
    }
    let token = issuer.token(&json!({"sub": "secret"}));
    let revealing = Request::get("/x/../admin/pay").bearer(&token).header("referer", "http://secret/").host("shop");
    assert_eq!(mesh.front.send(address, &revealing).await.verdict(), Verdict::Deny);
    assert_eq!(mesh.front.send(address, &Request::get("/").bearer("secret")).await.status(), Some(401));
    assert_eq!(mesh.send(&mesh.batch, "GET /").await, Verdict::Deny);
    assert_eq!(mesh.send(&Client::plaintext(), "GET /").await, Verdict::Deny);

    let expected = [
        "2 would-deny 8080 front GET /v1/a [legacy][0]",
        "1 would-deny 8080 front PROPFIND /v1/b; [legacy][0]",
        "1 audited 8080 front POST /pay [payments][0]",
        "1 denied 8080 front GET /admin/pay [admin][0]",
        "1 unauthenticated 8080 front GET /",
        "1 denied 8080 batch GET /",
        "1 denied 8080 plaintext GET /",
    ];
    let answer = reported(rbacd, &expected).await;
    assert!(!answer.to_string().contains("secret") && !rbacd.process().log().contains("secret"), "{answer}");
    assert_eq!((&answer["dropped"], &answer["decisions"][0]["workload"]), (&json!(0), &json!("shop/orders")));

    let ask = async |flag: &str| rbacd.run(&["decisions", flag, "-o=json"]).await.expect_success().json();
    assert_eq!(lines(&ask("--outcome=audited").await["decisions"]), [expected[2], expected[3]]);
    assert!(rbacd.run(&["decisions", "--namespace=shap"]).await.expect_code(1).stderr.contains("did you mean shop"));
    let latest = ask("--limit=2").await;
    assert_eq!((latest["decisions"].as_array().unwrap().len(), &latest["truncated"]), (2, &json!(true)));
    let text = rbacd.run(&["decisions"]).await.expect_success().stdout;
    let parts = ["would-deny", "shop/orders:8080", FRONT, "GET /v1/a", "ns[shop]-policy[legacy]-rule[0]"];
    assert!(text.lines().any(|line| parts.iter().all(|part| line.contains(part))), "{text}");
    rbacd.run(&["decisions", "--outcome=refused"]).await.expect_code(2);
    assert_eq!(rbacd.try_get("/v1/decisions?after=x").await.unwrap().0, 400);
}

#[tokio::test]
async fn an_allowed_request_is_reported_only_where_a_dry_run_reaches() {
    let elsewhere = dry_run(policy("soon", "DENY", on_port(TCP, BATCH)));
    let mesh = Meshed::start(&[policy("admin", "DENY", paths(&["/admin"])), elsewhere]).await;
    let mut connection = mesh.front.http1(mesh.site.host.proxy(HTTP)).await;
    assert_eq!(mesh.connect(&mesh.front, OTHER_TCP).await, Verdict::Allow);
    for (path, verdict) in [("/", Verdict::Allow), ("/admin", Verdict::Deny)] {
        assert_eq!(connection.get(path).await.verdict(), verdict);
    }
    assert_eq!(mesh.connect(&mesh.front, TCP).await, Verdict::Allow);
    judged(&mesh.site.rbacd, "shop/soon", 1).await;
    reported(&mesh.site.rbacd, &["1 denied 8080 front GET /admin [admin][0]"]).await;
    assert_eq!(mesh.site.rbacd.metric("rbacd_decision_reports_total", &[]).await, Some(2.0));
}

#[tokio::test]
async fn connections_are_reported_once_even_while_they_stay_open() {
    let mesh = Meshed::start(&[
        policy("closed", "DENY", on_port(TCP, BATCH)),
        dry_run(policy("soon", "DENY", on_port(TCP, FRONT))),
        policy("watch", "AUDIT", on_port(OTHER_TCP, FRONT)),
        policy("meshed", "ALLOW", json!([{"from": [{"source": {"principals": ["*"]}}]}])),
    ])
    .await;
    let mut open = mesh.front.tcp(mesh.site.host.proxy(TCP)).await;
    assert_eq!(open.round_trip().await, Verdict::Allow);
    assert_eq!(mesh.connect(&mesh.batch, TCP).await, Verdict::Closed);
    assert_eq!(mesh.connect(&mesh.batch, OTHER_TCP).await, Verdict::Allow);
    assert_eq!(mesh.connect(&mesh.front, OTHER_TCP).await, Verdict::Allow);
    assert_eq!(mesh.connect(&Client::plaintext(), SNIFFED).await, Verdict::Closed);
    let expected = [
        "1 would-deny 9000 front [soon][0]",
        "1 denied 9000 batch [closed][0]",
        "1 audited 9001 front [watch][0]",
        "1 denied 7000 plaintext",
    ];
    let rbacd = &mesh.site.rbacd;
    reported(rbacd, &expected).await;

    drop(open);
    let has_closed = async || rbacd.metric("rbacd_decision_reports_total", &[]).await >= Some(5.0);
    rbacd.process().eventually("hears of the close", has_closed).await;
    reported(rbacd, &expected).await;
}

#[tokio::test]
async fn an_authorizer_s_refusal_names_the_custom_rule() {
    let (site, ip) = (Site::start(&[]).await, Loopback::unique());
    let authorizer = Authorizer::grpc(ip.port(7002)).await;
    authorizer.approve_tcp(false);
    let provider = json!({"name": "gate", "envoyExtAuthzGrpc": {"service": ip.to_string(), "port": 7002}});
    site.settings.write("mesh.yaml", json!({"extensionProviders": [provider]}).to_string());
    let _envoy = site.envoy(&[]).await;
    let custom = json!({"action": "CUSTOM", "provider": {"name": "gate"}, "rules": [{}]});
    site.apply(&[resource("AuthorizationPolicy", "ask", custom)]).await;
    assert_eq!(site.host.get("/").await, Verdict::Deny);
    assert_eq!(Client::plaintext().tcp(site.host.proxy(TCP)).await.round_trip().await, Verdict::Closed);
    let expected = [
        "1 denied 8080 plaintext GET / istio-ext-authz-gate-[ask][0]",
        "1 denied 9000 plaintext istio-ext-authz-gate-[ask][0]",
    ];
    reported(&site.rbacd, &expected).await;
}

#[tokio::test]
async fn traffic_outlasts_rbacd_and_follow_resumes_after_it() {
    let mut mesh =
        Meshed::start(&[policy("admin", "DENY", paths(&["/admin*"])), policy("all", "AUDIT", json!([{}]))]).await;
    assert_eq!(mesh.send(&mesh.front, "GET /admin/before").await, Verdict::Deny);
    counted(&mesh.site.rbacd, 1).await;
    let follower =
        Process::spawn(&mut mesh.site.rbacd.command(&["decisions", "--follow", "--outcome=denied", "-o=json"]));
    let printed = |path: &str| -> u64 {
        let log = follower.log();
        let rows = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        rows.filter(|row| row["path"] == path).map(|row| row["count"].as_u64().unwrap()).sum()
    };
    follower.eventually("prints what is known", async || printed("/admin/before") == 1).await;
    for total in 1..=2 {
        mesh.send(&mesh.front, "GET /admin/again").await;
        follower.eventually("prints what is new", async || printed("/admin/again") == total).await;
    }

    // Frozen, it takes connections and reads nothing. Gone, it refuses them.
    mesh.site.rbacd.process().pause().await;
    let mut connection = mesh.front.http1(mesh.site.host.proxy(HTTP)).await;
    let long_path = format!("/{}", "x".repeat(8_000));
    for round in 0..600 {
        if round == 500 {
            mesh.site.rbacd.kill().await;
        }
        assert_eq!(connection.get(&long_path).await.verdict(), Verdict::Allow);
    }
    assert_eq!(mesh.send(&mesh.front, "GET /admin/unseen").await, Verdict::Deny);
    follower.wait_for_log("warning: cannot reach rbacd").await;

    mesh.site.rbacd.restart().await;
    let resumed =
        async || mesh.send(&mesh.front, "GET /admin/after").await == Verdict::Deny && printed("/admin/after") > 0;
    follower.eventually("goes on", resumed).await;
    assert_eq!((printed("/admin/before"), printed("/admin/again")), (1, 2));
    assert!(mesh.envoy.is_ready().await);
}

#[tokio::test]
async fn rows_are_filtered_by_caller_port_path_and_rule() {
    let policies = [policy("admin", "DENY", paths(&["/admin*", "/debug"])), policy("db", "DENY", on_port(TCP, BATCH))];
    let mesh = Meshed::start(&policies).await;
    mesh.send(&mesh.front, "GET /admin/users").await;
    mesh.send(&mesh.batch, "GET /debug").await;
    mesh.send(&Client::plaintext().source_ip([127, 0, 0, 9].into()), "GET /admin").await;
    mesh.connect(&mesh.batch, TCP).await;
    let rows @ [front, batch, plaintext, tcp] = [
        "1 denied 8080 front GET /admin/users [admin][0]",
        "1 denied 8080 batch GET /debug [admin][0]",
        "1 denied 8080 plaintext GET /admin [admin][0]",
        "1 denied 9000 batch [db][0]",
    ];
    let rbacd = &mesh.site.rbacd;
    reported(rbacd, &rows).await;
    for (flags, expected) in [
        ("--caller=jobs/batch", vec![batch, tcp]),
        ("--caller=*/sa/front", vec![front]),
        ("--caller=127.0.0.9", vec![plaintext]),
        ("--caller=plaintext", vec![plaintext]),
        ("--port=9000", vec![tcp]),
        ("--path=/admin*", vec![front, plaintext]),
        ("--path=/admin", vec![plaintext]),
        ("--rule=ns[shop]-policy[db]-rule[0]", vec![tcp]),
        ("--policy=shop/admin --caller=jobs/batch", vec![batch]),
        ("--search=USERS", vec![front]),
        ("--cause=expired-token", vec![]),
    ] {
        let args = Vec::from_iter(["decisions", "-o=json"].into_iter().chain(flags.split(' ')));
        assert_eq!(lines(&rbacd.run(&args).await.expect_success().json()["decisions"]), expected, "{flags}");
    }
    assert!(rbacd.run(&["decisions", "--port=1"]).await.expect_success().stdout.starts_with("Nothing that fits"));
}

#[tokio::test]
async fn follow_fails_when_its_output_cannot_be_written() {
    let mesh = Meshed::start(&[policy("admin", "DENY", paths(&["/admin"]))]).await;
    mesh.send(&mesh.front, "GET /admin").await;
    counted(&mesh.site.rbacd, 1).await;
    let mut command = tokio::process::Command::from(mesh.site.rbacd.command(&["decisions", "--follow"]));
    command.stdout(std::fs::File::create("/dev/full").unwrap()).stderr(Stdio::piped()).kill_on_drop(true);
    let output = in_time("it ends", command.spawn().unwrap().wait_with_output()).await.unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("No space left"), "{output:?}");
}
