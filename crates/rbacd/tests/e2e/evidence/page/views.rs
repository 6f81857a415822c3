//! Links, search, and the views of a workload and a policy.

use rbacd_testkit::{Browser, Envoy, Request, eventually};
use serde_json::json;

use super::{count_is, follow, guard, open, pod, rule};
use crate::{
    evidence::{FRONT, Meshed, dry_run},
    site::{HTTP, Site, list, paths, policy, proxy_in_state},
};

const MARKUP: &str = "<img/src=x/onerror=document.title='run'>";

#[tokio::test]
async fn every_view_has_a_link_and_search_leads_from_a_workload_to_its_policies_and_denials() {
    let policies = [
        guard(
            "shop/from-front",
            "orders",
            "ALLOW",
            json!([rule(json!({"principals": [FRONT]}), json!({"paths": ["/ok/*"]}))]),
        ),
        guard("shop/no-admin", "orders", "DENY", paths(&["/admin*"])),
        dry_run(guard("shop/retire", "orders", "DENY", paths(&["/ok/old*"]))),
        guard("jobs/closed", "", "ALLOW", json!([])),
    ];
    let (mesh, browser) = tokio::join!(Meshed::start(&policies), Browser::start());
    let rbacd = &mesh.site.rbacd;
    for number in 0..60 {
        mesh.send(&mesh.front, &format!("GET /admin/{number}")).await;
    }
    mesh.send(&mesh.batch, "GET /Ledger").await;
    for number in 0..20 {
        mesh.send(&mesh.front, &format!("GET /ok/old{number}")).await;
    }
    open(&browser, rbacd, "?view=decisions&outcome=all").await;
    browser.shows("#decisions .pages", &["of 81"]).await;
    follow(&browser, "#tabs [href*=decisions]").await;
    assert!(!browser.shows("#decisions", &["1–50 of 61"]).await.contains("/ok/"), "what passed pushes no denial out");
    follow(&browser, "#decisions [aria-label=Next]").await;
    browser.shows("#decisions", &["51–61 of 61"]).await;

    browser.fill("#search", "lEDGER").await;
    browser.shows("#decisions tbody tr:only-child", &["/Ledger", "jobs/batch", "no ALLOW rule matches"]).await;
    follow(&browser, "#namespace [value=shop]").await;
    browser.until("return location.search === '?view=decisions&namespace=shop&search=lEDGER' || location.search").await;
    browser.open(browser.evaluate("return location.href").await.as_str().unwrap()).await;
    browser.shows("#decisions tbody tr:only-child", &["/Ledger"]).await;
    let fields = "return ['namespace', 'search'].map((id) => document.getElementById(id).value)";
    assert_eq!(browser.evaluate(fields).await, json!(["shop", "lEDGER"]));

    open(&browser, rbacd, "?search=jobs/batch").await;
    browser.shows("#decisions tbody tr:only-child", &["/Ledger"]).await;
    open(&browser, rbacd, "?search=ORDERS").await;
    assert!(!browser.shows("#policies", &["shop/from-front", "shop/no-admin"]).await.contains("jobs/closed"));
    follow(&browser, "#workloads a.name").await;
    browser.shows(".subject", &["shop/orders", "1 SYNCED", "8080"]).await;
    browser.shows("#decisions", &["of 61"]).await;
    browser.shows("#edges", &["web/front", "only /ok/*", "not /admin*"]).await;
    follow(&browser, "#policies [href$=no-admin]").await;
    browser.shows(".subject", &["shop/no-admin", "DENY", "1 of 1"]).await;
    browser.shows("#spec", &["/admin*"]).await;
    browser.shows("#workloads", &["shop/orders"]).await;
    browser.shows("#decisions", &["of 60"]).await;
    browser.evaluate("history.back()").await;
    browser.shows("h1.name", &["shop/orders"]).await;
    assert_eq!(browser.errors().await, [""; 0]);

    hostile_text_stays_text(&mesh, &browser).await;
    long_lists_come_in_parts(&mesh, &browser).await;
}

async fn hostile_text_stays_text(mesh: &Meshed, browser: &Browser) {
    let site = &mesh.site;
    site.settings.write("mesh.yaml", "pathNormalization: {normalization: NONE}");
    let impostor = rule(json!({"principals": ["cluster.local/ns/web/sa/<img>"]}), json!({"paths": ["/"]}));
    site.folder.write("hostile.json", guard("shop/hostile", "orders", "ALLOW", json!([impostor])).to_string());
    site.wait().await;
    let mut nameless = site.rbacd.bootstrap(&["--workload=shop/orders", "--listen=127.0.0.1:1=8080"]).await;
    nameless["node"] = json!({"id": format!("{MARKUP}\u{202e}"), "cluster": "none"});
    let _envoy = Envoy::spawn(&nameless).await;
    let path = format!("/admin/{MARKUP}");
    // Open connections to the old listener normalise paths for a moment.
    let is_reported = async || {
        mesh.front.send(site.host.proxy(HTTP), &Request::get(&path)).await;
        site.rbacd.get_text("/v1/decisions").await.contains(MARKUP)
    };
    site.rbacd.process().eventually("has the path as it was sent", is_reported).await;

    open(browser, &site.rbacd, "").await;
    browser.shows("#proxies", &[&format!("{MARKUP}\\u{{202e}}")]).await;
    browser.shows("#decisions", &[&path]).await;
    browser.shows("#graph svg", &["web/<img>"]).await;
    follow(browser, "#decisions .explain[href*='%3Cimg']").await;
    browser.shows("#panel", &["shop/no-admin", &path]).await;
    count_is(browser, "main img, #panel img", 0).await;
    open(browser, &site.rbacd, &format!("?workload={MARKUP}&search=\"{MARKUP}")).await;
    browser.shows("main", &[&format!("There is no workload {MARKUP}")]).await;
    count_is(browser, "img", 1).await;
    assert_eq!(browser.errors().await, [""; 0]);

    let attempt = "try { document.createElement('p').innerHTML = '<b>' } catch (refusal) { return refusal.name }";
    assert_eq!(browser.evaluate(attempt).await, "TypeError", "the security policy forbids markup from strings");
}

async fn long_lists_come_in_parts(mesh: &Meshed, browser: &Browser) {
    let site = &mesh.site;
    let many = (0..510).flat_map(|number| {
        let (app, name) = (format!("app-{number:03}"), format!("bulk/app-{number:03}"));
        [
            pod(&name, &app),
            guard(&name, &app, "ALLOW", json!([rule(json!({"namespaces": ["web"]}), json!({"ports": ["80"]}))])),
        ]
    });
    site.folder.write("bulk.json", list(&many.collect::<Vec<_>>()));
    open(browser, &site.rbacd, "?namespace=bulk").await;
    browser.shows("#policies .pages", &["1–8 of 510"]).await;
    follow(browser, "#policies [aria-label=Next]").await;
    browser.shows("#policies", &["bulk/app-008", "bulk/app-015", "0 of 1"]).await;
    browser.shows("#graph", &["510 workloads are too many"]).await;
    follow(browser, "#tabs [href*=graph]").await;
    browser.shows("#graph", &["1–6 of 510", "web/*"]).await;
    assert!(site.rbacd.get_text("/page/view").await.len() < 50_000);
}

#[tokio::test]
async fn nobody_is_said_to_be_kept_out_only_once_the_proxy_has_confirmed_it() {
    let site = Site::start(&[]).await;
    let envoy = Envoy::start(&site.host.bootstrap(&site.rbacd, &[]).await).await;
    proxy_in_state(&site.rbacd, "SYNCED").await;
    envoy.process().pause().await;
    site.write(&[policy("nothing", "ALLOW", json!([]))]);
    let says = async |words: &str| site.rbacd.get_text("/page/graph?workload=shop/orders").await.contains(words);
    eventually("the graph doubts", async || says("a proxy has not confirmed them").await).await;
    envoy.process().resume();
    eventually("the graph is sure", async || says("Nobody may call it").await).await;
}
