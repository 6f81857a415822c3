use rbacd_testkit::{Pod, Verdict};
use serde_json::json;

use super::fleet::{Fleet, condition};
use crate::site::{paths, policy, pushes, resource};

#[tokio::test(flavor = "multi_thread")]
async fn follow_a_rollout_over_both_replicas() {
    let fleet = &Fleet::guarded().await;
    condition(&fleet.kube, "ap/guard", "Accepted=True Valid").await;
    condition(&fleet.kube, "ap/guard", "Enforced=True Enforced: 2 of 2 proxies enforce it").await;

    // One of them is the leader's own proxy, and one is not.
    for (number, (host, envoy)) in fleet.proxies.iter().enumerate() {
        let path = format!("/edit-{number}");
        envoy.process().pause().await;
        fleet.guard(&path).await;
        fleet.kubectl("wait ap/guard --for=condition=Enforced --timeout=0").await.expect_code(1);
        let lagging =
            format!("Enforced=False Lagging: 1 of 2 proxies enforce it; lagging: shop/orders-{number} (STALE)");
        condition(&fleet.kube, "ap/guard", &lagging).await;
        let other_replica = &fleet.replicas[1 - number];
        let answer = other_replica.run(&["wait", "shop/guard", "--timeout=0s"]).await.expect_code(1);
        assert!(!answer.stdout.contains("2 of 2"), "{}", answer.stdout);
        envoy.process().resume();
        fleet.gate("ap/guard").await;
        assert_eq!(host.get(&path).await, Verdict::Deny);
        let answer = other_replica.run(&["wait", "shop/guard", "--timeout=100s"]).await.expect_success();
        assert!(answer.stdout.contains("2 of 2"), "{}", answer.stdout);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn tell_a_dry_run_from_the_real_thing() {
    let fleet = &Fleet::guarded().await;
    let (host, envoy) = &fleet.proxies[0];
    fleet.kubectl("annotate ap/guard istio.io/dry-run=true").await.expect_success();
    let before = condition(&fleet.kube, "ap/guard", "Enforced=True DryRun: 2 of 2 proxies hold it as a dry run").await;
    assert_eq!(host.get("/admin").await, Verdict::Allow);

    envoy.process().pause().await;
    fleet.kubectl("annotate ap/guard istio.io/dry-run-").await.expect_success();
    let after = condition(&fleet.kube, "ap/guard", "Enforced=False Lagging: 1 of 2").await;
    assert_eq!(before["metadata"]["generation"], after["metadata"]["generation"]);
    envoy.process().resume();
    let by_reason =
        r#"wait ap/guard --for=jsonpath={.status.conditions[?(@.type=="Enforced")].reason}=Enforced --timeout=100s"#;
    fleet.kubectl(by_reason).await.expect_success();
    assert_eq!(host.get("/admin").await, Verdict::Deny);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dry_run_does_not_vouch_for_a_pod_whose_proxy_lacks_it() {
    let fleet = &Fleet::guarded().await;
    let (_, envoy) = &fleet.proxies[0];
    envoy.process().pause().await;
    fleet.kubectl("annotate ap/guard istio.io/dry-run=true").await.expect_success();
    condition(&fleet.kube, "ap/guard", "Enforced=False Lagging: 1 of 2").await;
    let answer = fleet.replicas[0].run(&["dry-run", "shop/guard", "--min-requests=0", "-o=json"]).await.expect_code(1);
    let traffic = &answer.json()["traffic"];
    assert_eq!([&traffic[0]["shortfall"]["code"], &traffic[1]["shortfall"]], [&json!("not-reporting"), &json!(null)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn are_withdrawn_from_a_policy_that_goes_to_another_revision() {
    let fleet = &Fleet::guarded().await;
    condition(&fleet.kube, "ap/guard", "Enforced=True").await;
    fleet.kubectl("label ap/guard istio.io/rev=canary").await.expect_success();
    condition(&fleet.kube, "ap/guard", "Enforced=Unknown OtherRevision").await;
    fleet.kubectl("label ap/guard istio.io/rev-").await.expect_success();
    condition(&fleet.kube, "ap/guard", "Enforced=True Enforced: 2 of 2").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn keep_those_of_others_and_cause_no_push() {
    let fleet = &Fleet::guarded().await;
    let all_pushes = async || pushes(&fleet.replicas[0]).await + pushes(&fleet.replicas[1]).await;
    let before = all_pushes().await;
    let theirs = json!({"type": "Reviewed", "status": "True", "reason": "ByHand"});
    let patch = json!({"status": {"conditions": [theirs], "reviewer": "security"}});
    fleet.kubectl(&format!("patch ap/guard --subresource=status --type=merge -p={patch}")).await.expect_success();
    let status = &condition(&fleet.kube, "ap/guard", "Enforced=True").await["status"];
    assert_eq!((&status["conditions"][0], &status["reviewer"]), (&theirs, &json!("security")));
    fleet.replicas[0].run(&["wait", "--timeout=100s"]).await.expect_success();
    assert_eq!(all_pushes().await, before);
}

#[tokio::test(flavor = "multi_thread")]
async fn count_a_meshed_pod_without_a_proxy() {
    let fleet = &Fleet::guarded().await;
    fleet.kube.create_pod(&Pod::new("shop", "silent").label("app", "orders").ip([10, 9, 0, 1].into())).await;
    fleet.kubectl("annotate pod/silent sidecar.istio.io/status={}").await.expect_success();
    let lagging = "Enforced=False Lagging: 2 of 3 proxies enforce it; lagging: shop/silent (DISCONNECTED)";
    condition(&fleet.kube, "ap/guard", lagging).await;
    fleet.replicas[0].run(&["wait", "shop/guard", "--timeout=0s"]).await.expect_code(1);

    let finished = r#"patch pod/silent --subresource=status -p={"status":{"phase":"Succeeded"}}"#;
    fleet.kubectl(finished).await.expect_success();
    condition(&fleet.kube, "ap/guard", "Enforced=True Enforced: 2 of 2").await;
    fleet.replicas[0].run(&["wait", "shop/guard", "--timeout=100s"]).await.expect_success();
}

#[tokio::test(flavor = "multi_thread")]
async fn report_invalid_idle_and_other_kinds() {
    let fleet = &Fleet::guarded().await;
    let nobody = json!({"selector": {"matchLabels": {"app": "none"}}});
    let mut invalid = policy("invalid", "DENY", json!([{"to": [{"operation": {"ports": ["abc"]}}]}]));
    invalid["spec"]["selector"] = nobody["selector"].clone();
    let mut narrowed = policy("narrowed", "DENY", paths(&["/narrowed"]));
    let mode = resource("PeerAuthentication", "guard", json!({"mtls": {"mode": "PERMISSIVE"}}));
    fleet.kube.apply(&crate::site::list(&[invalid, narrowed.clone(), mode])).await;
    condition(&fleet.kube, "ap/invalid", "Accepted=False Invalid: the policy is invalid and fails closed; ").await;
    condition(&fleet.kube, "ap/invalid", "Enforced=False Invalid").await;
    condition(&fleet.kube, "peerauthentication/guard", "Enforced=True Enforced: 2 of 2").await;
    fleet.gate("ap/narrowed").await;

    let envoy = &fleet.proxies[1].1;
    envoy.process().pause().await;
    narrowed["spec"]["selector"] = nobody["selector"].clone();
    fleet.kube.apply(&narrowed.to_string()).await;
    condition(&fleet.kube, "ap/narrowed", "Enforced=False Lagging: 0 of 1 proxies enforce it; lagging: shop/orders-1")
        .await;
    envoy.process().resume();
    condition(&fleet.kube, "ap/narrowed", "Enforced=False NoProxies").await;
    fleet.kubectl("delete ap/invalid ap/narrowed").await.expect_success();
}
