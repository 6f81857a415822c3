//! Every way in which traffic reaches or leaves a meshed Pod.

use rbacd_testkit::{
    Pod,
    Verdict::{Allow, Closed, Deny, Status},
    eventually,
};
use serde_json::json;

use crate::{
    install::policy,
    shop::{Arrives, DECLARED, EXCLUDED, RAW, SHOP, Shop, UNDECLARED, arrives, in_shop, service},
};

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn destinations_get_mtls_exactly_if_meshed() {
    in_shop(async |shop| {
        use Arrives::{InPlaintext, Not, OverMtls};
        let Shop { client, server, legacy, outside, .. } = &*shop;
        for (from, url, expected) in [
            (client, shop.service("server", 80).await, OverMtls),
            (client, shop.service("server", EXCLUDED).await, InPlaintext),
            // A headless Service resolves to these addresses.
            (client, server.url(DECLARED), OverMtls),
            (client, legacy.url(DECLARED), InPlaintext),
            (client, server.url(UNDECLARED), OverMtls),
            (client, server.url(EXCLUDED), InPlaintext),
            (client, outside.url(80), InPlaintext),
            (server, server.url(DECLARED), OverMtls),
            (server, shop.service("server", 80).await, OverMtls),
            (legacy, server.url(DECLARED), InPlaintext),
        ] {
            assert_eq!(arrives(from, &url).await, expected, "{} calls {url}", from.name());
        }

        let mixed = shop.service("mixed", 80).await;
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
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn other_protocols_pass() {
    in_shop(async |shop| {
        let Shop { client, server, .. } = &*shop;
        for port in [DECLARED, UNDECLARED] {
            let (verdict, body) = client.curl(&["--http2-prior-knowledge", &server.url(port)]).await;
            assert!(verdict == Allow && body.contains("x-forwarded-client-cert"), "{port}: {verdict:?} {body}");
        }
        assert!(client.connect(&server.ip.to_string(), UNDECLARED).echoes().await);

        let before = server.application().connections(RAW).await;
        let mut silent = client.connect(&shop.mesh.cluster.cluster_ip(SHOP, "server").await, RAW);
        eventually("the server may speak first", async || server.application().connections(RAW).await > before).await;
        assert!(silent.echoes().await);
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn a_second_claim_to_an_address_never_brings_plaintext() {
    in_shop(async |shop| {
        let machine = shop.mesh.cluster.node.host().await;
        let _app = machine.app(&[80]).await;
        let entry = |namespace: &str, address: &str, mode: &str| {
            let spec = json!({ "address": address, "labels": { "security.istio.io/tlsMode": mode } });
            let metadata = json!({ "namespace": namespace, "name": "machine" });
            json!({ "apiVersion": "networking.istio.io/v1", "kind": "WorkloadEntry", "metadata": metadata, "spec": spec })
        };
        let address = machine.ip.to_string();
        shop.enforce(entry("default", "192.0.2.1", "disabled")).await;
        shop.enforce(entry(SHOP, &address, "istio")).await;
        shop.enforce(entry("default", &address, "disabled")).await;
        // The machine has no proxy, so only plaintext can arrive.
        assert!(matches!(arrives(&shop.client, &machine.url(80)).await, Arrives::Not(_)));
        shop.mesh.kubectl(&["delete", "workloadentry/machine", "-n", SHOP]).await;
        shop.mesh.wait().await;
        assert_eq!(arrives(&shop.client, &machine.url(80)).await, Arrives::InPlaintext);
    });
}

/// A Pod's address can pass to another before Kubernetes says so.
#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn a_server_must_prove_the_expected_identity() {
    in_shop(async |shop| {
        let Shop { client, server, mesh, .. } = &*shop;
        let former = Pod::new(SHOP, "former").service_account("former").label("app", "former").ip(server.ip.into());
        mesh.cluster.kube.create_pod(&former).await;
        mesh.apply(&service("former", json!({ "app": "former" }), "")).await;
        let (url, before) = (shop.service("former", 80).await, server.requests(DECLARED).await);
        eventually("the client refuses the server's certificate", async || {
            assert_eq!(client.get(&url).await, Status(503));
            let (_, stats) = client.send("GET", "http://127.0.0.1:15000/stats?filter=fail_verify_san").await;
            let refused = stats.lines().any(|line| line.contains("fail_verify_san") && !line.ends_with(": 0"));
            if refused { Ok(()) } else { Err(stats) }
        })
        .await;
        assert_eq!(server.requests(DECLARED).await, before);
        mesh.kubectl(&["delete", "-n", SHOP, "pod/former", "service/former"]).await;
        eventually("the address is the server's again", async || client.get(&server.url(DECLARED)).await == Allow)
            .await;
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn open_connections_outlast_all_but_revocation() {
    in_shop(async |shop| {
        let Shop { client, server, mesh, .. } = &*shop;
        let mut open = client.connect(&mesh.cluster.cluster_ip(SHOP, "server").await, RAW);
        assert!(open.echoes().await);

        let url = shop.service("server", RAW).await;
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
            shop.enforce(policy(SHOP, "access", json!({}))).await;
        };
        let ((end_of_stream, _), ()) = tokio::join!(client.curl(&upgrade), revoke);
        assert!(matches!(end_of_stream, Closed | Status(101)), "{end_of_stream:?}");
        assert_eq!(client.get(&url).await, Closed);
        eventually("the revoked connection is drained", async || !open.echoes().await).await;
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn every_port_obeys_policy() {
    in_shop(async |shop| {
        let Shop { client, server, legacy, .. } = &*shop;
        let rules = json!([{ "from": [{ "source": { "serviceAccounts": ["shop/client"] } }] }]);
        shop.enforce(policy(SHOP, "access", json!({ "rules": rules }))).await;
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
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn probes_pass_default_deny_and_strict() {
    in_shop(async |shop| {
        let Shop { client, server, legacy, .. } = &*shop;
        let mut strict = policy(SHOP, "strict", json!({ "mtls": { "mode": "STRICT" } }));
        strict["kind"] = "PeerAuthentication".into();
        shop.enforce(strict).await;
        shop.enforce(policy(SHOP, "access", json!({}))).await;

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

        let refused = eventually("the caller without a sidecar has a row", async || {
            let found = shop.mesh.rbacd(&["decisions", "--cause=plaintext-refused", "-o=json"]).await;
            found.expect_success().json()["decisions"].as_array().filter(|rows| !rows.is_empty()).cloned()
        })
        .await;
        let rows = Vec::from_iter(refused.iter().map(|row| json!([row["workload"], row["port"], row["sourceIp"]])));
        assert_eq!(rows, [json!(["shop/server", DECLARED, legacy.object["status"]["podIP"]])]);
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn known_and_outside_destinations_outlive_rbacd() {
    in_shop(async |shop| {
        let rules = json!([{ "from": [{ "source": { "serviceAccounts": ["shop/client"] } }] }]);
        shop.enforce(policy(SHOP, "access", json!({ "rules": rules }))).await;
        let (known, unknown) = (shop.service("server", 80).await, shop.service("mixed", RAW).await);
        assert_eq!(shop.client.get(&known).await, Allow);
        assert_eq!(shop.server.get(&known).await, Deny);
        shop.mesh.assert_nothing_was_forbidden();
        let gone = shop.mesh.replicas.remove(0);
        gone.process("rbacd").kill().await;

        assert_eq!(arrives(&shop.client, &shop.outside.url(81)).await, Arrives::InPlaintext);
        assert_eq!(arrives(&shop.client, &known).await, Arrives::OverMtls);
        assert_eq!(shop.server.get(&known).await, Deny);
        // Nobody can say whether it is meshed, and a guess could send it in plaintext.
        assert_eq!(shop.client.get(&unknown).await, Closed);
        for pod in [&shop.client, &shop.server] {
            assert!(pod.passes(&pod.object["spec"]["initContainers"][1], "/readinessProbe").await);
        }

        shop.mesh.kubectl(&["delete", "pod", gone.name(), "-n", crate::install::SYSTEM]).await;
        shop.mesh.add_replica().await;
        eventually("the new destination is learnt", async || shop.client.get(&unknown).await == Allow).await;
    });
}
