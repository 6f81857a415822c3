//! Calls to a Service's port that is declared HTTP.

use rbacd_testkit::{
    App, Request, StreamKind,
    Verdict::{Allow, Status},
    eventually, in_time, isolated,
};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::{Caller, HTTP, TCP, application, dial, pod_port, service};

async fn apps<const N: usize>(pods: [u8; N]) -> [App; N] {
    let apps = futures::future::join_all(pods.map(|pod| App::http(pod_port(pod, HTTP)))).await;
    apps.try_into().ok().unwrap()
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn requests_on_one_connection_reach_every_pod_whatever_they_name() {
    isolated(async |_| {
        let (caller, apps) = (Caller::start(&[1, 2, 3], json!({})).await, apps([1, 2, 3]).await);
        let (bystander, elsewhere) = (App::http(pod_port(9, HTTP)).await, pod_port(9, HTTP).to_string());
        let request = Request::get("/").host(&elsewhere).header("x-rbacd-cluster", "PassthroughCluster");
        // The first connection is opened before the sidecar knows the destination.
        for round in 1..=2 {
            let http2 = application().http2(service(HTTP)).await;
            for _ in 0..30 {
                assert_eq!(http2.send(&request).await.verdict(), Allow);
            }
            assert_eq!(apps.each_ref().map(App::requests), [10 * round; 3]);
        }
        let mut http1 = application().http1(service(HTTP)).await;
        for _ in 0..30 {
            assert_eq!(http1.send(&request).await.verdict(), Allow);
        }
        assert_eq!((apps.each_ref().map(App::requests), bystander.connections()), ([30; 3], 0));
        let hops = caller.envoy.stat("tcp.outbound.downstream_cx_total").await;
        assert_eq!(hops, Some(1), "only the first connection takes the internal listener");

        let dump = caller.envoy.config_dump().await;
        let mut timeouts = Vec::new();
        collect_idle_timeouts(&dump, &mut timeouts);
        assert!(timeouts.len() >= 8 && timeouts.iter().all(|timeout| *timeout == "0s"), "{timeouts:?}");
    });
}

/// Of each outbound proxy filter in a configuration dump.
fn collect_idle_timeouts<'a>(value: &'a Value, found: &mut Vec<&'a Value>) {
    let is_outbound = matches!(value["stat_prefix"].as_str(), Some("outbound" | "PassthroughCluster"));
    match value {
        _ if is_outbound && value.get("cluster").is_some() => found.push(&value["idle_timeout"]),
        _ if is_outbound && value.get("route_config").is_some() => {
            found.extend([&value["stream_idle_timeout"], &value["common_http_protocol_options"]["idle_timeout"]]);
            found.push(&value["route_config"]["virtual_hosts"][0]["routes"][1]["route"]["timeout"]);
        }
        Value::Object(fields) => fields.values().for_each(|field| collect_idle_timeouts(field, found)),
        Value::Array(items) => items.iter().for_each(|item| collect_idle_timeouts(item, found)),
        _ => {}
    }
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn a_change_of_endpoints_fails_nothing_that_is_under_way() {
    isolated(async |_| {
        let (caller, [old, new]) = (Caller::start(&[1], json!({})).await, apps([1, 2]).await);
        let _echo = App::tcp(pod_port(1, TCP)).await;
        let (mut tcp, mut kept) = (application().tcp(service(TCP)).await, application().http1(service(HTTP)).await);
        assert_eq!((tcp.round_trip().await, kept.get("/").await.verdict()), (Allow, Allow));
        let mut streams = Vec::new();
        for kind in [StreamKind::WebSocket, StreamKind::Events, StreamKind::Upload, StreamKind::Call] {
            streams.push((kind, application().open(service(HTTP), kind, &Request::post("/")).await));
        }

        caller.set_pods(&[2]).await;
        // The listener changes too, and what that would drain has ended by the time of the release.
        assert_eq!(application().get(pod_port(1, TCP), "/").await.status(), None);
        caller.wait_holding(pod_port(1, TCP), false).await;
        let before = old.requests();
        assert_eq!((kept.get("/").await.verdict(), old.requests(), new.requests()), (Allow, before, 1));
        assert_eq!(tcp.round_trip().await, Allow);
        for (kind, stream) in &streams {
            assert!(stream.is_open(), "{kind:?}");
        }
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn only_a_request_that_no_application_saw_is_sent_again() {
    isolated(async |_| {
        // Nothing listens in the second Pod.
        let (caller, [app]) = (Caller::start(&[1, 2], json!({})).await, apps([1]).await);
        let (http2, request) = (application().http2(service(HTTP)).await, Request::post("/"));
        let replies = futures::future::join_all((0..40).map(|_| http2.send(&request))).await;
        assert!(replies.iter().all(|reply| reply.verdict() == Allow), "{replies:?}");
        assert_eq!(app.requests(), 40);

        let server = TcpListener::bind(pod_port(3, HTTP)).await.unwrap();
        caller.set_pods(&[3]).await;
        let eager = Request::get("/").header("x-envoy-retry-on", "5xx,reset").header("x-forwarded-for", "10.0.0.1");
        for answer in ["HTTP/1.1 503 Busy\r\nconnection: close\r\ncontent-length: 0\r\n\r\n", ""] {
            let serve = async {
                let mut connection = accept(&server).await;
                read_until(&mut connection, "\r\n\r\n").await;
                connection.write_all(answer.as_bytes()).await.unwrap();
            };
            // A second attempt would never be answered.
            let client = application();
            let (reply, ()) = tokio::join!(client.send(service(HTTP), &eager), serve);
            assert_eq!(reply.verdict(), Status(503));
        }
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn both_ends_get_what_the_other_sent() {
    isolated(async |_| {
        let caller = Caller::start(&[1], json!({})).await;
        let server = TcpListener::bind(pod_port(1, HTTP)).await.unwrap();
        let many: String = (0..300).map(|number| format!("x-{number}: {}\r\n", "v".repeat(1000))).collect();
        let request = format!(
            "GET //a/../b%2Fc;d?e HTTP/1.1\r\nhost: Web.:80\r\nx-forwarded-for: 10.0.0.1\r\nx_y: 1\r\n\
             x-forwarded-proto: https\r\nx-forwarded-client-cert: mine\r\n{many}\r\n"
        );
        let response = format!("HTTP/1.1 200 OK\r\nserver: own\r\ndate: today\r\n{many}content-length: 0\r\n\r\n");
        let head = |method: &str, rest: &str| {
            format!("{method} / HTTP/1.1\r\nhost: web\r\nx-forwarded-proto: http\r\n{rest}\r\n")
        };
        let upgrade = |kind: &str| {
            let headers = format!("connection: upgrade\r\nupgrade: {kind}\r\n");
            let switch = format!("HTTP/1.1 101 Switching Protocols\r\ndate: today\r\n{headers}\r\n");
            vec![head("GET", &headers), switch, "ping\r\n\r\n".to_owned(), "pong\r\n\r\n".to_owned()]
        };
        let (chunked, trailer) = ("transfer-encoding: chunked\r\n", "0\r\nsum: 7\r\n\r\n".to_owned());
        let hints = "HTTP/1.1 103 Early Hints\r\nlink: </a.css>\r\n\r\n".to_owned();
        let refusal =
            "HTTP/1.1 417 Expectation Failed\r\ndate: today\r\ncontent-length: 0\r\nconnection: close\r\n\r\n";
        let streaming = format!("HTTP/1.1 200 OK\r\ndate: today\r\n{chunked}\r\n");
        // Caller and server take turns. The first conversation is had by both ways through the sidecar.
        for conversation in [
            vec![request.clone(), response.clone()],
            vec![request, response],
            upgrade("websocket"),
            upgrade("SPDY/3.1"),
            vec![head("POST", chunked), streaming, trailer.clone(), trailer],
            vec![head("GET", ""), hints],
            vec![head("PUT", "expect: 100-continue\r\ncontent-length: 9\r\n"), refusal.to_owned()],
        ] {
            let mut near = dial(service(HTTP)).await;
            let (_, mut far) = tokio::join!(near.write_all(conversation[0].as_bytes()), accept(&server));
            for (turn, sent) in conversation.iter().enumerate() {
                let (from, to) = if turn % 2 == 0 { (&mut near, &mut far) } else { (&mut far, &mut near) };
                let unsent = if turn == 0 { "" } else { sent };
                let (_, received) = tokio::join!(from.write_all(unsent.as_bytes()), read_until(to, "\r\n\r\n"));
                assert_eq!(sorted_lines(&received), sorted_lines(sent));
            }
            drop((near, far));
            let active = format!("cluster.outbound|{}|http.upstream_cx_active", service(HTTP)).replace(':', "_");
            eventually("the pool is empty", async || caller.envoy.stat(&active).await == Some(0)).await;
        }

        let _app = (drop(server), apps([1]).await);
        let mut old_client = dial(service(HTTP)).await;
        old_client.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
        assert!(read_until(&mut old_client, "\r\n").await.starts_with("HTTP/1.0 200 "));
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn a_first_call_that_the_server_ends_is_not_reset() {
    isolated(async |_| {
        let (_caller, _apps) = (Caller::start(&[1], json!({})).await, apps([1]).await);
        let (mut client, mut answer) = (dial(service(HTTP)).await, String::new());
        client.write_all(b"GET / HTTP/1.1\r\nhost: web\r\nconnection: close\r\n\r\n").await.unwrap();
        in_time("the answer's end", client.read_to_string(&mut answer)).await.unwrap();
        assert!(answer.starts_with("HTTP/1.1 200 "), "{answer}");
    });
}

async fn accept(server: &TcpListener) -> TcpStream {
    in_time("a connection from the sidecar", server.accept()).await.unwrap().0
}

async fn read_until(stream: &mut TcpStream, end: &str) -> String {
    let mut received = Vec::new();
    while !String::from_utf8_lossy(&received).contains(end) {
        let count = in_time("more bytes", stream.read_buf(&mut received)).await.unwrap();
        assert_ne!(count, 0, "closed after {:?}", String::from_utf8_lossy(&received));
    }
    String::from_utf8(received).unwrap()
}

/// Without a status's reason phrase and `connection: close`, which are each hop's own.
fn sorted_lines(text: &str) -> Vec<&str> {
    let status_length = "HTTP/1.1 200".len();
    let mut lines: Vec<&str> =
        text.lines().map(|line| if line.starts_with("HTTP/") { &line[..status_length] } else { line }).collect();
    lines.retain(|line| *line != "connection: close");
    lines.sort_unstable();
    lines
}
