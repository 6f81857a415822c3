//! `serve --kube`, alone and as one of two, with the chart's permissions.

mod access;
mod aggregated;
mod alone;
mod conditions;
mod failover;
mod fleet;
mod streams;

use fleet::Fleet;
use rbacd_testkit::{Ca, Folder, Kube};

#[tokio::test(flavor = "multi_thread")]
async fn replicas_answer_for_the_fleet_and_write_policy_status() {
    let (users, files) = (Ca::new(), Folder::new());
    let flag = format!("--client-ca-file={}", files.write("users.pem", users.root_cert()).display());
    let kube = Kube::start_with(&[&flag]).await;
    kube.install_crds(fleet::deploy("crds.yaml")).await;
    alone::a_server_without_a_namespace_writes_status_and_finds_the_ranges(&kube).await;
    alone::a_server_that_may_only_read_serves(&kube).await;

    let mut fleet = Fleet::start(kube).await;
    conditions::follow_a_rollout_over_both_replicas(&fleet).await;
    conditions::tell_a_dry_run_from_the_real_thing(&fleet).await;
    conditions::keep_those_of_others_and_cause_no_push(&fleet).await;
    conditions::count_a_meshed_pod_without_a_proxy(&fleet).await;
    conditions::report_invalid_idle_and_other_kinds(&fleet).await;
    access::a_tenant_sees_only_its_namespace(&fleet).await;
    access::a_tenant_learns_nothing_of_root_policies(&fleet).await;
    access::a_client_certificate_is_enough(&fleet, &users).await;
    access::no_route_answers_without_a_good_token(&fleet).await;
    streams::end_although_another_replica_gets_their_reports(&fleet).await;
    failover::killing_either_replica_gives_no_wrong_verdict(&mut fleet).await;
    failover::streams_move_to_a_replica_that_joins(&mut fleet).await;
}
