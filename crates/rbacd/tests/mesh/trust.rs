//! Revocation and tenants' status, with the chart's own Service and permissions.

use std::{fs, process::Command};

use rbacd_testkit::{Folder, OpensslCa, Verdict, eventually, isolated, run};
use serde_json::json;

use crate::{
    RBACD,
    install::{Mesh, SYSTEM, pod},
    path,
};

const PORT: u16 = 8080;

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn a_sidecar_does_not_call_a_server_whose_certificate_is_revoked() {
    isolated(async |node| {
        let (mesh, ca) = (Mesh::install(node, 1, &[]).await, OpensslCa::root("root"));
        mesh.apply(&ca.secret(SYSTEM, Some(&ca.list()))).await;
        mesh.replicas[0].process("rbacd").wait_for_log("/cacerts").await;
        mesh.namespace("shop", json!({ "istio-injection": "enabled" })).await;
        let [client, server] = ["client", "server"].map(|name| pod("shop", name, json!({})));
        eventually("the webhook answers under the new root", async || mesh.cluster.admit(&client).await.succeeded())
            .await;
        let (client, server) = tokio::join!(mesh.cluster.run(&client, &[]), mesh.cluster.run(&server, &[PORT]));
        let call = async || client.send("GET", &server.url(PORT)).await.0;
        assert_eq!(call().await, Verdict::Allow);

        // Paused, the agent cannot replace the certificate.
        let agent = server.process("istio-proxy");
        agent.pause().await;
        ca.revoke(&fs::read_to_string(format!("/proc/{}/root/run/rbacd/certs/cert-chain.pem", agent.pid())).unwrap());
        mesh.apply(&ca.secret(SYSTEM, Some(&ca.list()))).await;
        eventually("the caller refuses the server", async || {
            let stats = client.send("GET", "http://127.0.0.1:15000/stats?filter=fail_verify_error").await.1;
            call().await != Verdict::Allow
                && stats.lines().any(|line| line.starts_with("cluster.") && !line.ends_with(": 0"))
        })
        .await;
        agent.resume();
        eventually("the server gets a new certificate", async || call().await == Verdict::Allow).await;
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn sidecars_work_under_a_companys_ca_and_keep_to_its_constraints() {
    isolated(async |node| {
        let arguments = |name: &str, constraints: &str| {
            format!(
                "-newkey rsa:2048 -subj /DC=com/DC=example/CN={name} -addext nameConstraints=critical,{constraints}"
            )
        };
        let root = OpensslCa::root_with(&arguments("root", "excluded;URI:.example.com"));
        let ca = root.intermediate_with(&arguments("mesh", "permitted;URI:cluster.local"));
        let mut mesh = Mesh::install(node, 0, &[]).await;
        mesh.apply(&ca.secret(SYSTEM, None)).await;
        mesh.add_replica().await;
        mesh.namespace("shop", json!({ "istio-injection": "enabled" })).await;
        let [client, server] = ["client", "server"].map(|name| pod("shop", name, json!({})));
        let (client, server) = tokio::join!(mesh.cluster.run(&client, &[]), mesh.cluster.run(&server, &[PORT]));
        let (verdict, body) = client.send("GET", &server.url(PORT)).await;
        assert!(verdict == Verdict::Allow && body.contains("URI=spiffe://cluster.local/ns/shop/sa/default"), "{body}");

        // The CA's key in the wrong hands. The mesh would take this alias for its own trust domain.
        mesh.helm("upgrade", &["--set=meshConfig.trustDomainAliases={other.test}"]).await.expect_success();
        mesh.wait().await;
        let (outsider, files) = (mesh.cluster.node.host().await, Folder::new());
        let refusals = async || {
            let stats = server.send("GET", "http://127.0.0.1:15000/stats?filter=listener.*fail_verify_error").await.1;
            stats.lines().filter(|line| !line.ends_with(": 0")).count()
        };
        for (domain, is_accepted) in [("cluster.local", true), ("other.test", false)] {
            ca.issue(&format!("{domain}/ns/shop/sa/default")).write_to(&files);
            let mut openssl = outsider.command("openssl");
            openssl.current_dir(files.path()).args(["s_client", "-quiet", "-alpn", "istio-http/1.1"]);
            openssl.args(["-cert", "cert-chain.pem", "-cert_chain", "cert-chain.pem", "-key", "key.pem"]);
            openssl.arg(format!("{}:{PORT}", server.ip));
            let answer = run(openssl, "GET / HTTP/1.1\r\nhost: server\r\nconnection: close\r\n\r\n").await;
            assert_eq!(answer.stdout.starts_with("HTTP/1.1 200"), is_accepted, "{answer:?}");
            eventually("Envoy has counted it", async || (refusals().await == 0) == is_accepted).await;
        }

        let unfit = root.intermediate_with(&arguments("other", "permitted;URI:other.test"));
        mesh.apply(&unfit.secret(SYSTEM, None)).await;
        mesh.replicas[0].process("rbacd").wait_for_log("name constraints do not permit spiffe://cluster.local/").await;
        assert!(mesh.metrics().await.contains("rbacd_ca_secret_usable 0"));
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn a_tenant_reads_status_through_the_charts_service() {
    isolated(async |node| {
        let mesh = Mesh::install(node, 1, &[]).await;
        mesh.namespace("shop", json!({ "istio-injection": "enabled" })).await;
        mesh.kubectl(&["apply", "-n=shop", "-f", &path("deploy/tenant-role.yaml")]).await;
        let _orders = mesh.cluster.run(&pod("shop", "orders", json!({})), &[]).await;
        // What the controllers would write. The API server reads one kind or the other, by its version.
        let metadata =
            json!({ "namespace": SYSTEM, "name": "rbacd", "labels": { "kubernetes.io/service-name": "rbacd" } });
        let (ip, ports) = (mesh.replicas[0].ip, json!([{ "name": "https-status", "port": 15015 }]));
        let subsets = json!([{ "addresses": [{ "ip": ip }], "ports": ports }]);
        mesh.apply(&json!({ "apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": subsets })).await;
        let endpoints = json!([{ "addresses": [ip], "conditions": { "ready": true } }]);
        mesh.apply(&json!({
            "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata,
            "addressType": "IPv4", "endpoints": endpoints, "ports": ports,
        }))
        .await;

        let mut command = Command::new(RBACD);
        command.env_clear().env("KUBECONFIG", mesh.cluster.kube.kubeconfig_for("shop", "policy-deployer").await);
        command.args(["status", "--kube", "-o=json"]);
        assert_eq!(run(command, "").await.expect_success().json()["proxies"][0]["workload"], "shop/orders");
        mesh.assert_nothing_was_forbidden();
    });
}
