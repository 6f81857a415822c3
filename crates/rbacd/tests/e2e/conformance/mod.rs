//! The answers of real Istio sidecars, which `tests/conformance` holds.

mod filters;
mod offline;
mod wire;

use std::{fs, path::Path};

use rbacd_policy::Decision;
use serde::Deserialize;
use serde_json::{Value, json};

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/conformance");
const HTTP_PORTS: [u16; 2] = [8080, 8081];
const TCP_PORTS: [u16; 2] = [9000, 9001];
const GATE_PORT: u16 = 7000;

#[derive(Deserialize)]
struct Case {
    #[serde(default)]
    name: String,
    #[serde(default)]
    mesh: Value,
    resources: Vec<Value>,
    /// With the keys of a policy test.
    requests: Vec<Value>,
    /// The filters that istiod built, if they were recorded.
    http: Option<Vec<Value>>,
    tcp: Option<Vec<Value>>,
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(DATA).join(path)).unwrap()
}

/// `jwks` takes the place of `$JWKS`.
fn cases(jwks: &str) -> Vec<Case> {
    let mut cases: Vec<Value> = read("recorded.jsonl").lines().map(|line| line.parse().unwrap()).collect();
    for file in fs::read_dir(Path::new(DATA).join("cases")).unwrap().map(|entry| entry.unwrap().path()) {
        let case: &mut Value = cases.push_mut(serde_saphyr::from_str(&read(&file)).unwrap());
        case["name"] = json!(file.file_stem().unwrap().to_str());
    }
    assert!(cases.len() >= 188, "only {} cases were found", cases.len());
    let with_keys = |case: Value| case.to_string().replace("\"$JWKS\"", &json!(jwks).to_string());
    cases.into_iter().map(|case| serde_json::from_str(&with_keys(case)).unwrap()).collect()
}

impl Case {
    fn mesh(&self) -> Value {
        if self.mesh.is_null() { json!({}) } else { self.mesh.clone() }
    }

    /// With the workload that every case protects, and the Service of its authorizer.
    fn objects(&self, gate_address: &str) -> Vec<Value> {
        let object = |kind, name, spec| {
            let metadata = json!({"name": name, "namespace": "shop", "labels": {"app": name, "version": "v1"}});
            json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec})
        };
        let port = |protocol: &str, number: u16| json!({"name": format!("{protocol}-{number}"), "port": number});
        let ports =
            [HTTP_PORTS.map(|number| port("http", number)), TCP_PORTS.map(|number| port("tcp", number))].concat();
        let gate = json!({"selector": {"app": "gate"}, "clusterIP": gate_address, "ports": [port("http", GATE_PORT)]});
        let fixed = [
            object("Pod", "orders", json!({"serviceAccountName": "orders"})),
            object("Service", "orders", json!({"selector": {"app": "orders"}, "ports": ports})),
            object("Service", "gate", gate),
        ];
        [&fixed[..], &self.resources].concat()
    }
}

fn expected(request: &Value) -> Decision {
    Decision::deserialize(&request["expect"]).unwrap()
}

/// Istio's answer, or a refusal of what another spelling or a forged address got past Istio.
fn is_right_for_rbacd(request: &Value, answer: Decision) -> bool {
    let text = |key: &str| request[key].as_str().unwrap_or_default().to_lowercase();
    let mut headers = request["headers"].as_object().into_iter().flatten();
    let is_suspect = ["//", ";", "%2f", "%5c", "\\", "["].iter().any(|sign| text("path").contains(sign))
        || text("host").contains(':')
        || text("host").ends_with('.')
        || (request["from"].is_null() && headers.any(|(name, _)| name.eq_ignore_ascii_case("x-forwarded-for")));
    answer == expected(request) || (is_suspect && answer == Decision::Deny)
}
