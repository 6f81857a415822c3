use std::path::Path;

use rbacd_testkit::{Ca, Client, Folder, Kube, Output, Pod, Rbacd, Request, eventually, in_time};
use reqwest::{Certificate, RequestBuilder};
use serde_json::{Value, json};

use super::fleet::{Fleet, SYSTEM, TLS_PORT, deploy};
use crate::site::{RBACD, list, policy};

pub async fn run_as(kubeconfig: &Path, args: &str) -> Output {
    Rbacd::new(RBACD).env("KUBECONFIG", kubeconfig).run(&args.split(' ').chain(["--kube"]).collect::<Vec<_>>()).await
}

pub async fn proxies_seen_by(kubeconfig: &Path) -> usize {
    run_as(kubeconfig, "status -o=json").await.expect_success().json()["proxies"].as_array().unwrap().len()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tenant_sees_only_its_namespace() {
    let fleet = &Fleet::guarded().await;
    let (kube, role) = (&fleet.kube, deploy("tenant-role.yaml").display().to_string());
    kube.create_pod(&Pod::new("other", "orders-9")).await;
    for namespace in ["shop", "other"] {
        kube.kubectl(&["apply", "-n", namespace, "-f", &role], "").await.expect_success();
    }
    let owner = kube.kubeconfig_for("shop", "policy-deployer").await;
    assert_eq!(proxies_seen_by(&owner).await, 2);
    assert!(run_as(&owner, "wait shop/guard --timeout=100s").await.expect_success().stdout.contains("2 of 2"));

    let stranger = kube.kubeconfig_for("other", "policy-deployer").await;
    assert_eq!(proxies_seen_by(&stranger).await, 0);
    let refusal = run_as(&stranger, "status -n=shop").await.expect_code(1).stderr;
    assert!(refusal.contains("may not list AuthorizationPolicies in \"shop\""), "{refusal}");

    let (api, token) = (Caller::new(fleet).await, token(fleet, "other", "policy-deployer").await);
    let ask = async |request: RequestBuilder| send(request.bearer_auth(&token)).await;
    assert_eq!(ask(api.get("/debug/syncz")).await, (200, "[]".to_owned()));
    assert_eq!(ask(api.post("/v1/rollout", json!({"policies": ["shop/guard"]}))).await.0, 403);
    assert_eq!(ask(api.post("/v1/explain", json!({"workload": "shop/orders-0", "port": 80}))).await.0, 403);
    assert_eq!(ask(api.post("/v1/explain", json!({"workload": "other/orders-9", "port": 80}))).await.0, 200);
    for route in ["/internal/v1/proxies", "/internal/v1/evidence"] {
        assert_eq!(ask(api.post(route, json!({})).header("x-rbacd-replica", "replica-0")).await.0, 403, "{route}");
    }
    assert_eq!(ask(api.post("/internal/v1/ranges", json!([])).header("x-rbacd-replica", "replica-0")).await.0, 403);
    for request in
        [api.post("/v1/rollout", json!({})), api.post("/v1/explain", json!({"workload": "other/orders-0", "port": 80}))]
    {
        let (_, body) = ask(request).await;
        assert!(!body.contains("shop") && !body.contains("\"affected\":2"), "{body}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_tenant_learns_nothing_of_root_policies() {
    let fleet = &Fleet::guarded().await;
    fleet.kubectl(&format!("apply -f {}", deploy("tenant-role.yaml").display())).await.expect_success();
    let in_root = |name: &str, action: &str, rules: Value| {
        let mut policy = policy(name, action, rules);
        policy["metadata"]["namespace"] = "istio-system".into();
        policy
    };
    let by_header = json!([{"when": [{"key": "request.headers[x-quince]", "values": ["quince"]}]}]);
    let invalid =
        in_root("quince-invalid", "DENY", json!([{"to": [{"operation": {"ports": ["quince"], "paths": ["/q"]}}]}]));
    let lockdown = policy("lockdown", "DENY", json!([{}]));
    fleet.kube.create_namespace("istio-system").await;
    fleet.kube.apply(&list(&[in_root("quince", "ALLOW", by_header), invalid])).await;
    let (api, tenant) = (Caller::new(fleet).await, token(fleet, "shop", "policy-deployer").await);
    let admin = token(fleet, SYSTEM, "rbacd-status").await;
    // Asking records the revision.
    assert_eq!(send(api.get("/v1/history?namespace=shop").bearer_auth(&tenant)).await.0, 200);
    fleet.kube.apply(&lockdown.to_string()).await;
    fleet.gate("ap/lockdown").await;
    let reaches_out = async || {
        let status = &fleet.kube.get(&["ap/quince", "-n=istio-system"]).await["status"];
        Some(status.to_string()).filter(|text| text.contains("Lagging"))
    };
    fleet.proxies[0].1.process().pause().await;
    let edit = r#"{"spec": {"rules": [{"when": [{"key": "request.headers[x-quince]", "values": ["quince-2"]}]}]}}"#;
    fleet
        .kube
        .kubectl(&["patch", "ap/quince", "-n=istio-system", "--type=merge", "-p", edit], "")
        .await
        .expect_success();
    assert!(!eventually("the root policy lags", reaches_out).await.contains("shop"));
    fleet.proxies[0].1.process().resume();
    fleet.all_are_synced().await;

    for (request, status) in [
        (api.get("/v1/proxies"), 200),
        (api.get("/page/view"), 200),
        (api.get("/v1/rollback-plan?namespace=shop"), 200),
        (api.post("/v1/rollout", json!({})), 200),
        (api.post("/v1/explain", json!({"workload": "shop/orders-0", "port": 80})), 200),
    ] {
        let ask = async |token: &str| send(request.try_clone().unwrap().bearer_auth(token)).await;
        eventually(&format!("{request:?} tells an administrator"), async || ask(&admin).await.1.contains("quince"))
            .await;
        let (code, body) = ask(&tenant).await;
        assert!(code == status && !body.contains("quince"), "{request:?}: {code} {body}");
    }
    fleet.kube.kubectl(&["delete", "ap", "--all", "-n=istio-system"], "").await.expect_success();
    fleet.kubectl("delete ap/lockdown").await.expect_success();
    fleet.all_are_synced().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_certificate_is_enough() {
    let (users, files) = (Ca::new(), Folder::new());
    let flag = format!("--client-ca-file={}", files.write("users.pem", users.root_cert()).display());
    let fleet = Fleet::start(Kube::start_with(&[&flag]).await).await;
    let kubeconfig = fleet.kube.kubeconfig_with(&users.issue_user("operator"));
    fleet
        .kubectl("create clusterrolebinding operator --clusterrole=cluster-admin --user=operator")
        .await
        .expect_success();
    eventually("the operator is let in", async || proxies_seen_by(&kubeconfig).await == 2).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn no_route_answers_without_a_good_token() {
    let fleet = &Fleet::guarded().await;
    let (api, good) = (Caller::new(fleet).await, token(fleet, SYSTEM, "rbacd-status").await);
    let relayed = "/apis/status.rbacd.io/v1/servers/rbacd/proxy/v1/proxies";
    let posts = ["/v1/rollout", "/v1/explain", "/internal/v1/proxies", "/internal/v1/evidence"]
        .map(|route| api.post(route, json!({})));
    for request in posts.into_iter().chain(["/v1/proxies", "/debug/syncz", relayed].map(|route| api.get(route))) {
        let copy = || request.try_clone().unwrap();
        for attempt in [
            copy().header("x-remote-user", "admin"),
            copy().bearer_auth(fleet.kube.expired(&good)),
            copy().header("x-rbacd-replica-key", "0"),
        ] {
            assert_eq!(send(attempt).await.0, 401, "{request:?}");
        }
    }
    for request in [api.get("/ready"), api.get("/metrics"), api.get("/v1/proxies").bearer_auth(&good)] {
        assert_eq!(send(request).await.0, 200);
    }
    let as_replica = api.post("/internal/v1/proxies", json!({})).header("x-rbacd-replica", "replica-0");
    assert_eq!(send(as_replica.bearer_auth(&good)).await.0, 403);
    let from_elsewhere = Request::get("/v1/proxies").host("rbacd.example").bearer(&good);
    assert_eq!(Client::plaintext().send(fleet.replicas[0].http_addr(), &from_elsewhere).await.status(), Some(403));
    assert!(!fleet.replicas[0].process().log().contains(&good));
}

async fn token(fleet: &Fleet, namespace: &str, account: &str) -> String {
    fleet
        .kube
        .kubectl(&["create", "token", account, "-n", namespace], "")
        .await
        .expect_success()
        .stdout
        .trim()
        .to_owned()
}

/// For the TLS port of the first replica.
struct Caller {
    http: reqwest::Client,
    base: String,
}

impl Caller {
    async fn new(fleet: &Fleet) -> Self {
        rbacd_sources::install_crypto_provider();
        let map = fleet.kube.get(&["configmap/rbacd-root-cert", "-n", SYSTEM]).await;
        let roots = Certificate::from_pem_bundle(map["data"]["root-cert.pem"].as_str().unwrap().as_bytes()).unwrap();
        let http = reqwest::Client::builder().no_proxy().tls_certs_only(roots).build().unwrap();
        Self { http, base: format!("https://{}:{TLS_PORT}", fleet.replicas[0].http_addr().ip()) }
    }

    fn get(&self, route: &str) -> RequestBuilder {
        self.http.get(format!("{}{route}", self.base))
    }

    fn post(&self, route: &str, body: Value) -> RequestBuilder {
        self.http.post(format!("{}{route}", self.base)).json(&body)
    }
}

async fn send(request: RequestBuilder) -> (u16, String) {
    let response = in_time("an answer", request.send()).await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}
