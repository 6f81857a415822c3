//! A tenant's `--kube`, through the API server's aggregation layer.

use rbacd_testkit::{Ca, Client, Folder, Identity, Kube, Request, eventually};
use serde_json::json;

use super::{
    access::{proxies_seen_by, run_as},
    fleet::{Fleet, SYSTEM, TLS_PORT, deploy},
};

const API_SERVICE: &str = "apiservice/v1.status.rbacd.io";
const PROXIES: &str = "/apis/status.rbacd.io/v1/servers/rbacd/proxy/v1/proxies";

async fn start(kube: Kube) -> Fleet {
    let fleet = Fleet::start(kube).await;
    fleet.kubectl(&format!("apply -f {}", deploy("tenant-role.yaml").display())).await.expect_success();
    fleet
}

async fn is_registered(kube: &Kube) -> bool {
    kube.kubectl(&["get", API_SERVICE], "").await.succeeded()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tenant_with_only_a_client_certificate_sees_its_namespace() {
    let (users, files) = (Ca::new(), Folder::new());
    let flag = format!("--client-ca-file={}", files.write("users.pem", users.root_cert()).display());
    let fleet = start(Kube::start_with(&[&flag]).await).await;
    let kubeconfig = fleet.kube.kubeconfig_with(&users.issue_user("tenant"));
    assert_eq!(proxies_seen_by(&kubeconfig).await, 0);
    let refusal = run_as(&kubeconfig, "status -n=shop").await.expect_code(1).stderr;
    assert!(refusal.contains("tenant may not list AuthorizationPolicies in \"shop\""), "{refusal}");

    // Through a group, which the API server passes on in a header of its own.
    fleet.kubectl("create rolebinding all --role=policy-author --group=system:authenticated").await.expect_success();
    eventually("the tenant sees its proxies", async || proxies_seen_by(&kubeconfig).await == 2).await;
    fleet.guard("/other").await;
    assert!(run_as(&kubeconfig, "wait shop/guard --timeout=100s").await.expect_success().stdout.contains("2 of 2"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tenants_token_never_reaches_rbacd() {
    let files = Folder::new();
    let rules = json!([{"level": "Metadata", "resources": [{"group": "authentication.k8s.io"}]}]);
    let policy =
        files.write("audit", json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules}).to_string());
    let log = files.path().join("log");
    let flags = [format!("--audit-policy-file={}", policy.display()), format!("--audit-log-path={}", log.display())];
    let fleet = start(Kube::start_with(&[&flags[0], &flags[1]]).await).await;
    let reviews = || std::fs::read_to_string(&log).unwrap_or_default().matches("/tokenreviews").count();

    assert_eq!(proxies_seen_by(&fleet.kube.kubeconfig_for("shop", "policy-deployer").await).await, 2);
    assert_eq!(reviews(), 0);
    assert_eq!(proxies_seen_by(fleet.kube.kubeconfig()).await, 2);
    assert!(reviews() > 0, "the administrator's token for status alone is reviewed");
}

#[tokio::test(flavor = "multi_thread")]
async fn only_the_api_server_can_name_a_user() {
    let fleet = start(Kube::start().await).await;
    let map = fleet.kube.get(&["configmap/rbacd-root-cert", "-n", SYSTEM]).await;
    let status = async |identity: Identity, route: &str| {
        let root_cert = map["data"]["root-cert.pem"].as_str().unwrap().to_owned();
        let request = Request::get(route).header("x-remote-user", "admin").header("x-remote-group", "system:masters");
        let client = Client::mtls(&Identity { root_cert, ..identity }).alpn(&["http/1.1"]);
        client.send((fleet.replicas[0].http_addr().ip(), TLS_PORT).into(), &request).await.status()
    };
    let front_proxy = fleet.kube.front_proxy_ca();
    assert_eq!(status(front_proxy.issue_user("front-proxy"), PROXIES).await, Some(200));
    assert_eq!(status(front_proxy.issue_user("front-proxy"), "/v1/proxies").await, Some(401));
    assert_eq!(status(front_proxy.issue_user("another"), PROXIES).await, Some(401));
    assert_eq!(status(Ca::new().issue_user("front-proxy"), PROXIES).await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_api_service_exists_only_while_it_is_needed() {
    let mut fleet = start(Kube::start().await).await;
    assert_eq!(proxies_seen_by(fleet.kube.kubeconfig()).await, 2);
    assert!(!is_registered(&fleet.kube).await, "an administrator needs none");

    let tenant = fleet.kube.kubeconfig_for("shop", "policy-deployer").await;
    assert_eq!(proxies_seen_by(&tenant).await, 2);
    let owner = &fleet.kube.get(&[API_SERVICE]).await["metadata"]["ownerReferences"][0];
    assert_eq!(owner["uid"], fleet.kube.get(&["validatingwebhookconfiguration/rbacd"]).await["metadata"]["uid"]);
    let discovers = async || fleet.kubectl("get --raw=/apis/status.rbacd.io/v1").await.succeeded();
    eventually("discovery works", async || {
        discovers().await && fleet.kube.kubectl(&["api-resources"], "").await.succeeded()
    })
    .await;

    fleet
        .kubectl(&format!("annotate --overwrite {API_SERVICE} rbacd.io/expires=2020-01-01T00:00:00Z"))
        .await
        .expect_success();
    fleet.replicas[1].restart().await;
    eventually("it is removed once it has expired", async || !is_registered(&fleet.kube).await).await;

    run_as(&tenant, "status").await.expect_success();
    assert!(is_registered(&fleet.kube).await);
    assert!(fleet.replicas[0].process().terminate().await.success());
    assert!(!is_registered(&fleet.kube).await, "a replica that stops removes it");
}
