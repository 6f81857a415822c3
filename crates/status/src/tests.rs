use std::collections::BTreeSet;

use jiff::Timestamp;
use rbacd_policy::{Catalog, Change, Gap, Key, Kind, Name, Verdicts, read_document};
use serde_json::{Value, json};

use crate::{
    AMBIENT, Deletion, DrainingProxy, Ledger, PolicyRevision, PolicyRollout, ProxyState, ProxyStatus, Rollout, Subject,
    Survey, Tallies, unprotected_workloads,
};

fn put(catalog: &mut Catalog, document: Value) {
    let (object, _) = read_document(&document.into(), None).objects.remove(0);
    catalog.apply(Change::Put(object));
}

fn policy(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "security.istio.io/v1", "kind": "AuthorizationPolicy",
        "metadata": {"name": name, "namespace": "shop"}, "spec": spec})
}

/// Three Pods under the policies `a` and `b`, and a synced proxy for each.
fn fleet() -> (Catalog, Vec<ProxyStatus>) {
    let mut catalog = Catalog::new("");
    put(&mut catalog, policy("a", json!({})));
    put(&mut catalog, policy("b", json!({})));
    let held: Vec<_> = catalog.security_resources().map(|(kind, meta)| PolicyRevision::new(kind, meta)).collect();
    let proxies = ["x", "y", "z"].map(|name| {
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "shop"},
            "spec": {"containers": [{"name": "app"}]}});
        put(&mut catalog, pod);
        let proxy = json!({"id": name, "workload": format!("shop/{name}"), "state": "SYNCED", "protocol": "delta",
            "connectedSince": Timestamp::UNIX_EPOCH, "assigned": true, "current": true, "policies": held,
            "pendingPolicies": [], "types": {}});
        serde_json::from_value(proxy).unwrap()
    });
    (catalog, proxies.into())
}

/// A running Pod of a cluster.
fn live_pod(name: &str, annotations: Value) -> Value {
    let metadata = json!({"name": name, "namespace": "shop", "uid": name, "annotations": annotations});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "status": {"phase": "Running", "podIP": "10.0.0.1"}})
}

fn entry(annotations: Value) -> Value {
    json!({"apiVersion": "networking.istio.io/v1", "kind": "WorkloadEntry", "spec": {},
        "metadata": {"name": "vm", "namespace": "shop", "annotations": annotations}})
}

fn accepting() -> Value {
    json!({"rbacd.io/ignore": "unprotected"})
}

fn istios_mark() -> Value {
    json!({"sidecar.istio.io/status": r#"{"volumes": ["istio-envoy"]}"#})
}

/// What `wait` says of a policy, or with `None` of everything.
fn wait(catalog: &Catalog, proxies: &[ProxyStatus], policy: Option<&Name>) -> PolicyRollout {
    let subject = policy.map_or_else(|| Subject::everything(catalog), |it| Subject::named(catalog, it, Deletion::Seen));
    let survey = Survey::new(catalog, catalog.workloads().map(|workload| &workload.name), proxies);
    Rollout::new(&[subject], &survey).policies.remove(0)
}

/// Of `shop/a`. All readers must agree.
fn rollout(catalog: &Catalog, proxies: &[ProxyStatus]) -> PolicyRollout {
    let key = Key { kind: Kind::AuthorizationPolicy, name: Name::new("shop", "a") };
    let names: Vec<Name> = catalog.workloads().map(|workload| workload.name.clone()).collect();
    let (rollout, survey) = (wait(catalog, proxies, Some(&key.name)), Survey::new(catalog, &names, proxies));

    let mut ledger = Ledger::default();
    for earlier in [&[], &fleet().1[..], proxies] {
        ledger.recount(catalog, &names, earlier, &mut BTreeSet::new());
    }
    let tally = ledger.tally(&key).cloned().unwrap_or_default();
    assert_eq!(tally, Tallies::of(&survey).get(&key).cloned().unwrap_or_default());
    assert_eq!((tally.enforcing, tally.enforcing + tally.lagging), (rollout.enforced, rollout.affected));
    assert_eq!((tally.unprotected.len(), tally.unconfirmable), (rollout.unprotected_count, rollout.unconfirmable));
    let coverage = survey.coverage(Some(&key.name));
    assert_eq!((&coverage.unprotected, coverage.unconfirmable), (&rollout.unprotected, rollout.unconfirmable));
    rollout
}

/// Of `shop/a`: how many proxies enforce it, how many it affects, and whether `wait` succeeds.
fn progress(catalog: &Catalog, proxies: &[ProxyStatus]) -> (usize, usize, bool) {
    let rollout = rollout(catalog, proxies);
    (rollout.enforced, rollout.affected, rollout.done)
}

fn gaps(catalog: &Catalog, proxies: &[ProxyStatus]) -> Vec<(Gap, Vec<u16>)> {
    let rollout = rollout(catalog, proxies);
    assert_eq!(rollout.done, rollout.unprotected.is_empty());
    rollout.unprotected.into_iter().map(|it| (it.gap, Vec::from_iter(it.ports))).collect()
}

#[test]
fn synced_proxies_enforce_a_policy() {
    let (catalog, proxies) = fleet();
    assert_eq!(progress(&catalog, &proxies), (3, 3, true));
}

#[test]
fn a_disconnected_proxy_is_not_confirmed() {
    let (catalog, mut proxies) = fleet();
    (proxies[1].state, proxies[1].disconnected_at) = (ProxyState::Disconnected, Some(Timestamp::UNIX_EPOCH));
    assert_eq!(progress(&catalog, &proxies), (2, 3, false));
}

#[test]
fn a_proxy_whose_replica_has_yet_to_see_an_edit_lags() {
    let (mut catalog, proxies) = fleet();
    put(&mut catalog, policy("a", json!({"rules": [{}]})));
    assert_eq!(progress(&catalog, &proxies), (0, 3, false));
}

#[test]
fn a_proxy_lags_while_it_holds_a_policy_that_no_longer_selects_it() {
    let (mut catalog, proxies) = fleet();
    put(&mut catalog, policy("a", json!({"selector": {"matchLabels": {"app": "other"}}})));
    assert_eq!(progress(&catalog, &proxies), (0, 3, false));
}

#[test]
fn a_proxy_that_is_behind_on_another_policy_enforces_this_one_but_is_waited_for() {
    let (catalog, mut proxies) = fleet();
    (proxies[0].state, proxies[0].current) = (ProxyState::Stale, false);
    proxies[0].pending_policies.insert(Name::new("shop", "b"));
    assert_eq!(progress(&catalog, &proxies), (3, 3, false));
}

#[test]
fn a_deletion_is_live_once_no_proxy_holds_the_policy() {
    let (mut catalog, mut proxies) = fleet();
    catalog.apply(Change::Remove(Key { kind: Kind::AuthorizationPolicy, name: Name::new("shop", "a") }));
    assert_eq!(progress(&catalog, &proxies), (0, 3, false));
    for proxy in &mut proxies {
        proxy.policies = Some(proxy.held()[1..].into());
    }
    assert_eq!(progress(&catalog, &proxies), (0, 0, true));
}

#[test]
fn a_pod_without_a_sidecar_is_unprotected_until_that_is_accepted() {
    let (mut catalog, proxies) = fleet();
    put(&mut catalog, live_pod("old", json!({})));
    put(&mut catalog, live_pod("older", accepting()));
    assert_eq!(gaps(&catalog, &proxies), [(Gap::NotInjected, vec![])]);
    assert!(!wait(&catalog, &proxies, None).done);
    assert_eq!(unprotected_workloads(&catalog)[0].policies.len(), 2);

    let mut accepted = policy("a", json!({}));
    accepted["metadata"]["annotations"] = accepting();
    put(&mut catalog, accepted);
    assert_eq!(gaps(&catalog, &proxies), []);
    assert!(!wait(&catalog, &proxies, None).done, "shop/b has not accepted it");
}

#[test]
fn a_pod_is_unprotected_only_while_it_can_answer() {
    let (mut catalog, proxies) = fleet();
    for (phase, address, deleted, count) in [
        ("Pending", None, None, 0),
        ("Running", Some("10.0.0.1"), Some("2020-01-01T00:00:00Z"), 1),
        ("Succeeded", Some("10.0.0.1"), None, 0),
    ] {
        let mut pod = live_pod("old", json!({}));
        pod["status"] = json!({"phase": phase, "podIP": address});
        pod["metadata"]["deletionTimestamp"] = json!(deleted);
        put(&mut catalog, pod);
        assert_eq!(gaps(&catalog, &proxies).len(), count, "{phase}");
    }
}

#[test]
fn a_stream_makes_a_pod_ours_but_for_its_excluded_ports() {
    let (mut catalog, proxies) = fleet();
    put(&mut catalog, live_pod("x", json!({})));
    assert_eq!(gaps(&catalog, &proxies), []);
    for name in ["z", "zz"] {
        put(&mut catalog, live_pod(name, json!({"traffic.sidecar.istio.io/excludeInboundPorts": "9090"})));
    }
    assert_eq!(gaps(&catalog, &proxies), [(Gap::ExcludedPort, vec![9090]), (Gap::NotInjected, vec![])]);
    assert_eq!(progress(&catalog, &proxies), (3, 3, false));
}

#[test]
fn a_dry_run_leaves_nothing_unprotected() {
    let (mut catalog, _) = fleet();
    put(&mut catalog, live_pod("old", json!({})));
    let mut trial = policy("a", json!({}));
    trial["metadata"]["annotations"] = json!({"istio.io/dry-run": "true"});
    put(&mut catalog, trial);
    assert_eq!(unprotected_workloads(&catalog)[0].policies, [Name::new("shop", "b")].into());
}

#[test]
fn a_rollout_tells_a_dry_run_apart() {
    let (mut catalog, proxies) = fleet();
    let mut trial = policy("a", json!({}));
    trial["metadata"]["annotations"] = json!({"istio.io/dry-run": "true"});
    put(&mut catalog, trial);
    assert_eq!(["a", "b"].map(|it| wait(&catalog, &proxies, Some(&Name::new("shop", it))).dry_run), [true, false]);
}

#[test]
fn a_policy_that_a_current_proxy_lacks_holds_up_only_those_who_wait_for_it() {
    let (catalog, mut proxies) = fleet();
    proxies[0].pending_policies.insert(Name::new("shop", "b"));
    let is_done = |name: Option<&str>| wait(&catalog, &proxies, name.map(|it| Name::new("shop", it)).as_ref()).done;
    assert_eq!([Some("a"), Some("b"), None].map(is_done), [true, false, false]);
}

#[test]
fn istios_sidecars_are_counted_apart_and_confirm_nothing() {
    let (mut catalog, proxies) = fleet();
    put(&mut catalog, live_pod("theirs", istios_mark()));
    assert_eq!((progress(&catalog, &proxies), rollout(&catalog, &proxies).unconfirmable), ((3, 3, true), 1));

    let mut only_theirs = Catalog::new("");
    put(&mut only_theirs, policy("a", json!({})));
    put(&mut only_theirs, live_pod("theirs", istios_mark()));
    assert_eq!(progress(&only_theirs, &[]), (0, 0, false));
}

#[test]
fn a_selected_manifest_or_entry_lags_without_a_proxy_until_that_is_accepted() {
    let (mut catalog, proxies) = fleet();
    assert_eq!(progress(&catalog, &proxies[1..]), (2, 3, false));
    put(&mut catalog, entry(json!({})));
    assert_eq!((progress(&catalog, &proxies), wait(&catalog, &proxies, None).done), ((3, 4, false), false));
    put(&mut catalog, entry(accepting()));
    assert_eq!((progress(&catalog, &proxies), wait(&catalog, &proxies, None).done), ((3, 3, true), true));
}

#[test]
fn a_caller_that_no_policy_selects_needs_no_proxy() {
    let (mut catalog, proxies) = fleet();
    put(&mut catalog, json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "front", "namespace": "web"}}));
    assert!(wait(&catalog, &proxies, None).done);
}

#[test]
fn no_annotation_excuses_a_sidecar_from_connecting() {
    let (mut catalog, proxies) = fleet();
    put(&mut catalog, live_pod("silent", json!({"sidecar.istio.io/status": "{}", "rbacd.io/ignore": "unprotected"})));
    assert_eq!(progress(&catalog, &proxies), (3, 4, false));
}

#[test]
fn a_proxy_that_has_left_is_draining_until_its_drain_time_is_over() {
    let at = |second| Timestamp::from_second(second).unwrap();
    let draining = serde_json::from_value(json!([{"port": 9000, "transport": "tcp"}])).unwrap();
    let proxy = ProxyStatus { draining, ..fleet().1.remove(0) };
    for (disconnected_at, drain_time_seconds, expected) in
        [(None, Some(10), true), (Some(95), Some(10), true), (Some(80), Some(10), false), (Some(80), None, true)]
    {
        let proxy = ProxyStatus { disconnected_at: disconnected_at.map(at), drain_time_seconds, ..proxy.clone() };
        assert_eq!(DrainingProxy::new(&proxy, at(100)).is_some(), expected, "{proxy:?}");
    }
}

/// The Pod `shop/x` behind the waypoint of `host`, whose proxy enforces the policy `a`. Its ztunnel comes second.
fn behind_a_waypoint(host: &str, dataplane_mode: &str) -> (Catalog, Vec<ProxyStatus>) {
    let mut catalog = Catalog::new("").with_ambient(Verdicts::Rbacd);
    let listener = json!({"port": 15008, "protocol": "HBONE", "allowedRoutes": {"namespaces": {"from": "All"}}});
    let labels = json!({"istio.io/use-waypoint": "gate", "istio.io/use-waypoint-namespace": host});
    let mut pod = live_pod("x", json!({"ambient.istio.io/redirection": "enabled"}));
    pod["metadata"]["labels"] = json!({"app": "x", "istio.io/dataplane-mode": dataplane_mode});
    pod["metadata"]["annotations"].as_object_mut().unwrap().retain(|_, _| dataplane_mode == "ambient");
    for document in [
        pod,
        json!({"apiVersion": "gateway.networking.k8s.io/v1", "kind": "Gateway", "metadata": {"name": "gate", "namespace": host},
            "spec": {"gatewayClassName": "istio-waypoint", "listeners": [listener]}}),
        json!({"apiVersion": "v1", "kind": "Pod", "spec": {"serviceAccountName": "gate"},
            "metadata": {"name": "gate", "namespace": host, "labels": {"gateway.networking.k8s.io/gateway-name": "gate"}}}),
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "x", "namespace": "shop", "labels": labels},
            "spec": {"selector": {"app": "x"}, "ports": [{"port": 80}]}}),
        policy("a", json!({"targetRefs": [{"kind": "Service", "name": "x"}]})),
    ] {
        put(&mut catalog, document);
    }
    let held = catalog.security_resources().map(|(kind, meta)| PolicyRevision::new(kind, meta)).collect();
    let synced = fleet().1.remove(0);
    let waypoint = ProxyStatus { workload: Some(Name::new(host, "gate")), policies: Some(held), ..synced.clone() };
    let ztunnel = ProxyStatus { kind: Some(AMBIENT.to_owned()), policies: Some([].into()), ..synced };
    (catalog, vec![waypoint, ztunnel])
}

#[test]
fn a_policy_at_a_waypoint_is_live_only_while_the_way_round_is_shut() {
    let (catalog, mut proxies) = behind_a_waypoint("shop", "ambient");
    assert_eq!(progress(&catalog, &proxies), (1, 1, true));
    assert_eq!(progress(&catalog, &proxies[..1]), (1, 2, false));
    proxies[1].current = false;
    assert_eq!(progress(&catalog, &proxies), (1, 2, false));

    let (catalog, proxies) = behind_a_waypoint("shop", "none");
    let rollout = rollout(&catalog, &proxies[..1]);
    assert_eq!((rollout.done, rollout.enforced, rollout.unprotected_count), (false, 1, 1));
}

#[test]
fn a_tenant_cannot_wait_for_everything_behind_a_waypoint_that_it_cannot_see() {
    let (catalog, proxies) = behind_a_waypoint("infra", "ambient");
    let answer = |catalog: &Catalog| {
        let survey = Survey::new(catalog, catalog.workloads().map(|workload| &workload.name), &proxies);
        Rollout::new(&[Subject::everything(catalog)], &survey)
    };
    assert!(answer(&catalog).done);
    let of_tenant = answer(&catalog.within(&["shop"]));
    assert!(!of_tenant.done && of_tenant.errors[0].contains("name the policies"), "{of_tenant:?}");
}

#[test]
fn the_sidecar_of_an_earlier_pod_of_the_same_name_holds_nothing_up() {
    let (mut catalog, mut proxies) = fleet();
    let mut anew = live_pod("x", json!({"sidecar.istio.io/status": "{}"}));
    anew["metadata"]["creationTimestamp"] = "1970-01-01T00:01:00Z".into();
    put(&mut catalog, anew);
    let [left, came] = [50, 70].map(|second| Timestamp::from_second(second).unwrap());
    proxies[0].kind = Some(crate::SIDECAR.to_owned());
    proxies.push(ProxyStatus { state: ProxyState::Disconnected, disconnected_at: Some(left), ..proxies[0].clone() });
    proxies[0].connected_since = came;
    assert_eq!(progress(&catalog, &proxies), (3, 3, true));
    proxies[3].connected_since = came;
    assert_eq!(progress(&catalog, &proxies), (3, 4, false));
}

#[test]
fn a_policy_of_another_revision_is_not_a_deleted_one() {
    let (mut catalog, mut moved) = (Catalog::new("default"), policy("a", json!({})));
    moved["metadata"]["labels"] = json!({"istio.io/rev": "canary"});
    put(&mut catalog, moved);
    let subject = Subject::named(&catalog, &Name::new("shop", "a"), Deletion::Seen);
    let rollout = Rollout::new(&[subject], &Survey::new(&catalog, [], []));
    assert!(!rollout.done && rollout.errors[0].contains("another revision"), "{rollout:?}");
}
