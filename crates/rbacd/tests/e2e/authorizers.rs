//! How a proxy finds and reaches an external authorizer.

use std::net::IpAddr;

use rbacd_testkit::{Authorizer, Ca, Client, Envoy, Folder, Loopback, Request, Verdict, eventually, in_time};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

use crate::site::{HTTP, Site, TCP, list, proxy_in_state, resource};

const GATE: &str = "gate.login.svc.cluster.local";

fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    let (namespace, name) = name.split_once('/').unwrap();
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"namespace": namespace, "name": name}, "spec": spec})
}

/// Its ports declare no protocol, so only ALPN takes a check to the HTTP chain.
fn service() -> Value {
    let ports = [(81, 7001), (82, 7002), (83, 7001)].map(|(port, target)| json!({"port": port, "targetPort": target}));
    object("v1", "Service", "login/gate", json!({"selector": {"app": "gate"}, "ports": ports}))
}

fn pod(ip: IpAddr, is_meshed: bool) -> Value {
    let mut pod = object("v1", "Pod", "login/gate", json!({"serviceAccountName": "gate"}));
    pod["metadata"]["labels"] = json!({"app": "gate"});
    if is_meshed {
        pod["metadata"]["annotations"] = json!({"sidecar.istio.io/status": "{}"});
    }
    pod["status"] = json!({"phase": "Running", "podIP": ip, "conditions": [{"type": "Ready", "status": "True"}]});
    pod
}

fn mode(mode: &str) -> Value {
    object("security.istio.io/v1", "PeerAuthentication", "login/mode", json!({"mtls": {"mode": mode}}))
}

fn ask(provider: &str) -> Value {
    resource("AuthorizationPolicy", "ask", json!({"action": "CUSTOM", "provider": {"name": provider}, "rules": [{}]}))
}

fn http_provider(name: &str, service: &str, port: u16, fail_open: bool) -> Value {
    let settings =
        json!({"service": service, "port": port, "failOpen": fail_open, "includeRequestHeadersInCheck": ["x-gate"]});
    json!({"name": name, "envoyExtAuthzHttp": settings})
}

fn configure(site: &Site, providers: &[Value]) {
    site.settings.write("mesh.yaml", json!({"extensionProviders": providers}).to_string());
}

/// For a request that the authorizer approves, and for one that it refuses.
async fn verdicts(site: &Site) -> [Verdict; 2] {
    let approved = Request::get("/").header("x-gate", "open");
    [Client::plaintext().send(site.host.proxy(HTTP), &approved).await.verdict(), site.host.get("/").await]
}

/// Authorizers behind a proxy of their own, which lets in only HTTP from `shop/orders`.
struct MeshedGate {
    ip: IpAddr,
    grpc: Authorizer,
    certs: Folder,
    _rest: (Authorizer, Envoy),
}

impl MeshedGate {
    async fn start(site: &Site, ca: &Ca) -> Self {
        let (front, back, certs) = (Loopback::unique(), Loopback::unique(), Folder::new());
        let (http, grpc) = (Authorizer::http(back.port(7001)).await, Authorizer::grpc(back.port(7002)).await);
        ca.issue("cluster.local/ns/login/sa/gate").write_to(&certs);
        site.folder.write("gate.json", list(&[service(), pod(front.ip(), true)]));
        let flags = format!(
            "--workload=login/gate --app-host={back} --listen={front}:7001=7001 --listen={front}:7002=7002 --cert-dir={}",
            certs.as_str()
        );
        let envoy = Envoy::start(&site.rbacd.bootstrap(&flags.split(' ').collect::<Vec<_>>()).await).await;
        Self { ip: front.ip(), grpc, certs, _rest: (http, envoy) }
    }
}

#[tokio::test]
async fn a_meshed_authorizer_is_asked_over_mtls_and_must_prove_its_identity() {
    let (site, ca, certs) = (Site::start(&[]).await, Ca::new(), Folder::new());
    let gate = MeshedGate::start(&site, &ca).await;
    let grpc = json!({"name": "grpc", "envoyExtAuthzGrpc": {"service": GATE, "port": 82, "failOpen": true}});
    let by_address = http_provider("by-address", &gate.ip.to_string(), 7001, true);
    let by_slice = http_provider("by-slice", "listed.login.svc.cluster.local", 81, true);
    let listed = object("v1", "Service", "login/listed", json!({"ports": [{"port": 81}]}));
    let mut slice = object("discovery.k8s.io/v1", "EndpointSlice", "login/listed-1", Value::Null);
    slice["metadata"]["labels"] = json!({"kubernetes.io/service-name": "listed"});
    (slice["ports"], slice["endpoints"]) = (json!([{"port": 7001}]), json!([{"addresses": [gate.ip]}]));
    site.folder.write("listed.json", list(&[listed, slice]));
    configure(
        &site,
        &[http_provider("http", GATE, 81, true), grpc, by_address, by_slice, http_provider("firm", GATE, 83, false)],
    );
    ca.issue("cluster.local/ns/shop/sa/orders").write_to(&certs);
    let _envoy = site.envoy(&["--cert-dir", certs.as_str()]).await;
    let from = json!([{"source": {"principals": ["cluster.local/ns/shop/sa/orders"]}}]);
    let rules = json!([{"from": from, "to": [{"operation": {"methods": ["GET", "POST"]}}]}]);
    let callers = object("security.istio.io/v1", "AuthorizationPolicy", "login/callers", json!({"rules": rules}));

    for provider in ["http", "by-address", "by-slice", "grpc"] {
        site.apply(&[mode("STRICT"), callers.clone(), ask(provider)]).await;
        assert_eq!(verdicts(&site).await, [Verdict::Allow, Verdict::Deny], "{provider}");
    }
    for (approves, expected) in [(false, Verdict::Closed), (true, Verdict::Allow)] {
        gate.grpc.approve_tcp(approves);
        assert_eq!(Client::plaintext().tcp(site.host.proxy(TCP)).await.round_trip().await, expected);
    }

    let impostor = ca.issue("cluster.local/ns/login/sa/other");
    impostor.write_to(&gate.certs);
    let caller = Client::mtls(&ca.issue("cluster.local/ns/shop/sa/orders"));
    eventually("the other certificate is in use", async || {
        let connection = caller.http1((gate.ip, 7001).into()).await;
        connection.server_certificate().is_some_and(|certificate| certificate.belongs_to(&impostor))
    })
    .await;
    // Its port is another, so that it has no connection from before.
    site.apply(&[mode("STRICT"), callers, ask("firm")]).await;
    assert_eq!(verdicts(&site).await, [Verdict::Deny, Verdict::Deny]);
}

#[tokio::test]
async fn a_proxy_without_certificates_never_fails_open_on_a_strict_authorizer() {
    let site = Site::start(&[]).await;
    let gate = MeshedGate::start(&site, &Ca::new()).await;
    configure(&site, &[http_provider("http", GATE, 81, true)]);
    let _envoy = site.envoy(&[]).await;
    for (name, approved) in [("PERMISSIVE", Verdict::Allow), ("STRICT", Verdict::Deny), ("DISABLE", Verdict::Allow)] {
        site.apply(&[mode(name), ask("http")]).await;
        assert_eq!(verdicts(&site).await, [approved, Verdict::Deny], "{name}");
        let status = site.rbacd.get_text("/v1/proxies").await;
        assert_eq!(status.contains("takes only mTLS"), name == "STRICT", "{status}");
    }
    assert_eq!(gate.grpc.calls(), 0);
}

#[tokio::test]
async fn a_check_that_is_under_way_outlasts_a_change_of_endpoints() {
    let site = Site::start(&[]).await;
    let (old, new) = (Loopback::unique(), Loopback::unique());
    let (slow, next) = (TcpListener::bind(old.port(7001)).await.unwrap(), Authorizer::http(new.port(7001)).await);
    configure(&site, &[http_provider("lenient", GATE, 81, true), http_provider("firm", GATE, 81, false)]);
    let _envoy = site.envoy(&[]).await;
    for (provider, answer, expected) in [("lenient", 401, Verdict::Unauthenticated), ("firm", 200, Verdict::Allow)] {
        site.apply(&[service(), pod(old.ip(), false), ask(provider)]).await;
        let answer_late = async {
            let mut check = BufReader::new(in_time("a check", slow.accept()).await.unwrap().0);
            check.read_line(&mut String::new()).await.unwrap();
            site.apply(&[service(), pod(new.ip(), false), ask(provider)]).await;
            let before = next.calls();
            assert_eq!((site.host.get("/").await, next.calls()), (Verdict::Deny, before + 1));
            check.write_all(format!("HTTP/1.1 {answer} -\r\ncontent-length: 0\r\n\r\n").as_bytes()).await.unwrap();
            check
        };
        assert_eq!(tokio::join!(site.host.get("/"), answer_late).0, expected, "{provider}");
    }
}

#[tokio::test]
async fn a_service_entry_locates_an_authorizer_only_for_those_who_trust_its_namespace() {
    let site = Site::start(&[]).await;
    let (own, other) = (Loopback::unique(), Loopback::unique());
    let gates = [Authorizer::http(own.port(7001)).await, Authorizer::http(other.port(7001)).await];
    let entry = |name: &str, at: Loopback| {
        let (ports, endpoints) = (json!([{"number": 80, "targetPort": 7001}]), json!([{"address": at.ip()}]));
        let spec = json!({"hosts": ["gate.test"], "resolution": "STATIC", "ports": ports, "endpoints": endpoints});
        object("networking.istio.io/v1", "ServiceEntry", name, spec)
    };
    let providers = [http_provider("bare", "gate.test", 80, true), http_provider("named", "login/gate.test", 80, true)];
    configure(&site, &providers);
    let _envoy = site.envoy(&[]).await;
    let mut mesh_wide = ask("bare");
    mesh_wide["metadata"]["namespace"] = "istio-system".into();
    for (objects, asked) in [
        ([ask("bare"), entry("shop/gate", own), entry("login/gate", other)], 0),
        ([ask("named"), entry("shop/gate", own), entry("login/gate", other)], 1),
        ([ask("named"), entry("shop/gate", other), entry("login/gate", own)], 0),
        ([mesh_wide, entry("shop/gate", own), entry("istio-system/gate", other)], 1),
    ] {
        site.apply(&objects).await;
        let before = gates[asked].calls();
        assert_eq!((verdicts(&site).await, gates[asked].calls()), ([Verdict::Allow, Verdict::Deny], before + 2));
    }
    assert_eq!(proxy_in_state(&site.rbacd, "SYNCED").await["message"], Value::Null);
}
