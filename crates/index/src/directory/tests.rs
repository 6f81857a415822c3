use rbacd_policy::read_document;
use serde_json::{Value, json};

use super::*;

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

fn cluster_after(writes: &[&Value]) -> Resource {
    let (mut directory, mut catalog) = (Directory::default(), Catalog::new(""));
    for (object, _) in read_document(&json!(writes).into(), None).objects {
        directory.note(&Change::Put(object.clone()));
        catalog.apply(Change::Put(object));
    }
    cluster(&directory.claims, &catalog, DestinationName::parse(&format!("outbound|{ADDRESS}:80|sniffed")).unwrap())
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
