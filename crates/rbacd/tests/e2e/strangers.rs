//! Callers without credentials flood a server that has little memory and CPU time, and everyone else is served.

use std::net::SocketAddr;

use futures::future::join_all;
use rbacd_testkit::{Client, Flood, Folder, Loopback, Rbacd, Request, Verdict, eventually, silent_stream};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
use serde_json::json;

use crate::{
    limits::cap,
    site::{RBACD, Site, paths, policy},
};

pub async fn until_refused(rbacd: &Rbacd, limit: &str) {
    let count = async || rbacd.metric("rbacd_limit_refusals_total", &[("limit", limit)]).await;
    eventually(&format!("{limit} refuses"), async || count().await > Some(0.0)).await;
}

fn stranger() -> Client {
    Client::plaintext().source_ip(Loopback::unique().ip())
}

fn limit_files(rbacd: &Rbacd, most: u64) {
    let limit = Rlimit { current: Some(most), ..getrlimit(Resource::Nofile) };
    prlimit(Pid::from_raw(rbacd.process().pid() as i32), Resource::Nofile, limit).unwrap();
}

async fn assert_serves(site: &Site) {
    site.rbacd.get_text("/ready").await;
    let _envoy = site.envoy(&[]).await;
    site.apply(&[policy("guard", "DENY", paths(&["/admin"]))]).await;
    assert_eq!([site.host.get("/").await, site.host.get("/admin").await], [Verdict::Allow, Verdict::Deny]);
}

#[tokio::test]
async fn unfinished_requests_are_shed() {
    let site = Site::start(&[]).await;
    cap(&site.rbacd);
    let http = site.rbacd.http_addr();
    let _bodies = stranger().flood(http, 50, Flood::unfinished_body("/v1/rollout", 2_000_000)).await;
    until_refused(&site.rbacd, "bytes_in_flight").await;
    let _headers = stranger().flood(http, 1_200, Flood::unfinished_headers("/metrics", 60_000)).await;
    until_refused(&site.rbacd, "connections").await;
    assert_serves(&site).await;
}

#[tokio::test]
async fn strangers_give_up_the_open_files_that_others_need() {
    let site = Site::start(&[]).await;
    cap(&site.rbacd);
    limit_files(&site.rbacd, 128);
    let _idle = stranger().flood(site.rbacd.http_addr(), 200, "").await;
    let _streamless = stranger().flood(site.rbacd.xds_addr(), 200, Flood::HTTP2_PREFACE).await;
    until_refused(&site.rbacd, "open_files").await;
    assert_serves(&site).await;
}

#[tokio::test]
async fn proxies_leave_open_files_for_readiness() {
    let site = Site::start(&[]).await;
    limit_files(&site.rbacd, 128);
    let streams = join_all((0..80).map(|_| silent_stream(site.rbacd.xds_addr()))).await;
    let refusals: Vec<_> = streams.iter().filter_map(|stream| stream.as_ref().err()).collect();
    assert_eq!(refusals.len(), 16);
    assert!(refusals[0].contains("no open file left for another proxy"), "{refusals:?}");
    site.rbacd.get_text("/ready").await;
}

#[tokio::test]
async fn a_port_that_cannot_accept_says_so_once_and_recovers() {
    let site = Site::start(&[]).await;
    limit_files(&site.rbacd, 3);
    let restore = async {
        site.rbacd.process().wait_for_log("cannot accept a connection").await;
        limit_files(&site.rbacd, 128);
    };
    tokio::join!(site.rbacd.get_text("/ready"), restore);
    assert_eq!(site.rbacd.process().log().matches("cannot accept a connection").count(), 1);
}

#[tokio::test]
async fn only_an_operator_is_told_why_the_server_is_not_ready() {
    let (files, absent) = (Folder::new(), Loopback::unique().port(6443));
    let kubeconfig = json!({
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": format!("http://{absent}")}}],
    });
    let rbacd = Rbacd::new(RBACD).kube(files.write("kubeconfig", kubeconfig.to_string())).spawn();
    let ask = async |addr: SocketAddr, host| Client::plaintext().send(addr, &Request::get("/ready").host(host)).await;
    let fault = eventually("the source has a fault", async || {
        let reply = ask(rbacd.http_addr(), "localhost").await;
        reply.body().strip_prefix("not ready: ").filter(|it| !it.starts_with("starting")).map(|it| it.trim().to_owned())
    })
    .await;
    rbacd.process().wait_for_log(&fault).await;
    let reply = ask(rbacd.http_addr(), "rbacd.example").await;
    assert_eq!((reply.status(), reply.body()), (Some(503), "not ready: starting or stopping; rbacd's log says more\n"));
}
