use std::{fs, net::SocketAddr};

use rbacd_testkit::{App, Client, Request, StreamKind, Verdict, eventually};
use serde_json::json;

use super::{Shop, Wire};
use crate::site::{HTTP, SNIFFED, TCP, policy};

/// How many open connections from or to `address` the kernel probes.
fn kept_alive(address: SocketAddr) -> usize {
    let SocketAddr::V4(address) = address else { panic!("{address} is not IPv4") };
    let spelt = format!("{:08X}:{:04X}", u32::from_ne_bytes(address.ip().octets()), address.port());
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| row[1..3].contains(&&*spelt) && row[3] == "01" && row[5].starts_with("02:")).count()
}

#[tokio::test]
async fn by_default_silence_ends_nothing_and_both_peers_are_probed() {
    let shop = Shop::start().await;
    let _app = App::tcp(shop.apps.port(TCP)).await;
    let mut open = shop.front().tcp(shop.site.host.proxy(TCP)).await;
    assert_eq!(open.round_trip().await, Verdict::Allow);
    for address in [shop.site.host.proxy(TCP), shop.apps.port(TCP)] {
        eventually("the peer is probed", async || kept_alive(address) > 0).await;
    }
    let listeners = shop.envoy.admin_get("/config_dump?resource=dynamic_listeners").await;
    let count = |text| listeners.matches(text).count();
    assert_eq!(count(r#""idle_timeout": "0s""#), count("v3.TcpProxy") + count("v3.HttpConnectionManager"));
}

#[tokio::test]
async fn a_stated_idle_timeout_ends_silent_connections_but_no_open_request() {
    let config = "proxyMetadata: {ISTIO_META_IDLE_TIMEOUT: 1s}";
    let shop = Shop::annotated(json!({"proxy.istio.io/config": config})).await;
    let _apps = (App::http(shop.apps.port(HTTP)).await, App::tcp(shop.apps.port(TCP)).await);
    let upload = Client::plaintext().open(shop.site.host.proxy(HTTP), StreamKind::Upload, &Request::post("/")).await;

    let mut tcp = shop.front().tcp(shop.site.host.proxy(TCP)).await;
    let mut http = Client::plaintext().tcp(shop.site.host.proxy(HTTP)).await;
    assert_eq!(tcp.round_trip().await, Verdict::Allow);
    assert_eq!(http.answer_to(b"GET / HTTP/1.1\r\nhost: a\r\n\r\n").await, Verdict::Allow);
    tcp.wait_closed().await;
    http.wait_closed().await;
    assert!(upload.is_open());
}

#[tokio::test]
async fn large_and_many_headers_pass_both_ways() {
    let shop = Shop::start().await;
    let (app, _http2) = (shop.listen(HTTP).await, App::http(shop.apps.port(SNIFFED)).await);
    let many: String = (0..500).map(|number| format!("x-{number}: 1\r\n")).collect();
    let headers = format!("{many}x-large: {}\r\n", "a".repeat(200 << 10));
    let mut caller = shop.call(HTTP, &format!("GET / HTTP/1.1\r\nhost: a\r\n{headers}\r\n")).await;
    let mut server = Wire::accept(&app).await;
    assert!(server.head().await.contains(&headers));
    server.say(&format!("HTTP/1.1 204 No Content\r\n{headers}\r\n")).await;
    assert!(caller.head().await.contains(&headers));

    let http2 = shop.front().http2(shop.site.host.proxy(SNIFFED)).await;
    let large = Request::get("/").header("x-large", &"a".repeat(15 << 10));
    assert_eq!(http2.send(&large).await.verdict(), Verdict::Allow);
    // The test application takes no more than that over HTTP/2, and the rules must read it all.
    shop.site.apply(&[policy("ends", "DENY", super::when("x-large", "values", "*z"))]).await;
    let larger = Request::get("/").header("x-large", &format!("{}z", "a".repeat(200 << 10)));
    assert_eq!(http2.send(&larger).await.verdict(), Verdict::Deny);
}

#[tokio::test]
async fn a_workload_sets_its_header_limit() {
    for (limit, fits) in [(8, 7), (1024, 1000)] {
        let shop = Shop::annotated(json!({"rbacd.io/max-headers-kib": limit.to_string()})).await;
        shop.site.apply(&[policy("nobody", "DENY", json!([{}]))]).await;
        for (kib, status) in [(fits, 403), (limit, 431)] {
            let head = format!("GET /{} HTTP/1.1\r\nhost: a\r\n\r\n", "|".repeat(kib << 10));
            assert_eq!(shop.call(HTTP, &head).await.status().await, Some(status), "{kib} of {limit} KiB");
        }
        let reports = async || shop.site.rbacd.metric("rbacd_decision_reports_total", &[]).await;
        eventually("the refusal is reported, with its tripled path", async || reports().await >= Some(1.0)).await;
    }
}

#[tokio::test]
async fn explain_knows_the_header_limit() {
    let shop = Shop::annotated(json!({"rbacd.io/max-headers-kib": "1"})).await;
    let _app = App::http(shop.apps.port(HTTP)).await;
    for (size, verdict, decision) in [(950, Verdict::Allow, "allow"), (1024, Verdict::Status(431), "bad-request")] {
        let value = "a".repeat(size);
        let reply =
            Client::plaintext().send(shop.site.host.proxy(HTTP), &Request::get("/").header("x-a", &value)).await;
        let answer = shop.explain(HTTP, &["--host=app.test", &format!("--header=x-a: {value}")]).await;
        assert_eq!((reply.verdict(), answer["decision"].as_str()), (verdict, Some(decision)), "{size}");
    }
}
