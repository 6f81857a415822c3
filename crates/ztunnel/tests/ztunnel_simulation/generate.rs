//! Valid policies with every field that ztunnel can check, and some that it cannot.

use rand::{
    RngExt,
    rngs::StdRng,
    seq::{IndexedRandom, IteratorRandom},
};
use serde_json::{Map, Value, json};

pub const NAMESPACES: [&str; 2] = ["shop", "shop-bank"];
pub const ACCOUNTS: [&str; 2] = ["front", "back"];
/// The values of the label `side`, which every Pod that is called has.
pub const SIDES: [&str; 2] = ["left", "right"];
pub const PORTS: [u16; 3] = [8080, 8081, 9090];

const PRINCIPALS: [&str; 8] = [
    "*",
    "cluster.local/ns/shop/sa/front",
    "cluster.local/ns/shop-bank/sa/back",
    "cluster.local/ns/shop*",
    "cluster.local/ns/shop/*",
    "*/sa/front",
    "*bank/sa/back",
    "other.example/ns/shop/sa/front",
];
const NAMESPACE_PATTERNS: [&str; 7] = ["*", "shop", "shop-bank", "sho*", "*bank", "s*k", "elsewhere"];
const ACCOUNT_NAMES: [&str; 4] = ["shop/front", "shop/back", "shop-bank/front", "back"];
const TRUST_DOMAINS: [&str; 5] = ["*", "cluster.local", "cluster*", "*.local", "other.example"];
/// Pods get their addresses from 10.244.0.0/24.
const RANGES: [&str; 7] =
    ["10.244.0.0/29", "10.244.0.8/30", "10.244.0.13/30", "10.244.0.9", "0.0.0.0/0", "192.0.2.0/24", "fd00::/64"];
const PORT_TEXTS: [&str; 4] = ["8080", "8081", "9090", "1"];

type Field = (&'static str, &'static str, &'static [&'static str]);
const SOURCE: [Field; 7] = [
    ("principals", "notPrincipals", &PRINCIPALS),
    ("namespaces", "notNamespaces", &NAMESPACE_PATTERNS),
    ("trustDomains", "notTrustDomains", &TRUST_DOMAINS),
    ("ipBlocks", "notIpBlocks", &RANGES),
    ("principals", "notPrincipals", &PRINCIPALS),
    ("remoteIpBlocks", "notRemoteIpBlocks", &RANGES),
    ("requestPrincipals", "notRequestPrincipals", &["*"]),
];
/// Istio allows none of the other identities beside it.
const ACCOUNT: [Field; 1] = [("serviceAccounts", "notServiceAccounts", &ACCOUNT_NAMES)];
const OPERATION: [Field; 5] = [
    ("ports", "notPorts", &PORT_TEXTS),
    ("ports", "notPorts", &PORT_TEXTS),
    ("ports", "notPorts", &PORT_TEXTS),
    ("ports", "notPorts", &PORT_TEXTS),
    ("methods", "notMethods", &["GET"]),
];
const CONDITIONS: [(&str, &[&str]); 7] = [
    ("source.principal", &PRINCIPALS),
    ("source.namespace", &NAMESPACE_PATTERNS),
    ("source.ip", &RANGES),
    ("destination.ip", &RANGES),
    ("destination.port", &PORT_TEXTS),
    ("connection.sni", &["*"]),
    ("request.headers[x-role]", &["admin"]),
];

pub fn pick<T: Copy>(random: &mut StdRng, choices: &[T]) -> T {
    *choices.choose(random).expect("a choice")
}

fn values(random: &mut StdRng, choices: &[&str]) -> Value {
    let count = random.random_range(1..=2);
    json!(choices.iter().sample(random, count))
}

fn fields(random: &mut StdRng, choices: &[Field]) -> Value {
    let mut fields = Map::new();
    for _ in 0..random.random_range(1..=2) {
        let (positive, negative, choices) = pick(random, choices);
        let name = if random.random_bool(0.3) { negative } else { positive };
        fields.insert(name.to_owned(), values(random, choices));
    }
    fields.into()
}

fn rule(random: &mut StdRng) -> Value {
    let mut rule = json!({});
    if random.random_bool(0.8) {
        let source = |_| {
            let choices = if random.random_bool(0.2) { &ACCOUNT[..] } else { &SOURCE[..] };
            json!({"source": fields(random, choices)})
        };
        rule["from"] = [0, 1].map(source)[..random.random_range(1..=2)].into();
    }
    if random.random_bool(0.6) {
        rule["to"] = json!([{"operation": fields(random, &OPERATION)}]);
    }
    if random.random_bool(0.3) {
        let ((key, choices), list) = (pick(random, &CONDITIONS), pick(random, &["values", "notValues"]));
        rule["when"] = json!([{"key": key, list: values(random, choices)}]);
    }
    rule
}

fn resource(kind: &str, namespace: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({"namespace": namespace, "name": name});
    json!({"apiVersion": "security.istio.io/v1", "kind": kind, "metadata": metadata, "spec": spec})
}

pub fn policy(random: &mut StdRng, namespace: &str, name: &str) -> Value {
    let action = pick(random, &["ALLOW", "ALLOW", "DENY"]);
    let count = if action == "DENY" { 1 } else { random.random_range(0..=3) };
    let mut spec = json!({"action": action, "rules": Vec::from_iter((0..count).map(|_| rule(random)))});
    if namespace == "istio-system" || random.random_bool(0.8) {
        spec["selector"] = json!({"matchLabels": {"side": pick(random, &["left", "right", "neither"])}});
    }
    let mut policy = resource("AuthorizationPolicy", namespace, name, spec);
    policy["metadata"]["annotations"] = json!({"istio.io/dry-run": random.random_bool(0.1).to_string()});
    policy
}

pub fn peer_authentication(random: &mut StdRng, namespace: &str) -> Value {
    let mode = |random: &mut StdRng| json!({"mode": pick(random, &["STRICT", "PERMISSIVE", "PERMISSIVE", "DISABLE"])});
    let spec = json!({
        "selector": {"matchLabels": {"side": pick(random, &SIDES)}},
        "mtls": mode(random),
        "portLevelMtls": {"8081": mode(random)},
    });
    resource("PeerAuthentication", namespace, "modes", spec)
}
