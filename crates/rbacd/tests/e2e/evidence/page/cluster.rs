//! The page of two replicas, on the port that asks for a token.

use rbacd_testkit::{Browser, Pod};
use serde_json::json;

use super::{count_is, follow, guard, open};
use crate::{
    replicas::fleet::{Fleet, TLS_PORT, deploy},
    site::{list, paths},
};

#[tokio::test(flavor = "multi_thread")]
async fn a_tenant_signs_in_and_is_told_what_is_invalid_missing_or_unreachable() {
    let (fleet, browser) = tokio::join!(Fleet::guarded(), Browser::start());
    let (kube, rbacd) = (&fleet.kube, &fleet.replicas[0]);
    fleet.kubectl(&format!("apply -f {}", deploy("tenant-role.yaml").display())).await.expect_success();
    kube.create_pod(&Pod::new("quince", "quince")).await;
    kube.create_namespace("istio-system").await;
    let invalid =
        guard("shop/typo", "", "DENY", json!([{"to": [{"operation": {"ports": ["http"], "paths": ["/x"]}}]}]));
    kube.apply(&list(&[guard("istio-system/quince", "", "DENY", paths(&["/quince"])), invalid])).await;
    let token = fleet.kubectl("create token policy-deployer --audience=rbacd-status").await.expect_success().stdout;

    let base = format!("https://{}:{TLS_PORT}/", rbacd.http_addr().ip());
    browser.open(&format!("{base}?workload=shop/orders-0")).await;
    browser.fill("#token", "not-a-token").await;
    browser.click("#sign-in button").await;
    browser.shows("#sign-in-fault", &["token"]).await;
    browser.fill("#token", token.trim()).await;
    follow(&browser, "#sign-in button").await;
    browser.shows(".subject", &["shop/orders-0"]).await;
    browser.shows("#policies tbody tr", &["shop/typo", "Invalid, so it fails closed"]).await;
    browser.shows("#policies", &["Mesh-wide policies that you may not read"]).await;
    browser.shows("#edges", &["what a mesh-wide rule describes"]).await;
    let has_no_secret = "return !document.body.outerHTML.includes('quince') || document.body.outerHTML";
    browser.until(has_no_secret).await;
    follow(&browser, ".brand").await;
    browser.shows("#policies", &["shop/guard", "2 of 2"]).await;
    browser.shows("#graph svg", &["shop/orders-1"]).await;
    browser.until(has_no_secret).await;
    browser.open(&format!("{base}?workload=quince/quince")).await;
    browser.shows("main", &["There is no workload quince/quince in the namespaces that you may read"]).await;
    browser.click("#sign-out").await;
    browser.shows("#sign-in", &["Sign in"]).await;
    count_is(&browser, "main", 0).await;

    open(&browser, rbacd, "").await;
    browser.shows("#policies", &["istio-system/quince"]).await;
    fleet.replicas[1].kill().await;
    browser.shows("#faults", &["The proxies of replica replica-1 are missing"]).await;
    kube.apiserver().kill().await;
    browser.shows("#faults", &["The source has been unreachable", "last good state"]).await;
    browser.shows("#policies", &["shop/guard"]).await;
}
