use rbacd_testkit::{Client, Request, StreamKind};

use super::fleet::Fleet;
use crate::site::HTTP;

/// Each replica has one proxy's ADS stream, and now gets the other proxy's reports too.
#[tokio::test(flavor = "multi_thread")]
async fn end_although_another_replica_gets_their_reports() {
    let fleet = &Fleet::guarded().await;
    fleet.prefer(0);
    let mut streams = Vec::new();
    for (host, _) in &fleet.proxies {
        streams.push(Client::plaintext().open(host.proxy(HTTP), StreamKind::WebSocket, &Request::get("/feed")).await);
    }
    fleet.guard("/feed").await;
    for stream in streams {
        stream.wait_closed().await;
    }
    for replica in &fleet.replicas {
        assert_eq!(replica.process().log().matches("draining a chain with a refused stream").count(), 1);
    }
}
