//! Calls that stay open, between the programs of tests/applications.

use rbacd_testkit::{Node, Tool, isolated};

use super::shop::{PORT, Shop, program};
use crate::path;

async fn replace(node: Node, protocol: &str, file: &str) {
    let shop = Shop::open(node, protocol).await;
    let (packages, file) = (path(".tools/python"), path(&format!("tests/applications/{file}")));
    let run = format!("PYTHONPATH='{packages}' exec {} '{file}'", program(Tool::Python));
    let server = |name: &str| shop.server(name, &format!("{run} serve {PORT} {name}"));
    let client = |kind: &str| format!("{run} {kind} {}:{PORT}", shop.service_ip);
    shop.replace(server, &client("call"), &client("stream"), "who").await;
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn grpc() {
    isolated(async |node| replace(node, "grpc", "stock_grpc.py").await);
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn websocket() {
    isolated(async |node| replace(node, "http", "feed_websocket.py").await);
}
