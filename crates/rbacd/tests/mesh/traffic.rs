//! Every way in which traffic reaches or leaves a meshed Pod.

use rbacd_testkit::{
    Host, Pod, RunningPod,
    Verdict::{self, Allow, Closed, Deny, Status, Unreachable},
    eventually, isolated,
};
use serde_json::{Value, json};

use crate::install::{Mesh, pod, policy};

const SHOP: &str = "shop";
const DECLARED: u16 = 8080;
const UNDECLARED: u16 = 8081;
const EXCLUDED: u16 = 9090;
const RAW: u16 = 5432;

struct Shop {
    client: RunningPod,
    server: RunningPod,
    /// Backs a Service together with `server`, and has no sidecar.
    legacy: RunningPod,
    outside: Host,
    mesh: Mesh,
}

#[derive(Debug, PartialEq)]
enum Arrives {
    OverMtls,
    InPlaintext,
    Not(Verdict),
}

/// Only a sidecar that verified its caller adds this header.
async fn arrives(from: &Host, url: &str) -> Arrives {
    match from.send("GET", url).await {
        (Allow, body) if body.contains("x-forwarded-client-cert") => Arrives::OverMtls,
        (Allow, _) => Arrives::InPlaintext,
        (verdict, _) => Arrives::Not(verdict),
    }
}

fn service(name: &str, selector: Value, address: &str) -> Value {
    let ports = json!([
        { "name": "http", "port": 80, "targetPort": DECLARED },
        { "name": "http-metrics", "port": EXCLUDED },
        { "name": "tcp", "port": RAW },
    ]);
    let spec = json!({ "selector": selector, "clusterIP": address, "ports": ports });
    json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "namespace": SHOP, "name": name }, "spec": spec })
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn no_path_leads_around_policy_and_none_is_lost() {
    isolated(async |node| {
        let mut shop = Shop::start(Mesh::install(node, 1, &[]).await).await;
        let _outside_app = shop.outside.app(&[80, 81]).await;
        shop.destinations_get_mtls_exactly_if_meshed().await;
        shop.other_protocols_pass().await;
        shop.a_server_must_prove_the_expected_identity().await;
        shop.a_second_claim_to_an_address_never_brings_plaintext().await;
        shop.open_connections_outlast_all_but_revocation().await;
        shop.every_port_obeys_policy().await;
        shop.probes_pass_default_deny_and_strict().await;
        shop.known_and_outside_destinations_outlive_rbacd().await;
        shop.mesh.assert_nothing_was_forbidden();
    });
}

impl Shop {
    async fn start(mesh: Mesh) -> Self {
        let cluster = &mesh.cluster;
        cluster.kube.create_service_account(SHOP, "client").await;
        mesh.namespace(SHOP, json!({ "istio-injection": "enabled" })).await;
        for (name, selector, address) in [
            ("server", json!({ "app": "server" }), ""),
            ("headless", json!({ "tier": "back" }), "None"),
            ("mixed", json!({ "tier": "back" }), ""),
        ] {
            mesh.apply(&service(name, selector, address)).await;
        }

        let mut client = pod(SHOP, "client", json!({}));
        client["spec"]["serviceAccountName"] = "client".into();
        let annotations = json!({ "traffic.sidecar.istio.io/excludeInboundPorts": EXCLUDED.to_string() });
        let metadata = json!({ "labels": { "app": "server", "tier": "back" }, "annotations": annotations });
        let mut server = pod(SHOP, "server", metadata);
        let app = &mut server["spec"]["containers"][0];
        app["readinessProbe"] = json!({ "httpGet": { "path": "/health", "port": DECLARED }, "timeoutSeconds": 30 });
        app["livenessProbe"] = json!({ "tcpSocket": { "port": RAW }, "timeoutSeconds": 30 });
        app["startupProbe"] = json!({ "tcpSocket": { "port": 1 }, "timeoutSeconds": 30 });
        app["lifecycle"] = json!({ "preStop": { "httpGet": { "path": "/quit", "port": UNDECLARED } } });
        let legacy = pod(SHOP, "legacy", json!({ "labels": { "tier": "back", "sidecar.istio.io/inject": "false" } }));
        let ports = [DECLARED, UNDECLARED, EXCLUDED, RAW];
        let (client, server, legacy) =
            tokio::join!(cluster.run(&client, &[]), cluster.run(&server, &ports), cluster.run(&legacy, &ports));
        cluster.route_services().await;
        mesh.wait().await;
        Self { client, server, legacy, outside: cluster.node.outside_host().await, mesh }
    }

    async fn service(&self, name: &str, port: u16) -> String {
        format!("http://{}:{port}/", self.mesh.cluster.cluster_ip(SHOP, name).await)
    }

    async fn enforce(&self, object: Value) {
        self.mesh.apply(&object).await;
        self.mesh.wait().await;
    }

    async fn destinations_get_mtls_exactly_if_meshed(&self) {
        use Arrives::{InPlaintext, Not, OverMtls};
        let Self { client, server, legacy, outside, .. } = self;
        for (from, url, expected) in [
            (client, self.service("server", 80).await, OverMtls),
            (client, self.service("server", EXCLUDED).await, InPlaintext),
            // A headless Service resolves to these addresses.
            (client, server.url(DECLARED), OverMtls),
            (client, legacy.url(DECLARED), InPlaintext),
            (client, server.url(UNDECLARED), OverMtls),
            (client, server.url(EXCLUDED), InPlaintext),
            (client, outside.url(80), InPlaintext),
            (server, server.url(DECLARED), OverMtls),
            (server, self.service("server", 80).await, OverMtls),
            (legacy, server.url(DECLARED), InPlaintext),
            (legacy, server.url_v6(DECLARED), Not(Unreachable)),
            (server, server.url_v6(DECLARED), Not(Unreachable)),
            (client, legacy.url_v6(DECLARED), Not(Unreachable)),
        ] {
            assert_eq!(arrives(from, &url).await, expected, "{} calls {url}", from.name());
        }

        let mixed = self.service("mixed", 80).await;
        let holds_mixed = async || {
            let (_, clusters) = client.send("GET", "http://127.0.0.1:15000/clusters").await;
            clusters.contains(mixed.trim_start_matches("http://").trim_end_matches('/'))
        };
        assert!(!holds_mixed().await, "a sidecar holds only what it has called");
        let count = async || (server.requests(DECLARED).await, legacy.requests(DECLARED).await);
        let (before, mut over_mtls, mut in_plaintext) = (count().await, 0, 0);
        eventually("both endpoints of the partly meshed Service were called", async || {
            match arrives(client, &mixed).await {
                OverMtls => over_mtls += 1,
                InPlaintext => in_plaintext += 1,
                Not(verdict) => panic!("a call of the partly meshed Service ended in {verdict:?}"),
            }
            over_mtls > 0 && in_plaintext > 0
        })
        .await;
        assert_eq!(count().await, (before.0 + over_mtls, before.1 + in_plaintext));
        assert!(holds_mixed().await);
    }

    async fn other_protocols_pass(&self) {
        let Self { client, server, .. } = self;
        for port in [DECLARED, UNDECLARED] {
            let (verdict, body) = client.curl(&["--http2-prior-knowledge", &server.url(port)]).await;
            assert!(verdict == Allow && body.contains("x-forwarded-client-cert"), "{port}: {verdict:?} {body}");
        }
        assert!(client.connect(&server.ip.to_string(), UNDECLARED).echoes().await);

        let before = server.application().connections(RAW).await;
        let mut silent = client.connect(&self.mesh.cluster.cluster_ip(SHOP, "server").await, RAW);
        eventually("the server may speak first", async || server.application().connections(RAW).await > before).await;
        assert!(silent.echoes().await);
    }

    async fn a_second_claim_to_an_address_never_brings_plaintext(&self) {
        let machine = self.mesh.cluster.node.host().await;
        let _app = machine.app(&[80]).await;
        let entry = |namespace: &str, address: &str, mode: &str| {
            let spec = json!({ "address": address, "labels": { "security.istio.io/tlsMode": mode } });
            let metadata = json!({ "namespace": namespace, "name": "machine" });
            json!({ "apiVersion": "networking.istio.io/v1", "kind": "WorkloadEntry", "metadata": metadata, "spec": spec })
        };
        let address = machine.ip.to_string();
        self.enforce(entry("default", "192.0.2.1", "disabled")).await;
        self.enforce(entry(SHOP, &address, "istio")).await;
        self.enforce(entry("default", &address, "disabled")).await;
        // The machine has no proxy, so only plaintext can arrive.
        assert!(matches!(arrives(&self.client, &machine.url(80)).await, Arrives::Not(_)));
        self.mesh.kubectl(&["delete", "workloadentry/machine", "-n", SHOP]).await;
        self.mesh.wait().await;
        assert_eq!(arrives(&self.client, &machine.url(80)).await, Arrives::InPlaintext);
    }

    /// A Pod's address can pass to another before Kubernetes says so.
    async fn a_server_must_prove_the_expected_identity(&self) {
        let Self { client, server, mesh, .. } = self;
        let former = Pod::new(SHOP, "former").service_account("former").label("app", "former").ip(server.ip.into());
        mesh.cluster.kube.create_pod(&former).await;
        mesh.apply(&service("former", json!({ "app": "former" }), "")).await;
        let (url, before) = (self.service("former", 80).await, server.requests(DECLARED).await);
        eventually("the client refuses the server's certificate", async || {
            assert_eq!(client.get(&url).await, Closed);
            let (_, stats) = client.send("GET", "http://127.0.0.1:15000/stats?filter=fail_verify_san").await;
            let refused = stats.lines().any(|line| line.contains("fail_verify_san") && !line.ends_with(": 0"));
            if refused { Ok(()) } else { Err(stats) }
        })
        .await;
        assert_eq!(server.requests(DECLARED).await, before);
        mesh.kubectl(&["delete", "-n", SHOP, "pod/former", "service/former"]).await;
        eventually("the address is the server's again", async || client.get(&server.url(DECLARED)).await == Allow)
            .await;
    }

    async fn open_connections_outlast_all_but_revocation(&self) {
        let Self { client, server, mesh, .. } = self;
        let mut open = client.connect(&mesh.cluster.cluster_ip(SHOP, "server").await, RAW);
        assert!(open.echoes().await);

        let url = self.service("server", RAW).await;
        for (ready, expected) in [("False", Closed), ("True", Allow)] {
            let status = json!({ "status": { "conditions": [{ "type": "Ready", "status": ready }] } }).to_string();
            mesh.kubectl(&["patch", "-n", SHOP, "pod", server.name(), "--subresource=status", "-p", &status]).await;
            eventually("the Service follows its Pod's readiness", async || client.get(&url).await == expected).await;
            assert!(open.echoes().await, "Ready={ready}");
        }

        let (feed, before) = (server.url(UNDECLARED), server.requests(UNDECLARED).await);
        // Unless the WebSocket is closed, curl runs out of time and the test fails.
        let upgrade = ["-Hx-keep-open: true", "-Hconnection: upgrade", "-Hupgrade: websocket", &feed];
        let revoke = async {
            eventually("the stream is open", async || server.requests(UNDECLARED).await > before).await;
            self.enforce(policy(SHOP, "access", json!({}))).await;
        };
        let ((end_of_stream, _), ()) = tokio::join!(client.curl(&upgrade), revoke);
        assert!(matches!(end_of_stream, Closed | Status(101)), "{end_of_stream:?}");
        assert_eq!(client.get(&url).await, Closed);
        eventually("the revoked connection is drained", async || !open.echoes().await).await;
    }

    async fn every_port_obeys_policy(&self) {
        let Self { client, server, legacy, .. } = self;
        let rules = json!([{ "from": [{ "source": { "serviceAccounts": ["shop/client"] } }] }]);
        self.enforce(policy(SHOP, "access", json!({ "rules": rules }))).await;
        for (port, refusal) in [(DECLARED, Deny), (UNDECLARED, Deny), (RAW, Closed), (EXCLUDED, Allow)] {
            let url = server.url(port);
            assert_eq!(client.get(&url).await, Allow, "{url}");
            assert_eq!(legacy.get(&url).await, refusal, "{url}");
            assert_eq!(server.get(&url).await, refusal, "{url} from the Pod itself");
        }
        // Envoy's administration and its own listeners must not be reachable through it, even by an allowed caller.
        for port in [15000, 15001, 15006] {
            let verdict = client.get(&format!("{}server_info", server.url(port))).await;
            assert!(matches!(verdict, Status(503) | Closed), "port {port}: {verdict:?}");
        }
    }

    async fn probes_pass_default_deny_and_strict(&self) {
        let Self { client, server, legacy, .. } = self;
        let mut strict = policy(SHOP, "strict", json!({ "mtls": { "mode": "STRICT" } }));
        strict["kind"] = "PeerAuthentication".into();
        self.enforce(strict).await;
        self.enforce(policy(SHOP, "access", json!({}))).await;

        let app = &server.object["spec"]["containers"][0];
        let count = async || (server.requests(DECLARED).await, server.requests(UNDECLARED).await);
        let before = count().await;
        for (place, expected) in [
            ("/readinessProbe", true),
            ("/livenessProbe", true),
            ("/startupProbe", false),
            ("/lifecycle/preStop", true),
        ] {
            assert_eq!(server.passes(app, place).await, expected, "{place}");
        }
        let health = format!("{}health", server.url(DECLARED));
        assert_eq!(client.get(&health).await, Deny);
        assert_eq!(legacy.get(&health).await, Closed);
        for caller in [client, legacy] {
            assert_eq!(caller.get(&format!("{}app-lifecycle/app/prestopz", server.url(15021))).await, Deny);
        }
        assert_eq!(count().await, (before.0 + 1, before.1 + 1));
    }

    async fn known_and_outside_destinations_outlive_rbacd(&mut self) {
        let rules = json!([{ "from": [{ "source": { "serviceAccounts": ["shop/client"] } }] }]);
        self.enforce(policy(SHOP, "access", json!({ "rules": rules }))).await;
        self.mesh.assert_nothing_was_forbidden();
        let gone = self.mesh.replicas.remove(0);
        gone.process("rbacd").kill().await;

        let (known, unknown) = (self.service("server", 80).await, self.service("mixed", RAW).await);
        assert_eq!(arrives(&self.client, &self.outside.url(81)).await, Arrives::InPlaintext);
        assert_eq!(arrives(&self.client, &known).await, Arrives::OverMtls);
        assert_eq!(self.server.get(&known).await, Deny);
        // Nobody can say whether it is meshed, and a guess could send it in plaintext.
        assert_eq!(self.client.get(&unknown).await, Closed);
        for pod in [&self.client, &self.server] {
            assert!(pod.passes(&pod.object["spec"]["initContainers"][1], "/readinessProbe").await);
        }

        self.mesh.kubectl(&["delete", "pod", gone.name(), "-n", crate::install::SYSTEM]).await;
        self.mesh.add_replica().await;
        eventually("the new destination is learnt", async || self.client.get(&unknown).await == Allow).await;
    }
}
