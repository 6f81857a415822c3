//! What rbacd refuses to do beside Istio, and what it leaves alone.

use rbacd_testkit::{OpensslCa, eventually, isolated};
use serde_json::{Value, json};

use super::{Beside, ISTIO, Side, app, deny, manifest};
use crate::{
    install::{SYSTEM, pod, policy},
    path,
};

async fn await_refusal(beside: &Beside, reason: &str) {
    eventually(&format!("a Pod is refused with {reason:?}"), async || {
        let admitted = beside.mesh.cluster.admit(&app("shop", "orders", 0)).await;
        if admitted.stderr.contains(reason) { Ok(()) } else { Err(admitted.stderr) }
    })
    .await;
}

async fn roots(beside: &Beside, map: &str, namespace: &str) -> String {
    let found = beside.mesh.cluster.kube.get(&["configmap", map, "-n", namespace]).await;
    found["data"]["root-cert.pem"].as_str().unwrap().to_owned()
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn no_step_takes_anything_from_istio() {
    isolated(async |node| {
        let mut beside = Beside::new(node).await;
        let (mesh, chart) = (&beside.mesh, path("deploy"));
        assert!(mesh.helm("install", &[]).await.expect_code(1).stderr.contains("istio.mode=watch"));
        let in_istios = ["install", "rbacd", &chart, "-n", ISTIO, "--set=image.repository=rbacd,istio.mode=watch"];
        assert!(mesh.cluster.kube.helm(&in_istios).await.expect_code(1).stderr.contains("cannot be Istio's"));
        let ambient = mesh.helm("install", &["--set=istio.mode=move,ambient.enabled=true"]).await;
        assert!(ambient.expect_code(1).stderr.contains("ztunnel has one control plane"));
        let injector = "mutatingwebhookconfiguration/istio-sidecar-injector";
        mesh.kubectl(&["label", injector, "istio.io/tag=taken"]).await;
        let clash = mesh.helm("install", &["--set=istio.mode=move,revision=taken"]).await;
        assert!(clash.expect_code(1).stderr.contains("revision or tag named taken"));
        beside.install("watch", 1).await;
        keeps_the_logs_that_exist(&beside).await;

        beside.install("move", 1).await;
        beside.mesh.apply(&pod("shop", "other", json!({ "labels": { "app": "other" } }))).await;
        let with_istios_sidecar = beside.istio.admit(&beside.mesh.cluster, &app("shop", "orders", 0)).await.json();
        beside.hand_shop_to(Side::Rbacd).await;
        let (mesh, cluster) = (&beside.mesh, &beside.mesh.cluster);
        let again = cluster.admit(&with_istios_sidecar).await.expect_success().json();
        assert_eq!(again["spec"]["initContainers"], with_istios_sidecar["spec"]["initContainers"]);

        let mut pinned = deny("pinned", "/admin");
        pinned["metadata"]["labels"] = json!({ "istio.io/rev": "default" });
        mesh.apply(&pinned).await;
        await_refusal(&beside, "shop/pinned is labelled for Istio's revision").await;
        mesh.kubectl(&["delete", "authorizationpolicy/pinned", "-n=shop"]).await;
        beside.hand_shop_to(Side::Rbacd).await;

        // Only namespaces that have moved depend on rbacd.
        let server = mesh.replicas[0].process("rbacd");
        server.pause().await;
        for namespace in ["web", ISTIO] {
            cluster.admit(&policy(namespace, "edit", json!({}))).await.expect_success();
        }
        beside.istio.admit(cluster, &app("web", "front", 0)).await.expect_success();
        server.resume();
        let unfit = policy("shop", "edit", json!({ "selector": { "matchLabels": { "app": "none" } } }));
        eventually("rbacd judges it", async || cluster.admit(&unfit).await.stderr.contains("selects-nothing")).await;

        // istiod takes up a new `cacerts` only when it restarts, and rbacd waits for that.
        beside.istio.pause().await;
        let next = OpensslCa::root("next");
        let old = roots(&beside, "istio-ca-root-cert", ISTIO).await;
        let publish = async |roots: String| {
            let patch = json!({ "data": { "root-cert.pem": roots } }).to_string();
            mesh.kubectl(&["patch", "configmap/istio-ca-root-cert", "-n", ISTIO, "-p", &patch]).await;
        };
        publish(old.clone() + &next.certificate()).await;
        await_refusal(&beside, "may refuse Istio's").await;
        publish(next.certificate()).await;
        await_refusal(&beside, "Istio's sidecars would refuse").await;
        assert!(mesh.rbacd(&["check"]).await.expect_code(1).stdout.contains("do not trust the same roots"));
        assert_eq!(roots(&beside, "rbacd-root-cert", "shop").await.trim(), old.trim());
        mesh.apply(&next.secret(ISTIO, None)).await;
        beside.hand_shop_to(Side::Rbacd).await;
        eventually("rbacd follows", async || roots(&beside, "rbacd-root-cert", SYSTEM).await == next.certificate())
            .await;

        // With a copy of the CA, it does without istiod.
        mesh.apply(&next.secret(SYSTEM, None)).await;
        beside.roll_out("istio.mode=,revision=rbacd", 1).await;
        beside.hand_shop_to(Side::Rbacd).await;
        eventually("the root is the same", async || {
            roots(&beside, "rbacd-root-cert", "shop").await == next.certificate()
        })
        .await;

        // Watching again, it has no use for that key, and no webhook.
        beside.roll_out("istio.mode=watch", 1).await;
        eventually("it has its own root", async || {
            roots(&beside, "rbacd-root-cert", SYSTEM).await != next.certificate()
        })
        .await;
        let kube = &beside.mesh.cluster.kube;
        assert!(kube.get(&["validatingwebhookconfiguration/rbacd"]).await["webhooks"].is_null());
        beside.mesh.assert_nothing_was_forbidden();
        kube.helm(&["uninstall", "rbacd", "-n", SYSTEM]).await.expect_success();
        kube.get(&[
            "configmap/istio",
            "secret/istio-ca-secret",
            "crd/authorizationpolicies.security.istio.io",
            "-n",
            ISTIO,
        ])
        .await;
    });
}

async fn keeps_the_logs_that_exist(beside: &Beside) {
    let file = json!({ "name": "audit", "envoyFileAccessLog": { "path": "/dev/stderr" } });
    let values = json!({ "meshConfig": { "accessLogFile": "/dev/stdout", "extensionProviders": [file] } });
    beside.istio.upgrade(&beside.mesh.cluster, &values).await;
    let tracing = json!([{ "randomSamplingPercentage": 5 }]);
    beside
        .apply(&[
            manifest("Telemetry", ISTIO, "mesh", json!({ "tracing": tracing })),
            manifest("Telemetry", "web", "own", json!({ "accessLogging": [{ "providers": [{ "name": "audit" }] }] })),
        ])
        .await;
    let values = beside.answer("telemetry --values", Value::is_object).await;
    assert_eq!(values["meshConfig"]["extensionProviders"][0], file);

    let summary = async |command: &str| {
        let printed = beside.answer(command, Value::is_object).await;
        beside.mesh.apply(&printed).await;
        let telemetries = printed["items"].as_array().unwrap()[1..].iter().map(|it| {
            let entries = it["spec"]["accessLogging"].as_array().unwrap().iter();
            let providers = Vec::from_iter(entries.map(|entry| entry["providers"][0]["name"].as_str().unwrap()));
            format!("{}: {}", it["metadata"]["name"].as_str().unwrap(), providers.join(" "))
        });
        Vec::from_iter(telemetries)
    };
    assert_eq!(summary("telemetry -n=shop").await, ["rbacd: rbacd-http rbacd-tcp envoy"]);
    let whole =
        ["mesh: rbacd-http rbacd-tcp envoy", "own: rbacd-http rbacd-tcp audit", "rbacd: rbacd-http rbacd-tcp envoy"];
    for _ in 0..2 {
        let mut printed = summary("telemetry").await;
        printed.sort();
        assert_eq!(printed, whole);
    }
    assert_eq!(beside.mesh.cluster.kube.get(&["telemetry/mesh", "-n", ISTIO]).await["spec"]["tracing"], tracing);
}
