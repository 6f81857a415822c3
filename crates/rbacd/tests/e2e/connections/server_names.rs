use std::sync::atomic::{AtomicBool, Ordering};

use rbacd_testkit::{
    Client,
    Verdict::{self, Allow, Closed},
    client_hello, eventually,
};
use serde_json::{Value, json};

use super::{FRONT, Feed, Proxy};
use crate::{
    evidence::dry_run,
    site::{OTHER_TCP, SNIFFED, TCP, policy, resource},
};

const CONSOLE: &str = "console.test";

fn by_name(action: &str, port: u16) -> Value {
    let to = json!([{"operation": {"ports": [port.to_string()]}}]);
    policy(
        &format!("console-{port}"),
        action,
        json!([{"to": to, "when": [{"key": "connection.sni", "values": ["console.*"]}]}]),
    )
}

/// A handshake message in TLS records of at most `size` bytes.
fn records(message: &[u8], size: usize) -> Vec<u8> {
    let record = |part: &[u8]| [&[22, 3, 1], &(part.len() as u16).to_be_bytes()[..], part].concat();
    message.chunks(size).flat_map(record).collect()
}

impl Feed {
    async fn open_with(&self, bytes: &[u8], port: u16) -> Verdict {
        let mut connection = Client::plaintext().tcp(self.site.host.proxy(port)).await;
        connection.send(bytes).await;
        connection.greeting().await
    }

    async fn greet(&self, name: &str, port: u16) -> Verdict {
        self.open_with(&records(&client_hello(name, 0), 16_384), port).await
    }
}

#[tokio::test]
async fn a_rule_holds_without_mtls_and_only_its_port_waits_for_the_caller() {
    let disabled = resource("PeerAuthentication", "off", json!({"mtls": {"mode": "DISABLE"}}));
    for (proxy, base) in [(Proxy::WithoutCertificates, vec![]), (Proxy::Meshed, vec![disabled])] {
        let (feed, silent) = (Feed::start(proxy, json!({})).await, Client::plaintext());
        feed.site.apply(&[&base[..], &[dry_run(by_name("DENY", TCP))]].concat()).await;
        let mut elsewhere = silent.tcp(feed.site.host.proxy(OTHER_TCP)).await;
        assert_eq!((elsewhere.greeting().await, feed.listen(&silent, TCP).await), (Allow, Allow));

        feed.site.apply(&[&base[..], &[by_name("DENY", TCP), by_name("DENY", SNIFFED)]].concat()).await;
        for port in [TCP, SNIFFED] {
            assert_eq!((feed.greet(CONSOLE, port).await, feed.greet("shop.test", port).await), (Closed, Allow));
            assert_eq!(feed.open_with(b"\0\0 neither TLS nor HTTP", port).await, Allow);
        }
        assert_eq!(feed.listen(&silent, OTHER_TCP).await, Allow);

        let mut open = silent.tcp(feed.site.host.proxy(TCP)).await;
        open.send(&records(&client_hello("shop.test", 0), 16_384)).await;
        assert_eq!(open.greeting().await, Allow);
        let modified = feed.envoy.stat("listener_manager.listener_modified").await;
        feed.site.apply(&base).await;
        assert_eq!((feed.listen(&silent, TCP).await, elsewhere.round_trip().await), (Allow, Allow));
        assert_eq!(feed.envoy.stat("listener_manager.listener_modified").await, modified, "widening drains nothing");
    }
}

#[tokio::test]
async fn a_split_padded_or_late_client_hello_does_not_hide_its_name() {
    for proxy in [Proxy::WithoutCertificates, Proxy::Meshed] {
        let feed = Feed::start(proxy, json!({"protocolDetectionTimeout": "1s"})).await;
        feed.site.apply(&[by_name("DENY", TCP)]).await;
        for (padding, size) in [(0, 1), (0, 20), (3_000, 1), (20_000, 16_384)] {
            let hello = records(&client_hello(CONSOLE, padding), size);
            assert_eq!(feed.open_with(&hello, TCP).await, Closed, "{padding} more bytes, in records of {size}");
        }
        // The rest never comes, so the inspector gives up.
        for sent in [0, 3, 40] {
            assert_eq!(feed.open_with(&records(&client_hello(CONSOLE, 0), 16_384)[..sent], TCP).await, Closed);
        }
        assert_eq!(feed.dialled(), 0);
        assert_eq!(feed.open_with(&records(&client_hello("shop.test", 0), 20), TCP).await, Allow);
    }
}

#[tokio::test]
async fn the_name_of_an_mtls_caller_decides_before_it_sends() {
    let feed = Feed::start(Proxy::Meshed, json!({})).await;
    for (action, named, other) in [("DENY", Closed, Allow), ("ALLOW", Allow, Closed)] {
        feed.site.apply(&[by_name(action, TCP)]).await;
        assert_eq!(feed.listen(&feed.caller(FRONT).sni(CONSOLE), TCP).await, named);
        assert_eq!(feed.listen(&feed.caller(FRONT), TCP).await, other);
    }
}

#[tokio::test]
async fn edits_that_switch_the_inspector_pass_nothing_that_both_sides_refuse() {
    let feed = Feed::start(Proxy::WithoutCertificates, json!({})).await;
    let everyone = policy("everyone", "DENY", json!([{}]));
    feed.site.apply(std::slice::from_ref(&everyone)).await;
    let is_done = AtomicBool::new(false);
    let edits = async {
        for _ in 0..5 {
            feed.site.apply(&[by_name("DENY", TCP)]).await;
            feed.site.apply(std::slice::from_ref(&everyone)).await;
        }
        is_done.store(true, Ordering::SeqCst);
    };
    let calls = eventually("the edits are done", async || {
        for _ in 0..50 {
            assert_eq!(feed.greet(CONSOLE, TCP).await, Closed);
        }
        is_done.load(Ordering::SeqCst)
    });
    tokio::join!(edits, calls);
    assert_eq!(feed.dialled(), 0);
}
