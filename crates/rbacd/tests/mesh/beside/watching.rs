//! Questions and evidence about a mesh that Istio enforces.

use rbacd_testkit::{
    Folder,
    Verdict::{Allow, Deny, Status},
    eventually, isolated,
};
use serde_json::{Value, json};

use super::{Beside, ISTIO, TCP, await_verdict, deny};
use crate::install::{SYSTEM, policy};

fn in_dry_run(mut policy: Value) -> Value {
    policy["metadata"]["annotations"] = json!({ "istio.io/dry-run": "true" });
    policy
}

fn field<'a>(list: &'a Value, name: &str) -> Vec<&'a str> {
    list.as_array().into_iter().flatten().filter_map(|item| item[name].as_str()).collect()
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn watching_answers_for_istios_mesh_and_changes_nothing() {
    isolated(async |node| {
        let mut beside = Beside::new(node).await;
        beside
            .apply(&[in_dry_run(deny("trial", "/orders/old")), in_dry_run(policy("web", "observe", json!({})))])
            .await;
        let (orders, front) = beside.open_shop().await;
        let (to_orders, to_front) = (beside.url("shop", "orders").await, beside.url("web", "front").await);
        let mesh_config = async |beside: &Beside| beside.mesh.cluster.kube.get(&["configmap/istio", "-n", ISTIO]).await;
        let before = mesh_config(&beside).await;
        beside.install("watch", 2).await;
        assert_eq!(mesh_config(&beside).await, before);
        let (mesh, cluster) = (&beside.mesh, &beside.mesh.cluster);

        // The settings go in first, since the first requests after an edit are not judged.
        let values = mesh.rbacd(&["telemetry", "--values", "-o=json"]).await.expect_success().json();
        beside.istio.upgrade(cluster, &values).await;
        cluster.kube.apply(&mesh.rbacd(&["telemetry"]).await.expect_success().stdout).await;
        beside.istio.sync(cluster).await;
        holds_no_power(&beside).await;
        answers_with_istios_verdicts(&beside).await;
        await_verdict(&front, &format!("{to_orders}/orders//admin"), Allow).await;

        let orders_ip = cluster.cluster_ip("shop", "orders").await;
        let trial = eventually("the dry run has evidence", async || {
            for (path, verdict) in [("/orders/old", Allow), ("/orders/admin", Deny), ("/public", Deny)] {
                assert_eq!(front.get(&format!("{to_orders}{path}")).await, verdict, "{path}");
            }
            assert_eq!(orders.get(&format!("{to_front}/callback")).await, Allow);
            assert!(front.connect(&orders_ip, TCP).echoes().await);
            let trial = mesh.rbacd(&["dry-run", "shop/trial", "--min-requests=2", "-o=json"]).await;
            serde_json::from_str::<Value>(&trial.stdout)
                .ok()
                .filter(|trial| trial["enough"] == true && trial["changes"] != json!([]))
                .ok_or(trial)
        })
        .await;
        assert_eq!(field(&trial["changes"], "path"), ["/orders/old"]);

        let denied =
            beside.answer("decisions -n=shop --outcome=denied", |it| field(&it["decisions"], "path").len() >= 2).await;
        assert!(field(&denied["decisions"], "rule").contains(&"ns[shop]-policy[no-admin]-rule[0]"), "{denied}");
        assert!(
            field(&denied["decisions"], "caller").iter().all(|it| *it == "cluster.local/ns/web/sa/front"),
            "{denied}"
        );

        let suggested = beside.answer("suggest -n=web", |it| it["items"].is_array()).await["items"][0].to_string();
        assert!(suggested.contains("ns/shop/sa/orders") && suggested.contains("/callback"), "{suggested}");

        let expected = [
            ("used", "ns[shop/orders[0] ns[shop/orders[2] ns[web/front[0]"),
            ("rules", "ns[shop/orders[1] ns[web/front[1] ns[web/front[2]"),
            // A connection that it admitted may still be open.
            ("unknown", "ns[shop/orders[3]"),
        ];
        let rules = |list: &Value| field(list, "rule").join(" ").replace("]-policy[", "/").replace("]-rule", "");
        beside.answer("unused", |usage| expected.iter().all(|(list, names)| rules(&usage[*list]) == *names)).await;

        // Evidence is no acknowledgement.
        let waited = mesh.rbacd(&["wait", "shop/orders", "--timeout=1s"]).await.expect_code(1);
        assert!(!waited.stdout.contains("is enforced"), "{waited:?}");
        assert!(cluster.kube.get(&["authorizationpolicy/orders", "-n=shop"]).await["status"].is_null());

        let replica = &mesh.replicas[0];
        let reports =
            format!("https://{}:15016/envoy.service.accesslog.v3.AccessLogService/StreamAccessLogs", replica.ip);
        let call = [
            "--insecure",
            "--http2",
            "--include",
            "--header",
            "content-type: application/grpc",
            "--data",
            "",
            &reports,
        ];
        let refusal = replica.curl(&call).await.1;
        assert!(refusal.contains("grpc-status: 16"), "a caller without a certificate: {refusal}");
        mesh.assert_nothing_was_forbidden();
    });
}

async fn holds_no_power(beside: &Beside) {
    let (kube, account) = (&beside.mesh.cluster.kube, format!("--as=system:serviceaccount:{SYSTEM}:rbacd"));
    for (verb, resource, namespace) in [
        ("get", "secrets/istio-ca-secret", ISTIO),
        ("get", "secrets/cacerts", ISTIO),
        ("create", "secrets", ISTIO),
        ("update", "configmaps/istio", ISTIO),
        ("create", "configmaps", "shop"),
        ("patch", "validatingwebhookconfigurations/rbacd", "shop"),
    ] {
        let answer = kube.kubectl(&["auth", "can-i", verb, resource, "-n", namespace, &account], "").await;
        assert_eq!(answer.stdout.trim(), "no", "{verb} {resource} in {namespace}");
    }
    kube.kubectl(&["get", "mutatingwebhookconfiguration/rbacd"], "").await.expect_code(1);
    assert!(kube.get(&["validatingwebhookconfiguration/rbacd"]).await["webhooks"].is_null());
    let copies = eventually("rbacd has published its own root", async || {
        let copies = kube.get(&["configmaps", "-A", "--field-selector=metadata.name=rbacd-root-cert"]).await;
        Some(copies["items"].as_array().unwrap().clone()).filter(|copies| !copies.is_empty())
    })
    .await;
    assert_eq!(copies.len(), 1);
    let istios = kube.get(&["configmap/istio-ca-root-cert", "-n", ISTIO]).await["data"].to_string();
    let own = copies[0]["data"]["root-cert.pem"].as_str().unwrap();
    assert!(!istios.contains(own.lines().nth(1).unwrap()), "the mesh trusts rbacd's own root");
}

async fn answers_with_istios_verdicts(beside: &Beside) {
    let mesh = &beside.mesh;
    // rbacd's own sidecar would refuse the second spelling too.
    for (path, decision) in [("/orders/admin", "deny"), ("/orders//admin", "allow")] {
        let question =
            ["--workload=shop/orders-1", "--port=8080", "--from=cluster.local/ns/web/sa/front", "--path", path];
        let explained = mesh.rbacd(&[&["explain", "-o=json"], &question[..]].concat()).await;
        assert_eq!(explained.json()["decision"], decision, "{explained:?}");
    }
    let callers = mesh.rbacd(&["who-can", "--workload=shop/orders-1"]).await;
    assert!(callers.stdout.contains("gateway"), "{callers:?}");
    let folder = Folder::new();
    folder.write("open.json", policy("web", "front", json!({ "rules": [{}] })).to_string());
    let changes = mesh.rbacd(&["diff", folder.as_str(), "-o=json"]).await.expect_code(1).json();
    assert!(field(&changes["changes"], "after").contains(&"allow"), "{changes}");
    let audit = mesh.rbacd(&["audit", "-o=json"]).await.json();
    assert_eq!([&audit["caNamespace"], &audit["meshConfigMap"]], [ISTIO, "istio-system/istio"], "{audit}");
    beside.answer("history -n=shop", |history| history["revisions"].as_array().is_some_and(|it| !it.is_empty())).await;
    let (status, page) = mesh.replicas[0].send("GET", "http://127.0.0.1:15014/page/view?view=policies").await;
    assert!(status == Status(200) && page.contains("orders"), "{page}");
    beside.answer("check", |report| report["healthy"] == true).await;
}
