//! One server that reads files.

use rbacd_testkit::{App, Ca, Client, Envoy, Folder, Rbacd, Verdict, eventually};
use serde_json::{Value, json};

use super::{each, hasty, lines, usage};
use crate::{
    evidence::dry_run,
    own_listeners,
    site::{HTTP, Host, OTHER_TCP, RBACD, Site, TCP, list, paths, policy, proxy_in_state, workload},
};

fn on_port(port: u16) -> Value {
    json!({"to": [{"operation": {"ports": [port.to_string()]}}]})
}

async fn start(policies: &[Value]) -> (Site, Envoy) {
    let site = Site::start(policies).await;
    let envoy = hasty(site.host.bootstrap(&site.rbacd, &[]).await).await;
    site.wait().await;
    (site, envoy)
}

#[tokio::test]
async fn requests_and_connections_count_for_the_rule_that_envoy_names() {
    let site = Site::start(&[
        policy("web.v1", "ALLOW", each(&["/a", "/b", "/a", "/closed"])),
        policy("tcp", "ALLOW", json!([on_port(TCP), on_port(OTHER_TCP), on_port(1)])),
        policy("closed", "DENY", paths(&["/closed"])),
        dry_run(policy("trial", "ALLOW", paths(&["/trial"]))),
    ])
    .await;
    let site = Site { host: Host::start_with(App::greeting).await, ..site };
    let envoy = hasty(site.host.bootstrap(&site.rbacd, &[]).await).await;
    site.wait().await;
    for (path, verdict) in [("/a", Verdict::Allow), ("/a", Verdict::Allow), ("/closed", Verdict::Deny)] {
        assert_eq!(site.host.get(path).await, verdict);
    }
    assert_eq!(Client::plaintext().tcp(site.host.proxy(TCP)).await.round_trip().await, Verdict::Allow);
    // It never sends, and stays open.
    let mut silent = Client::plaintext().tcp(site.host.proxy(OTHER_TCP)).await;
    assert_eq!(silent.greeting().await, Verdict::Allow);
    let web = ["web.v1[0] 2", "web.v1[1] unused", "web.v1[2] unused", "web.v1[3] unused"];
    usage(&site.rbacd, &[&["tcp[0] 1", "tcp[1] 0", "tcp[2] unused"][..], &web].concat()).await;
    drop(silent);
    usage(&site.rbacd, &[&["tcp[0] 1", "tcp[1] 1", "tcp[2] unused"][..], &web].concat()).await;

    let answer = site.rbacd.run(&["unused", "-n=shop", "-o=json"]).await.expect_success().json();
    assert_eq!(answer["rules"][0]["rule"], "ns[shop]-policy[tcp]-rule[2]");
    assert!(answer["rules"][0]["countedSeconds"].as_u64() >= Some(4) && answer["rules"][0]["lastUsed"].is_null());
    assert!(answer["used"][0]["lastUsed"].is_string() && answer["warnings"] == json!([]), "{answer}");
    assert!(site.rbacd.run(&["unused", "-n=shp"]).await.expect_code(1).stderr.contains("did you mean shop?"));
    let text = site.rbacd.run(&["unused", "--check"]).await.expect_code(1).stdout;
    assert!(text.ends_with("7 enforced ALLOW rules: 4 unused, 3 in use, 0 not known.\n"), "{text}");

    // The reports share the stream's connection, and an idle proxy sends none.
    let calls = async || envoy.stat("cluster.rbacd-xds.upstream_rq_total").await;
    let flushes = async || envoy.stat("server.uptime").await;
    let (calls_before, start) = (calls().await, flushes().await.unwrap());
    eventually("a second has passed", async || flushes().await > Some(start + 1)).await;
    assert_eq!(calls().await, calls_before);
    let clusters = envoy.admin_get("/clusters").await;
    assert!(clusters.lines().any(|it| it.starts_with("rbacd-ads::") && it.ends_with("::cx_total::1")), "{clusters}");
}

#[tokio::test]
async fn a_rule_among_many_callers_is_counted() {
    let caller = |number: usize| format!("cluster.local/ns/web/sa/caller-{number}");
    let rules = Vec::from_iter((0..80).map(|it| json!({"from": [{"source": {"principals": [caller(it)]}}]})));
    let (site, ca, certs) = (Site::start(&[policy("many", "ALLOW", json!(rules))]).await, Ca::new(), Folder::new());
    ca.issue("cluster.local/ns/shop/sa/orders").write_to(&certs);
    let envoy = hasty(site.host.bootstrap(&site.rbacd, &["--cert-dir", certs.as_str()]).await).await;
    site.wait().await;
    assert!(envoy.config_dump().await.to_string().contains("by_caller"));
    assert_eq!(Client::mtls(&ca.issue(&caller(42))).get(site.host.proxy(HTTP), "/").await.verdict(), Verdict::Allow);
    let mut connection = Client::mtls(&ca.issue(&caller(7))).tcp(site.host.proxy(TCP)).await;
    assert_eq!(connection.round_trip().await, Verdict::Allow);
    drop(connection);
    eventually("two are used", async || {
        let mut found = lines(&site.rbacd.get_json("/v1/unused").await);
        found.retain(|line| !line.ends_with("unused"));
        if found == ["many[42] 1", "many[7] 1"] { Ok(()) } else { Err(found) }
    })
    .await;
}

#[tokio::test]
async fn counts_survive_restarts_and_an_outage() {
    let (mut site, mut envoy) = start(&[policy("web", "ALLOW", each(&["/a", "/b", "/c", "/d"]))]).await;
    assert_eq!(site.host.get("/a").await, Verdict::Allow);
    let before = usage(&site.rbacd, &["web[0] 1", "web[1] unused", "web[2] unused", "web[3] unused"]).await;
    envoy.restart().await;
    assert_eq!(site.host.get("/a").await, Verdict::Allow);
    usage(&site.rbacd, &["web[0] 2", "web[1] unused", "web[2] unused", "web[3] unused"]).await;

    assert!(site.rbacd.process().terminate().await.success());
    assert_eq!(site.host.get("/b").await, Verdict::Allow);
    eventually("a report waits", async || envoy.stat("cluster.rbacd-xds.upstream_rq_retry").await > Some(0)).await;
    site.rbacd.restart().await;
    let after = usage(&site.rbacd, &["web[0] 2", "web[1] 1", "web[2] unused", "web[3] unused"]).await;
    assert_eq!(after["rules"][0]["countedSince"], before["rules"][0]["countedSince"]);
    assert_eq!(after["used"][0]["requests"], 2);
}

#[tokio::test]
async fn a_proxy_that_is_stopped_reports_its_last_requests_first() {
    let tcp = policy("tcp", "ALLOW", json!([on_port(TCP)]));
    let site = Site::start(&[policy("web", "ALLOW", each(&["/a"])), tcp]).await;
    let proxy = site.rbacd_proxy().await;
    assert_eq!(site.host.get("/a").await, Verdict::Allow);
    assert_eq!(Client::plaintext().tcp(site.host.proxy(TCP)).await.round_trip().await, Verdict::Allow);
    assert!(proxy.terminate().await.success());
    assert_eq!(lines(&site.rbacd.get_json("/v1/unused").await), ["tcp[0] 1", "web[0] 1"]);
}

#[tokio::test]
async fn a_server_that_hangs_does_not_keep_a_proxy_from_stopping() {
    let site = Site::start(&[policy("web", "ALLOW", each(&["/a"]))]).await;
    let proxy = site.rbacd_proxy().await;
    site.rbacd.process().pause().await;
    assert_eq!(site.host.get("/a").await, Verdict::Allow);
    assert!(proxy.terminate().await.success());
    assert!(proxy.log().contains("rbacd has not taken Envoy's last counts"), "{}", proxy.log());
}

#[tokio::test]
async fn rbacd_proxy_reports_while_it_runs() {
    let site = Site::start(&[policy("web", "ALLOW", each(&["/a"]))]).await;
    let _proxy = site.rbacd_proxy().await;
    for expected in ["web[0] 1", "web[0] 2"] {
        assert_eq!(site.host.get("/a").await, Verdict::Allow);
        usage(&site.rbacd, &[expected]).await;
    }
}

#[tokio::test]
async fn a_report_that_the_proxy_gave_up_on_starts_the_count_again() {
    let mut site = Site::start(&[policy("web", "ALLOW", each(&["/a"]))]).await;
    let mut bootstrap = site.host.bootstrap(&site.rbacd, &[]).await;
    bootstrap["static_resources"]["clusters"][0]["circuit_breakers"]["thresholds"][0]["max_retries"] = 0.into();
    let envoy = hasty(bootstrap).await;
    usage(&site.rbacd, &["web[0] unused"]).await;
    assert!(site.rbacd.process().terminate().await.success());
    assert_eq!(site.host.get("/a").await, Verdict::Allow);
    let used = jiff::Timestamp::now();
    eventually("it is lost", async || envoy.stat("cluster.rbacd-xds.upstream_rq_retry_overflow").await > Some(0)).await;
    site.rbacd.restart().await;
    eventually("nothing is claimed of that time", async || {
        let since = site.rbacd.get_json("/v1/unused").await["rules"][0]["countedSince"].clone();
        serde_json::from_value::<jiff::Timestamp>(since).is_ok_and(|since| since > used)
    })
    .await;
}

#[tokio::test]
async fn a_record_that_nobody_kept_for_hours_starts_the_count_again() {
    let (folder, state, host) = (Folder::new(), Folder::new(), Host::start().await);
    folder.write("all.json", list(&[&workload()[..], &[policy("web", "ALLOW", each(&["/a", "/b"]))]].concat()));
    let mut rbacd = Rbacd::new(RBACD).files(folder.path()).args(["--state-dir", state.as_str()]).start().await;
    let _envoy = hasty(host.bootstrap(&rbacd, &[]).await).await;
    usage(&rbacd, &["web[0] unused", "web[1] unused"]).await;
    assert_eq!(host.get("/a").await, Verdict::Allow);
    usage(&rbacd, &["web[0] 1", "web[1] unused"]).await;
    assert!(rbacd.process().terminate().await.success());

    let mut stored = std::fs::read_dir(state.path()).unwrap().map(|entry| entry.unwrap().path());
    let is_counts = |path: &std::path::PathBuf| path.file_name().unwrap().to_string_lossy().starts_with("counts-");
    let file = stored.find(is_counts).unwrap().join("shop.json");
    let mut record: Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    let time = |value: &Value| serde_json::from_value::<jiff::Timestamp>(value.clone()).unwrap();
    record["attended"] = json!(time(&record["attended"]) - jiff::SignedDuration::from_hours(3));
    std::fs::write(&file, record.to_string()).unwrap();

    let stopped = jiff::Timestamp::now();
    rbacd.restart().await;
    let after = usage(&rbacd, &["web[0] 1", "web[1] unused"]).await;
    assert!(time(&after["rules"][0]["countedSince"]) > stopped, "{after}");
}

#[tokio::test]
async fn a_count_follows_its_rule_and_no_other() {
    let (mut site, _envoy) = start(&[policy("web", "ALLOW", each(&["/a", "/b"]))]).await;
    assert_eq!(site.host.get("/a").await, Verdict::Allow);
    usage(&site.rbacd, &["web[0] 1", "web[1] unused"]).await;
    site.apply(&[policy("web", "ALLOW", each(&["/new", "/b", "/a"]))]).await;
    usage(&site.rbacd, &["web[0] unused", "web[1] unused", "web[2] 1"]).await;
    site.apply(&[policy("web", "ALLOW", each(&["/new", "/b", "/a*"]))]).await;
    usage(&site.rbacd, &["web[0] unused", "web[1] unused", "web[2] unused"]).await;

    // A report that spans an edit could be about either rule.
    assert!(site.rbacd.process().terminate().await.success());
    assert_eq!(site.host.get("/b").await, Verdict::Allow);
    site.write(&[policy("web", "ALLOW", each(&["/new", "/other", "/a*"]))]);
    site.rbacd.restart().await;
    usage(&site.rbacd, &["web[0] unused", "web[1] traffic that was counted under an earlier…", "web[2] unused"]).await;
    eventually("a later request settles it", async || {
        assert_eq!(site.host.get("/other").await, Verdict::Allow);
        site.rbacd.get_json("/v1/unused").await["used"][0]["index"] == 1
    })
    .await;
}

#[tokio::test]
async fn nothing_is_called_unused_where_nothing_counts() {
    let rules = json!([paths(&["/a"])[0], on_port(TCP)]);
    let site = Site::start(&[policy("web", "ALLOW", rules)]).await;
    let both =
        async |reason: &str| _ = usage(&site.rbacd, &[&format!("web[0] {reason}"), &format!("web[1] {reason}")]).await;
    both("shop/orders has no connected proxy").await;

    let stored = include_str!("../stored/bootstrap-format-1.json").replace("127.0.0.1", &site.host.ip.to_string());
    let (mut old, new): (Value, _) = (serde_json::from_str(&stored).unwrap(), own_listeners::bootstrap(&site).await);
    old["static_resources"]["clusters"][0] = new["static_resources"]["clusters"][1].clone();
    old["node"]["id"] = new["node"]["id"].clone();
    let envoy = Envoy::start(&old).await;
    both("shop/orders has a proxy that does not count…").await;
    envoy.process().kill().await;
    proxy_in_state(&site.rbacd, "DISCONNECTED").await;
    both("shop/orders has no connected proxy").await;

    let _envoy = hasty(new).await;
    usage(&site.rbacd, &["web[0] unused", "web[1] shop/orders has a proxy with its own listeners…"]).await;
    assert_eq!(site.host.get("/a").await, Verdict::Allow);
    usage(&site.rbacd, &["web[0] 1", "web[1] shop/orders has a proxy with its own listeners…"]).await;

    let mut gateway = workload()[0].clone();
    gateway["metadata"] = json!({"name": "edge", "namespace": "shop", "labels": {"istio": "ingressgateway"}});
    site.folder.write("gateway.json", gateway.to_string());
    usage(&site.rbacd, &["web[0] 1", "web[1] shop/edge is enforced by Istio…"]).await;
}

#[tokio::test]
async fn the_time_in_which_a_workload_had_no_proxy_is_not_counted() {
    let (site, _envoy) = start(&[policy("web", "ALLOW", each(&["/a"]))]).await;
    usage(&site.rbacd, &["web[0] unused"]).await;
    let mut bare = workload()[0].clone();
    let labels = json!({"sidecar.istio.io/inject": "false"});
    bare["metadata"] = json!({"name": "bare-b", "generateName": "bare-", "namespace": "shop", "labels": labels});
    let mut evicted = bare.clone();
    (evicted["metadata"]["name"], evicted["status"]) = ("bare-a".into(), json!({"phase": "Failed"}));
    let before = jiff::Timestamp::now();
    site.folder.write("bare.json", json!([evicted, bare]).to_string());
    usage(&site.rbacd, &["web[0] shop/bare has no proxy"]).await;
    site.folder.remove("bare.json");
    let since = usage(&site.rbacd, &["web[0] unused"]).await["rules"][0]["countedSince"].take();
    assert!(since.as_str().unwrap().parse::<jiff::Timestamp>().unwrap() > before, "{since}");
}

#[tokio::test]
async fn a_proxy_counts_only_for_the_rules_of_its_workload() {
    let mut elsewhere = policy("web", "ALLOW", each(&["/a"]));
    elsewhere["metadata"]["namespace"] = "bank".into();
    let mut vault = workload()[0].clone();
    vault["metadata"] = json!({"name": "vault", "namespace": "bank"});
    let site = Site::start(&[policy("web", "ALLOW", each(&["/a"])), elsewhere, vault]).await;
    // It holds the rules of shop/orders, and reports them as another workload.
    let mut bootstrap = site.host.bootstrap(&site.rbacd, &[]).await;
    bootstrap["stats_sinks"][0]["typed_config"]["grpc_service"]["initial_metadata"][0]["value"] = "bank/vault".into();
    let _envoy = hasty(bootstrap).await;
    assert_eq!(site.host.get("/a").await, Verdict::Allow);
    let decided = async || site.rbacd.metric("rbacd_decisions_total", &[("workload", "vault")]).await;
    eventually("the report has come", async || decided().await == Some(1.0)).await;
    usage(&site.rbacd, &["web[0] bank/vault has no connected proxy", "web[0] unused"]).await;
}

#[tokio::test]
async fn tightened_policies_keep_what_is_used_and_open_nothing() {
    let mut web = policy("web", "ALLOW", each(&["/old", "/a"]));
    web["metadata"]["labels"] = json!({"team": "shop"});
    let (site, _envoy) = start(&[web, policy("legacy", "ALLOW", each(&["/legacy"]))]).await;
    let tighten = async |period| site.rbacd.run(&["unused", "--tighten", period, "-o=json"]).await.expect_success();
    site.rbacd.run(&["unused", "--tighten"]).await.expect_code(2);
    let too_early = tighten("--for=30d").await;
    assert!(too_early.json()["items"] == json!([]) && too_early.stderr.contains("not been counted for that long"));

    let items = eventually("two rules have been unused for long enough", async || {
        assert_eq!(site.host.get("/a").await, Verdict::Allow);
        let items = tighten("--for=2s").await.json()["items"].clone();
        if items[1]["spec"]["rules"] == each(&["/a"]) { Ok(items) } else { Err(items) }
    })
    .await;
    assert_eq!((&items[0]["spec"]["rules"], &items[1]["metadata"]["labels"]["team"]), (&json!([]), &json!("shop")));
    site.apply(items.as_array().unwrap()).await;
    let verdicts = [site.host.get("/a").await, site.host.get("/old").await, site.host.get("/legacy").await];
    assert_eq!(verdicts, [Verdict::Allow, Verdict::Deny, Verdict::Deny]);

    site.apply(&items.as_array().unwrap()[..1]).await;
    assert_eq!(site.host.get("/a").await, Verdict::Deny);
}
