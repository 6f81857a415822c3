//! The objects that the targets share.

use rbacd_policy::{Catalog, Change, Object, Profile, read_document};
use serde_json::{Value, json};

pub const WORKLOAD: &str = "shop/orders";

fn object(api_version: &str, kind: &str, spec: Value) -> Object {
    let metadata = json!({"namespace": "shop", "name": "orders", "labels": {"app": "orders"}});
    let document = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec});
    read_document(&document.into(), None).objects.remove(0).0
}

pub fn pod() -> Object {
    object("v1", "Pod", json!({}))
}

pub fn service() -> Object {
    let ports = json!([{"name": "http", "port": 80}, {"name": "tcp", "port": 90}]);
    object("v1", "Service", json!({"selector": {"app": "orders"}, "clusterIP": "10.0.0.1", "ports": ports}))
}

pub fn policy(action: &str, rule: Value) -> Object {
    object("security.istio.io/v1", "AuthorizationPolicy", json!({"action": action, "rules": [rule]}))
}

pub fn catalog(changes: impl IntoIterator<Item = Change>) -> Catalog {
    thread_local!(static BASE: [Object; 2] = [pod(), service()]);
    let mut catalog = Catalog::new("default");
    BASE.with(Clone::clone).map(Change::Put).into_iter().chain(changes).for_each(|change| _ = catalog.apply(change));
    catalog
}

pub fn profile(catalog: &Catalog) -> Profile {
    catalog.profile(catalog.workload(&WORKLOAD.parse().unwrap()).unwrap())
}
