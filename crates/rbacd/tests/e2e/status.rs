//! Status and `wait` tell the truth.

use std::net::TcpListener;

use rbacd_testkit::{Envoy, Rbacd, Signal, Verdict, eventually};
use serde_json::{Value, json};

use crate::site::{HTTP, Host, RBACD, Site, TCP, XDS_PROTOCOLS, paths, policy, proxy_in_state, pushes, workload};

const LOW_REGEX_LIMIT: &str = "/runtime_modify?re2.max_program_size.error_level=100";

/// Its regex is over the limit above.
fn rejected_rule(port: u16) -> Value {
    let account = format!("{}/{}", "n".repeat(63), "a".repeat(63));
    json!([{"from": [{"source": {"notServiceAccounts": [account]}}], "to": [{"operation": {"ports": [port.to_string()]}}]}])
}

async fn rejections(rbacd: &Rbacd) -> f64 {
    rbacd.metric("rbacd_nacks_total", &[("type", "ecds")]).await.unwrap()
}

#[tokio::test]
async fn a_rejection_is_an_error_that_is_not_sent_again_and_outlives_a_restart() {
    for protocol in XDS_PROTOCOLS {
        let good = [policy("guard", "DENY", paths(&["/admin"]))];
        let mut site = Site::start(&good).await;
        let envoy = site.envoy(&["--xds-protocol", protocol]).await;
        envoy.admin_post(LOW_REGEX_LIMIT).await;

        let bad = policy("guard", "DENY", rejected_rule(HTTP));
        site.write(std::slice::from_ref(&bad));
        let status = proxy_in_state(&site.rbacd, "ERROR").await;
        assert!(status["types"]["ecds"]["error"].as_str().unwrap().contains("RE2 program size"), "{status}");
        assert_eq!(status["pendingPolicies"], json!(["shop/guard"]));
        assert_eq!([site.host.get("/").await, site.host.get("/admin").await], [Verdict::Allow, Verdict::Deny]);
        assert!(site.rbacd.run(&["status"]).await.expect_success().stdout.contains("RE2 program size"));
        let syncz = site.rbacd.get_json("/debug/syncz").await;
        assert_ne!(syncz[0]["extensionconfig_sent"], syncz[0]["extensionconfig_acked"]);

        // An edit for another port goes through, and brings nothing rejected along.
        site.write(&[bad, policy("closed", "DENY", json!([{"to": [{"operation": {"ports": [TCP.to_string()]}}]}]))]);
        let waited = site.rbacd.run(&["wait", "--timeout=1s"]).await.expect_code(1);
        assert!(waited.stdout.contains("is ERROR"), "{}", waited.stdout);
        eventually("the other port is swapped", async || {
            envoy.stat("listener_manager.listener_modified").await == Some(1)
        })
        .await;
        assert_eq!(rejections(&site.rbacd).await, 1.0);

        for _ in 0..2 {
            site.rbacd.restart().await;
            proxy_in_state(&site.rbacd, "ERROR").await;
        }
        site.apply(&good).await;
        assert!(!envoy.config_dump().await.to_string().contains("nnnnnnnn"), "the good filter was sent again");
    }
}

#[tokio::test]
async fn a_rejected_tcp_filter_outlives_a_restart_too() {
    let allow_all = policy("all", "ALLOW", json!([{}]));
    let mut site = Site::start(std::slice::from_ref(&allow_all)).await;
    let listeners = crate::own_listeners::bootstrap(&site).await;
    let envoy = Envoy::start(&listeners).await;
    envoy.admin_post(LOW_REGEX_LIMIT).await;
    site.write(&[allow_all, policy("guard", "DENY", rejected_rule(TCP))]);
    for _ in 0..3 {
        proxy_in_state(&site.rbacd, "ERROR").await;
        site.rbacd.restart().await;
    }
}

#[tokio::test]
async fn a_port_that_cannot_be_bound_is_an_error_until_a_later_stream_binds_it() {
    let mut site = Site::start(&[]).await;
    let squatter = TcpListener::bind(site.host.proxy(HTTP)).unwrap();
    let _envoy = Envoy::spawn(&site.host.bootstrap(&site.rbacd, &[]).await).await;
    let status = proxy_in_state(&site.rbacd, "ERROR").await;
    assert!(status["message"].as_str().unwrap().contains("Address already in use"), "{status}");
    drop(squatter);
    site.rbacd.restart().await;
    site.wait().await;
    assert_eq!(site.host.get("/").await, Verdict::Allow);
}

#[tokio::test]
async fn a_frozen_proxy_is_named_and_holds_up_no_other() {
    let site = Site::start(&[policy("guard", "DENY", paths(&["/0"]))]).await;
    let frozen = site.envoy(&["--id", "frozen"]).await;
    let other_host = crate::site::Host::start().await;
    let _other = Envoy::start(&other_host.bootstrap(&site.rbacd, &[]).await).await;
    site.wait().await;
    frozen.process().pause().await;
    for edit in 1..=5 {
        let path = format!("/{edit}");
        site.write(&[policy("guard", "DENY", paths(&[&path]))]);
        eventually("the other proxy has the edit", async || other_host.get(&path).await == Verdict::Deny).await;
    }
    let waited = site.rbacd.run(&["wait", "shop/guard", "--timeout=1s"]).await.expect_code(1);
    assert!(waited.stdout.contains("1 of 2 proxies") && waited.stdout.contains("frozen is STALE"), "{}", waited.stdout);
    assert_eq!(site.rbacd.get_json("/v1/proxies?state=STALE").await["proxies"][0]["id"], "frozen");
    assert_eq!(site.rbacd.try_get("/v1/proxies?namespace=other").await.unwrap().0, 404);

    let before = pushes(&site.rbacd).await;
    frozen.process().resume();
    site.wait().await;
    assert_eq!((pushes(&site.rbacd).await, site.host.get("/5").await), (before + 1.0, Verdict::Deny));
}

#[tokio::test]
async fn wait_knows_deletions_typos_and_policies_that_reach_nobody() {
    let mut unused = policy("unused", "DENY", json!([{}]));
    unused["spec"]["selector"] = json!({"matchLabels": {"app": "other"}});
    let mut site = Site::start(&[policy("guard", "DENY", paths(&["/admin"])), unused.clone()]).await;
    let envoy = site.envoy(&[]).await;
    let fails_with = async |rbacd: &Rbacd, name: &str, words: &str| {
        let output = rbacd.run(&["wait", name, "--timeout=500ms"]).await.expect_code(1);
        assert!(output.stdout.contains(words), "{}", output.stdout);
    };
    fails_with(&site.rbacd, "shop/unused", "reaches no proxy").await;
    fails_with(&site.rbacd, "shop/gaurd", "there is no policy").await;

    envoy.process().pause().await;
    site.write(&[unused]);
    fails_with(&site.rbacd, "shop/guard", "may still enforce it").await;
    envoy.process().resume();
    site.rbacd.run(&["wait", "shop/guard"]).await.expect_success();
    assert_eq!(site.host.get("/admin").await, Verdict::Allow);

    site.rbacd.restart().await;
    fails_with(&site.rbacd, "shop/guard", "--deleted").await;
    site.rbacd.run(&["wait", "shop/guard", "--deleted"]).await.expect_success();
}

#[tokio::test]
async fn a_disconnected_proxy_stays_listed_and_lags_behind_later_edits() {
    let site = Site::start(&[policy("guard", "DENY", paths(&["/a"]))]).await;
    let mut envoy = site.envoy(&[]).await;
    envoy.process().kill().await;
    let status = proxy_in_state(&site.rbacd, "DISCONNECTED").await;
    assert_eq!((&status["current"], &status["policies"][0]["name"]), (&json!(true), &json!("shop/guard")));
    assert_eq!(site.rbacd.get_json("/debug/syncz").await, json!([]));
    site.write(&[policy("guard", "DENY", paths(&["/b"]))]);
    assert!(site.rbacd.run(&["wait", "--timeout=500ms"]).await.expect_code(1).stdout.contains("is DISCONNECTED"));

    envoy.restart().await;
    proxy_in_state(&site.rbacd, "SYNCED").await;
    assert_eq!(site.rbacd.metric("rbacd_proxies", &[("state", "SYNCED")]).await, Some(1.0));
}

#[tokio::test]
async fn a_selected_workload_in_files_is_awaited_until_it_has_a_proxy_or_is_accepted() {
    let site = Site::start(&[policy("guard", "DENY", paths(&["/admin"]))]).await;
    let _envoy = site.envoy(&[]).await;
    let pod = |namespace: &str, annotations: Value| {
        let metadata = json!({"name": "other", "namespace": namespace, "annotations": annotations});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata}).to_string()
    };
    site.folder.write("caller.json", pod("web", json!({})));
    site.wait().await;

    site.folder.write("other.json", pod("shop", json!({})));
    for args in [&["wait", "--timeout=1s"][..], &["wait", "shop/guard", "--timeout=1s"]] {
        let text = site.rbacd.run(args).await.expect_code(1).stdout;
        assert!(text.contains("1 of 2") && text.contains("shop/other is DISCONNECTED: no proxy"), "{text}");
    }
    assert_eq!(site.rbacd.get_json("/v1/proxies").await["missingProxies"][0]["workload"], "shop/other");

    site.folder.write("other.json", pod("shop", json!({"rbacd.io/ignore": "unprotected"})));
    site.wait().await;
}

#[tokio::test]
async fn sigterm_ends_rbacd_cleanly_and_changes_no_verdict() {
    let site = Site::start(&[policy("guard", "DENY", paths(&["/admin"]))]).await;
    let _envoy = site.envoy(&[]).await;
    site.rbacd.process().signal(Signal::TERM);
    assert!(site.rbacd.process().exited().await.success());
    assert_eq!([site.host.get("/").await, site.host.get("/admin").await], [Verdict::Allow, Verdict::Deny]);
}

#[tokio::test]
async fn plaintext_ads_outside_loopback_needs_insecure() {
    let output = Rbacd::new(RBACD).run(&["serve", "-f", "-", "--xds-addr", "0.0.0.0:15010"]).await.expect_code(2);
    assert!(output.stderr.contains("--insecure"), "{}", output.stderr);
}

#[tokio::test]
async fn pages_add_up_to_the_whole_list() {
    let pod = |(namespace, number): (&str, usize)| {
        let metadata = json!({"namespace": namespace, "name": format!("idle-{number}")});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [{"name": "app"}]}})
    };
    let pods = ["a", "b", "z"].into_iter().flat_map(|namespace| (0..300).map(move |number| (namespace, number)));
    let mut everywhere = policy("guard", "DENY", paths(&["/admin"]));
    everywhere["metadata"]["namespace"] = "istio-system".into();
    let site = Site::serving(&workload(), &pods.map(pod).chain([everywhere]).collect::<Vec<_>>()).await;
    let _envoy = Envoy::start(&site.host.bootstrap(&site.rbacd, &[]).await).await;
    proxy_in_state(&site.rbacd, "SYNCED").await;

    let page = async |query: &str| {
        let page = site.rbacd.get_json(&format!("/v1/proxies?limit=301{query}")).await;
        json!([page["next"], page["missingProxies"].as_array().unwrap().len(), page["states"]["SYNCED"]])
    };
    assert_eq!([page("").await, page("&after=b").await], [json!(["b", 600, 0]), json!([null, 300, 1])]);
    let printed = site.rbacd.run(&["status", "-o=json"]).await.expect_success().json();
    assert_eq!(printed, site.rbacd.get_json("/v1/proxies").await);
}

#[tokio::test]
async fn a_summary_counts_all_proxies_and_names_those_that_need_a_look() {
    let site = Site::start(&[]).await;
    let (_synced, other_host) = (site.envoy(&[]).await, Host::start().await);
    let paused = Envoy::start(&other_host.bootstrap(&site.rbacd, &[]).await).await;
    let summary = async || site.rbacd.run(&["status", "--summary"]).await.expect_success().stdout;
    eventually("both are synced", async || summary().await == "2 SYNCED\n").await;

    paused.process().pause().await;
    site.write(&[policy("guard", "DENY", paths(&["/admin"]))]);
    let text =
        eventually("one lags", async || Some(summary().await).filter(|it| it.starts_with("1 SYNCED, 1 STALE\n"))).await;
    let named = site.rbacd.get_json("/v1/proxies?summary=true").await["proxies"].take();
    assert_eq!((named.as_array().unwrap().len(), &named[0]["state"]), (1, &json!("STALE")));
    assert!(text.contains(named[0]["id"].as_str().unwrap()), "{text}");
}
