//! IPv6, alone and beside IPv4.

use std::net::{IpAddr, SocketAddr};

use rbacd_testkit::{
    Families, Host, Node,
    Verdict::{Allow, Closed, Deny, Status},
    isolated,
};
use serde_json::json;

use crate::install::{Mesh, pod, policy};

const SHOP: &str = "shop";
const HTTP: u16 = 8080;
const UNDECLARED: u16 = 8081;
const TCP: u16 = 5432;

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn a_mesh_runs_on_ipv6_alone() {
    // Two replicas, which must find each other for `wait`.
    isolated(async |node| policy_holds_at_every_address(node.with(Families::Ipv6), 2).await);
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn both_families_of_a_pod_meet_one_policy() {
    isolated(async |node| policy_holds_at_every_address(node, 1).await);
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn ranges_stated_for_ipv4_alone_bring_no_plaintext_over_ipv6() {
    isolated(async |node| {
        let mesh = Mesh::install(node, 1, &["--set=clusterRanges={10.244.0.0/16,10.96.0.0/16}"]).await;
        mesh.namespace(SHOP, json!({ "istio-injection": "enabled" })).await;
        let pod = mesh.cluster.run(&pod(SHOP, "server", json!({})), &[HTTP]).await;
        mesh.wait().await;
        let (verdict, seen) = pod.send("GET", &pod.url_v6(HTTP)).await;
        assert!(verdict == Allow && seen.contains("x-forwarded-client-cert"), "{verdict:?} {seen}");
    });
}

fn url(ip: IpAddr, port: u16) -> String {
    format!("http://{}/", SocketAddr::new(ip, port))
}

async fn policy_holds_at_every_address(node: Node, replicas: usize) {
    let mesh = Mesh::install(node, replicas, &[]).await;
    let cluster = &mesh.cluster;
    cluster.kube.create_service_account(SHOP, "client").await;
    mesh.namespace(SHOP, json!({ "istio-injection": "enabled" })).await;
    let ports = json!([{ "name": "http", "port": HTTP }, { "name": "tcp", "port": TCP }]);
    let spec = json!({ "selector": { "app": "server" }, "ports": ports, "ipFamilyPolicy": "PreferDualStack" });
    let metadata = json!({ "namespace": SHOP, "name": "server" });
    mesh.apply(&json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec })).await;

    let mut client = pod(SHOP, "client", json!({}));
    client["spec"]["serviceAccountName"] = "client".into();
    let annotations = json!({ "prometheus.io/scrape": "true", "prometheus.io/port": HTTP.to_string() });
    let mut server = pod(SHOP, "server", json!({ "labels": { "app": "server" }, "annotations": annotations }));
    let app = &mut server["spec"]["containers"][0];
    app["readinessProbe"] = json!({ "httpGet": { "port": HTTP }, "timeoutSeconds": 30 });
    app["livenessProbe"] = json!({ "tcpSocket": { "port": TCP }, "timeoutSeconds": 30 });
    let (client, server) = tokio::join!(cluster.run(&client, &[]), cluster.run(&server, &[HTTP, UNDECLARED, TCP]));
    let (plain, outside) = (cluster.node.host().await, cluster.node.outside_host().await);
    let _outside_app = outside.app(&[HTTP]).await;
    cluster.route_services().await;
    let service = cluster.kube.get(&["service", "server", "-n", SHOP]).await;
    let service: Vec<IpAddr> = serde_json::from_value(service["spec"]["clusterIPs"].clone()).unwrap();
    assert_eq!(service.len(), server.addresses().len());
    let addresses = [service, server.addresses()].concat();

    let enforce = async |object| {
        mesh.apply(&object).await;
        mesh.wait().await;
    };
    let selector = json!({ "matchLabels": { "app": "server" } });
    let allow =
        |source| policy(SHOP, "access", json!({ "selector": selector, "rules": [{ "from": [{ "source": source }] }] }));
    let verdicts = async |caller: &Host, ip: IpAddr| {
        (caller.get(&url(ip, HTTP)).await, caller.connect(&ip.to_string(), TCP).echoes().await)
    };

    // Each caller is seen under its own address, in its own family.
    enforce(allow(json!({ "ipBlocks": plain.addresses() }))).await;
    for &ip in &addresses {
        assert_eq!(verdicts(&plain, ip).await, (Allow, true), "{ip}");
        assert_eq!(verdicts(&client, ip).await, (Deny, false), "{ip}");
    }

    enforce(allow(json!({ "serviceAccounts": ["shop/client"] }))).await;
    for &ip in &addresses {
        assert_eq!(verdicts(&client, ip).await, (Allow, true), "{ip}");
        assert_eq!(verdicts(&plain, ip).await, (Deny, false), "{ip}");
        assert_eq!(verdicts(&server, ip).await, (Deny, false), "{ip} from the Pod itself");
    }
    for ip in server.addresses() {
        assert_eq!((client.get(&url(ip, UNDECLARED)).await, plain.get(&url(ip, UNDECLARED)).await), (Allow, Deny));
        for port in [15000, 15001, 15006] {
            let verdict = client.get(&url(ip, port)).await;
            assert!(matches!(verdict, Status(503) | Closed), "port {port} of {ip}: {verdict:?}");
        }
    }
    for ip in outside.addresses() {
        assert_eq!(client.get(&url(ip, HTTP)).await, Allow, "{ip}");
    }

    let mut strict = policy(SHOP, "strict", json!({ "mtls": { "mode": "STRICT" } }));
    strict["kind"] = "PeerAuthentication".into();
    enforce(strict).await;
    for probe in ["/readinessProbe", "/livenessProbe"] {
        assert!(server.passes(&server.object["spec"]["containers"][0], probe).await, "{probe}");
    }
    for ip in server.addresses() {
        assert_eq!((verdicts(&client, ip).await, verdicts(&plain, ip).await), ((Allow, true), (Closed, false)), "{ip}");
        let (verdict, seen) = plain.send("GET", &format!("{}app-metrics", url(ip, 15021))).await;
        assert!(verdict == Status(200) && seen.contains(r#""path":"/metrics""#), "{ip}: {verdict:?} {seen}");
    }
    mesh.assert_nothing_was_forbidden();
}
