//! Which waypoints an edit reaches, and what the guests of a shared one can do to each other.

use std::{
    sync::Arc,
    task::{Context, Poll, Waker},
};

use jiff::{SignedDuration, Timestamp};
use rbacd_envoy::{CLUSTER, EnvoyPlane, FILTER, LISTENER, NodeDescription, Role};
use rbacd_index::{Connection, Index, Options, Peer, Proxy};
use rbacd_policy::{Change, Name, read_document};
use rbacd_xds::{Interest, Request, ResourceType};
use serde_json::{Value, json};

const NOW: Timestamp = Timestamp::UNIX_EPOCH;

fn puts(documents: Value) -> Vec<Change> {
    read_document(&documents.into(), None).objects.into_iter().map(|(object, _)| Change::Put(object)).collect()
}

fn object(kind: &str, namespace: &str, name: &str, labels: Value, spec: Value) -> Value {
    let version = match kind {
        "Gateway" => "gateway.networking.k8s.io/v1",
        "AuthorizationPolicy" | "RequestAuthentication" => "security.istio.io/v1",
        "WorkloadEntry" => "networking.istio.io/v1",
        _ => "v1",
    };
    let metadata = json!({"namespace": namespace, "name": name, "labels": labels});
    json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})
}

fn using(waypoint: &str) -> Value {
    json!({"istio.io/use-waypoint": waypoint, "istio.io/use-waypoint-namespace": "infra", "app": "web"})
}

fn add_waypoint(index: &mut Index, name: &str) -> Arc<Proxy> {
    let listener =
        json!({"name": "mesh", "port": 15008, "protocol": "HBONE", "allowedRoutes": {"namespaces": {"from": "All"}}});
    let spec = json!({"gatewayClassName": "istio-waypoint", "listeners": [listener]});
    let gateway = object("Gateway", "infra", name, json!({"istio.io/waypoint-for": "all"}), spec);
    let labels = json!({"gateway.networking.k8s.io/gateway-name": name});
    index.apply(puts(json!([gateway, object("Pod", "infra", name, labels, json!({"serviceAccountName": name}))])), NOW);
    let mut node = NodeDescription::new(Name::new("infra", name), Role::Waypoint { address: [0, 0, 0, 0].into() });
    node.cert_dir = Some("/certs".to_owned());
    let description = Ok(Box::new(node) as _);
    index.connect(Connection { id: name.into(), description, version: None, delta: true, peer: Peer::default() }, NOW)
}

fn ambient_index() -> Index {
    let options =
        Options { revision: String::new(), accept_described_workloads: false, retention: SignedDuration::MAX };
    Index::new(options, Arc::new(EnvoyPlane::default())).with_ambient(Name::new("istio-system", "ztunnel"))
}

/// A Service behind the waypoint `shared`, and a resource that targets it.
fn guest(namespace: &str, name: &str, ports: u16, kind: &str, mut spec: Value) -> Vec<Change> {
    let ports = Vec::from_iter((1..=ports).map(|port| json!({"name": format!("http-{port}"), "port": port})));
    spec["targetRefs"] = json!([{"kind": "Service", "group": "", "name": name}]);
    let service = object("Service", namespace, name, using("shared"), json!({"ports": ports}));
    puts(json!([service, object(kind, namespace, name, json!({}), spec)]))
}

/// Its filters take some MiB.
fn large_deny() -> Value {
    let paths = Vec::from_iter((0..10_000).map(|number| format!("/a-path-of-some-length/{number}")));
    json!({"action": "DENY", "rules": [{"to": [{"operation": {"paths": paths}}]}]})
}

fn kept_from_guests(waypoint: &Proxy) -> Vec<String> {
    waypoint.target().unwrap().kept_from_guests().into_iter().flatten().map(Name::to_string).collect()
}

fn ask(waypoint: &Proxy, kind: &'static ResourceType, subscribe: Vec<String>) {
    let interest = Interest::Delta { subscribe, unsubscribe: Vec::new(), held: Vec::new() };
    waypoint.receive(Request { kind, nonce: String::new(), error: None, interest }, NOW).unwrap();
}

/// The names in it, once the waypoint has asked for all of that type.
fn first_response(waypoint: &Proxy, kind: &'static ResourceType) -> Vec<String> {
    ask(waypoint, kind, Vec::new());
    loop {
        waypoint.compile(NOW);
        let Poll::Ready(response) = waypoint.poll_response(&mut Context::from_waker(Waker::noop()), NOW) else {
            return Vec::new();
        };
        if response.kind == kind {
            return response.resources.iter().map(|resource| resource.name.to_string()).collect();
        }
    }
}

#[test]
fn a_guest_with_too_many_ports_loses_only_its_own_destinations() {
    let mut index = ambient_index();
    let waypoint = add_waypoint(&mut index, "shared");
    for (namespace, name, ports) in [("shop", "a", 400), ("shop", "b", 400), ("shop", "c", 400), ("zoo", "a", 300)] {
        index.apply(guest(namespace, name, ports, "AuthorizationPolicy", json!({})), NOW);
    }
    let target = waypoint.target().unwrap();
    let served = Vec::from_iter(target.policies().iter().map(|policy| policy.name.to_string()));
    assert_eq!(served, ["shop/a", "shop/b", "zoo/a"]);
    assert!(target.caveat().unwrap().contains("calls to service/shop/c"));
    assert_eq!(kept_from_guests(&waypoint), ["shop/c"]);
}

#[test]
fn large_filters_and_long_names_take_the_room_of_several_ports() {
    let long = "a".repeat(63);
    for (name, ports, spec) in [("a", 14, large_deny()), (&*long, 400, json!({}))] {
        let mut index = ambient_index();
        let waypoint = add_waypoint(&mut index, "shared");
        index.apply(guest("zoo", "a", 700, "AuthorizationPolicy", json!({})), NOW);
        index.apply(guest("shop", name, ports, "AuthorizationPolicy", spec.clone()), NOW);
        index.apply(guest("shop", "0", ports, "AuthorizationPolicy", spec), NOW);
        assert_eq!(kept_from_guests(&waypoint), [format!("shop/{name}")]);
    }
}

#[test]
fn a_guest_past_a_limit_fails_closed_alone() {
    let mut index = ambient_index();
    let waypoint = add_waypoint(&mut index, "shared");
    let all = json!({"targetRefs": [{"kind": "Gateway", "group": "gateway.networking.k8s.io", "name": "shared"}]});
    index.apply(puts(object("AuthorizationPolicy", "infra", "all", json!({}), all)), NOW);
    for (namespace, ports) in [("shop", 1_001), ("zoo", 1)] {
        index.apply(guest(namespace, "a", ports, "AuthorizationPolicy", json!({})), NOW);
    }
    assert!(waypoint.target().unwrap().excess().is_none());
    assert_eq!(kept_from_guests(&waypoint), ["shop/a"]);
    assert_eq!(waypoint.status().pending_policies.get(&Name::new("shop", "a")), Some(&Name::new("shop", "a")));
    index.apply(guest("infra", "b", 1_001, "AuthorizationPolicy", json!({})), NOW);
    assert!(waypoint.target().unwrap().excess().is_some());
}

#[test]
fn the_filters_of_a_guest_that_has_left_close_nobody() {
    let mut index = ambient_index();
    let waypoint = add_waypoint(&mut index, "shared");
    index.apply(guest("shop", "large", 1, "AuthorizationPolicy", large_deny()), NOW);
    ask(&waypoint, FILTER, (1..=100).map(|port| format!("rbacd.http.{port}@service/shop/gone")).collect());
    assert!(!first_response(&waypoint, LISTENER).is_empty());
    assert_eq!(waypoint.status().message, None);
}

#[test]
fn a_waypoint_leads_to_an_entry_that_a_stranger_claims_but_to_none_at_a_local_address() {
    let entry = |namespace: &str, name: &str, labels: Value, address: &str| {
        let mut entry = object("WorkloadEntry", namespace, name, labels, json!({"address": address}));
        entry["metadata"]["uid"] = "1".into();
        entry
    };
    let mut index = ambient_index();
    let waypoint = add_waypoint(&mut index, "shared");
    index.apply(puts(entry("zoo", "db", json!({}), "192.0.2.1")), NOW);
    index.apply(puts(entry("shop", "db", using("shared"), "192.0.2.1")), NOW);
    index.apply(puts(entry("shop", "admin", using("shared"), "127.0.0.1")), NOW);
    let clusters = first_response(&waypoint, CLUSTER);
    assert_eq!(Vec::from_iter(clusters.iter().filter(|name| name.starts_with("entrance|"))), ["entrance|192.0.2.1"]);
}

#[test]
fn a_shared_waypoint_awaits_the_keys_of_its_host_and_of_the_first_load_only() {
    let tokens = |namespace: &str| {
        let rule = json!({"issuer": namespace, "jwksUri": format!("https://{namespace}.test/keys")});
        guest(namespace, "a", 1, "RequestAuthentication", json!({"jwtRules": [rule]}))
    };
    for (namespace, is_first, is_awaited) in [("shop", false, false), ("shop", true, true), ("infra", false, true)] {
        let mut index = ambient_index();
        index.apply(if is_first { tokens(namespace) } else { Vec::new() }, NOW);
        let waypoint = add_waypoint(&mut index, "shared");
        index.apply(tokens(namespace), NOW);
        let _ = waypoint.poll_response(&mut Context::from_waker(Waker::noop()), NOW);
        let message = waypoint.status().message.unwrap_or_default();
        assert_eq!(message.contains("being fetched"), is_awaited, "{namespace} {is_first}: {message}");
    }
}

#[test]
fn an_edit_gives_a_new_target_only_to_the_waypoint_that_needs_it() {
    let mut index = ambient_index();
    let waypoints = ["left", "right"].map(|name| add_waypoint(&mut index, name));
    let mut reached_by = |document: Value| {
        let before = waypoints.each_ref().map(|proxy| proxy.target().unwrap());
        index.apply(puts(document), NOW);
        [0, 1].map(|at| !Arc::ptr_eq(&before[at], &waypoints[at].target().unwrap()))
    };
    let service = |name: &str, waypoint: &str, address: &str| {
        let spec = json!({"selector": {"app": "web"}, "clusterIP": address, "ports": [{"name": "http", "port": 80}]});
        object("Service", "shop", name, using(waypoint), spec)
    };
    let policy = |spec: Value| object("AuthorizationPolicy", "shop", "edited", json!({}), spec);
    let pod = |labels: Value| {
        let mut pod = object("Pod", "shop", "web", labels, json!({}));
        pod["status"] = json!({"podIP": "10.1.0.1"});
        pod
    };

    assert_eq!(reached_by(service("a", "left", "10.96.0.1")), [true, false]);
    assert_eq!(reached_by(service("b", "right", "10.96.0.2")), [false, true]);
    assert_eq!(reached_by(policy(json!({"selector": {"matchLabels": {"app": "web"}}}))), [false, false]);
    assert_eq!(
        reached_by(policy(json!({"targetRefs": [{"kind": "Service", "group": "", "name": "b"}]}))),
        [false, true]
    );
    assert_eq!(reached_by(pod(json!({"app": "web"}))), [false, false], "endpoints are no part of a target");
    assert_eq!(reached_by(pod(using("left"))), [true, false]);
    assert_eq!(reached_by(pod(using("right"))), [true, true]);
}

#[test]
fn a_waypoints_label_takes_no_policy_off_another_kind_of_proxy() {
    let mut index = ambient_index();
    add_waypoint(&mut index, "shared");
    let labels = json!({"gateway.networking.k8s.io/gateway-name": "shared"});
    let entry = object("WorkloadEntry", "infra", "vm", labels, json!({"serviceAccount": "shared"}));
    index.apply(
        puts(json!([entry, object("AuthorizationPolicy", "istio-system", "closed", json!({}), json!({}))])),
        NOW,
    );
    for name in ["vm", "shared"] {
        let description = Ok(Box::new(NodeDescription::new(Name::new("infra", name), Role::OwnListeners)) as _);
        let connection =
            Connection { id: "other".into(), description, version: None, delta: true, peer: Peer::default() };
        let target = index.connect(connection, NOW).target().unwrap();
        assert_eq!(Vec::from_iter(target.policies().iter().map(|it| it.name.to_string())), ["istio-system/closed"]);
    }
    assert!(index.catalog().waypoint_run_by(index.catalog().workload(&Name::new("infra", "vm")).unwrap()).is_none());
}

#[test]
fn a_guests_pods_take_its_destinations_past_the_budget_and_back() {
    let mut index = ambient_index();
    let waypoint = add_waypoint(&mut index, "shared");
    index.apply(guest("shop", "a", 1, "AuthorizationPolicy", json!({})), NOW);
    index.apply(puts(object("AuthorizationPolicy", "shop", "large", json!({}), large_deny())), NOW);
    let pods = puts(Value::from_iter((0..600).map(|number| {
        let mut pod = object("Pod", "shop", &format!("p{number}"), json!({}), json!({}));
        pod["metadata"]["annotations"] = json!({"rbacd.io/trusted-proxy-hops": number.to_string()});
        pod
    })));
    let keys = pods.iter().filter_map(|change| if let Change::Put(pod) = change { Some(pod.key()) } else { None });
    let removals = Vec::from_iter(keys.map(Change::Remove));
    index.apply(pods, NOW);
    assert_eq!(kept_from_guests(&waypoint), ["shop/a"]);
    index.apply(removals, NOW);
    assert_eq!(kept_from_guests(&waypoint), [""; 0]);
}
