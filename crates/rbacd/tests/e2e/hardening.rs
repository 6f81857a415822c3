//! Ways round a valid policy, on real Envoy. The differential test has many more spellings.

use rbacd_testkit::{Ca, Client, Envoy, Folder, JwtIssuer, Request, Verdict};
use serde_json::{Value, json};

use crate::{
    own_listeners,
    site::{HTTP, SNIFFED, Site, TCP, paths, policy, resource},
};

/// Behind a listener of the user's own that sets nothing.
async fn envoy_with_defaults(site: &Site) -> Envoy {
    let mut bootstrap = own_listeners::bootstrap(site).await;
    let manager = &mut bootstrap["static_resources"]["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"];
    manager
        .as_object_mut()
        .unwrap()
        .retain(|key, _| ["@type", "stat_prefix", "http_filters", "route_config"].contains(&&**key));
    let envoy = Envoy::start(&bootstrap).await;
    site.wait().await;
    envoy
}

fn from_office() -> Value {
    policy("office", "ALLOW", json!([{"from": [{"source": {"remoteIpBlocks": ["192.0.2.0/24"]}}]}]))
}

fn forwarded() -> Request {
    Request::get("/").header("x-forwarded-for", "192.0.2.7")
}

#[tokio::test]
async fn an_odd_path_that_is_not_blocked_arrives_as_it_was_sent() {
    let site = Site::start(&[policy("admin", "DENY", paths(&["/admin/*"]))]).await;
    let _envoy = site.envoy(&[]).await;
    let reply = Client::plaintext().get(site.host.proxy(HTTP), "/files//a%2Fb;v=2%2F3").await;
    assert_eq!(reply.json()["path"], "/files//a%2Fb;v=2%2F3");
    assert_eq!(site.host.get("/admin;v=2%2Fusers").await, Verdict::Deny);
}

#[tokio::test]
async fn a_callers_own_client_certificate_header_is_dropped() {
    let (site, ca, certs) = (Site::start(&[]).await, Ca::new(), Folder::new());
    ca.issue("cluster.local/ns/shop/sa/orders").write_to(&certs);
    let _envoy = site.envoy(&["--cert-dir", certs.as_str()]).await;
    let forged = Request::get("/").header("x-forwarded-client-cert", "URI=spiffe://cluster.local/ns/ops/sa/root");
    let reply = Client::mtls(&ca.issue("cluster.local/ns/web/sa/front")).send(site.host.proxy(HTTP), &forged).await;
    let seen = reply.json()["headers"]["x-forwarded-client-cert"].to_string();
    assert!(seen.contains("URI=spiffe://cluster.local/ns/web/sa/front") && !seen.contains("root"), "{seen}");
}

#[tokio::test]
async fn disguised_http_does_not_skip_a_required_token() {
    let issuer = JwtIssuer::new("login");
    let rules = json!({"jwtRules": [{"issuer": "login", "jwks": issuer.jwks(), "presence": "REQUIRED"}]});
    let site = Site::start(&[resource("RequestAuthentication", "login", rules)]).await;
    let _envoy = site.envoy(&[]).await;
    let mut sniffed = Client::plaintext().tcp(site.host.proxy(SNIFFED)).await;
    assert_eq!(sniffed.answer_to(b"\r\nGET / HTTP/1.1\r\nhost: a\r\n\r\n").await, Verdict::Closed);
    assert_eq!(Client::plaintext().tcp(site.host.proxy(TCP)).await.round_trip().await, Verdict::Allow);
}

#[tokio::test]
async fn envoys_defaults_let_no_unnormalised_path_through() {
    let site = Site::start(&[policy("admin", "DENY", paths(&["/admin/*", "/a%7Cb"]))]).await;
    let _envoy = envoy_with_defaults(&site).await;
    for path in ["/x/../admin/a", "/./admin/a", "/%61dmin/a", "/admin\\a", "/x/%2e%2e/admin/a", "/a|b", "//admin/a"] {
        assert_eq!(site.host.get(path).await, Verdict::Deny, "{path}");
    }
    for path in ["/", "/a%20b", "/a..b/.c", "/a%2Fb", "/x?q=../%61|"] {
        assert_eq!(site.host.get(path).await, Verdict::Allow, "{path}");
    }
}

#[tokio::test]
async fn envoys_defaults_let_no_lower_case_method_through() {
    let site =
        Site::start(&[policy("delete", "DENY", json!([{"to": [{"operation": {"methods": ["DELETE"]}}]}]))]).await;
    let _envoy = envoy_with_defaults(&site).await;
    let http2 = Client::plaintext().http2(site.host.proxy(HTTP)).await;
    assert_eq!(http2.send(&Request::new("delete", "/")).await.verdict(), Verdict::Deny);
    assert_eq!(http2.send(&Request::get("/")).await.verdict(), Verdict::Allow);
}

#[tokio::test]
async fn envoys_defaults_let_no_forged_address_through() {
    let site = Site::start(&[from_office()]).await;
    let _envoy = envoy_with_defaults(&site).await;
    assert_eq!(Client::plaintext().send(site.host.proxy(HTTP), &forwarded()).await.verdict(), Verdict::Deny);
}

#[tokio::test]
async fn envoys_defaults_do_not_undo_a_workloads_zero_trusted_hops() {
    let site = Site::start(&[from_office()]).await;
    let mut workload = crate::site::workload();
    workload[0]["metadata"]["annotations"] = json!({"rbacd.io/trusted-proxy-hops": "0"});
    site.folder.write("workload.json", crate::site::list(&workload));
    let _envoy = envoy_with_defaults(&site).await;
    assert_eq!(Client::plaintext().send(site.host.proxy(HTTP), &forwarded()).await.verdict(), Verdict::Deny);
}
