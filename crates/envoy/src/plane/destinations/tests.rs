mod services;

use rbacd_index::Stale;
use rbacd_policy::{Change, read_document};
use rbacd_xds::Resource;
use serde_json::{Value, json};

use super::*;
use crate::outbound::DestinationName;

const ADDRESS: &str = "10.0.0.7";

fn entry(namespace: &str, is_meshed: bool, day: u8, generation: u8) -> Value {
    let created = format!("2020-01-0{day}T00:00:00Z");
    let labels = json!({"security.istio.io/tlsMode": if is_meshed { "istio" } else { "disabled" }});
    json!({
        "apiVersion": "networking.istio.io/v1", "kind": "WorkloadEntry", "spec": {"address": ADDRESS, "labels": labels},
        "metadata": {"namespace": namespace, "name": "vm", "creationTimestamp": created, "generation": generation},
    })
}

fn pod(namespace: &str, is_meshed: bool, phase: &str) -> Value {
    let annotations = if is_meshed { json!({"sidecar.istio.io/status": "{}"}) } else { json!({}) };
    json!({
        "apiVersion": "v1", "kind": "Pod", "status": {"phase": phase, "podIP": ADDRESS},
        "metadata": {"namespace": namespace, "name": "pod", "annotations": annotations},
    })
}

fn service(namespace: &str) -> Value {
    let metadata = json!({"namespace": namespace, "name": "all"});
    json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"clusterIP": ADDRESS}})
}

fn changes(writes: &[&Value]) -> Vec<Change> {
    read_document(&json!(writes).into(), None).objects.into_iter().map(|(object, _)| Change::Put(object)).collect()
}

fn write(inventory: &mut Inventory, writes: &[&Value]) -> Stale {
    let mut stale = Stale::default();
    for change in changes(writes) {
        inventory.addresses.apply(&change, &inventory.catalog, &mut stale);
        inventory.catalog.apply(change);
    }
    inventory.addresses.settle(&inventory.catalog, &mut stale);
    stale
}

fn inventory_after(writes: &[&Value]) -> Inventory {
    let (addresses, are_ranges_discovered, revocations, first_key_sources) = Default::default();
    let cluster_ranges = Some(["10.0.0.0/16".parse().unwrap()].into());
    let mut inventory = Inventory {
        catalog: Catalog::new(""),
        addresses,
        cluster_ranges,
        are_ranges_discovered,
        revocations,
        first_key_sources,
    };
    write(&mut inventory, writes);
    inventory
}

fn destination(inventory: &Inventory, dialled: &str, node: Option<&str>) -> Destination {
    let routes = Routes::to(inventory, dialled.parse().unwrap(), None);
    routes.through(routes.places_for(node))
}

fn cluster_after(writes: &[&Value]) -> Resource {
    let name = DestinationName::parse(&format!("outbound|{ADDRESS}:80|sniffed")).unwrap();
    destination(&inventory_after(writes), &name.address.to_string(), None).cluster(name)
}

/// Each endpoint that a call to `dialled` may reach, and how.
fn routes(writes: &[&Value], dialled: &str) -> Vec<String> {
    described(destination(&inventory_after(writes), dialled, None))
}

fn described(Destination { endpoints, .. }: Destination) -> Vec<String> {
    let how = |endpoint: &Endpoint| if endpoint.identities.is_empty() { "plaintext" } else { "mTLS" };
    endpoints.iter().map(|endpoint| format!("{}:{} {}", endpoint.host, endpoint.port, how(endpoint))).collect()
}

fn member(host: u8, is_meshed: bool, is_ready: bool) -> Value {
    let mut member = pod("shop", is_meshed, "Running");
    member["metadata"]["name"] = format!("pod-{host}").into();
    member["metadata"]["labels"] = json!({"app": "orders"});
    member["status"]["podIP"] = format!("10.0.1.{host}").into();
    member["status"]["conditions"] = json!([{"type": "Ready", "status": if is_ready { "True" } else { "False" }}]);
    member
}

fn selecting_service() -> Value {
    let mut service = service("shop");
    service["spec"]["selector"] = json!({"app": "orders"});
    service["spec"]["ports"] = json!([{"port": 80, "targetPort": 8080}]);
    service
}

#[test]
fn a_pod_is_called_over_mtls_only_if_it_has_a_sidecar() {
    assert_eq!(routes(&[&member(1, true, true)], "10.0.1.1:80"), ["10.0.1.1:80 mTLS"]);
    assert_eq!(routes(&[&member(1, false, true)], "10.0.1.1:80"), ["10.0.1.1:80 plaintext"]);
}

#[test]
fn an_address_without_an_owner_leads_nowhere() {
    assert_eq!(routes(&[&member(1, true, true)], "10.0.1.2:80"), [""; 0]);
}

#[test]
fn a_port_that_the_sidecar_does_not_capture_gets_plaintext() {
    let mut pod = member(1, true, true);
    pod["metadata"]["annotations"]["traffic.sidecar.istio.io/excludeInboundPorts"] = "81".into();
    for (port, how) in [(80, "mTLS"), (81, "plaintext"), (15021, "plaintext")] {
        assert_eq!(routes(&[&pod], &format!("10.0.1.1:{port}")), [format!("10.0.1.1:{port} {how}")]);
    }
}

#[test]
fn only_the_mode_disable_turns_mtls_off_and_only_on_its_port() {
    for (mode, how) in [("STRICT", "mTLS"), ("PERMISSIVE", "mTLS"), ("DISABLE", "plaintext")] {
        let modes = json!({
            "apiVersion": "security.istio.io/v1", "kind": "PeerAuthentication",
            "metadata": {"namespace": "shop", "name": "modes"},
            "spec": {"selector": {"matchLabels": {"app": "orders"}}, "portLevelMtls": {"8080": {"mode": mode}}},
        });
        let writes = [&member(1, true, true), &selecting_service(), &modes];
        assert_eq!(routes(&writes, "10.0.0.7:80"), [format!("10.0.1.1:8080 {how}")]);
        assert_eq!(routes(&writes, "10.0.1.1:80"), ["10.0.1.1:80 mTLS"]);
    }
}

#[test]
fn a_service_leads_to_its_ready_pods_each_in_its_own_way() {
    let writes = [&selecting_service(), &member(1, true, true), &member(2, false, true), &member(3, true, false)];
    assert_eq!(routes(&writes, "10.0.0.7:80"), ["10.0.1.1:8080 mTLS", "10.0.1.2:8080 plaintext"]);
}

#[test]
fn a_service_without_known_endpoints_or_a_sidecar_is_left_to_the_cluster() {
    for writes in [[&service("shop"), &member(1, true, true)], [&selecting_service(), &member(1, false, true)]] {
        assert_eq!(routes(&writes, "10.0.0.7:80"), ["10.0.0.7:80 plaintext"]);
    }
}

#[test]
fn a_service_that_may_be_meshed_never_falls_back_to_plaintext() {
    let service = selecting_service();
    assert_eq!(routes(&[&service], "10.0.0.7:80"), [""; 0], "it has no Pod yet");
    assert_eq!(routes(&[&service, &member(1, true, false)], "10.0.0.7:80"), [""; 0], "its Pod is not ready");
    assert_eq!(routes(&[&service, &member(1, true, true)], "10.0.0.7:81"), [""; 0], "it has no such port");
}

#[test]
fn a_later_claim_changes_nothing_in_whatever_order_a_replica_sees_it() {
    for (owner, claim) in [
        (entry("shop", true, 1, 1), entry("thief", false, 2, 1)),
        (entry("shop", true, 1, 1), entry("thief", true, 2, 1)),
        (entry("shop", false, 1, 1), entry("thief", true, 2, 1)),
        (entry("shop", true, 1, 1), entry("thief", false, 1, 1)),
        // The thief edits an old entry, or the owner has edited its own.
        (entry("shop", true, 2, 1), entry("thief", false, 1, 2)),
        (entry("shop", true, 1, 5), entry("thief", false, 2, 1)),
        (pod("shop", true, "Running"), entry("thief", false, 1, 1)),
        (pod("shop", false, "Pending"), entry("thief", true, 1, 1)),
        (pod("shop", true, "Running"), pod("thief", false, "Running")),
        (pod("shop", false, "Running"), pod("gone", true, "Unknown")),
        (pod("shop", true, "Running"), service("thief")),
        (service("shop"), entry("thief", true, 1, 1)),
    ] {
        let alone = cluster_after(&[&owner]);
        assert_ne!(alone, cluster_after(&[&claim]), "{claim}");
        assert_eq!(
            [cluster_after(&[&owner, &claim]), cluster_after(&[&claim, &owner])],
            [alone.clone(), alone],
            "{claim}"
        );
    }
}

#[test]
fn where_nothing_shows_who_was_first_the_owner_is_still_reached_over_mtls() {
    let (owner, claim) = (entry("shop", true, 2, 1), entry("thief", true, 1, 2));
    let both = cluster_after(&[&owner, &claim]);
    assert_eq!(both, cluster_after(&[&claim, &owner]));
    assert!(String::from_utf8_lossy(&both.body).contains("spiffe://cluster.local/ns/shop/sa/default"));
}

#[test]
fn an_entry_that_names_its_account_gets_mtls_unless_its_label_says_otherwise() {
    for (spec, how) in [
        (json!({"serviceAccount": "db"}), "mTLS"),
        (json!({"serviceAccount": "db", "labels": {"security.istio.io/tlsMode": "disabled"}}), "plaintext"),
        (json!({"serviceAccount": ""}), "plaintext"),
    ] {
        let mut entry = entry("shop", true, 1, 1);
        entry["spec"] = spec;
        entry["spec"]["address"] = ADDRESS.into();
        assert_eq!(routes(&[&entry], "10.0.0.7:80"), [format!("10.0.0.7:80 {how}")]);
    }
}

#[test]
fn a_vacant_address_gets_plaintext_until_a_pod_takes_it_and_not_after() {
    let mut inventory = inventory_after(&[]);
    inventory.addresses.note_if_vacant(&"shop".into(), ADDRESS.parse().unwrap());
    let mut after = |writes: &[&Value]| {
        write(&mut inventory, writes);
        described(destination(&inventory, "10.0.0.7:80", None))
    };
    assert_eq!(after(&[]), ["10.0.0.7:80 plaintext"]);
    assert_eq!(after(&[&pod("shop", true, "Pending")]), ["10.0.0.7:80 mTLS"]);
    assert_eq!(after(&[&pod("shop", true, "Succeeded")]), [""; 0]);
}
