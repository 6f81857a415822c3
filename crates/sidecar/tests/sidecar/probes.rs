use std::{net::SocketAddr, sync::Arc};

use axum::{
    Router,
    extract::{ConnectInfo, Request as Incoming},
};
use rbacd_sidecar::probes::Probes;
use rbacd_testkit::{App, Client, Loopback, MockReply, MockServer, Reply, Request};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::Mutex};
use tonic_health::ServingStatus;

use crate::{injected, install_crypto_provider, pod, probes_argument, serve};

/// The agent of an injected Pod, and a kubelet that follows the Pod's spec.
struct Sidecar {
    addr: SocketAddr,
    app: Value,
}

impl Sidecar {
    async fn start(host: Loopback, container: Value) -> Self {
        install_crypto_provider();
        let pod = injected(&pod(container));
        let probes: Probes = probes_argument(&pod).unwrap().parse().unwrap();
        let addr = serve(host.port(0), probes.router(host.ip()).unwrap()).await;
        Self { addr, app: pod["spec"]["containers"][0].clone() }
    }

    fn request(&self, place: &str) -> Request {
        let get = &self.app.pointer(place).unwrap()["httpGet"];
        let text = |pointer| get.pointer(pointer).unwrap().as_str().unwrap();
        Request::get(text("/path")).header(text("/httpHeaders/0/name"), text("/httpHeaders/0/value"))
    }

    async fn send(&self, request: &Request) -> Reply {
        Client::plaintext().send(self.addr, request).await
    }

    async fn probe(&self, place: &str) -> u16 {
        self.send(&self.request(place)).await.status().unwrap()
    }
}

#[tokio::test]
async fn http_probes_pass_as_they_would_for_the_kubelet() {
    let host = Loopback::unique();
    let (app, elsewhere) =
        (MockServer::start(host.port(8080)).await, MockServer::start(Loopback::unique().port(8080)).await);
    let probe = json!({ "httpGet": { "path": "health", "port": 8080 }, "timeoutSeconds": 60 });
    let sidecar = Sidecar::start(host, json!({ "readinessProbe": probe })).await;
    for (reply, expected) in [
        (MockReply::ok("secret").header("x-secret", "1"), 200),
        (MockReply::status(304), 200),
        (MockReply::status(500).body("secret"), 503),
        (MockReply::redirect("/missing"), 503),
        (MockReply::redirect("/health"), 503),
        (MockReply::redirect(&elsewhere.url("/other")), 200),
    ] {
        app.set("/health", reply);
        let answer = sidecar.send(&sidecar.request("/readinessProbe")).await;
        assert_eq!((answer.status(), answer.body(), answer.header("x-secret")), (Some(expected), "", None));
    }
    assert_eq!(elsewhere.hits("/other"), 0);
}

#[tokio::test]
async fn a_silent_application_fails_after_the_probes_own_timeout() {
    let host = Loopback::unique();
    let app = MockServer::start(host.port(8080)).await;
    app.set("/", MockReply::hang());
    let sidecar = Sidecar::start(host, json!({ "livenessProbe": { "httpGet": { "port": 8080 } } })).await;
    assert_eq!(sidecar.probe("/livenessProbe").await, 503);
}

#[tokio::test]
async fn the_application_gets_the_declared_request_and_nothing_of_the_callers() {
    let host = Loopback::unique();
    let seen = Arc::new(Mutex::new(Vec::new()));
    let record = seen.clone();
    let app = async move |ConnectInfo(peer): ConnectInfo<SocketAddr>, request: Incoming| {
        let mut headers: Vec<_> = request.headers().iter().map(|(name, value)| format!("{name}: {value:?}")).collect();
        headers.sort();
        record.lock().await.push(format!("{} {} {}", peer.ip(), request.uri(), headers.join(" ")));
    };
    serve(host.port(8080), Router::new().fallback(app)).await;
    let headers = json!([{ "name": "Host", "value": "shop.test" }]);
    let hook = json!({ "httpGet": { "path": "/quit?now=1", "port": 8080, "httpHeaders": headers } });
    let sidecar = Sidecar::start(host, json!({ "lifecycle": { "preStop": hook } })).await;

    let kubelet = sidecar.request("/lifecycle/preStop");
    let with_path = |path: &str| Request { path: path.to_owned(), ..kubelet.clone() };
    for (request, expected) in [
        (Request::get(&kubelet.path), 403),
        (Request::get(&kubelet.path).header(&kubelet.headers[0].0, "guess"), 403),
        (with_path("/app-lifecycle/app/poststartz"), 404),
        (with_path("/app-lifecycle/app/prestopz/../../admin"), 404),
        (Request { method: "POST".to_owned(), ..kubelet.clone() }, 405),
        (with_path("/app-lifecycle/app/prestopz?admin=1").header("x-user", "root"), 200),
    ] {
        assert_eq!(sidecar.send(&request).await.status(), Some(expected), "{request:?}");
    }
    let declared = r#"127.0.0.6 /quit?now=1 accept: "*/*" host: "shop.test" user-agent: "kube-probe/rbacd""#;
    assert_eq!(*seen.lock().await, [declared]);
}

#[tokio::test]
async fn a_tcp_probe_asks_the_application_and_not_the_proxy() {
    let host = Loopback::unique();
    let probe = json!({ "tcpSocket": { "port": 9000 }, "timeoutSeconds": 60 });
    let sidecar = Sidecar::start(host, json!({ "livenessProbe": probe })).await;
    assert_eq!(sidecar.probe("/livenessProbe").await, 503);
    let _app = App::tcp(host.port(9000)).await;
    assert_eq!(sidecar.probe("/livenessProbe").await, 200);
}

#[tokio::test]
async fn a_grpc_probe_passes_only_while_its_service_is_serving() {
    let host = Loopback::unique();
    let (health, service) = tonic_health::server::health_reporter();
    health.set_service_status("good", ServingStatus::Serving).await;
    health.set_service_status("bad", ServingStatus::NotServing).await;
    serve(host.port(9001), Router::new().fallback_service(service)).await;
    let probe = |port, service| json!({ "grpc": { "port": port, "service": service }, "timeoutSeconds": 60 });
    let probes = json!({ "readinessProbe": probe(9001, "good"), "livenessProbe": probe(9001, "bad"), "startupProbe": probe(9002, "good") });
    let sidecar = Sidecar::start(host, probes).await;
    assert_eq!(sidecar.probe("/readinessProbe").await, 200);
    assert_eq!(sidecar.probe("/livenessProbe").await, 503);
    assert_eq!(sidecar.probe("/startupProbe").await, 503);
}

#[tokio::test]
async fn an_https_probe_accepts_any_certificate() {
    use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    let host = Loopback::unique();
    let probe = json!({ "httpGet": { "port": 8443, "scheme": "HTTPS" }, "timeoutSeconds": 60 });
    let sidecar = Sidecar::start(host, json!({ "readinessProbe": probe })).await;
    let identity = rbacd_testkit::Ca::new().issue_for(&["unrelated.test"]);
    let chain = vec![CertificateDer::from_pem_slice(identity.cert_chain.as_bytes()).unwrap()];
    let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes()).unwrap();
    let config =
        rustls::ServerConfig::builder_with_provider(rustls::crypto::CryptoProvider::get_default().unwrap().clone());
    let config = config
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .unwrap();
    let listener = TcpListener::bind(host.port(8443)).await.unwrap();
    let app = async {
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
        let mut stream = acceptor.accept(listener.accept().await.unwrap().0).await.unwrap();
        stream.read_u8().await.unwrap();
        stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
        stream
    };
    assert_eq!(tokio::join!(sidecar.probe("/readinessProbe"), app).0, 200);
}

/// As Pods that are already injected have them. This sample is never regenerated.
#[tokio::test]
async fn probes_of_format_1_are_run() {
    install_crypto_provider();
    let stored = r#"{"key":"k","routes":{"/app-health/app/readyz":{"httpGet":{"path":"/a","port":8080,"scheme":"HTTP"},
        "timeoutSeconds":60}},"version":1}"#;
    let host = Loopback::unique();
    let app = App::http(host.port(8080)).await;
    let agent = serve(host.port(0), stored.parse::<Probes>().unwrap().router(host.ip()).unwrap()).await;
    let request = Request::get("/app-health/app/readyz").header("X-Rbacd-Probe-Key", "k");
    assert_eq!((Client::plaintext().send(agent, &request).await.status(), app.requests()), (Some(200), 1));
}

#[test]
fn probes_of_another_format_are_refused() {
    let error = r#"{"version": 2, "key": "k", "routes": {}}"#.parse::<Probes>().unwrap_err();
    assert!(error.to_string().contains("format 2"), "{error}");
}
