//! `explain` gives real Envoy's answer to a request, or says what it cannot know.

use rbacd_testkit::{App, Ca, Client, Envoy, Folder, JwtIssuer, MockReply, MockServer, Request, Verdict};
use serde_json::{Value, json};

use crate::site::{HTTP, Host, OTHER_TCP, Site, policy, resource};

async fn explain(site: &Site, port: u16, flags: &[String]) -> Value {
    let (port, mesh) = (format!("--port={port}"), format!("--mesh-config={}/mesh.yaml", site.settings.as_str()));
    let fixed = ["explain", "-ojson", "--workload=shop/orders", "-f", site.folder.as_str(), &port, &mesh];
    let line: Vec<&str> = fixed.into_iter().chain(flags.iter().map(String::as_str)).collect();
    site.rbacd.run(&line).await.expect_success().json()
}

/// Envoy's verdict over HTTP/1.1, and the explanation.
async fn both(site: &Site, request: &Request) -> (Verdict, Value) {
    let mut flags = vec![format!("--method={}", request.method), format!("--path={}", request.path)];
    flags.extend(request.headers.iter().map(|(name, value)| format!("--header={name}: {value}")));
    (Client::plaintext().send(site.host.proxy(HTTP), request).await.verdict(), explain(site, HTTP, &flags).await)
}

/// Returns the explanation.
async fn assert_agree(site: &Site, request: &Request, expected: Verdict) -> Value {
    let (real, answer) = both(site, request).await;
    let decision = match expected {
        Verdict::Allow => "allow",
        Verdict::Deny => "deny",
        Verdict::Unauthenticated => "unauthenticated",
        _ => "bad-request",
    };
    assert_eq!((real, answer["decision"].as_str()), (expected, Some(decision)), "{request:?}: {answer:#}");
    answer
}

/// `lines` are parted by `|`.
fn with_headers(method: &str, lines: &str) -> Request {
    let headers = lines.split('|').filter_map(|line| line.split_once(": "));
    headers.fold(Request::new(method, "/"), |request, (name, value)| request.header(name, value))
}

fn on_http(when: Value) -> Value {
    json!({"to": [{"operation": {"ports": [HTTP.to_string()]}}], "when": [when]})
}

fn having(header: &str) -> Value {
    on_http(json!({"key": format!("request.headers[{header}]"), "values": ["*"]}))
}

fn of_group(group: &str) -> Value {
    on_http(json!({"key": "request.auth.claims[group]", "values": [group]}))
}

#[tokio::test]
async fn upgrades_and_the_headers_of_one_hop() {
    let blocked = ["upgrade", "connection", "keep-alive", "te", "x-a"].map(having);
    let site = Site::start(&[policy("headers", "DENY", json!(blocked))]).await;
    let _envoy = site.envoy(&[]).await;
    for (lines, expected) in [
        ("connection: upgrade|upgrade: websocket", Verdict::Deny),
        ("upgrade: websocket", Verdict::Allow),
        ("connection: Upgrade, HTTP2-Settings|upgrade: h2c|http2-settings: AA", Verdict::Allow),
        ("connection: keep-alive|keep-alive: timeout=5|te: gzip", Verdict::Allow),
        ("te: gzip, trailers", Verdict::Deny),
        ("x-a: 1", Verdict::Deny),
        ("connection: x-a|x-a: 1", Verdict::Allow),
        ("connection: x-forwarded-for", Verdict::BadRequest),
        ("connection: a,b,c,d,e,f,g,h,i", Verdict::Allow),
        ("connection: a,b,c,d,e,f,g,h,i,j", Verdict::BadRequest),
        ("content-length: x", Verdict::BadRequest),
        ("content-length: 0|transfer-encoding: chunked", Verdict::BadRequest),
        ("transfer-encoding: gzip", Verdict::Status(501)),
    ] {
        assert_agree(&site, &with_headers("GET", lines), expected).await;
    }
    site.apply(&[]).await;
    for (lines, expected) in [
        ("connection: Upgrade|upgrade: TLS/1.2", Verdict::Deny),
        ("connection: keep-alive|connection: upgrade|upgrade: SPDY/3.1", Verdict::Deny),
        ("connection: upgrade|upgrade: websocket, h2c", Verdict::Deny),
        ("upgrade: TLS/1.2", Verdict::Allow),
    ] {
        assert_agree(&site, &with_headers("GET", lines), expected).await;
    }
}

#[tokio::test]
async fn methods_that_envoy_does_not_know() {
    let site = Site::start(&[]).await;
    let _envoy = site.envoy(&[]).await;
    for method in "GET PATCH TRACE PURGE PROPFIND MKCALENDAR MSEARCH SOURCE UNLINK".split(' ') {
        assert_eq!(assert_agree(&site, &Request::new(method, "/"), Verdict::Allow).await["notes"], json!([]));
    }
    assert_agree(&site, &Request::new("CONNECT", "/"), Verdict::BadRequest).await;
    assert_agree(&site, &with_headers("BAN", "connection: close"), Verdict::BadRequest).await;
    assert_agree(&site, &Request::new("QUERY", "/"), Verdict::BadRequest).await;
    assert_agree(&site, &with_headers("QUERY", "content-type: text/plain"), Verdict::Allow).await;

    let http2 = Client::plaintext().http2(site.host.proxy(HTTP)).await;
    for method in ["BAN", "M-SEARCH"] {
        let request = Request::new(method, "/");
        let (over_http1, answer) = both(&site, &request).await;
        assert_eq!([over_http1, http2.send(&request).await.verdict()], [Verdict::BadRequest, Verdict::Allow]);
        assert_eq!(answer["decision"], "allow");
        assert!(answer["notes"].to_string().contains("over HTTP/1.1"), "{answer:#}");
    }
}

#[tokio::test]
async fn a_real_token_is_read_wherever_a_rule_looks_and_is_never_shown() {
    let issuer = JwtIssuer::new("login");
    let rule = json!({
        "issuer": "login", "jwks": issuer.jwks(), "fromParams": ["key"], "fromCookies": ["session"],
        "fromHeaders": [{"name": "authorization", "prefix": "Bearer "}, {"name": "x-token"}],
    });
    let tokens = resource("RequestAuthentication", "login", json!({"jwtRules": [rule]}));
    let site = Site::start(&[tokens, policy("staff", "ALLOW", json!([of_group("staff"), having("x-token")]))]).await;
    let _envoy = site.envoy(&[]).await;
    for (token, expected) in [
        (issuer.token(&json!({"group": "staff"})), Verdict::Allow),
        (issuer.token(&json!({"group": "guests"})), Verdict::Deny),
        (issuer.token(&json!({"group": "staff", "iss": "other"})), Verdict::Unauthenticated),
        (issuer.expired_token(&json!({"group": "staff"})), Verdict::Unauthenticated),
    ] {
        for request in [
            Request::get("/").bearer(&token),
            Request::get("/").header("x-token", &token),
            Request::get("/").header("cookie", &format!("theme=dark; session={token}")),
            Request::get(&format!("/?page=2&key={token}")),
        ] {
            let answer = assert_agree(&site, &request, expected).await.to_string();
            assert!(token.split('.').all(|part| !answer.contains(part)), "{answer}");
        }
    }
    let forged = Request::get("/").bearer(&issuer.badly_signed_token(&json!({"group": "staff"})));
    let (real, answer) = both(&site, &forged).await;
    assert_eq!(real, Verdict::Unauthenticated);
    assert!(answer["notes"].to_string().contains("signature is not checked"), "{answer:#}");
}

#[tokio::test]
async fn an_authorizer_may_supply_the_token_or_the_header() {
    let (issuer, site) = (JwtIssuer::new("login"), Site::start(&[]).await);
    let doorman = MockServer::start(site.host.ip.port(4180)).await;
    let bearer = format!("Bearer {}", issuer.token(&json!({"group": "staff"})));
    let approval = MockReply::status(200).header("authorization", &bearer).header("x-user", "ann");
    doorman.set("/", approval.header("x-unlisted", "1"));
    let listed = ["Authorization", "x-us*"];
    let settings = json!({"service": site.host.ip.to_string(), "port": 4180, "headersToUpstreamOnAllow": listed});
    let mesh = json!({"extensionProviders": [{"name": "doorman", "envoyExtAuthzHttp": settings}]});
    site.settings.write("mesh.yaml", mesh.to_string());
    let _envoy = site.envoy(&[]).await;

    let ask = json!({"action": "CUSTOM", "provider": {"name": "doorman"}, "rules": [{}]});
    let tokens = json!({"jwtRules": [{"issuer": "login", "jwks": issuer.jwks()}]});
    let chain = [resource("AuthorizationPolicy", "ask", ask), resource("RequestAuthentication", "login", tokens)];
    let anonymous = on_http(json!({"key": "request.auth.claims[iss]", "notValues": ["*"]}));
    for (action, rule, expected) in [
        ("ALLOW", of_group("staff"), (Verdict::Allow, "external")),
        ("DENY", anonymous, (Verdict::Allow, "external")),
        ("ALLOW", having("x-user"), (Verdict::Allow, "external")),
        ("ALLOW", having("x-unlisted"), (Verdict::Deny, "deny")),
    ] {
        site.apply(&[&chain[..], &[policy("then", action, json!([rule]))]].concat()).await;
        let (real, answer) = both(&site, &Request::get("/")).await;
        assert_eq!((real, answer["decision"].as_str().unwrap()), expected, "{rule}: {answer:#}");
    }
}

#[tokio::test]
async fn a_server_that_speaks_first_is_heard_only_once_the_port_stops_waiting() {
    let mut site = Site::start(&[]).await;
    site.host = Host::start_with(App::greeting).await;
    site.settings.write("mesh.yaml", "protocolDetectionTimeout: 100ms");
    let certs = Folder::new();
    Ca::new().issue("cluster.local/ns/shop/sa/orders").write_to(&certs);
    let envoy = site.envoy(&["--cert-dir", certs.as_str()]).await;

    let disabled = resource("PeerAuthentication", "plain", json!({"mtls": {"mode": "DISABLE"}}));
    for (policies, waits) in [(vec![], true), (vec![disabled], false)] {
        site.apply(&policies).await;
        let before = waits_given_up(&envoy).await;
        assert_eq!(Client::plaintext().tcp(site.host.proxy(OTHER_TCP)).await.greeting().await, Verdict::Allow);
        assert_eq!(waits_given_up(&envoy).await > before, waits);
        let notes = explain(&site, OTHER_TCP, &[]).await["notes"].to_string();
        assert_eq!(notes.contains("if the server speaks first"), waits, "{notes}");
    }
}

async fn waits_given_up(envoy: &Envoy) -> u64 {
    let stats = envoy.admin_get("/stats?filter=downstream_pre_cx_timeout").await;
    stats.lines().filter_map(|line| line.rsplit_once(": ")?.1.parse::<u64>().ok()).sum()
}
