//! The endpoints of a Service, as kube-proxy would choose them.

use jiff::{SignedDuration, Timestamp};
use rbacd_index::{Connection, Index, Options, Peer, Proxy};

use super::*;
use crate::{EnvoyPlane, NodeDescription, plane::choices::Choices};

const SERVICE: &str = "10.0.0.7:80";

fn bare_service() -> Value {
    let mut service = service("shop");
    service["spec"]["ports"] = json!([{"name": "web", "port": 80}]);
    service
}

fn slice(endpoints: Value) -> Value {
    let metadata = json!({"namespace": "shop", "name": "all-1", "labels": {"kubernetes.io/service-name": "all"}});
    let ports = json!([{"name": "web", "port": 53, "protocol": "UDP"}, {"name": "web", "port": 8080}]);
    json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata,
        "ports": ports, "endpoints": endpoints,
    })
}

fn slice_of(addresses: &[&str]) -> Value {
    slice(addresses.iter().map(|address| json!({"addresses": [address]})).collect())
}

fn terminating(mut pod: Value) -> Value {
    pod["metadata"]["deletionTimestamp"] = "2020-01-01T00:00:00Z".into();
    pod
}

fn on(node: &str, mut pod: Value) -> Value {
    pod["spec"] = json!({"nodeName": node});
    pod
}

#[test]
fn a_slice_leads_to_each_endpoint_in_its_own_way() {
    let slice = slice_of(&["10.0.1.1", "10.0.1.2", "192.0.2.1", "10.0.1.1", "fd00::1", "db.example"]);
    let writes = [&bare_service(), &slice, &member(1, true, true), &member(2, false, true)];
    assert_eq!(routes(&writes, SERVICE), ["10.0.1.1:8080 mTLS", "10.0.1.2:8080 plaintext", "192.0.2.1:8080 plaintext"]);
}

#[test]
fn a_slice_without_a_sidecar_behind_it_is_left_to_the_cluster() {
    let writes = [&bare_service(), &slice_of(&["10.0.1.2", "192.0.2.1"]), &member(2, false, true)];
    assert_eq!(routes(&writes, SERVICE), ["10.0.0.7:80 plaintext"]);
}

#[test]
fn a_service_that_is_known_to_have_no_endpoint_leads_nowhere() {
    let mut of_api_server = slice_of(&["192.0.2.1"]);
    of_api_server["metadata"]["namespace"] = "default".into();
    of_api_server["metadata"]["labels"]["kubernetes.io/service-name"] = "kubernetes".into();
    for slice in [slice_of(&[]), of_api_server] {
        assert_eq!(routes(&[&bare_service(), &slice], SERVICE), [""; 0]);
    }
}

#[test]
fn a_slice_says_nothing_about_who_has_an_address() {
    let mut victim = member(1, true, true);
    victim["metadata"]["namespace"] = "bank".into();
    let target = json!({"kind": "Pod", "namespace": "shop", "name": "pod-2"});
    let slice = slice(json!([{"addresses": ["10.0.1.1"], "targetRef": target}]));
    for is_meshed in [false, true] {
        let inventory = inventory_after(&[&bare_service(), &slice, &victim, &member(2, is_meshed, true)]);
        for dialled in [SERVICE, "10.0.1.1:8080"] {
            let endpoints = destination(&inventory, dialled, None).endpoints;
            assert_eq!(endpoints[0].identities, ["spiffe://cluster.local/ns/bank/sa/default"]);
        }
    }
}

#[test]
fn no_written_address_leads_to_a_meshed_pod_in_plaintext() {
    let mut other = selecting_service();
    (other["metadata"]["name"], other["spec"]["clusterIP"]) = ("other".into(), "10.0.0.8".into());
    let pod = member(1, true, true);
    for unsafe_address in ["10.0.0.8", "10.0.1.9"] {
        assert_eq!(routes(&[&bare_service(), &other, &pod, &slice_of(&[unsafe_address])], SERVICE), [""; 0]);
    }

    let mut unmeshed = bare_service();
    unmeshed["spec"]["selector"] = json!({"app": "legacy"});
    let mut legacy = member(2, false, true);
    legacy["metadata"]["labels"]["app"] = "legacy".into();
    let writes = [&unmeshed, &legacy, &pod, &slice_of(&["10.0.1.1"])];
    assert_eq!(routes(&writes, SERVICE), ["10.0.1.2:80 plaintext", "10.0.1.1:8080 mTLS"]);

    let (mut entry, mut victim) = (entry("shop", false, 1, 1), member(3, true, true));
    (entry["spec"]["address"], entry["spec"]["labels"]["app"]) = ("10.0.1.3".into(), "orders".into());
    victim["metadata"]["namespace"] = "bank".into();
    let writes = [&selecting_service(), &pod, &entry, &victim];
    assert_eq!(routes(&writes, SERVICE), ["10.0.1.1:8080 mTLS", "10.0.1.3:8080 mTLS"]);
}

#[test]
fn no_entry_of_a_cluster_leads_a_caller_to_its_own_pod() {
    let through_entry_at = |address: &str| {
        let (mut service, mut entry) = (selecting_service(), entry("shop", true, 1, 1));
        let (cluster_ip, dialled) = match address.contains(':') {
            true => ("fd00::7", "[fd00::7]:80"),
            false => (ADDRESS, SERVICE),
        };
        (service["spec"]["clusterIP"], entry["metadata"]["uid"]) = (cluster_ip.into(), "1".into());
        (entry["spec"]["address"], entry["spec"]["labels"]["app"]) = (address.into(), "orders".into());
        routes(&[&service, &entry], dialled).len()
    };
    assert_eq!(["192.0.2.1", "fd00::1"].map(through_entry_at), [1, 1]);
    for local in ["127.0.0.1", "127.0.0.6", "0.0.0.0", "169.254.0.1", "::", "::1", "::6", "::ffff:127.0.0.1", "fe80::1"]
    {
        assert_eq!(through_entry_at(local), 0, "{local}");
    }
}

#[test]
fn a_slice_of_names_leads_nowhere_even_if_they_look_like_addresses() {
    let mut slice = slice_of(&["127.0.0.1"]);
    slice["addressType"] = "FQDN".into();
    assert_eq!(routes(&[&selecting_service(), &member(1, true, false), &slice], SERVICE), [""; 0]);
    assert_eq!(routes(&[&bare_service(), &slice], SERVICE), [""; 0]);
}

#[test]
fn a_shared_waypoint_leads_no_service_to_the_pod_of_another_namespace() {
    let (mut entry, mut victim) = (entry("shop", true, 1, 1), member(3, true, true));
    (entry["spec"]["address"], entry["spec"]["labels"]["app"]) = ("10.0.1.3".into(), "orders".into());
    victim["metadata"]["namespace"] = "bank".into();
    let (own, slice) = (member(1, true, true), slice_of(&["10.0.1.1", "10.0.1.3"]));
    for (service, claim) in [(selecting_service(), &entry), (bare_service(), &slice)] {
        let inventory = inventory_after(&[&service, claim, &own, &victim]);
        let service = inventory.catalog.service(&Name::new("shop", "all")).unwrap();
        let reached_from = |namespace| {
            let waypoint = Name::new(namespace, "waypoint");
            let routes = Routes::to_service(&inventory, service, SERVICE.parse().unwrap(), Some(&waypoint));
            described(routes.through(routes.places_for(None)))
        };
        assert_eq!(reached_from("shop"), ["10.0.1.1:8080 mTLS", "10.0.1.3:8080 mTLS"]);
        assert_eq!([reached_from("infra"), reached_from("bank")], [["10.0.1.1:8080 mTLS"]; 2]);
    }
}

#[test]
fn another_namespace_has_no_say_in_a_service() {
    let (mut foreign_slice, mut foreign_entry) = (slice_of(&["10.0.1.1"]), entry("thief", true, 1, 1));
    foreign_slice["metadata"]["namespace"] = "thief".into();
    foreign_entry["spec"]["address"] = "192.0.2.1".into();
    let writes = [&bare_service(), &slice_of(&["192.0.2.1"]), &member(1, true, true), &foreign_slice, &foreign_entry];
    assert_eq!(routes(&writes, SERVICE), ["10.0.0.7:80 plaintext"]);
}

#[test]
fn pods_that_terminate_are_used_while_they_serve_and_none_is_ready() {
    let (serving, stopped) = (terminating(member(1, true, true)), terminating(member(2, true, false)));
    let writes = [&selecting_service(), &serving, &stopped, &member(3, true, true)];
    assert_eq!(routes(&writes, SERVICE), ["10.0.1.3:8080 mTLS"]);
    assert_eq!(routes(&writes[..3], SERVICE), ["10.0.1.1:8080 mTLS"]);

    let mut endpoints = vec![
        json!({"addresses": ["10.0.1.1"], "conditions": {"ready": false, "serving": true, "terminating": true}}),
        json!({"addresses": ["10.0.1.2"], "conditions": {"ready": false, "serving": false, "terminating": true}}),
        json!({"addresses": ["10.0.1.3"], "conditions": {"ready": true}}),
    ];
    for expected in ["10.0.1.3:8080 mTLS", "10.0.1.1:8080 mTLS"] {
        let writes = [&bare_service(), &slice(json!(endpoints)), &serving, &stopped, &member(3, true, true)];
        assert_eq!(routes(&writes, SERVICE), [expected]);
        endpoints.pop();
    }
}

#[test]
fn a_local_service_leads_only_to_the_callers_node() {
    let mut service = selecting_service();
    service["spec"]["internalTrafficPolicy"] = "Local".into();
    let (ready, leaving) = (on("a", member(1, true, true)), on("b", terminating(member(2, true, true))));
    let inventory = inventory_after(&[&service, &ready, &leaving]);
    let from = |node| described(destination(&inventory, SERVICE, Some(node)));
    assert_eq!([from("a"), from("b"), from("c")], [vec!["10.0.1.1:8080 mTLS"], vec!["10.0.1.2:8080 mTLS"], vec![]]);
}

fn caller(number: usize) -> Arc<Proxy> {
    let options =
        Options { revision: String::new(), accept_described_workloads: false, retention: SignedDuration::ZERO };
    let id = format!("sidecar~10.0.2.1~caller-{number}.shop~shop.svc.cluster.local");
    let description = Ok(Box::new(NodeDescription::decode(&id, &[]).unwrap()) as _);
    let connection = Connection { id, description, version: None, delta: true, peer: Peer::default() };
    Index::new(options, Arc::new(EnvoyPlane::default())).connect(connection, Timestamp::UNIX_EPOCH)
}

#[test]
fn a_sticky_service_spreads_callers_and_keeps_each_until_its_endpoint_goes() {
    let mut service = selecting_service();
    service["spec"]["sessionAffinity"] = "ClientIP".into();
    let name = DestinationName::parse("outbound|10.0.0.7:80|sniffed").unwrap();
    let mut first_choices = BTreeSet::new();
    for caller in (0..20).map(caller) {
        let mut inventory = inventory_after(&[&service, &member(1, true, true), &member(2, true, true)]);
        let mut choices = Choices::new(&inventory, name);
        let mut hosts_after = |writes: &[&Value]| {
            write(&mut inventory, writes);
            choices.refresh(&inventory, [&caller].into_iter());
            let body = choices.cluster_for(&inventory.catalog, &caller).body.clone();
            Vec::from_iter((1..=4_u8).filter(|host| String::from_utf8_lossy(&body).contains(&format!("10.0.1.{host}"))))
        };
        let [first] = hosts_after(&[])[..] else { panic!("a caller gets one endpoint") };
        assert_eq!(hosts_after(&[&member(3, true, true), &member(4, true, true)]), [first]);
        assert!(matches!(hosts_after(&[&member(first, true, false)])[..], [next] if next != first));
        first_choices.insert(first);
    }
    assert_eq!(first_choices.len(), 2);
}

#[test]
fn within_discovered_ranges_an_entry_speaks_for_its_address_only_to_its_own_namespace() {
    let name = DestinationName::parse("outbound|10.0.0.7:80|sniffed").unwrap();
    let plain = cluster_after(&[&entry("shop", false, 1, 1)]);
    for (namespace, is_believed) in [("shop", true), ("istio-system", true), ("thief", false)] {
        let mut inventory = inventory_after(&[&entry(namespace, true, 1, 1)]);
        inventory.are_ranges_discovered = true;
        inventory.addresses.note_if_vacant(&"shop".into(), name.address.ip());
        let expected = if is_believed { cluster_after(&[&entry(namespace, true, 1, 1)]) } else { plain.clone() };
        assert_eq!(Choices::new(&inventory, name).cluster_for(&inventory.catalog, &caller(0)), expected, "{namespace}");
    }
}

#[test]
fn a_change_makes_stale_only_what_can_lead_to_it() {
    let stale = |inventory: &mut Inventory, change: &Value| {
        let stale = write(inventory, &[change]);
        assert!(!stale.everything && stale.namespaces.is_empty());
        Vec::from_iter(stale.addresses.iter().map(ToString::to_string))
    };
    let mut stranger = member(2, true, true);
    stranger["metadata"]["labels"]["app"] = "other".into();
    let mut generated = slice_of(&["10.0.1.1"]);
    generated["metadata"]["labels"]["endpointslice.kubernetes.io/managed-by"] =
        "endpointslice-controller.k8s.io".into();

    let inventory = &mut inventory_after(&[&selecting_service()]);
    assert_eq!(stale(inventory, &member(1, true, true)), [ADDRESS, "10.0.1.1"]);
    assert_eq!(stale(inventory, &member(1, true, true)), [""; 0]);
    assert_eq!(stale(inventory, &stranger), ["10.0.1.2"]);
    assert_eq!(stale(inventory, &generated), [""; 0]);

    // Without its selector, the Service has only the slice that was left.
    write(inventory, &[&bare_service()]);
    assert_eq!(described(destination(inventory, SERVICE, None)), ["10.0.1.1:8080 mTLS"]);
    assert_eq!(stale(inventory, &slice_of(&["10.0.1.2"])), [ADDRESS]);
    stranger["metadata"]["namespace"] = "bank".into();
    assert_eq!(stale(inventory, &stranger), [ADDRESS, "10.0.1.2"]);
    let modes = json!({
        "apiVersion": "security.istio.io/v1", "kind": "PeerAuthentication",
        "metadata": {"namespace": "bank", "name": "off"}, "spec": {"mtls": {"mode": "DISABLE"}},
    });
    assert!(write(inventory, &[&modes]).addresses.contains(&ADDRESS.parse().unwrap()));
}

#[test]
fn a_sidecar_with_an_older_bootstrap_keeps_balancing_connections() {
    let mut service = selecting_service();
    service["spec"]["ports"][0]["appProtocol"] = "http".into();
    let inventory = inventory_after(&[&service, &member(1, true, true)]);
    let name = crate::outbound::Stage::Dialled.of(SERVICE.parse().unwrap());
    assert!(Routes::to(&inventory, name.address, None).through(&[0]).is_http);
    let cluster = Choices::new(&inventory, name).cluster_for(&inventory.catalog, &caller(0));
    assert_eq!(crate::outbound::next_stage(&cluster), None);
}
