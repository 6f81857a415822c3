use std::net::SocketAddr;

use rbacd_sidecar::scrape::Scrape;
use rbacd_testkit::{App, Client, Loopback, MockReply, MockServer, Request};
use serde_json::{Value, json};

use crate::{argument, injected, injector, install_crypto_provider, pod, serve};

/// A Pod that asks to be scraped, with these further `prometheus.io` annotations and container ports.
fn scraped(annotations: &[(&str, &str)], ports: &[u16]) -> Value {
    let ports: Vec<_> = ports.iter().map(|port| json!({ "containerPort": port })).collect();
    let mut pod = pod(json!({ "ports": ports }));
    for (name, value) in [("scrape", "true")].iter().chain(annotations) {
        pod["metadata"]["annotations"][format!("prometheus.io/{name}")] = (*value).into();
    }
    pod
}

fn target(pod: &Value) -> [&Value; 2] {
    ["port", "path"].map(|name| &pod["metadata"]["annotations"][format!("prometheus.io/{name}")])
}

async fn agent(host: Loopback, annotations: &[(&str, &str)]) -> SocketAddr {
    install_crypto_provider();
    let scrape: Scrape = argument(&injected(&scraped(annotations, &[8080])), "--scrape=").unwrap().parse().unwrap();
    serve(host.port(0), scrape.router(host.ip()).unwrap()).await
}

#[test]
fn prometheus_is_pointed_at_the_agent_once() {
    for (pod, declared) in [
        (scraped(&[("port", "9102"), ("path", "/$(A)")], &[80, 81]), json!({ "port": 9102, "path": "/$(A)" })),
        (scraped(&[], &[8080]), json!({ "port": 8080, "path": "/metrics" })),
        (scraped(&[("scrape", "false"), ("scrape-slow", "true")], &[]), json!({ "port": 80, "path": "/metrics" })),
    ] {
        let once = injected(&pod);
        assert_eq!(target(&once), ["15021", "/app-metrics"]);
        let handed = argument(&once, "--scrape=").unwrap();
        assert!(!handed.contains('$'), "the kubelet would expand {handed}");
        assert_eq!(serde_json::from_str::<Value>(handed).unwrap(), declared);
        assert_eq!(injected(&once), once);
    }
}

#[test]
fn what_the_agent_should_not_serve_is_left_alone() {
    let with = |key: &str, value: &str| {
        let mut pod = scraped(&[("port", "9102")], &[]);
        pod["metadata"]["annotations"][key] = value.into();
        pod
    };
    for (pod, warning) in [
        (with("prometheus.io/scrape", "false"), None),
        (with("prometheus.istio.io/merge-metrics", "false"), None),
        (with("traffic.sidecar.istio.io/excludeInboundPorts", "9102"), None),
        (with("prometheus.io/scheme", "https"), Some("plaintext")),
        (with("prometheus.io/port", "web"), Some("not a number")),
        (with("prometheus.io/port", "15000"), Some("of the sidecar")),
        (with("prometheus.io/port", "15021"), Some("of the sidecar")),
        (scraped(&[], &[80, 81]), Some("several ports")),
    ] {
        let injection = injector().inject(&pod).unwrap();
        assert_eq!((target(&injection.pod), argument(&injection.pod, "--scrape=")), (target(&pod), None), "{pod}");
        assert_eq!(injection.warnings.len(), usize::from(warning.is_some()), "{pod}");
        assert!(injection.warnings.concat().contains(warning.unwrap_or_default()), "{pod}");
    }
}

#[test]
fn opting_out_later_gives_the_declared_annotations_back() {
    let mut pod = injected(&scraped(&[("port", "9102"), ("path", "/m")], &[]));
    pod["metadata"]["annotations"]["prometheus.istio.io/merge-metrics"] = "false".into();
    let pod = injected(&pod);
    assert_eq!(target(&pod), ["9102", "/m"]);
    assert_eq!(argument(&pod, "--scrape="), None);
}

#[tokio::test]
async fn a_caller_chooses_neither_path_nor_query_nor_method_nor_host() {
    let host = Loopback::unique();
    let app = App::http(host.port(8080)).await;
    let agent = agent(host, &[("path", "@elsewhere.test/m?a=1"), ("param_format", "x&y")]).await;
    let send = async |request: Request| Client::plaintext().send(agent, &request).await;
    for path in ["/", "/m", "/app-metrics/", "/app-metrics/../admin", "/app-metrics%2F..%2Fadmin", "/app-metrics;a"] {
        assert_eq!(send(Request::get(path)).await.status(), Some(404), "{path}");
    }
    assert_eq!(send(Request::post("/app-metrics")).await.status(), Some(405));
    assert_eq!(app.requests(), 0);

    let request = Request::get("/app-metrics?target=other").host("admin.test").header("accept", "text/plain");
    let request = request.bearer("t").header("x-http-method-override", "DELETE").header("x-original-url", "/admin");
    let (reply, host) = (send(request).await, app.addr().to_string());
    let headers = json!({ "accept": "text/plain", "authorization": "Bearer t", "host": host });
    let path = "/@elsewhere.test/m?a=1&format=x%26y";
    assert_eq!(reply.json(), json!({ "method": "GET", "path": path, "host": host, "headers": headers }));
    assert_eq!((reply.header("content-type"), reply.reached_app()), (Some("application/json"), false));
}

#[tokio::test]
async fn only_metrics_come_back_and_no_redirect_opens_another_path() {
    let host = Loopback::unique();
    let agent = agent(host, &[]).await;
    let scrape = async || Client::plaintext().get(agent, "/app-metrics").await;
    assert_eq!(scrape().await.status(), Some(502));
    let (app, other_port) = (MockServer::start(host.port(8080)).await, MockServer::start(host.port(8081)).await);
    app.set("/metrics/", MockReply::ok("up 1"));
    for (reply, status, body) in [
        (MockReply::ok("up 2"), 200, "up 2"),
        (MockReply::status(401).body("secret"), 401, ""),
        (MockReply::redirect("/metrics/"), 200, "up 1"),
        (MockReply::redirect("/admin"), 502, ""),
        (MockReply::redirect(&other_port.url("/metrics/")), 502, ""),
    ] {
        app.set("/metrics", reply);
        let answer = scrape().await;
        assert_eq!((answer.status(), answer.body()), (Some(status), body));
    }
    assert_eq!((app.hits("/admin"), other_port.hits("/metrics/")), (0, 0));
}
