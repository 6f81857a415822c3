//! `rbacd cert`.

use std::{fs, os::unix::fs::PermissionsExt, process::Command};

use rbacd_testkit::{App, Client, Envoy, Folder, Loopback, Rbacd, Verdict, eventually, run};

use super::{identity_in, read};

pub const MANIFESTS: &str = "
apiVersion: v1
kind: Pod
metadata: {name: orders, namespace: shop}
spec: {containers: [{name: app, image: app, ports: [{name: http, containerPort: 8080}]}]}
---
apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: client-only, namespace: shop}
spec: {rules: [{from: [{source: {serviceAccounts: [client]}}]}]}
";

#[tokio::test]
async fn lab_certificates_work_with_envoy_and_can_be_reissued() {
    let (policies, lab, host) = (Folder::new(), Folder::new(), Loopback::unique());
    policies.write("shop.yaml", MANIFESTS);
    let rbacd = Rbacd::new(env!("CARGO_BIN_EXE_rbacd")).files(policies.path()).start().await;
    let issue = async |name: &str| {
        let (ca_dir, cert_dir) = (format!("{}/ca", lab.as_str()), format!("{}/{name}", lab.as_str()));
        rbacd
            .run(&["cert", &format!("shop/{name}"), "--ca-dir", &ca_dir, "--cert-dir", &cert_dir])
            .await
            .expect_success();
        identity_in(cert_dir.as_ref())
    };
    let (orders, client, stranger) = tokio::join!(issue("orders"), issue("client"), issue("stranger"));
    for key in ["ca/ca-key.pem", "orders/key.pem"] {
        assert_eq!(fs::metadata(lab.path().join(key)).unwrap().permissions().mode() & 0o777, 0o600);
    }

    let _app = App::http(host.port(8080)).await;
    let (listen, cert_dir) = (format!("{}=8080", host.port(8443)), format!("{}/orders", lab.as_str()));
    let args =
        ["--workload", "shop/orders", "--listen", &listen, "--app-host", &host.to_string(), "--cert-dir", &cert_dir];
    let _envoy = Envoy::start(&rbacd.bootstrap(&args).await).await;
    assert_eq!(Client::mtls(&client).get(host.port(8443), "/").await.verdict(), Verdict::Allow);
    assert_eq!(Client::mtls(&stranger).get(host.port(8443), "/").await.verdict(), Verdict::Deny);

    issue("orders").await;
    let reissued = issue("orders").await;
    assert_ne!(reissued.key, orders.key);
    let is_served =
        async || Client::mtls(&client).http1(host.port(8443)).await.server_certificate().unwrap().belongs_to(&reissued);
    eventually("Envoy serves the new certificate", is_served).await;
    assert_eq!(fs::read_dir(&cert_dir).unwrap().count(), 6, "three names, the link to them and two versions");
}

/// The kernel kills a process that writes past its file size limit, as abruptly as `kill -9` and at a known place.
#[tokio::test]
async fn a_killed_cert_leaves_everything_whole() {
    let lab = Folder::new();
    let (ca_dir, cert_dir) = (lab.path().join("ca"), lab.path().join("orders"));
    let issue = async |most_bytes: &str| {
        let mut command = Command::new("prlimit");
        command.args([
            "--core=0",
            &format!("--fsize={most_bytes}"),
            env!("CARGO_BIN_EXE_rbacd"),
            "cert",
            "shop/orders",
        ]);
        command.arg("--ca-dir").arg(&ca_dir).arg("--cert-dir").arg(&cert_dir);
        run(command, "").await.code
    };
    for most_bytes in ["0", "100", "400"] {
        assert_eq!(issue(most_bytes).await, None, "a signal ends it");
        assert!(!ca_dir.exists() && !cert_dir.exists());
    }
    assert_eq!(issue("unlimited").await, Some(0));
    let first = identity_in(&cert_dir);
    for most_bytes in ["0", "100", "400"] {
        assert_eq!(issue(most_bytes).await, None, "a signal ends it");
        let now = identity_in(&cert_dir);
        assert!(now.key == first.key && now.cert_chain == first.cert_chain);
    }
    assert_eq!(issue("unlimited").await, Some(0));
    assert_eq!(identity_in(&cert_dir).root_cert, first.root_cert);
    assert_eq!(fs::read_dir(&cert_dir).unwrap().count(), 6, "what the killed ones left is cleared away");
}

#[tokio::test]
async fn cert_never_damages_a_ca() {
    let (rbacd, ca, out) = (Rbacd::new(env!("CARGO_BIN_EXE_rbacd")), Folder::new(), Folder::new());
    let issue = async |account, cert_dir: &Folder| {
        rbacd.run(&["cert", account, "--ca-dir", ca.as_str(), "--cert-dir", cert_dir.as_str()]).await
    };
    for account in ["orders", "shop/a/b", "shop/", "../x"] {
        issue(account, &out).await.expect_code(2);
    }
    assert_eq!(fs::read_dir(ca.path()).unwrap().count(), 0);

    rbacd.run(&["cert", "--ca-dir", ca.as_str()]).await.expect_success();
    let chain = read(ca.path().join("cert-chain.pem"));
    assert!(issue("shop/orders", &ca).await.expect_code(1).stderr.contains("holds a CA"));
    ca.remove("ca-key.pem");
    assert!(issue("shop/orders", &out).await.expect_code(1).stderr.contains("ca-key.pem is missing"));
    assert_eq!(read(ca.path().join("cert-chain.pem")), chain);
}
