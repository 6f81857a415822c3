//! Evidence in a cluster outlasts the replicas that heard it.

use rbacd_testkit::{Client, Envoy, Kube, Pod, Rbacd, Request, Verdict, eventually};
use serde_json::{Value, json};

use super::{dry_run, judged, lines};
use crate::{
    replicas::fleet::{Fleet, SYSTEM, deploy},
    site::{HTTP, Host, RBACD, cluster, list, paths, policy},
};

fn old() -> Value {
    dry_run(policy("old", "DENY", paths(&["/old"])))
}

async fn records(kube: &Kube, namespace: &str) -> Vec<Value> {
    kube.get(&["configmaps", "-n", namespace, "-l=rbacd.io/evidence"]).await["items"].as_array().unwrap().clone()
}

/// Waits until the answer has every replica's part, and is `expected`.
async fn settled(rbacd: &Rbacd, total: u64, expected: &[&str]) -> Value {
    eventually("the evidence is whole", async || {
        let answer = rbacd.get_json("/v1/dry-run?policy=shop/old&minRequests=1").await;
        assert!(answer["judged"].as_u64() <= Some(total), "counted twice: {answer}");
        if answer["judged"] != total || lines(&answer["changes"]) != expected {
            assert!(answer["enough"] == false || answer["changes"] != json!([]), "a false all-clear: {answer}");
            return Err(answer);
        }
        if answer["enough"] == true { Ok(answer) } else { Err(answer) }
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn evidence_survives_a_rolling_restart() {
    let mut fleet = Fleet::start(Kube::start().await).await;
    fleet.kube.apply(&old().to_string()).await;
    fleet.replicas[0].run(&["wait", "--timeout=100s"]).await.expect_success();
    let revealing = Request::get("/old?key=secret").header("x-key", "secret");
    // A proxy dials at its first report, so each replica hears one.
    fleet.prefer(0);
    assert_eq!(Client::plaintext().send(fleet.proxies[0].0.proxy(HTTP), &revealing).await.verdict(), Verdict::Allow);
    judged(&fleet.replicas[0], "shop/old", 1).await;
    fleet.prefer(1);
    assert_eq!(fleet.proxies[1].0.get("/new").await, Verdict::Allow);
    let refused = ["1 deny 8080 plaintext GET /old [old][0]"];
    let before = settled(&fleet.replicas[0], 2, &refused).await;

    for number in [0, 1] {
        assert_eq!(fleet.replicas[number].metric("rbacd_decision_reports_total", &[]).await, Some(1.0));
        assert!(fleet.replicas[number].process().terminate().await.success());
        settled(&fleet.replicas[1 - number], 2, &refused).await;
        fleet.replicas[number].restart().await;
        fleet.all_are_synced().await;
        let after = settled(&fleet.replicas[number], 2, &refused).await;
        assert_eq!((&after["collectedSince"], &after["losses"]), (&before["collectedSince"], &json!([])));
    }
    let text = fleet.replicas[0].run(&["dry-run", "shop/old", "--kube"]).await.expect_code(1).stdout;
    assert!(text.contains("would refuse 1 request"), "{text}");
    assert_eq!(fleet.proxies[0].0.get("/old").await, Verdict::Allow);
    settled(&fleet.replicas[1], 3, &["2 deny 8080 plaintext GET /old [old][0]"]).await;
    let stored = json!(records(&fleet.kube, SYSTEM).await).to_string();
    assert!(stored.contains("/old") && !stored.contains("secret"), "{stored}");

    fleet.kube.create_pod(&Pod::new("other", "idle")).await;
    let role = deploy("tenant-role.yaml").display().to_string();
    fleet.kube.kubectl(&["apply", "-n=other", "-f", &role], "").await.expect_success();
    let stranger = Rbacd::new(RBACD).env("KUBECONFIG", fleet.kube.kubeconfig_for("other", "policy-deployer").await);
    assert_eq!(stranger.run(&["decisions", "--kube", "-o=json"]).await.expect_success().json()["decisions"], json!([]));
    assert!(stranger.run(&["dry-run", "shop/old", "--kube"]).await.expect_code(1).stderr.contains("may not list"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crash_keeps_what_was_saved_and_a_newer_record_is_left_alone() {
    let kube = &cluster(&[old()]).await;
    kube.create_namespace("istio-system").await;
    let mut rbacd = Rbacd::new(RBACD).kube(kube.kubeconfig()).start().await;
    let host = Host::start().await;
    let _envoy = Envoy::start(&host.bootstrap(&rbacd, &[]).await).await;
    assert_eq!(host.get("/old").await, Verdict::Allow);
    eventually("it is saved", async || json!(records(kube, "istio-system").await).to_string().contains("/old")).await;
    rbacd.restart().await;
    eventually("the crash is dated", async || {
        json!(records(kube, "istio-system").await).to_string().contains("missedAt")
    })
    .await;
    let output = rbacd.run(&["dry-run", "shop/old", "--min-requests=1"]).await.expect_code(1);
    assert!(
        output.stdout.contains("would refuse 1 request") && output.stdout.contains("not enough"),
        "{}",
        output.stdout
    );
    assert!(output.stderr.contains("a replica ended without saving"), "{}", output.stderr);

    // One of them is the running replica's own.
    eventually("both have a record", async || records(kube, "istio-system").await.len() == 2).await;
    let newer = json!({"evidence.json": r#"{"format": 2}"#});
    for record in records(kube, "istio-system").await {
        let (name, patch) = (record["metadata"]["name"].as_str().unwrap(), json!({"data": newer}).to_string());
        kube.kubectl(&["patch", "configmap", name, "-n=istio-system", "-p", &patch], "").await.expect_success();
    }
    assert!(rbacd.process().terminate().await.success());
    assert!(rbacd.process().log().contains("only a newer rbacd knows"));
    rbacd.restart().await;
    let output = rbacd.run(&["dry-run", "shop/old", "--min-requests=1"]).await.expect_code(1);
    assert!(output.stderr.contains("or of a newer rbacd"), "{}", output.stderr);
    assert!(rbacd.process().terminate().await.success());
    assert_eq!(Vec::from_iter(records(kube, "istio-system").await.iter().map(|it| &it["data"])), [&newer; 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_oldest_records_make_room_and_the_answer_says_so() {
    let kube = &cluster(&[]).await;
    kube.create_namespace("istio-system").await;
    let now = jiff::Timestamp::now();
    let record = |minutes: i64| {
        let time = now - jiff::SignedDuration::from_mins(minutes);
        let rows = json!([[8080, [0, 0, 0, 0], 0, [1, 0], 0, [0, 0], 0, 0, 1, [0, 0]]]);
        let text = json!({"format": 1, "id": format!("a{minutes}"), "started": time, "savedAt": time, "end": "stopped",
            "events": 1, "evicted": null, "lost": {}, "texts": [], "labels": [{}],
            "workloads": [{"name": "shop/orders", "labels": 0, "rows": rows}]});
        let metadata = json!({"name": format!("rbacd-evidence-a{minutes}"), "namespace": "istio-system", "labels": {"rbacd.io/evidence": "local"}});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"evidence.json": text.to_string()}})
    };
    kube.apply(&list(&Vec::from_iter((1..=18).chain([25 * 60]).map(record)))).await;
    let rbacd = Rbacd::new(RBACD).kube(kube.kubeconfig()).start().await;
    eventually("16 are left, and its own", async || records(kube, "istio-system").await.len() == 17).await;
    eventually("they are in the answer", async || {
        let answer = rbacd.get_json("/v1/decisions").await;
        let is_whole = lines(&answer["decisions"]) == ["16 denied 8080"] && answer["losses"][0]["cause"] == "evicted";
        if is_whole { Ok(()) } else { Err(answer) }
    })
    .await;
    assert_eq!(rbacd.get_json("/v1/decisions?sinceSeconds=600").await["losses"], json!([]));
}

#[tokio::test(flavor = "multi_thread")]
async fn without_the_permission_to_store_a_server_warns_and_serves() {
    let kube = &cluster(&[old()]).await;
    kube.create_namespace("istio-system").await;
    kube.create_service_account("shop", "reader").await;
    let rules = json!([
        {"apiGroups": ["security.istio.io", "networking.istio.io"], "resources": ["*"], "verbs": ["list", "watch"]},
        {"apiGroups": [""], "resources": ["pods", "services", "namespaces", "configmaps"], "verbs": ["list", "watch"]},
    ]);
    let role = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "reader"}, "rules": rules});
    kube.apply(&role.to_string()).await;
    let binding = ["create", "clusterrolebinding", "reader", "--clusterrole=reader", "--serviceaccount=shop:reader"];
    kube.kubectl(&binding, "").await.expect_success();

    let rbacd = Rbacd::new(RBACD).kube(kube.kubeconfig_for("shop", "reader").await).start().await;
    rbacd.process().wait_for_log("what proxies report cannot be stored").await;
    let host = Host::start().await;
    let _envoy = Envoy::start(&host.bootstrap(&rbacd, &[]).await).await;
    assert_eq!(host.get("/new").await, Verdict::Allow);
    settled(&rbacd, 1, &[]).await;

    kube.create_pod(&Pod::new("shop", "bare").ip([10, 1, 2, 3].into())).await;
    let text = rbacd.run(&["dry-run", "shop/old", "--min-requests=1"]).await.expect_code(1).stdout;
    assert!(text.lines().any(|line| line.contains("shop/bare") && line.contains("unprotected")), "{text}");
}
