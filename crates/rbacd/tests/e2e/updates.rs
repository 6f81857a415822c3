//! Edits open nothing by accident, drop no traffic, revoke what they should and cost what they change.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use rbacd_testkit::{Client, Envoy, Http2Connection, Loopback, Rbacd, TcpConnection, Verdict, eventually};
use serde_json::{Value, json};

use crate::site::{
    HTTP, OTHER_TCP, RBACD, Site, TCP, XDS_PROTOCOLS, list, paths, policy, proxy_in_state, pushes, workload,
};

const FLIPS: usize = 60;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn flipping_between_two_policy_sets_leaks_and_drops_nothing() {
    let deny_admin = [policy("a", "DENY", paths(&["/admin"])), policy("b", "ALLOW", json!([{}]))];
    let only_public = [policy("a", "ALLOW", paths(&["/public"])), policy("b", "ALLOW", json!([]))];
    let site = Site::start(&deny_admin).await;
    let envoy = site.envoy(&[]).await;
    let (address, done) = (site.host.proxy(HTTP), Arc::new(AtomicBool::new(false)));

    let mut callers = tokio::task::JoinSet::new();
    for (path, expected) in [("/admin", Verdict::Deny), ("/public", Verdict::Allow)] {
        let (mut http1, http2) = (Client::plaintext().http1(address).await, Client::plaintext().http2(address).await);
        let done = done.clone();
        callers.spawn(async move {
            let mut sent = 0;
            while !done.load(Ordering::Relaxed) {
                let verdicts = [http1.get(path).await.verdict(), http2.get(path).await.verdict()];
                assert_eq!(verdicts, [expected; 2], "{path} after {sent} requests");
                sent += 2;
            }
            sent
        });
    }
    let mut probe = Client::plaintext().http1(address).await;
    for flip in 1..=FLIPS {
        let (set, expected) = if flip % 2 == 1 { (&only_public, Verdict::Deny) } else { (&deny_admin, Verdict::Allow) };
        site.write(set);
        eventually("the flip is enforced", async || probe.get("/other").await.verdict() == expected).await;
    }
    done.store(true, Ordering::Relaxed);
    assert!(callers.join_all().await.into_iter().all(|sent| sent > FLIPS));
    assert_eq!(
        envoy.stat("http.inbound_0.0.0.0_8080.downstream_cx_total").await,
        Some(5),
        "no connection was replaced"
    );
}

#[tokio::test]
async fn the_next_request_on_an_open_connection_obeys_an_edit() {
    for protocol in XDS_PROTOCOLS {
        let site = Site::start(&[policy("guard", "DENY", paths(&["/old"]))]).await;
        let _envoy = site.envoy(&["--xds-protocol", protocol]).await;
        let address = site.host.proxy(HTTP);
        let (mut http1, http2): (_, Http2Connection) =
            (Client::plaintext().http1(address).await, Client::plaintext().http2(address).await);
        for (denied, expected) in [("/a", Verdict::Deny), ("/b", Verdict::Allow), ("/a", Verdict::Deny)] {
            site.apply(&[policy("guard", "DENY", paths(&[denied]))]).await;
            assert_eq!([http1.get("/a").await.verdict(), http2.get("/a").await.verdict()], [expected; 2]);
        }
    }
}

fn tcp_from(sources: &[&str]) -> Value {
    let rules = json!([
        {"from": [{"source": {"ipBlocks": sources}}], "to": [{"operation": {"ports": [TCP.to_string()]}}]},
        {"to": [{"operation": {"notPorts": [TCP.to_string()]}}]},
    ]);
    policy("callers", "ALLOW", rules)
}

async fn connect_from(site: &Site, source: &str, port: u16) -> TcpConnection {
    Client::plaintext().source_ip(source.parse().unwrap()).tcp(site.host.proxy(port)).await
}

async fn open_from(site: &Site, source: &str, port: u16) -> TcpConnection {
    let mut connection = connect_from(site, source, port).await;
    assert_eq!(connection.round_trip().await, Verdict::Allow);
    connection
}

async fn drains(envoy: &Envoy) -> u64 {
    envoy.stat("listener_manager.listener_modified").await.unwrap()
}

#[tokio::test]
async fn a_tcp_port_is_drained_only_by_an_edit_that_may_revoke() {
    for protocol in XDS_PROTOCOLS {
        let mut site = Site::start(&[tcp_from(&["127.1.0.1"])]).await;
        let envoy = site.envoy(&["--xds-protocol", protocol]).await;
        let mut first = open_from(&site, "127.1.0.1", TCP).await;
        let mut bystander = open_from(&site, "127.1.0.1", OTHER_TCP).await;

        let mut dry_run = policy("rehearsal", "DENY", json!([{}]));
        dry_run["metadata"]["annotations"] = json!({"istio.io/dry-run": "true"});
        let harmless = [dry_run, policy("web", "DENY", paths(&["/admin"])), policy("log", "AUDIT", json!([{}]))];
        let with = |callers: Value| [&harmless[..], &[callers]].concat();
        site.apply(&with(tcp_from(&["127.1.0.0/24", "127.2.0.1"]))).await;
        let mut second = open_from(&site, "127.2.0.1", TCP).await;
        assert_eq!((drains(&envoy).await, first.round_trip().await), (0, Verdict::Allow));

        site.apply(&with(tcp_from(&["127.1.0.1"]))).await;
        assert_eq!(connect_from(&site, "127.2.0.1", TCP).await.round_trip().await, Verdict::Closed);
        second.wait_closed().await;
        assert_eq!((drains(&envoy).await, bystander.round_trip().await), (1, Verdict::Allow));

        // A restart finds out which names the proxy has come to.
        let mut third = open_from(&site, "127.1.0.1", TCP).await;
        site.rbacd.restart().await;
        site.wait().await;
        // State of the world gives one version for several listeners, which does not prove what each one is.
        let resent = if protocol == "sotw" { 1.0 } else { 0.0 };
        assert_eq!(site.rbacd.metric("rbacd_pushes_total", &[("type", "lds")]).await, Some(resent));
        assert_eq!(
            (pushes(&site.rbacd).await, drains(&envoy).await, third.round_trip().await),
            (resent, 1, Verdict::Allow)
        );

        // It cannot know what an edit during its absence revoked.
        site.rbacd.kill().await;
        site.write(&with(tcp_from(&["127.3.0.1"])));
        site.rbacd.restart().await;
        site.wait().await;
        third.wait_closed().await;
        open_from(&site, "127.3.0.1", TCP).await;
        if protocol == "delta" {
            assert_eq!(bystander.round_trip().await, Verdict::Allow);
        }
    }
}

#[tokio::test]
async fn an_edit_is_sent_only_where_bytes_change() {
    let site = Site::start(&[policy("web", "DENY", paths(&["/admin"]))]).await;
    let _envoy = site.envoy(&[]).await;
    let before = pushes(&site.rbacd).await;

    let mut elsewhere = policy("elsewhere", "DENY", json!([{}]));
    elsewhere["spec"]["selector"] = json!({"matchLabels": {"app": "other"}});
    let mut other_revision = policy("canary", "DENY", json!([{}]));
    other_revision["metadata"]["labels"] = json!({"istio.io/rev": "canary"});
    let unserved_port = policy("unserved", "DENY", json!([{"to": [{"operation": {"ports": ["1"]}}]}]));
    let irrelevant = [elsewhere, other_revision, unserved_port];
    site.apply(&[&irrelevant[..], &[policy("web", "DENY", paths(&["/admin"]))]].concat()).await;
    assert_eq!(pushes(&site.rbacd).await, before);
    assert_eq!(proxy_in_state(&site.rbacd, "SYNCED").await["policies"][0]["name"], "shop/unserved");

    site.apply(&[&irrelevant[..], &[policy("web", "DENY", paths(&["/root"]))]].concat()).await;
    assert_eq!(pushes(&site.rbacd).await, before + 1.0);
    assert_eq!(site.rbacd.metric("rbacd_change_to_ack_seconds_count", &[]).await, Some(1.0));
}

#[tokio::test]
async fn replicas_give_equal_versions() {
    let many: Vec<Value> = (0..12).map(|number| policy(&format!("p{number}"), "ALLOW", json!([{}, {}]))).collect();
    let mut versions = Vec::new();
    let mut site = Site::start(&many).await;
    for _ in 0..2 {
        site.rbacd.restart().await;
        let _envoy = site.envoy(&[]).await;
        let types = proxy_in_state(&site.rbacd, "SYNCED").await["types"].clone();
        versions.push(["cds", "lds", "ecds"].map(|name| types[name]["sentVersion"].as_str().unwrap().to_owned()));
    }
    assert_eq!(versions[0], versions[1]);
}

#[tokio::test]
async fn an_unknown_workload_is_closed_until_it_is_known_and_again_once_it_is_gone() {
    let site = Site::start(&[]).await;
    site.folder.write("workload.json", list(&workload()[1..]));
    site.rbacd.run(&["wait", "--timeout=3s"]).await.expect_code(1);
    let _envoy = Envoy::spawn(&site.host.bootstrap(&site.rbacd, &[]).await).await;
    let status = proxy_in_state(&site.rbacd, "NOT SENT").await;
    assert!(status["message"].as_str().unwrap().contains("no workload shop/orders"), "{status}");
    assert_eq!((site.host.get("/").await, pushes(&site.rbacd).await), (Verdict::Unreachable, 0.0));

    site.folder.write("workload.json", list(&workload()));
    eventually("the port opens", async || site.host.get("/").await == Verdict::Allow).await;
    let open = Client::plaintext().http2(site.host.proxy(HTTP)).await;
    assert_eq!(open.get("/").await.verdict(), Verdict::Allow);

    site.folder.remove("workload.json");
    eventually("the open connection is refused", async || open.get("/").await.verdict() != Verdict::Allow).await;
    eventually("the port closes", async || site.host.get("/").await == Verdict::Unreachable).await;
}

#[tokio::test]
async fn a_proxy_may_describe_its_workload_by_labels() {
    let mut selecting = policy("web", "DENY", paths(&["/admin"]));
    selecting["spec"]["selector"] = json!({"matchLabels": {"app": "lab"}});
    let site = Site::start(&[selecting]).await;
    site.folder.remove("workload.json");
    let _envoy = site.envoy(&["--label", "app=lab"]).await;
    site.rbacd.run(&["wait", "shop/web"]).await.expect_success();
    assert_eq!([site.host.get("/").await, site.host.get("/admin").await], [Verdict::Allow, Verdict::Deny]);
}

#[tokio::test]
async fn an_invalid_file_keeps_the_last_good_state_and_fails_wait() {
    let site = Site::start(&[policy("web", "DENY", paths(&["/admin"]))]).await;
    let _envoy = site.envoy(&[]).await;
    site.write(&[policy("web", "DENY", json!([{"to": [{"operation": {"path": ["/admin"]}}]}]))]);
    assert!(site.rbacd.run(&["wait"]).await.expect_code(1).stdout.contains("policies.json"));
    assert_eq!([site.host.get("/").await, site.host.get("/admin").await], [Verdict::Allow, Verdict::Deny]);
    assert_eq!(site.rbacd.metric("rbacd_source_healthy", &[]).await, Some(0.0));

    let address = Loopback::unique().port(15010).to_string();
    let refused =
        Rbacd::new(RBACD).run(&["serve", "-f", site.folder.as_str(), "--xds-addr", &address]).await.expect_code(1);
    assert!(refused.stderr.contains("did you mean `paths`"), "{}", refused.stderr);
}
