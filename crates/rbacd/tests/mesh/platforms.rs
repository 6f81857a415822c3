//! The chart under other tools than Helm 4, and on managed clusters.

use rbacd_testkit::{
    Cluster, Tool,
    Verdict::{Allow, Deny, Status, Unreachable},
    isolated,
};
use serde_json::{Value, json};

use crate::{
    RBACD,
    install::{Mesh, SYSTEM, pod, policy},
    path,
};

const WEBHOOKS: [&str; 2] = ["mutatingwebhookconfiguration/rbacd", "validatingwebhookconfiguration/rbacd"];

async fn bundles(mesh: &Mesh) -> String {
    let template = "-o=jsonpath={.items[*].webhooks[*].clientConfig.caBundle}";
    let bundles = mesh.kubectl(&["get", WEBHOOKS[0], WEBHOOKS[1], template]).await.stdout;
    assert_eq!(bundles.split(' ').count(), 5);
    bundles
}

async fn helm(mesh: &Mesh, version: Tool, verb: &str, args: &[&str]) -> String {
    let chart = path("deploy");
    let fixed = [verb, "rbacd", &chart, "-n", SYSTEM, "--set=image.repository=rbacd"];
    mesh.cluster.kube.helm_of(version, &[&fixed, args].concat()).await.expect_success().stdout
}

async fn a_sidecar_enforces_policy(mesh: &Mesh) {
    mesh.namespace("shop", json!({ "istio-injection": "enabled" })).await;
    let server = mesh.cluster.run(&pod("shop", "server", json!({})), &[8080]).await;
    assert_eq!(server.get(&server.url(8080)).await, Allow);
    mesh.apply(&policy("shop", "allow-nothing", json!({}))).await;
    mesh.wait().await;
    assert_eq!(server.get(&server.url(8080)).await, Deny);
}

/// Where the stored object lacks something that was rendered, which Argo CD would show as out of sync.
fn drift(rendered: &Value, stored: &Value, place: &str) -> Vec<String> {
    match rendered {
        Value::Object(fields) if stored.is_object() => {
            fields.iter().flat_map(|(key, value)| drift(value, &stored[key], &format!("{place}.{key}"))).collect()
        }
        Value::Array(items) if stored.as_array().is_some_and(|stored| stored.len() == items.len()) => {
            let items = items.iter().enumerate();
            items.flat_map(|(index, item)| drift(item, &stored[index], &format!("{place}[{index}]"))).collect()
        }
        _ if rendered == stored => Vec::new(),
        _ => vec![format!("{place}: {rendered} became {stored}")],
    }
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn rendered_manifests_can_be_applied_again_and_again() {
    isolated(async |node| {
        let mut mesh = Mesh { replicas: Vec::new(), cluster: Cluster::start(node, RBACD).await };
        mesh.namespace(SYSTEM, json!({})).await;
        let manifests = helm(&mesh, Tool::Helm3, "template", &[]).await;
        mesh.cluster.kube.apply(&manifests).await;
        mesh.add_replica().await;
        a_sidecar_enforces_policy(&mesh).await;

        // Argo CD tells Helm which kinds the cluster has.
        let ours = "--api-versions=security.istio.io/v1/AuthorizationPolicy";
        assert_eq!(helm(&mesh, Tool::Helm3, "template", &[ours]).await, manifests);
        let istios = "--api-versions=networking.istio.io/v1/VirtualService";
        let beside_istio = helm(&mesh, Tool::Helm3, "template", &[ours, istios]).await;
        assert!(!beside_istio.contains("name: authorizationpolicies.security.istio.io"));
        assert!(beside_istio.contains("name: peerauthentications.security.istio.io"));

        let kubectl = async |args: &[&str]| {
            mesh.cluster.kube.kubectl(&[args, &["-f", "-"]].concat(), &manifests).await.expect_success().stdout
        };
        let parse = |text: String| serde_json::Deserializer::from_str(&text).into_iter().map(Result::unwrap).collect();
        let rendered: Vec<Value> = parse(kubectl(&["create", "--dry-run=client", "-o=json"]).await);
        let stored: Vec<Value> = parse(kubectl(&["get", "-o=json"]).await);
        assert_eq!(drift(&rendered.into(), &stored[0]["items"], ""), [""; 0]);
        let is_crd = |object: &&Value| object["kind"] == "CustomResourceDefinition";
        let crds = stored[0]["items"].as_array().unwrap().iter().filter(is_crd);
        let options: Vec<_> =
            crds.map(|crd| &crd["metadata"]["annotations"]["argocd.argoproj.io/sync-options"]).collect();
        assert_eq!(options, ["Prune=false,Delete=false"; 5]);

        // Paused, rbacd cannot hide a sync that clears them.
        let good = bundles(&mesh).await;
        mesh.replicas[0].process("rbacd").pause().await;
        for sync in [&["apply"][..], &["apply", "--server-side", "--force-conflicts"]] {
            kubectl(sync).await;
            assert_eq!(bundles(&mesh).await, good, "{sync:?}");
        }
        mesh.assert_nothing_was_forbidden();
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn helm_3_installs_upgrades_and_hands_over_to_helm_4() {
    isolated(async |node| {
        let mut mesh = Mesh { replicas: Vec::new(), cluster: Cluster::start(node, RBACD).await };
        helm(&mesh, Tool::Helm3, "install", &["--create-namespace"]).await;
        mesh.add_replica().await;
        a_sidecar_enforces_policy(&mesh).await;

        let good = bundles(&mesh).await;
        mesh.replicas[0].process("rbacd").pause().await;
        for (version, replicas) in [(Tool::Helm3, "--set=replicas=3"), (Tool::Helm, "--set=replicas=4")] {
            helm(&mesh, version, "upgrade", &[replicas]).await;
            assert_eq!(bundles(&mesh).await, good, "{version:?}");
        }
        mesh.cluster.kube.helm_of(Tool::Helm3, &["uninstall", "rbacd", "-n", SYSTEM]).await.expect_success();
        mesh.cluster.kube.get(&["authorizationpolicy/allow-nothing", "-n=shop"]).await;
    });
}

/// What AKS does to each webhook that has not opted out.
async fn enforce_as_aks(mesh: &Mesh) {
    for name in WEBHOOKS {
        let stored = mesh.cluster.kube.get(&[name]).await;
        if stored["metadata"]["annotations"]["admissions.enforcer/disabled"] != "true" {
            let added = json!([{ "key": "kubernetes.azure.com/managedby", "operator": "NotIn", "values": ["aks"] }]);
            let edit =
                json!([{ "op": "add", "path": "/webhooks/0/namespaceSelector/matchExpressions", "value": added }]);
            let edit = edit.to_string();
            mesh.kubectl(&["patch", name, "--field-manager=admissionsenforcer", "--type=json", "-p", &edit]).await;
        }
    }
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn helm_4_upgrades_where_webhook_selectors_are_enforced() {
    isolated(async |node| {
        let mesh = Mesh::install(node, 0, &[]).await;
        enforce_as_aks(&mesh).await;
        mesh.helm("upgrade", &[]).await.expect_success();

        // An installation that was edited before it had opted out.
        mesh.kubectl(&["annotate", WEBHOOKS[0], WEBHOOKS[1], "admissions.enforcer/disabled-"]).await;
        enforce_as_aks(&mesh).await;
        assert!(mesh.helm("upgrade", &[]).await.expect_code(1).stderr.contains("admissionsenforcer"));
        mesh.helm("upgrade", &["--force-conflicts"]).await.expect_success();
        enforce_as_aks(&mesh).await;
        mesh.helm("upgrade", &[]).await.expect_success();
    });
}

/// Each replica's network namespace stands for its node.
#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn on_the_hosts_network_a_replica_trusts_nothing_else_on_its_node() {
    isolated(async |node| {
        let mut mesh = Mesh::install(node, 0, &["--set=hostNetwork=true"]).await;
        mesh.namespace(SYSTEM, json!({ "pod-security.kubernetes.io/enforce": "privileged" })).await;
        mesh.add_replica().await;
        mesh.add_replica().await;
        a_sidecar_enforces_policy(&mesh).await;

        let (replica, spec) = (&mesh.replicas[0], &mesh.replicas[0].object["spec"]);
        assert_eq!((&spec["hostNetwork"], &spec["dnsPolicy"]), (&json!(true), &json!("ClusterFirstWithHostNet")));
        // By these the scheduler gives each replica a node of its own.
        let ports = spec["containers"][0]["ports"].as_array().unwrap();
        assert_eq!(ports.iter().map(|port| &port["hostPort"]).collect::<Vec<_>>(), [15012, 15014, 15015, 15017]);
        let strategy = mesh.cluster.kube.get(&["deployment/rbacd", "-n", SYSTEM]).await["spec"]["strategy"].take();
        assert_eq!(strategy["rollingUpdate"], json!({ "maxSurge": 0, "maxUnavailable": 1 }));

        assert_eq!(replica.get("http://127.0.0.1:15010/").await, Unreachable);
        for (route, status) in [("ready", 200), ("metrics", 200), ("v1/proxies", 404), ("debug/syncz", 404), ("", 404)]
        {
            assert_eq!(replica.get(&format!("http://127.0.0.1:15014/{route}")).await, Status(status), "/{route}");
        }
        assert_eq!(replica.curl(&["--insecure", "https://127.0.0.1:15015/v1/proxies"]).await.0, Status(401));
        mesh.assert_nothing_was_forbidden();
    });
}
