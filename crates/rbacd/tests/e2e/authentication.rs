//! Certificates, tokens and external authorizers.

use rbacd_testkit::{
    APPROVAL_HEADER, Authorizer, Ca, Client, Envoy, Folder, JwtIssuer, MockReply, MockServer, Request, Verdict,
    eventually,
    static_config::{cluster, credentials, extension, socket},
};
use serde_json::{Value, json};

use crate::site::{HTTP, Site, TCP, list, paths, policy, proxy_in_state, pushes, resource, workload};

fn strict() -> Value {
    resource("PeerAuthentication", "mode", json!({"mtls": {"mode": "STRICT"}}))
}

async fn send(site: &Site, request: Request) -> Verdict {
    Client::plaintext().send(site.host.proxy(HTTP), &request).await.verdict()
}

#[tokio::test]
async fn the_longest_names_work_and_certificates_rotate_without_a_restart() {
    let (namespace, account) = ("n".repeat(63), vec!["a".repeat(62); 4].join(".") + "bb");
    let site = Site::start(&[policy(
        "caller",
        "ALLOW",
        json!([{"from": [{"source": {"serviceAccounts": [format!("{namespace}/{account}")]}}]}]),
    )])
    .await;
    let (ca, certs) = (Ca::new(), Folder::new());
    ca.issue("cluster.local/ns/shop/sa/orders").write_to(&certs);
    let _envoy = site.envoy(&["--cert-dir", certs.as_str()]).await;
    let principal = format!("cluster.local/ns/{namespace}/sa/{account}");
    let address = site.host.proxy(HTTP);
    let mut open = Client::mtls(&ca.issue(&principal)).http1(address).await;
    assert_eq!(open.get("/").await.verdict(), Verdict::Allow);
    assert_eq!(Client::mtls(&ca.issue(&format!("{principal}x"))).get(address, "/").await.verdict(), Verdict::Deny);

    let new_ca = Ca::new();
    new_ca.issue("cluster.local/ns/shop/sa/orders").write_to(&certs);
    let caller = Client::mtls(&new_ca.issue(&principal));
    eventually("the new root is in use", async || caller.get(address, "/").await.verdict() == Verdict::Allow).await;
    assert_eq!(open.get("/").await.verdict(), Verdict::Allow);

    // Not every tool writes by rename.
    let overwritten = new_ca.issue("cluster.local/ns/shop/sa/orders");
    std::fs::write(certs.path().join("key.pem"), &overwritten.key).unwrap();
    std::fs::write(certs.path().join("cert-chain.pem"), &overwritten.cert_chain).unwrap();
    eventually("the overwritten certificate is in use", async || {
        caller.http1(address).await.server_certificate().is_some_and(|certificate| certificate.belongs_to(&overwritten))
    })
    .await;
}

#[tokio::test]
async fn strict_takes_effect_on_open_plaintext_connections_and_without_certificates() {
    let site = Site::start(&[]).await;
    let _envoy = site.envoy(&[]).await;
    let mut open = Client::plaintext().http1(site.host.proxy(HTTP)).await;
    assert_eq!(open.get("/").await.verdict(), Verdict::Allow);
    site.apply(&[strict()]).await;
    assert_eq!(open.get("/").await.verdict(), Verdict::Deny);
    assert_eq!(Client::plaintext().tcp(site.host.proxy(TCP)).await.round_trip().await, Verdict::Closed);
    assert!(proxy_in_state(&site.rbacd, "SYNCED").await["message"].as_str().unwrap().contains("--cert-dir"));
}

#[tokio::test]
async fn missing_certificates_are_an_error_even_after_a_restart() {
    let mut site = Site::start(&[]).await;
    let empty = Folder::new();
    let _envoy = Envoy::spawn(&site.host.bootstrap(&site.rbacd, &["--cert-dir", empty.as_str()]).await).await;
    for _ in 0..2 {
        assert_eq!(proxy_in_state(&site.rbacd, "ERROR").await["types"]["sds"]["state"], "ERROR");
        site.rbacd.restart().await;
    }
}

#[tokio::test]
async fn fetched_keys_check_tokens_and_a_bad_key_server_blocks_no_edit() {
    let needs_token = policy("login", "ALLOW", json!([{"from": [{"source": {"requestPrincipals": ["*"]}}]}]));
    let mut site = Site::start(std::slice::from_ref(&needs_token)).await;
    let server = MockServer::start(site.host.ip.port(8443)).await;
    let issuer = JwtIssuer::new(&server.url(""));
    server
        .set("/.well-known/openid-configuration", MockReply::ok(json!({"jwks_uri": server.url("/keys")}).to_string()));
    server.set("/keys", MockReply::ok(issuer.jwks()));
    server.set("/hanging", MockReply::hang());
    server.set(
        "/unusable",
        MockReply::ok(r#"{"keys": [{"kty": "RSA"}, {"kty": "EC", "crv": "P-256", "x": "AA", "y": "AA"}]}"#),
    );
    let rules = |rule: Value| resource("RequestAuthentication", "tokens", json!({"jwtRules": [rule]}));
    let token = issuer.token(&json!({"sub": "ana", "team": "red"}));
    let _envoy = site.envoy(&[]).await;

    let outputs = json!([{"header": "x-team", "claim": "team"}]);
    site.apply(&[needs_token.clone(), rules(json!({"issuer": issuer.issuer(), "outputClaimToHeaders": outputs}))])
        .await;
    let is_accepted = async || send(&site, Request::get("/").bearer(&token)).await == Verdict::Allow;
    eventually("the keys are in use", is_accepted).await;
    let forged = Request::get("/").bearer(&token).header("x-team", "blue");
    let seen = Client::plaintext().send(site.host.proxy(HTTP), &forged).await.json()["headers"].to_string();
    assert!(seen.contains("red") && !seen.contains("blue") && !seen.contains(&token), "{seen}");
    assert_eq!(send(&site, Request::get("/")).await, Verdict::Deny);
    assert_eq!(
        send(&site, Request::get("/").bearer(&issuer.expired_token(&json!({})))).await,
        Verdict::Unauthenticated
    );
    assert_eq!(site.rbacd.get_json("/v1/proxies").await["keySets"][0]["state"], "fresh");

    site.rbacd.restart().await;
    site.wait().await;
    assert_eq!(pushes(&site.rbacd).await, 0.0, "no placeholder went out while the keys were fetched again");

    for path in ["/hanging", "/unusable"] {
        let keys = rules(json!({"issuer": issuer.issuer(), "jwksUri": server.url(path), "timeout": "30s"}));
        site.apply(&[policy("login", "DENY", paths(&[path])), keys]).await;
        assert_eq!(send(&site, Request::get("/").bearer(&token)).await, Verdict::Unauthenticated);
        assert_eq!([site.host.get("/").await, site.host.get(path).await], [Verdict::Allow, Verdict::Deny]);
    }

    let required = rules(json!({"issuer": issuer.issuer(), "jwks": issuer.jwks(), "presence": "REQUIRED"}));
    site.apply(&[policy("login", "ALLOW", json!([{}])), required]).await;
    assert_eq!(
        [site.host.get("/").await, send(&site, Request::get("/").bearer(&token)).await],
        [Verdict::Unauthenticated, Verdict::Allow]
    );
}

#[tokio::test]
async fn keys_come_over_https_only_from_a_trusted_server_of_that_name() {
    let (mut site, ca, issuer) = (Site::start(&[]).await, Ca::new(), JwtIssuer::new("id.test"));
    let (ip, name) = (site.host.ip, site.host.ip.to_string());
    let keys = MockServer::start(ip.port(7080)).await;
    keys.set("/keys", MockReply::ok(issuer.jwks()));
    let servers = [
        (7443, ca.issue_for(&[&name]), Verdict::Allow),
        (7444, Ca::new().issue_for(&[&name]), Verdict::Unauthenticated),
        (7445, ca.issue_for(&["other.test"]), Verdict::Unauthenticated),
    ];
    let listeners = servers.each_ref().map(|(port, identity, _)| {
        let proxy =
            extension("filters.network.tcp_proxy.v3.TcpProxy", json!({"stat_prefix": "tls", "cluster": "keys"}));
        let context = json!({"common_tls_context": credentials(identity)});
        let tls = extension("transport_sockets.tls.v3.DownstreamTlsContext", context);
        json!({"address": socket(ip.port(*port)), "filter_chains": [{"filters": [proxy], "transport_socket": tls}]})
    });
    let resources = json!({"listeners": listeners, "clusters": [cluster("keys", keys.addr())]});
    let _front =
        Envoy::start(&json!({"admin": {"address": socket(ip.port(7099))}, "static_resources": resources})).await;
    site.rbacd = site.rbacd.env("SSL_CERT_FILE", site.settings.write("roots.pem", ca.root_cert()));
    site.rbacd.restart().await;
    let _envoy = site.envoy(&[]).await;

    let request = || Request::get("/").bearer(&issuer.token(&json!({})));
    for (port, _, expected) in servers {
        let rule = json!({"issuer": issuer.issuer(), "jwksUri": format!("https://{ip}:{port}/keys")});
        site.apply(&[resource("RequestAuthentication", "login", json!({"jwtRules": [rule]}))]).await;
        eventually("the fetch has ended", async || {
            let health = site.rbacd.get_json("/v1/proxies").await["keySets"][0].clone();
            let is_refused = health["lastError"].as_str().is_some_and(|error| error.contains("certificate"));
            let is_over = if expected == Verdict::Allow { health["state"] == "fresh" } else { is_refused };
            if is_over { Ok(()) } else { Err(health) }
        })
        .await;
        site.wait().await;
        assert_eq!(send(&site, request()).await, expected, "port {port}");
    }
    assert_eq!(keys.hits("/keys"), 1);
}

#[tokio::test]
async fn an_authorizers_approval_only_leads_to_the_next_stage() {
    let site = Site::start(&[]).await;
    let ip = site.host.ip;
    let (http, grpc) = (Authorizer::http(ip.port(7001)).await, Authorizer::grpc(ip.port(7002)).await);
    let _envoy = site.envoy(&[]).await;
    let with_gate = |provider: &str| {
        let rules = json!([{"to": [{"operation": {"paths": ["/pay*"]}}]}]);
        let custom = resource(
            "AuthorizationPolicy",
            "gate",
            json!({"action": "CUSTOM", "provider": {"name": provider}, "rules": rules}),
        );
        [custom, policy("void", "DENY", paths(&["/pay/void"]))]
    };
    let http_settings = json!({
        "service": ip.to_string(), "port": 7001, "includeRequestHeadersInCheck": ["x-gate"], "headersToUpstreamOnAllow": [APPROVAL_HEADER],
    });
    let mesh = json!({"extensionProviders": [
        {"name": "http", "envoyExtAuthzHttp": http_settings},
        {"name": "grpc", "envoyExtAuthzGrpc": {"service": ip.to_string(), "port": 7002}},
        {"name": "down", "envoyExtAuthzGrpc": {"service": ip.to_string(), "port": 7003, "statusOnError": "503"}},
        {"name": "lenient", "envoyExtAuthzGrpc": {"service": ip.to_string(), "port": 7003, "failOpen": true}},
    ]});
    site.settings.write("mesh.yaml", mesh.to_string());
    let approved = |path| Request::get(path).header("x-gate", "open");

    for (name, authorizer) in [("http", &http), ("grpc", &grpc)] {
        site.apply(&with_gate(name)).await;
        assert_eq!((site.host.get("/").await, authorizer.calls()), (Verdict::Allow, 0));
        assert_eq!(site.host.get("/pay").await, Verdict::Deny);
        let reply = Client::plaintext().send(site.host.proxy(HTTP), &approved("/pay")).await;
        assert!(reply.json()["headers"].to_string().contains(APPROVAL_HEADER), "{name}");
        assert_eq!((send(&site, approved("/pay/void")).await, authorizer.calls()), (Verdict::Deny, 3));
    }
    for (approves, expected) in [(true, Verdict::Allow), (false, Verdict::Closed)] {
        grpc.approve_tcp(approves);
        assert_eq!(Client::plaintext().tcp(site.host.proxy(TCP)).await.round_trip().await, expected);
    }
    for (name, expected) in [("down", Verdict::Status(503)), ("lenient", Verdict::Allow), ("undefined", Verdict::Deny)]
    {
        site.apply(&with_gate(name)).await;
        assert_eq!(send(&site, approved("/pay")).await, expected, "{name}");
        assert_ne!(send(&site, approved("/pay/void")).await, Verdict::Allow, "{name}");
    }
}

#[tokio::test]
async fn trusted_hops_decide_whose_word_counts_for_the_remote_address() {
    let site = Site::start(&[policy(
        "office",
        "ALLOW",
        json!([{"from": [{"source": {"remoteIpBlocks": ["192.0.2.0/24"]}}]}]),
    )])
    .await;
    let _envoy = site.envoy(&[]).await;
    for (hops, forwarded, expected) in [
        ("0", "192.0.2.1", Verdict::Deny),
        ("1", "192.0.2.1", Verdict::Allow),
        ("1", "192.0.2.1, 198.51.100.1", Verdict::Deny),
        ("2", "192.0.2.1, 198.51.100.1", Verdict::Allow),
    ] {
        let mut objects = workload();
        objects[0]["metadata"]["annotations"] = json!({"rbacd.io/trusted-proxy-hops": hops});
        site.folder.write("workload.json", list(&objects));
        site.wait().await;
        assert_eq!(
            send(&site, Request::get("/").header("x-forwarded-for", forwarded)).await,
            expected,
            "{hops} {forwarded}"
        );
    }
}
