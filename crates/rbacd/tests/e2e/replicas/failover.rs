use std::{cell::Cell, time::Duration};

use rbacd_testkit::{Envoy, Verdict, eventually};
use serde_json::json;

use super::fleet::{Fleet, SYSTEM, condition};
use crate::site::{HTTP, Host};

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

#[tokio::test(flavor = "multi_thread")]
async fn the_standalone_proxies_of_a_frozen_replica_are_still_missed_once_it_is_counted_out() {
    let fleet = Fleet::guarded().await;
    let metadata = json!({"name": "machine", "namespace": "shop"});
    let entry = json!({"apiVersion": "networking.istio.io/v1", "kind": "WorkloadEntry", "metadata": metadata, "spec": {"address": "192.0.2.1"}});
    fleet.kube.apply(&entry.to_string()).await;
    let lagging = "Enforced=False Lagging: 2 of 3 proxies enforce it; lagging: shop/machine (DISCONNECTED)";
    condition(&fleet.kube, "ap/guard", lagging).await;

    // With one on each replica, the workload never lacks a proxy.
    let mut machines = Vec::new();
    for replica in &fleet.replicas {
        let host = Host::start().await;
        let flags = format!("--workload=shop/machine --app-host={} --listen={}={HTTP}", host.ip, host.proxy(HTTP));
        let envoy = Envoy::start(&replica.bootstrap(&flags.split(' ').collect::<Vec<_>>()).await).await;
        machines.push((host, envoy));
    }
    condition(&fleet.kube, "ap/guard", "Enforced=True Enforced: 4 of 4").await;
    let uid = fleet.kube.get(&["workloadentry/machine", "-n=shop"]).await["metadata"]["uid"].clone();
    let leases = eventually("both Leases list the machine", async || {
        let leases = fleet.kube.get(&["leases", "-n", SYSTEM]).await.to_string();
        (leases.matches(uid.as_str().unwrap()).count() == 2).then_some(leases)
    })
    .await;
    assert!(!leases.contains("machine") && !leases.contains("shop"), "every user may read them: {leases}");

    let frozen = fleet.leader().await;
    let survivor = &fleet.replicas[1 - frozen];
    fleet.replicas[frozen].process().pause().await;
    fleet.guard("/later").await;
    eventually("it is counted out", async || survivor.get_json("/v1/proxies").await["unasked"] == json!([])).await;
    assert_eq!(machines[frozen].0.get("/later").await, Verdict::Allow);
    let gone = format!("shop/machine is DISCONNECTED: replica replica-{frozen} has gone");
    eventually(&gone, async || {
        let answer = survivor.run(&["wait", "shop/guard", "--timeout=1s"]).await.expect_code(1).stdout;
        if answer.contains(&gone) { Ok(()) } else { Err(answer) }
    })
    .await;
    let object = condition(&fleet.kube, "ap/guard", "Enforced=False Lagging").await;
    assert!(object["status"].to_string().contains("shop/machine (DISCONNECTED)"), "{object}");

    fleet.replicas[frozen].process().resume();
    assert!(survivor.run(&["wait", "shop/guard", "--timeout=100s"]).await.expect_success().stdout.contains("4 of 4"));
    assert_eq!(machines[frozen].0.get("/later").await, Verdict::Deny);
    condition(&fleet.kube, "ap/guard", "Enforced=True Enforced: 4 of 4").await;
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
