//! Two replicas in a cluster.

use jiff::Timestamp;
use rbacd_testkit::{Kube, Pod, Rbacd, Verdict, eventually};
use serde_json::json;

use super::{each, usage};
use crate::{
    replicas::fleet::{Fleet, SYSTEM, deploy},
    site::{RBACD, policy},
};

async fn disconnected(replica: &Rbacd, count: u8) {
    let gauge = async || replica.metric("rbacd_proxies", &[("state", "DISCONNECTED")]).await;
    eventually(&format!("{count} are disconnected"), async || gauge().await == Some(count.into())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn replicas_agree_through_restarts_and_a_tenant_sees_only_its_own() {
    let mut fleet = Fleet::start(Kube::start().await).await;
    fleet.kube.apply(&policy("web", "ALLOW", each(&["/a", "/b", "/c"])).to_string()).await;
    fleet.replicas[0].run(&["wait", "--timeout=100s"]).await.expect_success();
    for (proxy, path) in [(0, "/a"), (1, "/a"), (1, "/b")] {
        assert_eq!(fleet.proxies[proxy].0.get(path).await, Verdict::Allow);
    }
    let expected = ["web[0] 2", "web[1] 1", "web[2] unused"];
    let since = usage(&fleet.replicas[0], &expected).await["rules"][0]["countedSince"].clone();
    assert_eq!(usage(&fleet.replicas[1], &expected).await["rules"][0]["countedSince"], since);

    fleet.replicas[1].process().pause().await;
    let partial = fleet.replicas[0].run(&["unused", "-o=json"]).await.expect_code(1).json();
    assert_eq!(partial["rules"], json!([]), "{partial}");
    fleet.replicas[1].process().resume();

    for number in [0, 1] {
        assert!(fleet.replicas[number].process().terminate().await.success());
        fleet.replicas[number].restart().await;
    }
    assert_eq!(fleet.proxies[0].0.get("/a").await, Verdict::Allow);
    for replica in &fleet.replicas {
        assert_eq!(usage(replica, &["web[0] 3", "web[1] 1", "web[2] unused"]).await["rules"][0]["countedSince"], since);
    }

    fleet.kube.create_pod(&Pod::new("other", "idle")).await;
    let role = deploy("tenant-role.yaml").display().to_string();
    fleet.kube.kubectl(&["apply", "-n=other", "-f", &role], "").await.expect_success();
    let stranger = Rbacd::new(RBACD).env("KUBECONFIG", fleet.kube.kubeconfig_for("other", "policy-deployer").await);
    let seen = stranger.run(&["unused", "--kube", "-o=json"]).await.expect_success().stdout;
    assert!(!seen.contains("shop"), "{seen}");
    assert!(stranger.run(&["unused", "--kube", "-n=shop"]).await.expect_code(1).stderr.contains("may not list"));

    let newer = json!({"counts.json": r#"{"format": 2}"#});
    let patch = ["patch", "configmap/rbacd-counts-shop", "-n", SYSTEM, "-p", &json!({"data": newer}).to_string()];
    fleet.kube.kubectl(&patch, "").await.expect_success();
    assert_eq!(fleet.proxies[0].0.get("/a").await, Verdict::Allow);
    let answer =
        usage(&fleet.replicas[0], &["web[0] 4", "web[1] 1", "web[2] the stored counts could not be read"]).await;
    assert!(answer["warnings"][0].as_str().unwrap().contains("only a newer rbacd"), "{answer}");
    for replica in &fleet.replicas {
        assert!(replica.process().terminate().await.success());
    }
    assert_eq!(fleet.kube.get(&["configmap/rbacd-counts-shop", "-n", SYSTEM]).await["data"], newer);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standalone_proxy_between_two_replicas_does_not_start_the_count_again() {
    let mut fleet = Fleet::start(Kube::start().await).await;
    fleet.kube.apply(&policy("web", "ALLOW", each(&["/a"])).to_string()).await;
    fleet.gate("ap/web").await;
    usage(&fleet.replicas[0], &["web[0] unused"]).await;

    let crash = Timestamp::now();
    fleet.proxies[0].1.process().pause().await;
    fleet.replicas[0].process().kill().await;
    fleet.replicas[0].restart().await;
    usage(&fleet.replicas[0], &["web[0] shop/orders-0 has no…"]).await;
    fleet.proxies[0].1.process().resume();
    let since = usage(&fleet.replicas[0], &["web[0] unused"]).await["rules"][0]["countedSince"].take();
    assert!(since.as_str().unwrap().parse::<Timestamp>().unwrap() < crash, "{since}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_proxy_that_moved_or_whose_pod_is_deleted_is_not_disconnected() {
    let mut fleet = Fleet::start(Kube::start().await).await;
    fleet.proxies[0].1.process().kill().await;
    disconnected(&fleet.replicas[0], 1).await;
    fleet.prefer(1);
    fleet.proxies[0].1.restart().await;
    disconnected(&fleet.replicas[0], 0).await;

    fleet.proxies[0].1.process().kill().await;
    disconnected(&fleet.replicas[1], 1).await;
    disconnected(&fleet.replicas[0], 0).await;
    fleet.kubectl("delete pod orders-0 --force").await.expect_success();
    disconnected(&fleet.replicas[1], 0).await;
}
