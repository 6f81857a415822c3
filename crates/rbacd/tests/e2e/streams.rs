//! A stream that is refused after it was opened is ended, and no other is.

use std::{cell::Cell, net::SocketAddr, time::Duration};

use rbacd_testkit::{
    App, Authorizer, Ca, Client, Envoy, EnvoyOptions, Folder, JwtIssuer, Loopback, OpenStream, Rbacd, Request,
    StreamKind::{self, Call, Events, Upload, WebSocket},
    Verdict, eventually,
};
use serde_json::{Value, json};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
};

use crate::site::{HTTP, RBACD, SNIFFED, Site, TCP, XDS_PROTOCOLS, paths, policy, proxy_in_state, pushes, resource};

const SECRET: &str = "s3cr3t-of-the-caller";
const MAX_REQUESTS: usize = 3_000;

async fn open(site: &Site, port: u16, kind: StreamKind, request: Request) -> OpenStream {
    Client::plaintext().open(site.host.proxy(port), kind, &request).await
}

async fn wait_drained(site: &Site) {
    site.rbacd.run(&["wait", "--drained", "--timeout=100s"]).await.expect_success();
}

async fn drains(envoy: &Envoy) -> u64 {
    envoy.stat("listener_manager.listener_modified").await.unwrap()
}

fn header(name: &str, values: &[&str]) -> Value {
    json!({"when": [{"key": format!("request.headers[{name}]"), "values": values}]})
}

fn from(source: Value) -> Value {
    json!({"from": [{"source": source}]})
}

fn to(operation: Value) -> Value {
    json!({"to": [{"operation": operation}]})
}

/// One stream on a port of its own, and that port's rules before and after an edit.
struct Case {
    name: &'static str,
    client: Client,
    kind: StreamKind,
    request: Request,
    rules: [Vec<(&'static str, Value)>; 2],
    is_ended: bool,
}

impl Case {
    fn ended(name: &'static str) -> Self {
        let (client, request) = (Client::plaintext(), Request::get("/feed"));
        Self { name, client, kind: WebSocket, request, rules: Default::default(), is_ended: true }
    }

    fn kept(name: &'static str) -> Self {
        Self { is_ended: false, ..Self::ended(name) }
    }

    fn by(self, client: &Client) -> Self {
        Self { client: client.clone(), ..self }
    }

    fn of(self, kind: StreamKind, request: Request) -> Self {
        Self { kind, request, ..self }
    }

    fn with(self, name: &str, value: &str) -> Self {
        Self { request: self.request.header(name, value), ..self }
    }

    fn before(mut self, action: &'static str, rule: Value) -> Self {
        self.rules[0].push((action, rule));
        self
    }

    fn after(mut self, action: &'static str, rule: Value) -> Self {
        self.rules[1].push((action, rule));
        self
    }

    fn allowing(self, before: Value, after: Value) -> Self {
        self.before("ALLOW", before).after("ALLOW", after)
    }
}

fn policies_of(cases: &[(u16, Case)], step: usize) -> Vec<Value> {
    let mut policies = Vec::new();
    for (port, case) in cases {
        let mut rules = case.rules[step].clone();
        if rules.iter().all(|(action, _)| *action != "ALLOW") {
            rules.push(("ALLOW", json!({})));
        }
        for (index, (action, mut rule)) in rules.into_iter().enumerate() {
            let mut when = rule["when"].as_array().cloned().unwrap_or_default();
            when.push(json!({"key": "destination.port", "values": [port.to_string()]}));
            rule["when"] = when.into();
            let mut policy = policy(&format!("p{port}-{index}"), action, json!([rule]));
            if action == "CUSTOM" {
                policy["spec"]["provider"] = json!({"name": "gate"});
            }
            policies.push(policy);
        }
    }
    policies
}

/// Opens the streams just before the edit, so that no report has told of them yet. `others` go with the cases' policies.
async fn check(cases: Vec<Case>, others: [&[Value]; 2], ca: &Ca) {
    let cases: Vec<(u16, Case)> = (6000..).zip(cases).collect();
    let (site, certs) = (Site::start(&[]).await, Folder::new());
    let ip = site.host.ip;
    let _authorizer = Authorizer::http(ip.port(7001)).await;
    let gate = json!({"service": ip.to_string(), "port": 7001, "includeRequestHeadersInCheck": ["x-gate"]});
    let mesh = json!({"extensionProviders": [{"name": "gate", "envoyExtAuthzHttp": gate}]});
    site.settings.write("mesh.yaml", mesh.to_string());
    site.write(&[&policies_of(&cases, 0), others[0]].concat());
    ca.issue("cluster.local/ns/shop/sa/orders").write_to(&certs);
    let (mut flags, mut apps) = (vec![format!("--cert-dir={}", certs.as_str())], Vec::new());
    for (port, _) in &cases {
        flags.push(format!("--listen={}={port}", site.host.proxy(*port)));
        apps.push(App::http(ip.port(*port)).await);
    }
    let _envoy = site.envoy(&flags.iter().map(String::as_str).collect::<Vec<_>>()).await;

    let mut streams = Vec::new();
    for (port, case) in &cases {
        streams.push(case.client.open(site.host.proxy(*port), case.kind, &case.request).await);
    }
    site.write(&[&policies_of(&cases, 1), others[1]].concat());
    wait_drained(&site).await;
    eventually("just the refused streams have ended", async || {
        let wrong = cases.iter().zip(&streams).filter(|((_, case), stream)| stream.is_open() == case.is_ended);
        let wrong: Vec<&str> = wrong.map(|((_, case), _)| case.name).collect();
        if wrong.is_empty() { Ok(()) } else { Err(wrong) }
    })
    .await;
    let kept = site.rbacd.get_text("/v1/decisions").await + &site.rbacd.get_text("/v1/proxies").await;
    assert!(!(kept + &site.rbacd.process().log()).contains(SECRET));
}

#[tokio::test]
async fn an_edit_ends_just_the_streams_that_it_refuses() {
    let ca = Ca::new();
    let ana = Client::mtls(&ca.issue("cluster.local/ns/shop/sa/ana"));
    let office = Client::plaintext().source_ip("127.1.0.1".parse().unwrap());
    let accounts = |names: &[&str]| from(json!({"serviceAccounts": names}));
    let clients = |ranges: &[&str]| from(json!({"remoteIpBlocks": ranges}));
    let on_path = |path: &str| to(json!({"paths": [path]}));
    let keys = |values: &[&str]| header("X-Key", values);
    let (ended, kept) = (Case::ended, Case::kept);
    let cases = vec![
        ended("a WebSocket").after("DENY", on_path("/feed")),
        ended("events").of(Events, Request::get(&format!("/feed?key={SECRET}"))).after("DENY", on_path("/feed")),
        ended("an upload").of(Upload, Request::post("/feed")).after("DENY", to(json!({"methods": ["POST"]}))),
        ended("a call").by(&ana).of(Call, Request::post("/feed")).allowing(accounts(&["ana"]), accounts(&["ben"])),
        ended("a host").after("DENY", to(json!({"hosts": ["APP.test"]}))),
        ended("a peer").by(&office).after("DENY", from(json!({"ipBlocks": ["127.1.0.0/16"]}))),
        ended("a client").by(&ana).with("x-forwarded-for", "192.0.2.1").after("DENY", clients(&["192.0.2.1"])),
        ended("a server name")
            .by(&ana.clone().sni("old.test"))
            .after("DENY", json!({"when": [{"key": "connection.sni", "values": ["old.test"]}]})),
        ended("its key").with("x-key", SECRET).allowing(keys(&[SECRET, "other"]), keys(&["other"])),
        ended("a header that no rule had read").with("x-key", SECRET).after("DENY", keys(&[SECRET])),
        ended("the second line of a header")
            .with("x-key", "first")
            .with("x-key", SECRET)
            .before("DENY", keys(&["other"]))
            .after("DENY", keys(&[SECRET])),
        ended("an authorizer that was not asked").after("CUSTOM", on_path("/feed")),
        kept("an edit of other ports"),
        kept("another path").after("DENY", on_path("/admin")),
        kept("another host").after("DENY", to(json!({"hosts": ["admin.test"]}))),
        kept("another caller")
            .by(&ana)
            .of(Call, Request::post("/"))
            .allowing(accounts(&["ana", "ben"]), accounts(&["ana"])),
        kept("another client")
            .by(&ana)
            .with("x-forwarded-for", "192.0.2.1")
            .allowing(clients(&["192.0.2.0/24"]), clients(&["192.0.2.1"])),
        kept("another key").with("x-key", SECRET).allowing(keys(&[SECRET, "other"]), keys(&[SECRET])),
        kept("a header that it lacks").before("DENY", keys(&["a"])).after("DENY", keys(&["*"])),
        kept("a new way in")
            .with("x-key", SECRET)
            .allowing(keys(&[SECRET]), keys(&[SECRET]))
            .after("ALLOW", header("x-new", &["*"])),
        kept("an authorizer that agreed")
            .with("x-gate", "open")
            .before("CUSTOM", on_path("/feed"))
            .after("CUSTOM", on_path("/*")),
    ];
    check(cases, [&[], &[]], &ca).await;
}

#[tokio::test]
async fn a_streams_token_is_decided_again() {
    let [stays, leaves, rekeyed] = ["stays.test", "leaves.test", "rekeyed.test"].map(JwtIssuer::new);
    let trusting = |issuers: &[&JwtIssuer]| {
        let rule = |issuer: &&JwtIssuer| json!({"issuer": issuer.issuer(), "jwks": issuer.jwks(), "fromHeaders": [{"name": "x-token"}]});
        [resource("RequestAuthentication", "tokens", json!({"jwtRules": issuers.iter().map(rule).collect::<Vec<_>>()}))]
    };
    let token = |issuer: &JwtIssuer| issuer.token(&json!({"sub": SECRET, "teams": ["red"]}));
    let teams = |names: &[&str]| json!({"when": [{"key": "request.auth.claims[teams]", "values": names}]});
    let (ended, kept) = (Case::ended, Case::kept);
    let cases = vec![
        ended("its team").with("x-token", &token(&stays)).allowing(teams(&["red", "blue"]), teams(&["blue"])),
        ended("its issuer").with("x-token", &token(&leaves)),
        ended("its key").with("x-token", &token(&rekeyed)),
        ended("no token").after("ALLOW", from(json!({"requestPrincipals": ["*"]}))),
        kept("another team").with("x-token", &token(&stays)).allowing(teams(&["red", "blue"]), teams(&["red"])),
        kept("no token, and none needed").after("DENY", teams(&["red"])),
    ];
    let after = trusting(&[&stays, &JwtIssuer::new(rekeyed.issuer()), &JwtIssuer::new("new.test")]);
    check(cases, [&trusting(&[&stays, &leaves, &rekeyed]), &after], &Ca::new()).await;
}

async fn a_restart_pushes_nothing_and_still_ends_refused_streams(protocol: &str) {
    let keys = |values: &[&str]| {
        let mut on_http = header("x-key", values);
        on_http["to"] = json!([{"operation": {"ports": [HTTP.to_string()]}}]);
        [policy("keys", "ALLOW", json!([on_http, to(json!({"notPorts": [HTTP.to_string()]}))]))]
    };
    let with_key = |key| Request::get("/").header("x-key", key);
    let mut site = Site::start(&keys(&["a", "b", "c"])).await;
    let envoy = site.envoy(&["--xds-protocol", protocol]).await;
    let bystander = open(&site, SNIFFED, WebSocket, Request::get("/")).await;

    // It dies after the edit, and before any report of the stream.
    let refused = open(&site, HTTP, WebSocket, with_key("a")).await;
    site.apply(&keys(&["b", "c"])).await;
    site.rbacd.restart().await;
    refused.wait_closed().await;

    let kept = open(&site, HTTP, WebSocket, with_key("b")).await;
    site.apply(&keys(&["b", "c", "d"])).await;
    site.rbacd.restart().await;
    wait_drained(&site).await;
    // State of the world gives one version for several listeners, which does not prove what each one is.
    let resent = if protocol == "sotw" { 1.0 } else { 0.0 };
    assert_eq!((pushes(&site.rbacd).await, drains(&envoy).await, kept.is_open()), (resent, 1, true));

    site.rbacd.kill().await;
    site.write(&keys(&["c"]));
    site.rbacd.restart().await;
    kept.wait_closed().await;
    assert!(bystander.is_open());
}

#[tokio::test]
async fn restarts_change_nothing_about_revocation() {
    let [delta, sotw] = XDS_PROTOCOLS.map(a_restart_pushes_nothing_and_still_ends_refused_streams);
    tokio::join!(delta, sotw);
}

#[tokio::test]
async fn reports_find_their_way_between_servers_that_do_not_know_each_other() {
    let site = Site::start(&[]).await;
    let other = Rbacd::new(RBACD).files(site.folder.path()).start().await;
    let balancer = TcpListener::bind(Loopback::unique().port(15010)).await.unwrap();
    let flag = format!("--xds-addr={}", balancer.local_addr().unwrap());
    let servers = [site.rbacd.xds_addr(), other.xds_addr()];
    tokio::spawn(async move {
        for server in servers.into_iter().cycle() {
            let (mut proxy, _) = balancer.accept().await.unwrap();
            tokio::spawn(async move { copy_bidirectional(&mut proxy, &mut TcpStream::connect(server).await?).await });
        }
    });
    let _envoy = site.envoy(&[&flag]).await;
    let stream = open(&site, HTTP, WebSocket, Request::get("/feed")).await;
    site.apply(&[policy("guard", "DENY", paths(&["/feed"]))]).await;
    stream.wait_closed().await;
}

#[tokio::test]
async fn an_open_stream_is_counted_as_one_decision() {
    let site = Site::start(&[policy("log", "AUDIT", paths(&["/feed"]))]).await;
    let envoy = site.envoy(&[]).await;
    let stream = open(&site, HTTP, Events, Request::get("/feed")).await;
    let written = async || envoy.stat("access_logs.grpc_access_log.logs_written").await;
    eventually("it has been reported twice", async || written().await >= Some(2)).await;
    drop(stream);
    let rows = eventually("its end has been reported", async || {
        site.rbacd.get_json("/v1/decisions").await["decisions"].as_array().filter(|rows| !rows.is_empty()).cloned()
    })
    .await;
    assert_eq!(rows.iter().map(|row| &row["count"]).collect::<Vec<_>>(), [1]);
    assert_eq!(site.rbacd.metric("rbacd_decision_reports_total", &[]).await, Some(1.0));
}

/// Like any client, it dials again when a response says that the connection will close.
async fn keep_calling(address: SocketAddr, is_over: &Cell<bool>) -> usize {
    let (mut connection, mut connections) = (Client::plaintext().http1(address).await, 1);
    let mut pace = tokio::time::interval(Duration::from_millis(40));
    for _ in (0..MAX_REQUESTS).take_while(|_| !is_over.get()) {
        pace.tick().await;
        let reply = connection.get("/").await;
        assert_eq!(reply.verdict(), Verdict::Allow);
        if reply.header("connection") == Some("close") {
            (connection, connections) = (Client::plaintext().http1(address).await, connections + 1);
        }
    }
    connections
}

#[tokio::test]
async fn rbacd_proxy_ends_a_refused_stream_and_fails_no_other_request() {
    let site = Site::start(&[]).await;
    let (address, proxy) = (site.host.proxy(HTTP), site.rbacd_proxy().await);
    assert_eq!(proxy_in_state(&site.rbacd, "SYNCED").await["drainTimeSeconds"], 10);

    let (stream, is_over) = (open(&site, HTTP, WebSocket, Request::get("/feed")).await, Cell::new(false));
    let revoke = async {
        site.apply(&[policy("guard", "DENY", paths(&["/feed"]))]).await;
        stream.wait_closed().await;
        is_over.set(true);
    };
    let ((), connections) = tokio::join!(revoke, keep_calling(address, &is_over));
    assert_eq!(connections, 2);

    assert!(proxy.terminate().await.success());
    assert_eq!(site.host.get("/").await, Verdict::Unreachable);
}

#[tokio::test]
async fn status_and_wait_tell_of_an_envoy_that_is_still_draining() {
    let mut site = Site::start(&[]).await;
    let options = EnvoyOptions { drain_time_s: 600, ..EnvoyOptions::default() };
    let _envoy = Envoy::start_with(&site.host.bootstrap(&site.rbacd, &[]).await, options).await;
    wait_drained(&site).await;
    let stream = open(&site, HTTP, WebSocket, Request::get("/feed")).await;
    let mut on_old_chain = Client::plaintext().http1(site.host.proxy(HTTP)).await;
    assert_eq!(on_old_chain.get("/later").await.verdict(), Verdict::Allow);
    let guard = |denied: &[&str]| {
        [policy("web", "DENY", paths(denied)), policy("db", "DENY", json!([to(json!({"ports": [TCP.to_string()]}))]))]
    };
    site.write(&guard(&["/feed"]));
    let first = site.rbacd.run(&["wait", "--timeout=100s"]).await.expect_success();
    assert!(first.stdout.contains("TCP connections on port 9000; a refused caller"), "{}", first.stdout);
    assert!(first.stderr.contains("open streams on 1 proxy have yet to be checked"), "{}", first.stderr);

    let expected = json!([{"port": HTTP, "transport": "http"}, {"port": TCP, "transport": "tcp"}]);
    eventually("both are draining", async || proxy_in_state(&site.rbacd, "SYNCED").await["draining"] == expected).await;
    site.rbacd.restart().await;
    site.wait().await;
    for (command, code) in
        [(&["status"][..], 0), (&["wait", "shop/web"], 0), (&["wait", "--drained", "--timeout=2s"], 1)]
    {
        let text = site.rbacd.run(command).await.expect_code(code).stdout;
        let said = "is still draining HTTP streams on port 8080, TCP connections on port 9000";
        assert!(text.contains(said) && text.contains("600 s"), "{text}");
    }
    assert_eq!((pushes(&site.rbacd).await, stream.is_open()), (0.0, true));

    site.apply(&guard(&["/feed", "/later"])).await;
    assert_eq!(on_old_chain.get("/later").await.verdict(), Verdict::Deny, "a draining chain follows edits");
}
