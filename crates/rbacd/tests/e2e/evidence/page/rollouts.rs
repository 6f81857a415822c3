//! Proxies and policies that are not as they should be, and an rbacd that is not.

use rbacd_testkit::Browser;
use serde_json::json;

use super::{count_is, envoy_of, follow, guard, open, pod, rule};
use crate::site::{Site, list, paths};

#[tokio::test]
async fn a_rollout_that_is_stuck_leads_to_its_laggards() {
    let everywhere = guard("istio-system/everywhere", "", "DENY", paths(&["/debug"]));
    let no_admin = guard("shop/no-admin", "orders", "DENY", paths(&["/admin"]));
    let policies = [everywhere.clone(), no_admin.clone()];
    let (site, browser) = tokio::join!(Site::start(&policies), Browser::start());
    let rbacd = &site.rbacd;
    let (first, second, _elsewhere) = tokio::join!(
        envoy_of(rbacd, &["--workload=shop/orders"]),
        envoy_of(rbacd, &["--workload=shop/orders"]),
        envoy_of(rbacd, &["--workload=jobs/batch", "--label=app=batch"]),
    );
    open(&browser, rbacd, "?namespace=istio-system").await;
    browser.shows("#policies tbody tr:only-child", &["istio-system/everywhere", "3 of 3"]).await;
    open(&browser, rbacd, "?namespace=shop").await;
    browser
        .shows("#proxies tbody tr", &["shop/orders", &first.admin_addr().port().to_string(), "from\u{a0}127."])
        .await;

    // Both reject the next edit, so they keep the policy that it deletes.
    for envoy in [&first, &second] {
        envoy.admin_post("/runtime_modify?re2.max_program_size.error_level=100").await;
    }
    let long_account = json!({"serviceAccounts": [format!("{}/{}", "n".repeat(63), "a".repeat(63))]});
    let refunds = guard("shop/refunds", "orders", "ALLOW", json!([rule(long_account, json!({"paths": ["/refund"]}))]));
    site.write(&[everywhere.clone(), refunds]);
    assert!(!browser.shows("#rejections", &["2 proxies", "RE2 program size"]).await.contains("\\u{"));
    browser.shows("#policies tr:has([href$=no-admin])", &["deleted", "2 may still enforce it"]).await;
    browser.shows("#policies tr:has([href$=refunds])", &["0 of 2", "in ERROR"]).await;
    follow(&browser, "#policies [href$=refunds]").await;
    browser.shows("#proxies", &["that lag", "shop/orders", "ERROR", "RE2 program size"]).await;
    for filter in ["?search=batch", "?view=proxies&state=SYNCED"] {
        open(&browser, rbacd, filter).await;
        assert!(!browser.shows("#proxies", &["jobs/batch"]).await.contains("RE2"), "{filter}");
    }

    site.apply(&policies).await;
    let mut broken = no_admin;
    broken["spec"]["action"] = "REFUSE".into();
    site.write(&[everywhere, broken]);
    second.process().kill().await;
    open(&browser, rbacd, "").await;
    browser.shows("#faults", &["The source has been invalid", "last good state"]).await;
    browser.shows("#policies tbody tr", &["shop/no-admin", "Its edit was refused", "edit not rolled out"]).await;
    browser.shows("#proxies tbody tr", &["DISCONNECTED", "lost", "Its stream ended"]).await;
    let lost = browser.evaluate("return document.querySelector('#proxies time').title").await;
    assert_eq!(lost, rbacd.get_json("/v1/proxies?state=DISCONNECTED").await["proxies"][0]["disconnectedAt"]);

    let mut objects = ["depot/opted-out", "depot/gateway", "depot/stopped"].map(|name| pod(name, "store")).to_vec();
    objects[0]["metadata"]["labels"]["sidecar.istio.io/inject"] = "false".into();
    objects[1]["metadata"]["labels"]["istio"] = "ingressgateway".into();
    objects.push(guard("depot/store", "store", "ALLOW", json!([])));
    site.write(&objects);
    open(&browser, rbacd, "?namespace=depot").await;
    browser.shows("#gaps tbody tr", &["depot/opted-out", "unprotected", "remove sidecar.istio.io/inject"]).await;
    browser.shows("#gaps tbody tr:last-child", &["depot/stopped", "not connected"]).await;
    browser.shows("#policies tr:has([href$=store])", &["0 of 1", "1 unprotected", "1 not confirmable"]).await;
    browser.shows(".node[href$=opted-out]", &["unprotected"]).await;
    assert_eq!(browser.errors().await, [""; 0]);
}

#[tokio::test]
async fn a_frozen_rbacd_is_not_live_and_a_restarted_one_is_believed() {
    let from =
        |namespace: &str| [guard("shop/in", "", "ALLOW", json!([{"from": [{"source": {"namespaces": [namespace]}}]}]))];
    let before = from("before");
    let (mut site, browser) = tokio::join!(Site::start(&before), Browser::start());
    open(&browser, &site.rbacd, "").await;
    browser.shows("#graph svg", &["before/*"]).await;
    browser.shows("#pulse", &["Live"]).await;

    site.rbacd.process().pause().await;
    // This comes while the request still waits. Its end would read otherwise.
    browser.shows("#failure", &["has not answered for some seconds", "out of date"]).await;
    browser.shows("#pulse", &["Not live"]).await;
    site.rbacd.kill().await;
    browser.shows("#failure", &["rbacd does not answer"]).await;

    site.folder.write("policies.json", list(&from("after")));
    site.rbacd.restart().await;
    assert!(!browser.shows("#graph svg", &["after/*"]).await.contains("before"));
    count_is(&browser, ".not-live", 0).await;
}
