use rbacd_evidence::{Impact, LossCause, Selection, Store};
use rbacd_policy::{Catalog, Name, Request, Verdicts};
use serde_json::{Value, json};

use crate::{at, catalog, dry_run, everything, get, judged, on_paths, pod, policy, send, sighting};

fn old() -> Value {
    dry_run(policy("old", "DENY", on_paths(&["/old"])))
}

fn orders() -> Value {
    pod("orders", json!({"app": "orders"}))
}

fn shortfalls(impact: &Impact) -> Vec<String> {
    let lacking = impact.traffic.iter().filter_map(|it| Some((&it.workload.name, &it.shortfall.as_ref()?.code)));
    lacking.map(|(name, code)| format!("{name} {code}")).collect()
}

#[test]
fn a_workload_that_cannot_be_vouched_for_is_named() {
    let replica =
        |name: &str, version: &str| pod(name, json!({"app": "a", "version": version, "pod-template-hash": name}));
    let annotated = |name: &str, annotations: Value| {
        let mut pod = pod(name, json!({}));
        pod["metadata"]["annotations"] = annotations;
        pod
    };
    let now = catalog(&[
        old(),
        replica("v1-busy", "1"),
        replica("v1-fresh", "1"),
        replica("v2", "2"),
        pod("rare", json!({})),
        pod("ambient", json!({"istio.io/dataplane-mode": "ambient"})),
        annotated("opted-out", json!({"sidecar.istio.io/inject": "false"})),
        annotated("accepted", json!({"sidecar.istio.io/inject": "false", "rbacd.io/ignore": "unprotected"})),
        annotated("excluded", json!({"traffic.sidecar.istio.io/excludeInboundPorts": "8080"})),
    ]);
    let mut store = Store::new("a".to_owned(), at(0));
    for name in ["v1-busy", "v1-busy", "rare"] {
        send(&mut store, &now, name, &get("/new"), 1);
    }
    let impact = judged(&now, &["old"], &store.read(&everything(), at(2)), 2);
    let expected =
        ["ambient not-ours", "excluded unprotected", "opted-out unprotected", "rare too-few", "v2 no-traffic"];
    assert_eq!(shortfalls(&impact), expected);
    assert_eq!((impact.enough, impact.judged.count, impact.workloads), (false, 3, 7));
}

#[test]
fn a_policy_that_selects_nothing_is_no_all_clear() {
    let impact = judged(&catalog(&[old()]), &["old"], &Store::new("a".to_owned(), at(0)).read(&everything(), at(1)), 0);
    assert!(!impact.enough && impact.doubts[0].contains("selects no workload"), "{impact:?}");
}

#[test]
fn each_policy_of_a_set_needs_traffic_on_its_own_ports() {
    let database = dry_run(policy("database", "DENY", json!([{"to": [{"operation": {"ports": ["5432"]}}]}])));
    let (now, mut store) = (catalog(&[old(), database, orders()]), Store::new("a".to_owned(), at(0)));
    send(&mut store, &now, "orders", &get("/new"), 1);
    send(&mut store, &now, "orders", &Request::to_port(9000), 1);
    let evidence = store.read(&everything(), at(2));
    assert!(judged(&now, &["old"], &evidence, 1).enough);
    let both = judged(&now, &["old", "database"], &evidence, 1);
    assert_eq!(both.traffic[0].shortfall.as_ref().unwrap().message, "no traffic for shop/database");
    assert_eq!((both.enough, both.judged.count), (false, 1));
}

#[test]
fn only_an_edit_of_the_policy_itself_outdates_its_evidence() {
    let (then, mut store) = (catalog(&[old(), orders()]), Store::new("a".to_owned(), at(0)));
    send(&mut store, &then, "orders", &get("/old"), 1);
    send(&mut store, &then, "orders", &get("/new"), 1);
    let counts = |documents: &[Value]| {
        let impact = judged(&catalog(documents), &["old"], &store.read(&everything(), at(2)), 1);
        (impact.judged.count, impact.outdated, impact.changes.len())
    };
    assert_eq!(counts(&[old(), orders(), policy("other", "ALLOW", on_paths(&["/new"]))]), (2, 0, 1));
    assert_eq!(counts(&[dry_run(policy("old", "DENY", on_paths(&["/old", "/new"]))), orders()]), (0, 2, 0));
}

#[test]
fn the_time_judged_is_no_longer_than_refusals_are_kept() {
    let (now, mut store) = (catalog(&[old(), orders()]), Store::new("a".to_owned(), at(0)));
    for second in [1, 50_000, 100_000] {
        send(&mut store, &now, "orders", &get("/new"), second);
    }
    let seconds = |since_seconds| {
        judged(&now, &["old"], &store.read(&Selection { since_seconds, ..everything() }, at(100_000)), 1)
            .judged
            .seconds()
    };
    assert_eq!([seconds(None), seconds(Some(60))], [86_400, 60]);
    assert!(judged(&now, &["old"], &store.read(&everything(), at(100_000)), 1).judged.counts_earlier);
}

#[test]
fn a_restart_that_nothing_was_stored_for_is_a_gap() {
    let (now, mut survivor) = (catalog(&[old(), orders()]), Store::new("a".to_owned(), at(0)));
    send(&mut survivor, &now, "orders", &get("/new"), 10);
    let answer = |since_seconds| {
        let selection = Selection { since_seconds, ..everything() };
        let mut evidence = survivor.read(&selection, at(40));
        evidence.merge(Store::new("b".to_owned(), at(20)).read(&selection, at(40)));
        judged(&now, &["old"], &evidence, 1)
    };
    assert_eq!((answer(None).enough, answer(None).coverage.losses[0].cause), (false, LossCause::NotStored));
    assert_eq!(answer(Some(10)).coverage.losses, []);
}

#[test]
fn a_replica_that_cannot_report_is_not_covered_by_its_siblings() {
    let replica = |name: &str| pod(name, json!({"app": "db", "controller-revision-hash": "1"}));
    let (now, mut store) = (catalog(&[old(), replica("db-0"), replica("db-1")]), Store::new("a".to_owned(), at(0)));
    send(&mut store, &now, "db-1", &get("/new"), 1);
    let mut impact = judged(&now, &["old"], &store.read(&everything(), at(2)), 1);
    assert!(impact.enough);
    impact.doubt_those(|workload| &*workload.name == "db-0");
    assert_eq!((impact.enough, shortfalls(&impact)), (false, vec!["db-0 not-reporting".to_owned()]));
}

/// The waypoint `shop/gate` with one Pod and the dry run, and behind it a Service of each namespace.
fn behind_waypoint(waypoint_pod: &str, namespaces: &[&str]) -> Catalog {
    let listener = json!({"port": 15008, "protocol": "HBONE", "allowedRoutes": {"namespaces": {"from": "All"}}});
    let gateway = json!({
        "apiVersion": "gateway.networking.k8s.io/v1", "kind": "Gateway", "metadata": {"namespace": "shop", "name": "gate"},
        "spec": {"gatewayClassName": "istio-waypoint", "listeners": [listener]},
    });
    let (mut pod, mut trial) = (pod(waypoint_pod, json!({"gateway.networking.k8s.io/gateway-name": "gate"})), old());
    pod["spec"] = json!({"serviceAccountName": "gate"});
    trial["spec"]["targetRefs"] = json!([{"group": "gateway.networking.k8s.io", "kind": "Gateway", "name": "gate"}]);
    let service = |namespace: &&str| {
        let labels = json!({"istio.io/use-waypoint": "gate", "istio.io/use-waypoint-namespace": "shop"});
        let metadata = json!({"namespace": namespace, "name": "web", "labels": labels});
        json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 8080}]}})
    };
    catalog(&Vec::from_iter(namespaces.iter().map(service).chain([gateway, pod, trial]))).with_ambient(Verdicts::Rbacd)
}

#[test]
fn what_a_waypoint_reported_counts_when_its_pod_or_the_destination_is_out_of_sight() {
    let (then, mut store) = (behind_waypoint("first", &["shop", "zoo"]), Store::new("a".to_owned(), at(0)));
    let (pod, destination) = (then.workload(&Name::new("shop", "first")).unwrap(), "service/zoo/web".parse().unwrap());
    let mut seen = sighting(&then.served_profiles(pod).fronted[&destination], &get("/old"));
    seen.call.destination = Some(destination.into());
    store.record(pod, seen, at(1));
    let judge = |now: &Catalog| judged(now, &["old"], &store.read(&everything(), at(2)), 0);
    for now in [behind_waypoint("second", &["shop", "zoo"]), behind_waypoint("first", &["shop"])] {
        assert_eq!(judge(&now).changes.len(), 1);
    }
    assert!(judge(&then).enough && judge(&then.under_root(&["shop"])).doubts[0].contains("you may not read"));
}
