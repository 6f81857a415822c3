//! Calls to a meshed Pod's port that no Service declares.

use std::net::SocketAddr;

use rbacd_testkit::{
    App, Envoy,
    Verdict::Allow,
    in_time, isolated,
    static_config::{cluster, credentials, extension, socket},
};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use super::{Caller, application, dial, pod_port};

const UNDECLARED: u16 = 7000;

fn behind_mtls() -> SocketAddr {
    ([127, 8, 0, 1], UNDECLARED).into()
}

/// Ends the first Pod's mTLS and does nothing else.
async fn far_side(caller: &Caller) -> Envoy {
    let identity = caller.ca.issue("cluster.local/ns/shop/sa/default");
    let context = json!({"require_client_certificate": true, "common_tls_context": credentials(&identity)});
    let chain = json!({
        "filters": [extension("filters.network.tcp_proxy.v3.TcpProxy", json!({"stat_prefix": "app", "cluster": "app"}))],
        "transport_socket": extension("transport_sockets.tls.v3.DownstreamTlsContext", context),
    });
    let listener = json!({"address": socket(pod_port(1, UNDECLARED)), "filter_chains": [chain]});
    let resources = json!({"listeners": [listener], "clusters": [cluster("app", behind_mtls())]});
    Envoy::start(&json!({"admin": {"address": socket(([127, 8, 0, 1], 15000).into())}, "static_resources": resources}))
        .await
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn a_caller_that_sends_and_closes_at_once_loses_nothing() {
    isolated(async |_| {
        let caller = Caller::start(&[1], json!({})).await;
        let (_far_side, server) = (far_side(&caller).await, TcpListener::bind(behind_mtls()).await.unwrap());
        let large = "\0".repeat(100_000);
        let messages = ["orders.count 7 1800000000\n", "\0\x01", "GET / HTTP/1.1\r\nhost: web\r\n\r\n", &large];
        for message in messages.into_iter().cycle().take(80) {
            dial(pod_port(1, UNDECLARED)).await.write_all(message.as_bytes()).await.unwrap();
            let (mut connection, _) = in_time("the message's connection", server.accept()).await.unwrap();
            let mut received = String::new();
            in_time("the message's end", connection.read_to_string(&mut received)).await.unwrap();
            assert!(received == message, "{} of {} bytes arrived", received.len(), message.len());
        }
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn a_silent_caller_hears_the_server_after_the_detection_timeout() {
    isolated(async |_| {
        let caller = Caller::start(&[1], json!({"protocolDetectionTimeout": "0.2s"})).await;
        let _servers = (far_side(&caller).await, App::greeting(behind_mtls()).await);
        let mut connection = application().tcp(pod_port(1, UNDECLARED)).await;
        assert_eq!((connection.greeting().await, connection.round_trip().await), (Allow, Allow));
    });
}
