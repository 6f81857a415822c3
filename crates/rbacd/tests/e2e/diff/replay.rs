//! Sends the examples of `rbacd diff` through one real Envoy with the old policies and one with the new.

use std::{collections::BTreeSet, net::SocketAddr};

use rbacd_testkit::{App, Ca, Client, Envoy, Folder, JwtIssuer, Loopback, Rbacd, Request, Verdict};
use serde_json::{Value, json};

use super::{policy, rbacd, resource, shop};

/// HTTP, TCP, and the port that examples use for undeclared ones.
const PORTS: [u16; 3] = [8080, 9000, 8081];

struct Proxy {
    host: Loopback,
    _running: (Rbacd, Envoy),
}

impl Proxy {
    async fn start(policies: &Folder, certificates: &Folder, app: Loopback) -> Self {
        let (server, host) = (rbacd().files(policies.path()).start().await, Loopback::unique());
        let mut args = vec!["--workload=shop/orders".to_owned(), format!("--app-host={}", app.ip())];
        args.push(format!("--cert-dir={}", certificates.as_str()));
        args.extend(PORTS.map(|port| format!("--listen={}={port}", host.port(port))));
        let envoy = Envoy::start(&server.bootstrap(&Vec::from_iter(args.iter().map(String::as_str))).await).await;
        Self { host, _running: (server, envoy) }
    }
}

async fn send(example: &Value, address: SocketAddr, ca: &Ca, issuer: &JwtIssuer) -> &'static str {
    let text = |key: &str| example[key].as_str();
    let mut client = text("from").map_or_else(Client::plaintext, |principal| Client::mtls(&ca.issue(principal)));
    client = client.source_ip(text("sourceIp").unwrap_or("127.0.0.1").parse().expect("an address"));
    if let Some(name) = text("sni") {
        client = client.sni(name);
    }
    let verdict = match (text("method"), text("path"), text("host")) {
        (Some(method), Some(path), Some(host)) => {
            let mut request = Request::new(method, path).host(host);
            for (name, lines) in example["headers"].as_object().into_iter().flatten() {
                for line in lines.as_array().map_or(std::slice::from_ref(lines), Vec::as_slice) {
                    request = request.header(name, line.as_str().expect("a header value"));
                }
            }
            if example["jwt"].is_object() {
                request = request.bearer(&issuer.token(&example["jwt"]));
            }
            client.send(address, &request).await.verdict()
        }
        _ => client.tcp(address).await.round_trip().await,
    };
    match verdict {
        Verdict::Allow => "allow",
        Verdict::Deny | Verdict::Closed => "deny",
        Verdict::Unauthenticated => "unauthenticated",
        Verdict::BadRequest => "bad-request",
        other => panic!("{example} got {other:?}"),
    }
}

/// Each rule looks at other attributes, and differs between the two sides by a little.
fn policies(is_new: bool, issuer: &JwtIssuer) -> Vec<Value> {
    let pick = |old: &str, new: &str| json!([if is_new { new } else { old }]);
    let on = |path: &str| json!([{"operation": {"paths": [path]}}]);
    let allowed = json!([
        {"from": [{"source": {"serviceAccounts": pick("web/front", "web/back")}}]},
        {"from": [{"source": {"namespaces": pick("ops", "ops*")}}], "to": [{"operation": {"ports": ["9000"]}}]},
        {"from": [{"source": {"ipBlocks": pick("127.9.0.0/24", "127.9.0.0/16")}}]},
        {"from": [{"source": {"remoteIpBlocks": pick("127.8.0.0/24", "127.7.0.0/16")}}], "to": on("/remote")},
        {"to": [{"operation": {"paths": pick("/items/{*}", "/items/*"), "methods": pick("*", "P*")}}]},
        {"to": [{"operation": {"hosts": pick("*.shop.test", "API.*"), "paths": ["/host"]}}]},
        {"to": on("/team"), "when": [{"key": "request.headers[x-team]", "values": ["red"]}, {"key": "request.headers[x-team]", "values": pick("*", "blue")}]},
        {"to": on("/token"), "from": [{"source": {"requestPrincipals": pick("login/*", "*/alice")}}]},
        {"to": on("/scope"), "when": [{"key": "request.auth.claims[scope]", "values": pick("read", "write")}]},
        {"to": on("/nested"), "when": [{"key": "request.auth.claims[org][roles]", "values": pick("dev", "dev*")}]},
        {"to": on("/sni"), "when": [{"key": "connection.sni", "values": pick("a.test", "*.test")}]},
    ]);
    let denied = json!([{"to": [{"operation": {"ports": ["8080"], "paths": pick("*/secret", "*.bak")}}]}]);
    let token = json!({"issuer": issuer.issuer(), "jwks": issuer.jwks(), "audiences": if is_new { json!(["shop"]) } else { json!([]) }});
    let strict_port = json!({"selector": {"matchLabels": {"app": "orders"}}, "portLevelMtls": {"9000": {"mode": pick("PERMISSIVE", "STRICT")[0]}}});
    vec![
        policy("allow", "ALLOW", allowed),
        policy("deny", "DENY", denied),
        resource("RequestAuthentication", "jwt", json!({"jwtRules": [token]})),
        resource("PeerAuthentication", "mtls", strict_port),
    ]
}

#[tokio::test]
async fn envoy_confirms_the_examples() {
    let (ca, issuer, certificates, app) = (Ca::new(), JwtIssuer::new("login"), Folder::new(), Loopback::unique());
    ca.issue("cluster.local/ns/shop/sa/default").write_to(&certificates);
    let _apps = [App::http(app.port(8080)).await, App::tcp(app.port(9000)).await, App::sniffing(app.port(8081)).await];
    let [old, new] = [false, true].map(|is_new| shop(&policies(is_new, &issuer)));
    let (before, after) = tokio::join!(Proxy::start(&old, &certificates, app), Proxy::start(&new, &certificates, app));

    let diff = rbacd().run(&["diff", old.as_str(), new.as_str(), "-o", "json"]).await.expect_code(1).json();
    assert_eq!(diff["unknown"], json!([]));
    let mut keys = BTreeSet::new();
    for change in diff["changes"].as_array().expect("changes") {
        let example = &change["request"];
        let port = example["port"].as_u64().and_then(|port| port.try_into().ok()).expect("a port");
        for (proxy, side) in [(&before, "before"), (&after, "after")] {
            assert_eq!(send(example, proxy.host.port(port), &ca, &issuer).await, change[side], "{side} in {change}");
        }
        keys.extend(example.as_object().expect("a request").keys().map(String::as_str));
    }
    assert_eq!(Vec::from_iter(keys), ["from", "headers", "host", "jwt", "method", "path", "port", "sni", "sourceIp"]);
}
