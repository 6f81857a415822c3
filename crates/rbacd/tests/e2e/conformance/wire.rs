//! Every case's requests through a real Envoy that `rbacd serve` configures.

use std::net::SocketAddr;

use futures::future::join_all;
use rbacd_policy::Decision;
use rbacd_testkit::{App, Authorizer, Ca, Client, Envoy, Folder, JwtIssuer, Loopback, Rbacd, Request};
use serde_json::{Value, json};

use super::{Case, GATE_PORT, HTTP_PORTS, TCP_PORTS, cases, is_right_for_rbacd};
use crate::{
    differential::decision_of,
    site::{RBACD, list},
};

/// Listening ports differ from the workload's, which a policy's `ports` must mean.
const OFFSET: u16 = 10_000;

#[tokio::test]
async fn envoy_answers_the_written_cases_as_istio_does() {
    run(|case| case.http.is_none()).await;
}

#[tokio::test]
async fn envoy_answers_the_recorded_cases_as_istio_does() {
    run(|case| case.http.is_some()).await;
}

async fn run(is_chosen: fn(&Case) -> bool) {
    let (host, issuer, ca) = (Loopback::unique(), JwtIssuer::new("unused"), Ca::new());
    let (policies, settings, certs) = (Folder::new(), Folder::new(), Folder::new());
    let _gate = Authorizer::http(host.port(GATE_PORT)).await;
    let _apps = (
        join_all(HTTP_PORTS.map(|port| App::http(host.port(port)))).await,
        join_all(TCP_PORTS.map(|port| App::tcp(host.port(port)))).await,
    );
    ca.issue("cluster.local/ns/shop/sa/orders").write_to(&certs);
    let write = |case: &Case| {
        policies.write("all.json", list(&case.objects(&host.to_string())));
        settings.write("mesh.json", case.mesh().to_string())
    };
    let cases: Vec<Case> = cases(&issuer.jwks()).into_iter().filter(is_chosen).collect();
    let rbacd = Rbacd::new(RBACD).files(policies.path()).args(["--mesh-config"]).args([write(&cases[0])]).start().await;
    let mut flags = vec!["--workload=shop/orders".to_owned(), format!("--app-host={host}")];
    flags.push(format!("--cert-dir={}", certs.as_str()));
    flags.extend(
        [HTTP_PORTS, TCP_PORTS].concat().iter().map(|port| format!("--listen={}={port}", host.port(port + OFFSET))),
    );
    let _envoy = Envoy::start(&rbacd.bootstrap(&Vec::from_iter(flags.iter().map(String::as_str))).await).await;

    for case in &cases {
        write(case);
        rbacd.run(&["wait", "--timeout=100s"]).await.expect_success();
        for request in &case.requests {
            let port = request["port"].as_u64().map_or(HTTP_PORTS[0], |port| port as u16);
            let answer = send(case, request, host.port(port + OFFSET), &ca, &issuer).await;
            assert!(is_right_for_rbacd(request, answer), "{}: {answer} for {request}", case.name);
        }
    }
}

async fn send(case: &Case, request: &Value, address: SocketAddr, ca: &Ca, issuer: &JwtIssuer) -> Decision {
    let text = |key: &str, default| request[key].as_str().unwrap_or(default);
    let client = request["from"].as_str().map_or_else(Client::plaintext, |caller| Client::mtls(&ca.issue(caller)));
    let client = client.source_ip(text("sourceIp", "127.0.0.1").parse().unwrap());
    if TCP_PORTS.contains(&(address.port() - OFFSET)) {
        return decision_of(client.tcp(address).await.round_trip().await).unwrap();
    }
    let mut sent =
        Request::new(text("method", "GET"), text("path", "/")).host(text("host", "orders.shop.svc.cluster.local"));
    for (name, lines) in request["headers"].as_object().into_iter().flatten() {
        for line in lines.as_array().map_or(std::slice::from_ref(lines), Vec::as_slice) {
            sent = sent.header(name, line.as_str().unwrap());
        }
    }
    let known_issuer = case.resources.iter().find_map(|resource| resource.pointer("/spec/jwtRules/0/issuer"));
    let anyone = json!({"iss": known_issuer, "sub": "someone"});
    sent = match &request["jwt"] {
        Value::Null => sent,
        Value::String(kind) if kind == "expired" => sent.bearer(&issuer.expired_token(&anyone)),
        Value::String(_) => sent.bearer(&issuer.badly_signed_token(&anyone)),
        claims => sent.bearer(&issuer.token(claims)),
    };
    decision_of(client.send(address, &sent).await.verdict()).unwrap()
}
