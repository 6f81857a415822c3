use serde_json::json;

use super::{assert_says, run};
use crate::site::{Site, paths, policy, proxy_in_state, workload};

#[tokio::test]
async fn check_names_each_fault_with_its_remedy() {
    let site = Site::start(&[policy("guard", "DENY", paths(&["/admin"]))]).await;
    let envoy = site.envoy(&[]).await;
    let line = format!("check --server={}", site.rbacd.http_addr());
    let healthy = run(&site.rbacd, &line).await.expect_success().stdout;
    assert_says(&healthy, &["1 on Envoy 1.", "ok       proxies     1 SYNCED", "0 failed, 0 warnings, 3 skipped"]);

    envoy.process().pause().await;
    let mut bare = workload()[0].clone();
    bare["metadata"] = json!({"name": "bare", "namespace": "shop", "labels": {"sidecar.istio.io/inject": "false"}});
    site.write(&[policy("guard", "DENY", paths(&["/other"])), bare]);
    proxy_in_state(&site.rbacd, "STALE").await;
    site.folder.write("broken.yaml", "kind: [");
    site.rbacd.run(&["wait", "--timeout=100s"]).await.expect_code(1);
    let sick = run(&site.rbacd, &line).await.expect_code(1).stdout;
    assert_says(&sick, &["FAILED   sources", "1 STALE: orders.shop", "1 workload unprotected (shop/bare)", "-> "]);

    site.rbacd.process().kill().await;
    assert_says(&run(&site.rbacd, &line).await.expect_code(1).stdout, &["FAILED   api         cannot reach rbacd"]);
}
