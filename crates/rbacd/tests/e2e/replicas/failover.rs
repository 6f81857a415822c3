use std::{cell::Cell, time::Duration};

use rbacd_testkit::{Verdict, eventually};

use super::fleet::{Fleet, SYSTEM, condition};

const MAX_ROUNDS: usize = 20_000;

#[tokio::test(flavor = "multi_thread")]
async fn killing_either_replica_gives_no_wrong_verdict() {
    let mut fleet = Fleet::guarded().await;
    // First the leader, so that the second to die is its successor.
    let leader = fleet.leader().await;
    for victim in [leader, 1 - leader] {
        let is_over = Cell::new(false);
        let edits = async {
            let survivor = &fleet.replicas[1 - victim];
            fleet.guard(&format!("/before-{victim}")).await;
            fleet.replicas[victim].kill().await;
            let status = survivor.run(&["status"]).await.expect_success().stdout;
            assert!(status.contains(&format!("replica replica-{victim} could not be asked")), "{status}");
            let answer = survivor.run(&["wait", "--timeout=0s"]).await.expect_code(1).stdout;
            assert!(answer.contains("could not be asked"), "{answer}");

            let path = format!("/after-{victim}");
            fleet.guard(&path).await;
            survivor.run(&["wait", "--kube", "shop/guard", "--timeout=100s"]).await.expect_success();
            for (host, _) in &fleet.proxies {
                assert_eq!(host.get(&path).await, Verdict::Deny);
            }
            condition(&fleet.kube, "ap/guard", "Enforced=True Enforced: 2 of 2").await;
            assert_eq!(fleet.leader().await, 1 - victim);
            is_over.set(true);
        };
        tokio::join!(edits, steady_traffic(&fleet, &is_over));
        fleet.replicas[victim].restart().await;
        fleet.all_are_synced().await;
    }
}

async fn steady_traffic(fleet: &Fleet, is_over: &Cell<bool>) {
    let mut pace = tokio::time::interval(Duration::from_millis(25));
    for _ in (0..MAX_ROUNDS).take_while(|_| !is_over.get()) {
        pace.tick().await;
        for (host, _) in &fleet.proxies {
            assert_eq!((host.get("/").await, host.get("/admin").await), (Verdict::Allow, Verdict::Deny));
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn streams_move_to_a_replica_that_joins() {
    let mut fleet = Fleet::guarded().await;
    assert!(fleet.replicas[1].process().terminate().await.success());
    let leases = fleet.kube.get(&["leases", "-n", SYSTEM]).await.to_string();
    assert!(!leases.contains("replica-1\""), "a replica that stops gives up its Leases: {leases}");
    fleet.add_proxy().await;
    fleet.add_proxy().await;
    fleet.all_are_synced().await;

    fleet.prefer(1);
    fleet.replicas[1].restart().await;
    let synced = async || fleet.replicas[1].metric("rbacd_proxies", &[("state", "SYNCED")]).await;
    eventually("the new replica has a proxy", async || synced().await >= Some(1.0)).await;
    fleet.all_are_synced().await;
    fleet.guard("/rebalanced").await;
    condition(&fleet.kube, "ap/guard", "Enforced=True Enforced: 4 of 4").await;
}
