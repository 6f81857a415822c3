//! The page in headless Chromium. `PAGE_SCREENSHOT=FILE` saves the picture that the manual shows.

use rbacd_testkit::{Browser, Client, Envoy, Loopback, Request, Verdict, eventually};
use serde_json::{Value, json};

use super::{BATCH, FRONT, Meshed, dry_run};
use crate::site::{HTTP, Site, TCP, list, paths, policy, resource};

const MARKUP: &str = "<img/src=x/onerror=document.title='run'>";

fn pod(namespace: &str, name: &str, account: &str) -> Value {
    let metadata = json!({"name": name, "namespace": namespace, "labels": {"app": account}});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"serviceAccountName": account}})
}

fn allow(namespace: &str, name: &str, app: &str, source: Value, operation: Value) -> Value {
    let rules = json!([{"from": [{"source": source}], "to": [{"operation": operation}]}]);
    let mut policy =
        resource("AuthorizationPolicy", name, json!({"selector": {"matchLabels": {"app": app}}, "rules": rules}));
    policy["metadata"]["namespace"] = namespace.into();
    policy
}

fn policies() -> Vec<Value> {
    let for_orders = |mut policy: Value| {
        policy["spec"]["selector"] = json!({"matchLabels": {"app": "orders"}});
        policy
    };
    vec![
        allow(
            "shop",
            "orders-from-front",
            "orders",
            json!({"principals": [FRONT]}),
            json!({"methods": ["GET", "POST"]}),
        ),
        allow("shop", "orders-export", "orders", json!({"principals": [BATCH]}), json!({"paths": ["/export"]})),
        allow("shop", "payments-from-shop", "payments", json!({"namespaces": ["shop"]}), json!({"ports": ["8080"]})),
        allow(
            "jobs",
            "batch-metrics",
            "batch",
            json!({"principals": ["cluster.local/ns/ops/sa/metrics"]}),
            json!({"ports": ["9090"]}),
        ),
        for_orders(policy("no-admin", "DENY", paths(&["/admin*"]))),
        for_orders(dry_run(policy("retire-v1", "DENY", paths(&["/v1/*"])))),
    ]
}

async fn envoy_of(site: &Site, workload: &str) -> Envoy {
    let listen = format!("--listen={}={HTTP}", Loopback::unique().port(18_080));
    Envoy::start(&site.rbacd.bootstrap(&["--workload", workload, &listen]).await).await
}

#[tokio::test]
async fn the_page_follows_the_fleet_and_keeps_what_callers_send_as_text() {
    let (mesh, browser) = tokio::join!(async { Meshed::start(&policies()).await }, Browser::start());
    let site = &mesh.site;
    let pods = [pod("web", "front", "front"), pod("jobs", "batch", "batch"), pod("shop", "payments", "payments")];
    site.folder.write("pods.json", list(&pods));
    let others =
        tokio::join!(envoy_of(site, "web/front"), envoy_of(site, "jobs/batch"), envoy_of(site, "shop/payments"));
    browser.open(&format!("http://{}/", site.rbacd.http_addr())).await;
    browser.shows("#states", &["4\nSYNCED", "0\nERROR"]).await;
    browser.shows("#policies", &["shop/retire-v1", "dry run", "1 of 1"]).await;
    browser.shows("#graph svg", &["web/front", "shop/orders", "shop/*", "ops/metrics", "Anyone"]).await;

    // All that follows appears without a reload.
    others.2.admin_post("/runtime_modify?re2.max_program_size.error_level=100").await;
    let long_account = json!({"serviceAccounts": [format!("{}/{}", "n".repeat(63), "a".repeat(63))]});
    site.folder.write(
        "more.json",
        allow("shop", "refunds", "payments", long_account, json!({"paths": ["/refund"]})).to_string(),
    );
    for (times, caller, line) in
        [(17, &mesh.front, "GET /v1/orders"), (3, &mesh.front, "POST /admin/reset"), (5, &mesh.batch, "DELETE /orders")]
    {
        for _ in 0..times {
            mesh.send(caller, line).await;
        }
    }
    assert_eq!(mesh.connect(&Client::plaintext(), TCP).await, Verdict::Closed);
    browser.shows("#rejections", &["1 proxy", "RE2 program size"]).await;
    browser.shows("#policies tr", &["shop/refunds", "0 of 1"]).await;
    assert_eq!(browser.shows("#policies", &[]).await.matches("0 of 1").count(), 1, "its other policy is enforced");
    browser
        .shows("#decisions", &["would-deny", "GET /v1/orders", "shop/retire-v1, rule 0", "17", "TCP", "DELETE"])
        .await;

    for (field, text) in [("workload", "shop/orders"), ("port", "8080"), ("from", "web/front"), ("path", "/v1/orders")]
    {
        browser.fill(&format!("#explain [name={field}]"), text).await;
    }
    browser.click("#explain button").await;
    browser.shows("#explanation", &["allow", "shop/orders-from-front", "With dry runs enforced: deny"]).await;
    if let Some(file) = std::env::var_os("PAGE_SCREENSHOT") {
        std::fs::write(file, browser.screenshot().await).unwrap();
    }

    browser.click("#outcome option:nth-child(4)").await;
    browser.shows("#decisions tr:only-child", &["would-deny"]).await;
    browser.click("#outcome option").await;
    browser.click("#states button:nth-child(3)").await;
    browser.shows("#proxies tr:only-child", &["shop/payments", "ERROR"]).await;
    browser.click("#states button:nth-child(3)").await;
    browser.click("#namespace option[value=jobs]").await;
    browser.shows("#proxies tr:only-child", &["jobs/batch"]).await;
    browser.click("#namespace option").await;

    workloads_without_a_proxy_are_named(site, &browser).await;
    hostile_text_stays_text(&mesh, &browser).await;
    long_lists_come_in_parts(site, &browser).await;
    assert_eq!(browser.errors().await, [""; 0]);

    site.rbacd.kill().await;
    browser.shows("#faults", &["rbacd does not answer"]).await;
}

async fn workloads_without_a_proxy_are_named(site: &Site, browser: &Browser) {
    let is_hidden = "return document.getElementById('gap-card').hidden";
    assert_eq!(browser.evaluate(is_hidden).await, true);
    let mut objects = ["opted-out", "gateway", "stopped"].map(|name| pod("depot", name, "store")).to_vec();
    objects[0]["metadata"]["labels"]["sidecar.istio.io/inject"] = "false".into();
    objects[1]["metadata"]["labels"]["istio"] = "ingressgateway".into();
    objects.push(allow("depot", "store", "store", json!({"namespaces": ["web"]}), json!({"ports": ["80"]})));
    site.folder.write("depot.json", list(&objects));
    browser.click("#namespace option[value=depot]").await;
    browser.shows("#gaps tr", &["depot/opted-out", "unprotected", "opts out", "remove sidecar.istio.io/inject"]).await;
    browser.shows("#gaps tr:last-child", &["depot/stopped", "not connected"]).await;
    browser.shows("#policies tr:only-child", &["0 of 1", "1 unprotected", "1 not confirmable"]).await;
    browser.shows("#graph svg", &["depot/opted-out", "no proxy, so open to all"]).await;

    site.folder.remove("depot.json");
    browser.click("#namespace option").await;
    eventually("the list is gone", async || browser.evaluate(is_hidden).await == true).await;
}

async fn hostile_text_stays_text(mesh: &Meshed, browser: &Browser) {
    let site = &mesh.site;
    site.folder.remove("more.json");
    site.settings.write("mesh.yaml", "pathNormalization: {normalization: NONE}");
    let impostor = json!({"principals": ["cluster.local/ns/web/sa/<img>"]});
    site.folder
        .write("hostile.json", allow("shop", "hostile", "orders", impostor, json!({"paths": ["/"]})).to_string());
    site.wait().await;
    let mut nameless = site.rbacd.bootstrap(&["--workload=shop/orders", "--listen=127.0.0.1:1=8080"]).await;
    nameless["node"] = json!({"id": format!("{MARKUP}\u{202e}"), "cluster": "none"});
    let _envoy = Envoy::spawn(&nameless).await;
    let path = format!("/admin/{MARKUP}");
    // Open connections to the old listener normalise paths for a moment.
    site.rbacd
        .process()
        .eventually("has the path as it was sent", async || {
            mesh.front.send(site.host.proxy(HTTP), &Request::get(&path)).await;
            site.rbacd.get_text("/v1/decisions").await.contains(MARKUP)
        })
        .await;

    browser.shows("#proxies", &[&format!("{MARKUP}\\u{{202e}}")]).await;
    browser.shows("#decisions tr", &[&path]).await;
    browser.shows("#graph svg", &["web/<img>"]).await;
    browser.click("#decisions tr button").await;
    browser.shows("#explanation", &["deny", &path]).await;
    let found = browser.evaluate("return [document.title, document.querySelectorAll('main img').length]").await;
    assert_eq!(found, json!(["rbacd", 0]));
    assert_eq!(browser.errors().await, [""; 0]);

    let attempt = "try { document.createElement('p').innerHTML = '<b>' } catch (refusal) { return refusal.name }";
    assert_eq!(browser.evaluate(attempt).await, "TypeError", "the security policy forbids markup from strings");
    browser.errors().await;
}

async fn long_lists_come_in_parts(site: &Site, browser: &Browser) {
    let many = (0..500).flat_map(|number| {
        let name = format!("app-{number:03}");
        [
            pod("bulk", &name, &name),
            allow("bulk", &name, &name, json!({"namespaces": ["web"]}), json!({"ports": ["80"]})),
        ]
    });
    site.folder.write("bulk.json", list(&many.collect::<Vec<_>>()));
    browser.click("#namespace option[value=bulk]").await;
    browser.shows("#policy-pages", &["1–10 of 500"]).await;
    browser.click("#policy-pages [aria-label=Next]").await;
    browser.shows("#policies", &["bulk/app-010", "bulk/app-019", "0 of 1"]).await;
    browser.shows("#graph-pages", &["1–8 of 500"]).await;
    browser.fill("#search", "app-499").await;
    browser.shows("#policies tr:only-child", &["bulk/app-499"]).await;
    browser.shows("#graph svg", &["bulk/app-499", "web/front"]).await;
    assert!(site.rbacd.get_text("/page/fleet").await.len() < 10_000);
}
