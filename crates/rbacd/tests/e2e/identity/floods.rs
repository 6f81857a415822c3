//! Strangers flood every TLS port and the agent's at once.

use std::net::IpAddr;

use rbacd_testkit::{Ca, Client, Flood, Identity, Loopback, Verdict, eventually, in_time};
use reqwest::Certificate;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::cluster::Cluster;
use crate::{limits::cap, site::policy, strangers::until_refused};

#[tokio::test(flavor = "multi_thread")]
async fn certificates_pushes_admission_and_status_go_on_under_floods() {
    let host = Loopback::unique();
    let (api, webhooks) = (host.port(15015), host.port(15017));
    let flags = format!("--tls-http-addr={api} --advertise-ip={host} --webhook-addr={webhooks} --sidecar-image=rbacd");
    let cluster = Cluster::start(&flags.split(' ').collect::<Vec<_>>()).await;
    cap(&cluster.rbacd);
    let (roots, source) = (cluster.published_bundle().await, Loopback::unique().ip());
    let https = |from: IpAddr| {
        rbacd_sources::install_crypto_provider();
        let http = reqwest::Client::builder().no_proxy().local_address(from);
        let http = http.tls_certs_only(Certificate::from_pem_bundle(roots.as_bytes()).unwrap());
        http.resolve("rbacd.istio-system.svc", cluster.tls_addr).build().unwrap()
    };
    let (honest, junk) = (https(Loopback::unique().ip()), https(source));

    let plaintext = Client::plaintext().source_ip(source);
    let tls = Client::mtls(&Identity { root_cert: roots.clone(), ..Ca::new().issue_user("nobody") }).source_ip(source);
    let bodies = tls.flood(webhooks, 12, Flood::unfinished_body("/validate", 8_000_000)).await;
    until_refused(&cluster.rbacd, "bytes_in_flight").await;
    let _handshakes = plaintext.flood(cluster.tls_addr, 2_200, "\x16\x03\x01").await;
    until_refused(&cluster.rbacd, "connections").await;

    let review = |object: Value| {
        let kind = json!({"group": "security.istio.io", "version": "v1", "kind": "AuthorizationPolicy"});
        let resource = json!({"group": "security.istio.io", "version": "v1", "resource": "authorizationpolicies"});
        let request = json!({
            "uid": "1", "kind": kind, "resource": resource, "name": "p", "operation": "CREATE", "userInfo": {},
            "object": object, "dryRun": false,
        });
        let review = json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": request});
        in_time("a review", honest.post(format!("https://{webhooks}/validate")).json(&review).send())
    };
    for (action, is_allowed) in [("DENY", true), ("REFUSE", false)] {
        let answer: Value = review(policy("p", action, json!([{}]))).await.unwrap().json().await.unwrap();
        assert_eq!(answer["response"]["allowed"], is_allowed, "{answer}");
    }
    drop(bodies);
    let swelling = policy("p", "DENY", json!(vec![json!({}); 250_000]));
    assert_eq!(review(swelling).await.unwrap().status(), 413);

    let mut tokens = JoinSet::new();
    let sign = "https://rbacd.istio-system.svc:15012/rbacd.identity.v1.CertificateService/Sign";
    for request in [junk.get(format!("https://{api}/v1/proxies")), junk.post(sign).body(vec![0_u8; 5])] {
        for number in 0..100 {
            let request = request.try_clone().unwrap().bearer_auth(format!("junk-{number}"));
            tokens.spawn(async move {
                for _ in 0..100 {
                    let _ = request.try_clone().unwrap().send().await;
                }
            });
        }
    }
    eventually("junk is reviewed", async || cluster.refusals("invalid_token").await > 0.0).await;
    let token = cluster.kubectl("create token orders -n shop").await;
    let status = honest.get(format!("https://{api}/v1/proxies")).bearer_auth(token.trim()).send();
    assert_eq!(in_time("the status", status).await.unwrap().status(), 200);
    let orders = cluster.enrol("orders").await;
    assert!(!orders.process.log().contains("no certificate from"), "{}", orders.process.log());
    drop(tokens);

    let _probes = plaintext.flood(orders.status_addr(), 300, Flood::unfinished_headers("/ready", 60_000)).await;
    assert_eq!(orders.readiness().await, Ok(()));
    cluster.allow(json!({"namespaces": ["bank"]})).await;
    orders.wait_verdict(&orders.identity(), Verdict::Deny).await;
    cluster.rbacd.get_text("/ready").await;
}
