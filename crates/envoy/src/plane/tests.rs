use std::{
    sync::Arc,
    task::{Context, Waker},
};

use jiff::{SignedDuration, Timestamp};
use rbacd_index::{Connection, Index, Options, Peer, Proxy};
use rbacd_policy::{Change, read_document};
use rbacd_status::ProxyState;
use rbacd_xds::{Interest, Request};
use serde_json::{Value, json};

use crate::{EnvoyPlane, LISTENER, NodeDescription};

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
    let proxy = connect(&mut index, standalone("shop/orders"), (1, 39, 0));
    assert_eq!((is_sent_something(&proxy), proxy.state()), (false, ProxyState::NotSent));
    index.apply(pod(), NOW);
    assert_eq!((is_sent_something(&proxy), proxy.state()), (true, ProxyState::Stale));
}

#[test]
fn an_old_envoy_is_refused_with_the_reason() {
    let mut index = index(false);
    index.apply(pod(), NOW);
    let proxy = connect(&mut index, standalone("shop/orders"), (1, 38, 3));
    assert_eq!((is_sent_something(&proxy), proxy.state()), (false, ProxyState::Error));
    assert_eq!(proxy.status().message.unwrap(), "Envoy 1.38.3 is too old; rbacd needs 1.39 or later");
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
