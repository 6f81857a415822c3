use rbacd_testkit::{Envoy, Verdict};
use serde_json::json;

use super::{assert_says, replica, run};
use crate::site::{HTTP, Host, Site, paths, policy};

#[tokio::test]
async fn a_deployment_in_a_rollout_is_answered_for_pod_by_pod() {
    let mut guard = policy("guard", "DENY", paths(&["/admin"]));
    guard["spec"]["selector"] = json!({"matchLabels": {"pod-template-hash": "v2"}});
    let site = Site::serving(&[replica("v1"), replica("v2")], &[guard]).await;
    let mut proxies = Vec::new();
    for workload in ["shop/pod/orders-v1-0", "shop/orders-v2-0", "jobs/worker --label=app=worker"] {
        let host = Host::start().await;
        let flags = format!("--workload={workload} --app-host={} --listen={}={HTTP}", host.ip, host.proxy(HTTP));
        proxies.push((Envoy::start(&site.rbacd.bootstrap(&Vec::from_iter(flags.split(' '))).await).await, host));
    }
    let run = async |line: &str| run(&site.rbacd, line).await;
    run("wait guard -n=shop --timeout=100s").await.expect_success();
    assert_eq!([proxies[0].1.get("/admin").await, proxies[1].1.get("/admin").await], [Verdict::Allow, Verdict::Deny]);

    let folder = format!("-f={}", site.folder.path().display());
    for source in [folder.clone(), format!("--server={}", site.rbacd.http_addr())] {
        let explain = format!("explain {source} -n=shop --workload=deploy/orders --port={HTTP} --path=/admin");
        let text = run(&explain).await.expect_success().stdout;
        assert!(text.starts_with("mixed: "), "{text}");
        assert_says(&text, &["allow to shop/orders-v1-0", "deny to shop/orders-v2-0"]);
    }
    let callers = run(&format!("who-can {folder} --workload=shop/orders --port={HTTP} --path=/admin")).await;
    let callers = callers.expect_success().stdout;
    assert_says(&callers, &["\nshop/orders  ", "8080 of shop/orders-v1-0"]);
    assert!(!callers.contains("of shop/orders-v2-0"), "{callers}");
    assert_says(&run(&format!("render {folder} --workload=shop/orders")).await.expect_code(1).stderr, &["different"]);
    let table = json!({
        "apiVersion": "rbacd.io/v1", "kind": "PolicyTest", "metadata": {"name": "admin"},
        "tests": [{"workload": "shop/orders", "port": HTTP, "path": "/admin", "expect": "allow"}],
    });
    let table = site.settings.write("table.json", table.to_string());
    let failed = run(&format!("test {folder} {}", table.display())).await.expect_code(1);
    assert_says(&failed.stdout, &["shop/orders-v2-0"]);

    for (flags, owners) in [
        ("--workload=shop/orders", json!(["shop/orders", "shop/orders"])),
        ("-A --workload=shop/deploy/orders", json!(["shop/orders", "shop/orders"])),
        ("-n=shop --workload=pod/orders-v1-0", json!(["shop/orders"])),
        ("--workload=jobs/worker", json!(["jobs/worker"])),
        ("-n=jobs", json!(["jobs/worker"])),
    ] {
        let list = run(&format!("status -o=json {flags}")).await.expect_success().json();
        let found = Vec::from_iter(list["proxies"].as_array().unwrap().iter().map(|proxy| &proxy["owner"]));
        assert_eq!(json!(found), owners, "{flags}");
    }
    for (flags, code, expected) in [
        ("--workload=shop/order", 1, "did you mean shop/orders?"),
        ("-n=shpo", 1, "did you mean shop?"),
        ("--workload=shop/sts/orders", 1, "is a Deployment, not a StatefulSet"),
        ("--workload=orders", 2, "name the namespace"),
        ("-n=web --workload=shop/orders", 2, "not in the namespace"),
        ("--context=prod", 1, "kubeconfig"),
    ] {
        assert_says(&run(&format!("status {flags}")).await.expect_code(code).stderr, &[expected]);
    }
}
