//! The metric of decisions, and what the chart ships for Prometheus and Grafana.

use std::{collections::BTreeSet, fs};

use rbacd_testkit::{Client, Folder, JwtIssuer, Request, Tool, Verdict, eventually, run};
use serde_json::{Value, json};

use super::hasty;
use crate::{
    replicas::fleet::deploy,
    site::{HTTP, OTHER_TCP, Site, TCP, paths, policy, resource, workload},
};

async fn promtool(args: &[&str]) {
    let mut command = Tool::Promtool.command();
    command.args(args);
    run(command, "").await.expect_success();
}

#[tokio::test]
async fn each_decision_is_counted_once_under_the_deployment() {
    let mut objects = workload();
    objects[0]["metadata"]["labels"]["pod-template-hash"] = "5d8f7c".into();
    objects[0]["metadata"]["ownerReferences"] =
        json!([{"kind": "ReplicaSet", "name": "orders-v2-5d8f7c", "controller": true}]);
    let issuer = JwtIssuer::new("https://issuer.test");
    let tokens = json!({"jwtRules": [{"issuer": issuer.issuer(), "jwks": issuer.jwks()}]});
    let on_tcp = json!({"to": [{"operation": {"ports": [TCP.to_string()]}}]});
    let policies = [
        policy("open", "ALLOW", json!([paths(&["/a*"])[0], on_tcp])),
        policy("admin", "DENY", paths(&["/admin"])),
        resource("RequestAuthentication", "tokens", tokens),
    ];
    let site = Site::serving(&objects, &policies).await;
    let _envoy = hasty(site.host.bootstrap(&site.rbacd, &[]).await).await;
    site.wait().await;
    for path in ["/a", "/a", "/a", "/admin", "/nobody"] {
        site.host.get(path).await;
    }
    let forged =
        Request::get("/a").header("authorization", &format!("Bearer {}", issuer.badly_signed_token(&json!({}))));
    assert_eq!(Client::plaintext().send(site.host.proxy(HTTP), &forged).await.status(), Some(401));
    for (port, verdict) in [(TCP, Verdict::Allow), (OTHER_TCP, Verdict::Closed)] {
        assert_eq!(Client::plaintext().tcp(site.host.proxy(port)).await.round_trip().await, verdict);
    }
    eventually("all are counted", async || {
        let mut found = Vec::new();
        for outcome in ["allowed", "denied", "unauthenticated"] {
            let labels = [("namespace", "shop"), ("workload", "orders-v2"), ("outcome", outcome)];
            found.push(site.rbacd.metric("rbacd_decisions_total", &labels).await);
        }
        if found == [Some(4.0), Some(3.0), Some(1.0)] { Ok(()) } else { Err(found) }
    })
    .await;
}

#[tokio::test]
async fn every_alert_fires_when_it_should() {
    let tests = deploy("../tests/alerts.yaml");
    promtool(&["test", "rules", tests.to_str().unwrap()]).await;
    let names = |path, key: &str| -> BTreeSet<String> {
        let text = fs::read_to_string(path).unwrap();
        text.lines().filter_map(|line| Some(line.split_once(key)?.1.to_owned())).collect()
    };
    assert_eq!(names(deploy("alerts.yaml"), "- alert: "), names(tests, "  alertname: "));
}

#[tokio::test]
async fn the_chart_ships_a_dashboard_whose_queries_parse() {
    let mut helm = Tool::Helm.command();
    helm.args(["template", "rbacd"])
        .arg(deploy(""))
        .args(["--set=image.repository=rbacd", "--set=dashboard.enabled=true"]);
    helm.arg("--show-only=templates/dashboard.yaml");
    let map: Value = serde_saphyr::from_str(&run(helm, "").await.expect_success().stdout).unwrap();
    assert_eq!(map["metadata"]["labels"]["grafana_dashboard"], "1");
    let dashboard: Value = serde_json::from_str(map["data"]["rbacd.json"].as_str().unwrap()).unwrap();

    let targets =
        dashboard["panels"].as_array().unwrap().iter().filter_map(|panel| panel["targets"].as_array()).flatten();
    let rule = |target: &Value| json!({"record": "panel", "expr": target["expr"].as_str().unwrap().replace("$__rate_interval", "1m")});
    let rules = Vec::from_iter(targets.map(rule));
    assert!(rules.len() >= 10);
    let folder = Folder::new();
    let file = folder.write("rules.json", json!({"groups": [{"name": "panels", "rules": rules}]}).to_string());
    promtool(&["check", "rules", "--lint=none", file.to_str().unwrap()]).await;
}
