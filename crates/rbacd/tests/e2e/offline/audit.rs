//! The findings of `rbacd audit` about policies and workloads, and its export of who may call whom.

use std::collections::BTreeSet;

use rbacd_testkit::{Folder, Output, Rbacd};
use serde_json::{Value, json};

use crate::site::{RBACD, list, policy};

/// The first word of each name is its Deployment's.
const PODS: [&str; 9] = [
    "shop/orders-1",
    "shop/orders-2",
    "shop/web-1",
    "shop/web-2",
    "shop/vault-1",
    "shop/legacy-1",
    "shop/ambient-1",
    "bank/ledger-1",
    "bank/ledger-2",
];

fn owner(pod: &str) -> &str {
    pod.rsplit_once('-').unwrap().0
}

fn pod((index, name): (usize, &&str)) -> Value {
    let ((namespace, own), app) = (name.split_once('/').unwrap(), owner(name).split_once('/').unwrap().1);
    let mut metadata = json!({"namespace": namespace, "name": own, "labels": {"app": app, "pod-template-hash": "h"},
        "ownerReferences": [{"kind": "ReplicaSet", "name": format!("{app}-h"), "controller": true}]});
    match app {
        "legacy" => metadata["labels"]["sidecar.istio.io/inject"] = "false".into(),
        "ambient" => metadata["labels"]["istio.io/dataplane-mode"] = "ambient".into(),
        "orders" => metadata["annotations"] = json!({"traffic.sidecar.istio.io/excludeInboundPorts": "9090"}),
        _ => {}
    }
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "status": {"podIP": format!("10.0.0.{index}")},
        "spec": {"serviceAccountName": app, "containers": [{"name": "app", "ports": [{"containerPort": 80}]}]}})
}

fn mesh() -> Folder {
    let allow = |app: &str, sources: &[Value]| {
        let rule = |source| json!({"from": [{"source": source}], "to": [{"operation": {"ports": ["80"]}}]});
        let mut policy = policy(app, "ALLOW", sources.iter().map(rule).collect());
        policy["spec"]["selector"] = json!({"matchLabels": {"app": app}});
        policy
    };
    let policies = [
        allow("orders", &[json!({"serviceAccounts": ["web"]}), json!({"ipBlocks": ["10.0.0.7"]})]),
        allow("web", &[json!({"namespaces": ["ba*"]})]),
        allow("vault", &[]),
        allow("ambient", &[]),
    ];
    let folder = Folder::new();
    folder.write("pods.json", list(&Vec::from_iter(PODS.iter().enumerate().map(pod))));
    folder.write("policies.json", list(&policies));
    folder
}

async fn ask(folder: &Folder, line: &str) -> Output {
    Rbacd::new(RBACD).run(&Vec::from_iter(line.split(' ').chain(["-f", folder.as_str()]))).await
}

fn lines(items: &Value, keys: &[&str]) -> BTreeSet<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    items.as_array().unwrap().iter().map(|it| Vec::from_iter(keys.iter().map(|key| text(&it[key]))).join(" ")).collect()
}

#[tokio::test]
async fn wildcards_open_workloads_and_on_request_ownerless_policies_are_findings() {
    let folder = mesh();
    let findings = async |line| lines(&ask(&folder, line).await.expect_code(1).json()["findings"], &["code", "object"]);
    let usual = findings("audit -o=json").await;
    let expected = [
        "cross-namespace-wildcard AuthorizationPolicy shop/web",
        "no-allow-policy Workload bank/ledger",
        "unprotected Workload shop/legacy",
        "unprotected Workload shop/orders",
    ];
    assert_eq!(Vec::from_iter(&usual), expected);
    let more = Vec::from_iter(&findings("audit -o=json --require-owners").await - &usual);
    assert_eq!(more, ["ambient", "orders", "vault", "web"].map(|it| format!("no-owner AuthorizationPolicy shop/{it}")));
}

#[tokio::test]
async fn the_export_groups_by_owner_and_says_what_is_unknown_or_unprotected() {
    let folder = mesh();
    let export = ask(&folder, "audit --calls -n=shop -o=json").await.expect_success().json();
    let mut found = lines(&export["calls"], &["workload", "ports", "callerKind", "caller", "decision", "partial"]);
    found.retain(|line| !line.contains(" identity "));
    let expected = [
        "shop/ambient all anyone  deny false",
        "shop/legacy all anyone  unprotected false",
        "shop/orders 80 Deployment bank/ledger allow true",
        "shop/orders 80 Deployment shop/web allow false",
        "shop/orders 80 plaintext  allow false",
        "shop/orders 9090 anyone  unprotected false",
        "shop/vault all anyone  deny false",
        "shop/web 80 Deployment bank/ledger allow false",
    ];
    assert_eq!(Vec::from_iter(&found), expected);

    let starved = ask(&folder, "audit --calls -n=bank --budget=0 -o=json").await.expect_code(1).json();
    assert_eq!(lines(&starved["calls"], &["decision"]), ["unknown".to_owned()].into());
    assert!(ask(&folder, "audit --calls -n=shoq").await.expect_code(1).stderr.contains("no workload"));
    ask(&folder, "audit -o=csv").await.expect_code(2);
}

#[tokio::test]
async fn the_export_agrees_with_who_can() {
    let folder = mesh();
    let export = ask(&folder, "audit --calls -o=json").await.json();
    for pod in ["shop/orders-2", "shop/web-2", "shop/vault-1", "bank/ledger-2"] {
        let answer = ask(&folder, &format!("who-can --workload={pod} -o=json")).await.expect_success().json();
        let guarded = answer["callers"].as_array().unwrap().iter().filter(|it| it["request"]["port"] != 9090);
        let expected = guarded.map(|it| {
            let ports = if it["otherPorts"] == true { "others".to_owned() } else { it["request"]["port"].to_string() };
            let caller = it["caller"].as_str().unwrap_or_default();
            let caller = if it["kind"] == "workload" { owner(caller) } else { caller };
            json!({"ports": ports, "caller": caller, "decision": it["decision"], "reason": it["reason"]})
        });
        let rows = export["calls"].as_array().unwrap().iter();
        let exported = rows.filter(|it| it["workload"] == owner(pod) && it["callerKind"] != "anyone").cloned();
        let keys = ["ports", "caller", "decision", "reason"];
        assert_eq!(lines(&exported.collect(), &keys), lines(&expected.collect(), &keys), "{pod}");
    }
}

#[tokio::test]
async fn the_csv_has_the_rows_of_the_json_and_no_formula() {
    let folder = mesh();
    let mut crafted = pod((20, &"bank/x-1"));
    crafted["metadata"]["ownerReferences"][0]["kind"] = "=1+1,\"a\"".into();
    folder.write("crafted.json", crafted.to_string());
    let export = ask(&folder, "audit --calls -n=bank -o=json").await.expect_success().json();
    let text = ask(&folder, "audit --calls -n=bank -o=csv").await.expect_success().stdout;
    println!("{text}{}", ask(&folder, "audit --calls -n=shop").await.stdout);
    let mut reader = csv::Reader::from_reader(text.as_bytes());
    let columns = reader.headers().unwrap().clone();
    let rows = Vec::from_iter(reader.records().map(Result::unwrap));
    assert!(rows.iter().flatten().all(|cell| !cell.starts_with(['=', '+', '-', '@', '\t', '\r'])), "{text}");
    assert!(rows.iter().any(|row| &row[1] == "'=1+1,\"a\""), "{text}");
    let plain = |row: &csv::StringRecord| Vec::from_iter(row.iter().map(|it| it.trim_start_matches('\''))).join(" ");
    assert_eq!(BTreeSet::from_iter(rows.iter().map(plain)), lines(&export["calls"], &Vec::from_iter(&columns)));
}
