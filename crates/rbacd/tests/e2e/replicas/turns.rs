//! What a busy namespace costs a quiet one.

use futures::future::join_all;
use rbacd_api::routes::ROLLBACK_PLAN;
use rbacd_testkit::{Envoy, Rbacd};
use serde_json::Value;

use super::fleet::condition;
use crate::site::{Host, RBACD, cluster, list, paths, policy};

fn in_busy(name: &str) -> Value {
    let mut policy = policy(name, "DENY", paths(&["/admin"]));
    policy["metadata"]["namespace"] = "busy".into();
    policy
}

#[tokio::test]
async fn a_status_overtakes_the_backlog_of_another_namespace() {
    let kube = cluster(&[policy("guard", "DENY", paths(&["/old"]))]).await;
    kube.create_namespace("busy").await;
    let (rbacd, host) = (Rbacd::new(RBACD).kube(kube.kubeconfig()).start().await, Host::start().await);
    let _envoy = Envoy::start(&host.bootstrap(&rbacd, &[]).await).await;
    condition(&kube, "ap/guard", "Enforced=True").await;

    rbacd.process().pause().await;
    let backlog = Vec::from_iter((0..250).map(|number| in_busy(&format!("p{number}"))));
    kube.kubectl(&["create", "--validate=false", "-f", "-"], &list(&backlog)).await.expect_success();
    kube.apply(&policy("guard", "DENY", paths(&["/new"])).to_string()).await;
    rbacd.process().resume();

    let version = |it: &Value| it["metadata"]["resourceVersion"].as_str().unwrap().parse::<u64>().unwrap();
    let enforced_at = version(&condition(&kube, "ap/guard", "Enforced=True").await);
    let busy = kube.get(&["ap", "-n=busy"]).await;
    let is_earlier = |it: &&Value| it["status"]["conditions"].is_array() && version(it) < enforced_at;
    let earlier = busy["items"].as_array().unwrap().iter().filter(is_earlier).count();
    assert!(earlier < 200, "{earlier} of the other namespace's statuses came first");
}

#[tokio::test]
async fn rollback_plans_wait_their_turn_and_none_is_refused() {
    let kube = cluster(&[]).await;
    for namespace in ["busy", "istio-system"] {
        kube.create_namespace(namespace).await;
    }
    let rbacd = Rbacd::new(RBACD).kube(kube.kubeconfig()).start().await;
    kube.apply(&list(&[in_busy("guard"), policy("guard", "DENY", paths(&["/admin"]))])).await;
    let routes = ["busy"; 8].iter().chain(&["shop"]).map(|it| format!("{}?namespace={it}", ROLLBACK_PLAN.path));
    let routes = Vec::from_iter(routes);
    for plan in join_all(routes.iter().map(|route| rbacd.get_json(route))).await {
        assert_eq!(plan["steps"][0]["edit"]["verb"], "delete", "{plan}");
    }
}
