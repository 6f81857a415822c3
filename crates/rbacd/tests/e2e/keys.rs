//! Fetched JWT keys across restarts, and the URLs that a tenant may not use.

use rbacd_testkit::{
    Client, Envoy, JwtIssuer, Kube, Loopback, MockReply, MockServer, Rbacd, Request, Verdict, eventually,
};
use serde_json::{Value, json};

use crate::site::{HTTP, Host, RBACD, Site, cluster, list, policy, pushes, resource};

struct Issuer {
    server: MockServer,
    signer: JwtIssuer,
}

impl Issuer {
    async fn start() -> Self {
        let (server, signer) = (MockServer::start(Loopback::unique().port(0)).await, JwtIssuer::new("https://a.test"));
        server.set("/keys", MockReply::ok(signer.jwks()));
        Self { server, signer }
    }

    fn policies(&self) -> [Value; 2] {
        let needs_token = policy("login", "ALLOW", json!([{"from": [{"source": {"requestPrincipals": ["*"]}}]}]));
        [needs_token, keys_from("tokens", &self.server.url("/keys"))]
    }

    fn request(&self) -> Request {
        Request::get("/").bearer(&self.signer.token(&json!({"sub": "ana"})))
    }
}

fn keys_from(name: &str, url: &str) -> Value {
    resource("RequestAuthentication", name, json!({"jwtRules": [{"issuer": "https://a.test", "jwksUri": url}]}))
}

async fn key_sets_in_state(rbacd: &Rbacd, state: &str, count: usize) -> Vec<Value> {
    eventually(&format!("{count} key sets are {state}"), async || {
        let sets = rbacd.get_json("/v1/proxies").await["keySets"].as_array().cloned().unwrap_or_default();
        if sets.len() == count && sets.iter().all(|set| set["state"] == state) { Ok(sets) } else { Err(sets) }
    })
    .await
}

async fn stored(kube: &Kube) -> Vec<Value> {
    let maps = kube.get(&["configmaps", "-n", "istio-system", "-l", "rbacd.io/key-set"]).await;
    maps["items"].as_array().cloned().unwrap_or_default()
}

#[tokio::test]
async fn keys_survive_a_restart_while_their_issuer_is_down() {
    let issuer = Issuer::start().await;
    let mut site = Site::start(&issuer.policies()).await;
    let (_envoy, request) = (site.envoy(&[]).await, issuer.request());
    issuer.server.stop().await;
    site.rbacd.restart().await;
    key_sets_in_state(&site.rbacd, "stale", 1).await;
    site.wait().await;
    assert_eq!(pushes(&site.rbacd).await, 0.0);
    assert_eq!(Client::plaintext().send(site.host.proxy(HTTP), &request).await.verdict(), Verdict::Allow);
}

#[tokio::test]
async fn a_new_replica_gets_the_keys_of_an_issuer_that_is_down() {
    let (issuer, host) = (Issuer::start().await, Host::start().await);
    let kube = cluster(&issuer.policies()).await;
    kube.create_namespace("istio-system").await;
    let first = Rbacd::new(RBACD).kube(kube.kubeconfig()).start().await;
    eventually("the keys are stored", async || stored(&kube).await.len() == 1).await;
    first.kill().await;
    let request = issuer.request();
    issuer.server.stop().await;

    let second = Rbacd::new(RBACD).kube(kube.kubeconfig()).start().await;
    let _envoy = Envoy::start(&host.bootstrap(&second, &[]).await).await;
    key_sets_in_state(&second, "stale", 1).await;
    second.run(&["wait", "--timeout=100s"]).await.expect_success();
    assert_eq!(Client::plaintext().send(host.proxy(HTTP), &request).await.verdict(), Verdict::Allow);
}

#[tokio::test]
async fn keys_that_cannot_be_stored_are_served_with_a_warning() {
    let issuer = Issuer::start().await;
    issuer.server.set("/symmetric", MockReply::ok(r#"{"keys": [{"kty": "oct", "k": "c2VjcmV0"}]}"#));
    let kube = cluster(&issuer.policies()).await;
    kube.create_service_account("istio-system", "reader").await;
    for command in [
        "create clusterrole reader --verb=list,watch --resource=*.*",
        "create clusterrolebinding reader --clusterrole=reader --serviceaccount=istio-system:reader",
    ] {
        kube.kubectl(&command.split(' ').collect::<Vec<_>>(), "").await.expect_success();
    }
    let reader = Rbacd::new(RBACD).kube(kube.kubeconfig_for("istio-system", "reader").await).start().await;
    key_sets_in_state(&reader, "fresh", 1).await;
    eventually("a warning", async || reader.process().log().contains("not survive a restart: configmaps")).await;

    kube.apply(&list(&[keys_from("symmetric", &issuer.server.url("/symmetric"))])).await;
    let admin = Rbacd::new(RBACD).kube(kube.kubeconfig()).start().await;
    key_sets_in_state(&admin, "fresh", 2).await;
    eventually("a warning", async || admin.process().log().contains("private or symmetric")).await;
    eventually("the public keys are stored", async || !stored(&kube).await.is_empty()).await;
    assert!(!json!(stored(&kube).await).to_string().contains("c2VjcmV0"));
}

#[tokio::test]
async fn rbacds_own_api_refuses_a_key_fetch_by_any_route() {
    let (site, server) = (Site::start(&[]).await, MockServer::start(Loopback::unique().port(0)).await);
    let own = format!("http://{}/v1/proxies", site.rbacd.http_addr());
    server.set("/moved", MockReply::redirect(&own));
    server.set("/.well-known/openid-configuration", MockReply::ok(json!({"jwks_uri": own}).to_string()));
    let discovered = resource("RequestAuthentication", "discovered", json!({"jwtRules": [{"issuer": server.url("")}]}));
    site.write(&[keys_from("direct", &own), keys_from("redirected", &server.url("/moved")), discovered]);
    eventually("each fetch is refused", async || {
        let sets = key_sets_in_state(&site.rbacd, "unavailable", 3).await;
        let is_refused = |set: &Value| set["lastError"].as_str().is_some_and(|error| error.contains("403 Forbidden"));
        if sets.iter().all(is_refused) { Ok(()) } else { Err(sets) }
    })
    .await;
}
