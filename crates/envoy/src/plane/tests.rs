use std::{
    sync::Arc,
    task::{Context, Poll, Waker},
};

use jiff::{SignedDuration, Timestamp};
use rbacd_index::{Connection, Index, Options, Peer, Proxy};
use rbacd_policy::{Change, Key, Kind, Name, read_document};
use rbacd_status::ProxyState;
use rbacd_xds::{Interest, Request, ResourceType, Response};
use serde_json::{Value, json};

use crate::{CLUSTER, EnvoyPlane, FILTER, LISTENER, NodeDescription};

const NOW: Timestamp = Timestamp::UNIX_EPOCH;
const RETENTION: SignedDuration = SignedDuration::from_mins(5);

fn index(accept_described_workloads: bool) -> Index {
    Index::new(
        Options { revision: "default".into(), accept_described_workloads, retention: RETENTION },
        Arc::new(EnvoyPlane::default()),
    )
}

fn pod() -> Vec<Change> {
    let metadata = json!({"namespace": "shop", "name": "orders", "labels": {"app": "orders"}});
    let policy = json!({
        "apiVersion": "security.istio.io/v1",
        "kind": "AuthorizationPolicy",
        "metadata": metadata,
        "spec": {"selector": {"matchLabels": {"app": "orders"}}},
    });
    let documents = json!([{"apiVersion": "v1", "kind": "Pod", "metadata": metadata}, policy]);
    read_document(&documents.into(), None).objects.into_iter().map(|(object, _)| Change::Put(object)).collect()
}

fn standalone(workload: &str) -> Value {
    json!({"format": 1, "workload": workload, "kind": "standalone", "appHost": "app", "listen": ["127.0.0.1:1=80"]})
}

/// It has asked for listeners.
fn connect(index: &mut Index, metadata: Value, version: (u32, u32, u32)) -> Arc<Proxy> {
    let description = Ok(Box::new(NodeDescription::read("", metadata).unwrap()) as _);
    let connection =
        Connection { id: "id".into(), description, version: Some(version), delta: true, peer: Peer::default() };
    let proxy = index.connect(connection, NOW);
    let interest = Interest::Delta { subscribe: Vec::new(), unsubscribe: Vec::new(), held: Vec::new() };
    proxy.receive(Request { kind: LISTENER, nonce: String::new(), error: None, interest }, NOW).unwrap();
    proxy
}

fn is_sent_something(proxy: &Proxy) -> bool {
    proxy.poll_response(&mut Context::from_waker(Waker::noop()), NOW).is_ready()
}

#[test]
fn nothing_is_sent_before_the_first_load() {
    let mut index = index(false);
    let proxy = connect(&mut index, standalone("shop/orders"), (1, 40, 0));
    assert_eq!((is_sent_something(&proxy), proxy.state()), (false, ProxyState::NotSent));
    index.apply(pod(), NOW);
    assert_eq!((is_sent_something(&proxy), proxy.state()), (true, ProxyState::Stale));
}

#[test]
fn a_very_large_target_is_compiled_only_in_its_turn() {
    let mut index = index(false);
    let proxy = connect(&mut index, standalone("shop/orders"), (1, 40, 0));
    let paths = Vec::from_iter((0..10_000).map(|number| format!("/a-path-of-some-length/{number}")));
    let policy = json!({
        "apiVersion": "security.istio.io/v1",
        "kind": "AuthorizationPolicy",
        "metadata": {"namespace": "shop", "name": "large"},
        "spec": {"action": "DENY", "rules": [{"to": [{"operation": {"paths": paths}}]}]},
    });
    let large = read_document(&policy.into(), None).objects.into_iter().map(|(object, _)| Change::Put(object));
    index.apply(pod().into_iter().chain(large).collect(), NOW);

    let status = proxy.status();
    assert_eq!((status.state, status.current, is_sent_something(&proxy)), (ProxyState::Stale, false, false));
    assert!(status.message.unwrap().contains("takes turns"));
    proxy.compile(NOW);
    assert_eq!((is_sent_something(&proxy), proxy.status().message), (true, None));
}

#[test]
fn an_old_envoy_is_refused_with_the_reason() {
    let mut index = index(false);
    index.apply(pod(), NOW);
    let proxy = connect(&mut index, standalone("shop/orders"), (1, 39, 3));
    assert_eq!((is_sent_something(&proxy), proxy.state()), (false, ProxyState::Error));
    assert_eq!(proxy.status().message.unwrap(), "Envoy 1.39.3 is too old; rbacd needs 1.40 or later");
}

#[test]
fn a_proxys_own_labels_count_only_from_files_and_never_against_a_manifest() {
    for from_files in [false, true] {
        let mut index = index(from_files);
        index.apply(pod(), NOW);
        let mut described = |workload| {
            let mut metadata = standalone(workload);
            metadata["labels"] = json!({"app": "other"});
            connect(&mut index, metadata, (1, 40, 0))
        };
        assert_eq!(is_sent_something(&described("shop/unlisted")), from_files);
        assert_eq!(described("shop/orders").status().pending_policies, ["shop/orders".parse().unwrap()].into());
    }
}

#[test]
fn a_disconnected_proxy_is_listed_for_a_bounded_time() {
    let mut index = index(false);
    let proxy = connect(&mut index, standalone("shop/orders"), (1, 40, 0));
    index.disconnect(&proxy, NOW);
    for (elapsed, listed) in [(RETENTION - SignedDuration::from_secs(1), 1), (RETENTION, 0)] {
        index.expire(NOW + elapsed);
        assert_eq!(index.proxies(None).len(), listed);
    }
}

#[test]
fn neighbours_share_a_target_only_if_nothing_sets_them_apart() {
    let pod = |name: &str, port: u16, hops: &str| {
        let annotations = json!({"rbacd.io/trusted-proxy-hops": hops});
        let metadata =
            json!({"namespace": "shop", "name": name, "labels": {"app": "orders"}, "annotations": annotations});
        let spec = json!({"containers": [{"ports": [{"name": "web", "containerPort": port}]}]});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    };
    let spec = json!({"selector": {"app": "orders"}, "ports": [{"name": "http", "port": 1, "targetPort": "web"}]});
    let service =
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "shop", "name": "all"}, "spec": spec});
    let documents = json!([
        service,
        pod("a", 80, "0"),
        pod("b", 80, "0"),
        pod("c", 81, "0"),
        pod("d", 81, "1"),
        pod("e", 81, "1"),
        pod("f", 81, "1")
    ]);
    let mut index = index(false);
    let proxies = ["a", "b", "c", "d", "e", "f"].map(|name| {
        let mut metadata = standalone(&format!("shop/{name}"));
        metadata["certDir"] = json!((name >= "e").then_some("/certs"));
        metadata["internalListeners"] = json!(name == "f");
        connect(&mut index, metadata, (1, 40, 0))
    });
    let objects = read_document(&documents.into(), None).objects;
    index.apply(objects.into_iter().map(|(object, _)| Change::Put(object)).collect(), NOW);
    let targets = proxies.map(|proxy| proxy.target().unwrap());
    assert_eq!(
        targets.windows(2).map(|pair| Arc::ptr_eq(&pair[0], &pair[1])).collect::<Vec<_>>(),
        [true, false, false, false, false]
    );
}

fn put(index: &mut Index, documents: Vec<Value>) {
    let objects = read_document(&Value::from(documents).into(), None).objects;
    index.apply(objects.into_iter().map(|(object, _)| Change::Put(object)).collect(), NOW);
}

fn in_shop(kind: &str, name: &str, spec: Value) -> Value {
    let version = if kind == "AuthorizationPolicy" { "security.istio.io/v1" } else { "v1" };
    let metadata = json!({"namespace": "shop", "name": name, "labels": {"app": name, "tier": "all"}});
    json!({"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec})
}

fn policy_for(name: &str, app: &str) -> Value {
    in_shop("AuthorizationPolicy", name, json!({"selector": {"matchLabels": {"app": app}}}))
}

#[test]
fn an_edit_reaches_the_workloads_that_a_policy_selects_and_those_that_it_did() {
    let mut index = index(false);
    let proxies = ["a", "b"].map(|name| connect(&mut index, standalone(&format!("shop/{name}")), (1, 40, 0)));
    let held = || proxies.each_ref().map(|proxy| proxy.target().unwrap().policies().len());
    put(&mut index, ["a", "b"].map(|name| in_shop("Pod", name, json!({}))).into());
    put(&mut index, vec![policy_for("moving", "a")]);
    assert_eq!(held(), [1, 0]);
    put(&mut index, vec![policy_for("moving", "b")]);
    assert_eq!(held(), [0, 1]);
    let key = Key { kind: Kind::AuthorizationPolicy, name: Name::new("shop", "moving") };
    index.apply(vec![Change::Remove(key)], NOW);
    assert_eq!(held(), [0, 0]);
}

#[test]
fn a_policy_that_takes_its_namespace_past_the_budget_reaches_workloads_that_it_does_not_select() {
    let mut index = index(false);
    let proxy = connect(&mut index, standalone("shop/bystander"), (1, 40, 0));
    let ports = Vec::from_iter((1..=900).map(|port| json!({"port": port})));
    let apps = Vec::from_iter((0..50).map(|number| format!("app-{number}")));
    let mut documents = vec![in_shop("Service", "wide", json!({"selector": {"tier": "all"}, "ports": ports}))];
    documents.extend(apps.iter().map(String::as_str).chain(["bystander"]).map(|app| in_shop("Pod", app, json!({}))));
    put(&mut index, documents);
    assert!(proxy.target().unwrap().excess().is_none());
    put(&mut index, apps.iter().map(|app| policy_for(app, app)).collect());
    assert!(proxy.target().unwrap().excess().is_some());
}

const OLD_AUTHORIZER: &str = "outbound|9000||old";

/// A proxy that comes back with a filter and an authorizer's cluster, neither of which its target has now.
fn returning(delta: bool) -> Arc<Proxy> {
    let spec = json!({"selector": {"app": "orders"}, "ports": [{"name": "http", "port": 80}]});
    let service =
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "shop", "name": "all"}, "spec": spec});
    let service = read_document(&service.into(), None).objects.into_iter().map(|(object, _)| Change::Put(object));
    let mut index = index(false);
    index.apply(service.chain(pod()).collect(), NOW);
    let description = Ok(Box::new(NodeDescription::read("", standalone("shop/orders")).unwrap()) as _);
    let connection = Connection { id: "id".into(), description, version: None, delta, peer: Peer::default() };
    let proxy = index.connect(connection, NOW);
    for (kind, held) in [(CLUSTER, OLD_AUTHORIZER), (LISTENER, "old"), (FILTER, "rbacd.http.80")] {
        request(&proxy, kind, None, None, Some(held));
        // Envoy's first requests come one by one.
        assert!(kind == FILTER || !pull(&proxy).iter().any(|response| drops_authorizer(response, delta)));
    }
    proxy
}

fn request(proxy: &Proxy, kind: &'static ResourceType, to: Option<&Response>, error: Option<&str>, held: Option<&str>) {
    let version = to.map_or("0123456789abcdef".to_owned(), |response| response.version.to_string());
    let names = Vec::from_iter((kind == FILTER).then(|| "rbacd.http.80".to_owned()));
    let interest = if proxy.status().protocol == "delta" {
        let subscribe = if held.is_some() { names } else { Vec::new() };
        let held = Vec::from_iter(held.map(|name| (name.to_owned(), version)));
        Interest::Delta { subscribe, unsubscribe: Vec::new(), held }
    } else {
        Interest::StateOfTheWorld { names, version }
    };
    let nonce = to.map(|response| response.nonce.to_string()).unwrap_or_default();
    proxy.receive(Request { kind, nonce, error: error.map(str::to_owned), interest }, NOW).unwrap();
}

/// Acknowledges all but filters.
fn pull(proxy: &Proxy) -> Vec<Response> {
    let mut responses = Vec::new();
    while let Poll::Ready(response) = proxy.poll_response(&mut Context::from_waker(Waker::noop()), NOW) {
        if response.kind != FILTER {
            request(proxy, response.kind, Some(&response), None, None);
        }
        responses.push(response);
    }
    responses
}

fn drops_authorizer(response: &Response, delta: bool) -> bool {
    response.kind == CLUSTER && (!delta || response.removed.contains(&OLD_AUTHORIZER.into()))
}

#[test]
fn an_inherited_authorizer_is_removed_only_once_the_filter_that_replaces_its_own_is_acked() {
    for (delta, error) in [(true, None), (true, Some("NACK")), (false, None), (false, Some("NACK"))] {
        let proxy = returning(delta);
        let first = pull(&proxy);
        assert!(!first.iter().any(|response| drops_authorizer(response, delta)), "delta: {delta}");
        request(&proxy, FILTER, Some(first.iter().find(|response| response.kind == FILTER).unwrap()), error, None);
        let is_dropped = pull(&proxy).iter().any(|response| drops_authorizer(response, delta));
        let expected = if error.is_some() { (false, ProxyState::Error) } else { (true, ProxyState::Synced) };
        assert_eq!((is_dropped, proxy.state()), expected, "delta: {delta}");
    }
}
