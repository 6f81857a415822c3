use futures::future::join_all;
use rbacd_testkit::{
    Client,
    Verdict::{Allow, Closed},
    eventually,
};
use serde_json::{Value, json};

use super::{BATCH, FRONT, Feed, Proxy, from};
use crate::{
    evidence::{dry_run, reported},
    site::{OTHER_TCP, SNIFFED, TCP, policy},
};

fn when(key: &str, field: &str, value: &str) -> Value {
    json!([{"when": [{"key": key, field: [value]}]}])
}

/// Each rule is tried as an ALLOW on one port and as a DENY on the other. It comes with the letters of the callers
/// that it matches.
async fn try_rules(feed: &Feed, denying_port: u16, callers: &[(char, Client)], cases: &[(Value, &str)]) {
    let on = |port: u16, mut rules: Value| {
        rules[0]["to"] = json!([{"operation": {"ports": [port.to_string()]}}]);
        rules
    };
    for (rules, matching) in cases {
        let open = policy("open", "ALLOW", on(denying_port, json!([{}])));
        let (allow, deny) = (on(TCP, rules.clone()), on(denying_port, rules.clone()));
        feed.site.apply(&[open, policy("allow", "ALLOW", allow), policy("deny", "DENY", deny)]).await;
        let before = feed.dialled();
        let calls = callers.iter().map(async |(letter, caller)| {
            let found = tokio::join!(feed.listen(caller, TCP), feed.listen(caller, denying_port));
            let expected = if matching.contains(*letter) { (Allow, Closed) } else { (Closed, Allow) };
            assert_eq!(found, expected, "caller {letter} under {rules}");
        });
        join_all(calls).await;
        assert_eq!(feed.dialled() - before, callers.len() as u64, "{rules}");
    }
}

#[tokio::test]
async fn identities_and_addresses_decide_a_silent_mtls_caller() {
    let feed = Feed::start(Proxy::Meshed, json!({})).await;
    let long = "n".repeat(63);
    let several = ["spiffe://cluster.local/ns/a/sa/b", "spiffe://other.test/ns/web/sa/back"];
    let with_commas =
        feed.ca.issue_with_subject(&format!("x,spiffe://{FRONT}"), &["spiffe://cluster.local/x,spiffe://other.test/"]);
    let callers = [
        ('f', feed.caller(FRONT)),
        ('b', feed.caller(BATCH).source_ip([127, 9, 0, 1].into())),
        ('l', feed.caller(&format!("cluster.local/ns/{long}/sa/{long}"))),
        ('s', Client::mtls(&feed.ca.issue_for(&several))),
        ('c', Client::mtls(&with_commas)),
    ];
    let cases = [
        (from(json!({"principals": [FRONT]})), "f"),
        (from(json!({"principals": ["*"]})), "fblsc"),
        (from(json!({"principals": ["*/sa/batch", "other.test/*"]})), "bs"),
        (from(json!({"notPrincipals": [BATCH, "it's 100%)% \\ \"é\""]})), "flsc"),
        // Envoy tries a certificate's subject too.
        (from(json!({"namespaces": ["web"]})), "fsc"),
        (from(json!({"namespaces": ["jo*", format!("*{long}")]})), "bl"),
        (from(json!({"serviceAccounts": ["web/front", format!("{long}/{long}")]})), "fl"),
        (from(json!({"trustDomains": ["other*"]})), "s"),
        (from(json!({"trustDomains": ["*.test"]})), "s"),
        (from(json!({"ipBlocks": ["127.9.0.0/21"]})), "b"),
    ];
    try_rules(&feed, SNIFFED, &callers, &cases).await;
}

#[tokio::test]
async fn addresses_decide_a_silent_plaintext_caller() {
    let feed = Feed::start(Proxy::WithoutCertificates, json!({})).await;
    let at = |ip: [u8; 4]| Client::plaintext().source_ip(ip.into());
    let callers = [('a', at([127, 9, 0, 1])), ('b', at([127, 9, 8, 7]))];
    let cases = [
        (from(json!({"ipBlocks": ["127.9.0.0/21", "2001:db8::/32", "::/0"]})), "a"),
        (from(json!({"remoteIpBlocks": ["127.9.0.0/16"], "notIpBlocks": ["127.9.0.1"]})), "b"),
        (from(json!({"principals": ["*"]})), ""),
        (from(json!({"notNamespaces": ["*"]})), "ab"),
        (when("destination.ip", "values", &feed.site.host.ip.to_string()), "ab"),
        (when("experimental.envoy.filters.network.mysql_proxy[db.table]", "values", "[update]"), ""),
        (when("experimental.envoy.filters.network.mysql_proxy[db]", "notValues", "shop*"), "ab"),
    ];
    try_rules(&feed, OTHER_TCP, &callers, &cases).await;
}

#[tokio::test]
async fn a_silent_plaintext_caller_of_a_sniffed_port_is_decided_when_sniffing_times_out() {
    let feed = Feed::start(Proxy::Meshed, json!({"protocolDetectionTimeout": "0.1s"})).await;
    let callers = [('a', Client::plaintext().source_ip([127, 9, 0, 1].into())), ('b', Client::plaintext())];
    try_rules(&feed, SNIFFED, &callers, &[(from(json!({"ipBlocks": ["127.9.0.1"]})), "a")]).await;
}

#[tokio::test]
async fn rules_too_long_for_one_expression_decide_too() {
    let feed = Feed::start(Proxy::Meshed, json!({})).await;
    let others = || (0..110).map(|number| format!("cluster.local/ns/team-{number}/sa/{}", "a".repeat(1000)));
    let one_rule =
        from(json!({"principals": others().chain([FRONT.to_owned(), BATCH.to_owned()]).collect::<Vec<_>>()}));
    let each = |principal: String| json!({"from": [{"source": {"principals": [principal]}}]});
    let many_rules = others().map(|other| other + "x").chain([BATCH.to_owned()]).map(each).collect();
    feed.site.apply(&[policy("known", "ALLOW", one_rule), policy("banned", "DENY", many_rules)]).await;
    for (principal, expected) in [(FRONT, Allow), (BATCH, Closed), ("cluster.local/ns/a/sa/b", Closed)] {
        assert_eq!(feed.listen(&feed.caller(principal), TCP).await, expected, "{principal}");
    }
    assert_eq!(feed.dialled(), 1);
}

#[tokio::test]
async fn an_envoy_from_a_bootstrap_of_format_1_decides_first_too() {
    let feed = Feed::start(Proxy::OfFormat1, json!({})).await;
    feed.site.apply(&[policy("front", "ALLOW", from(json!({"principals": [FRONT]})))]).await;
    assert_eq!(feed.listen(&feed.caller(BATCH), TCP).await, Closed);
    let mut open = feed.caller(FRONT).tcp(feed.site.host.proxy(TCP)).await;
    assert_eq!((open.greeting().await, open.round_trip().await, feed.dialled()), (Allow, Allow, 1));
}

#[tokio::test]
async fn a_refused_caller_that_sends_is_counted_and_never_dialled_for() {
    let feed = Feed::start(Proxy::Meshed, json!({})).await;
    feed.site.apply(&[policy("front", "ALLOW", from(json!({"principals": [FRONT]})))]).await;
    // On a busy machine the connection can end before its first byte is read.
    eventually("the RBAC filter refuses", async || {
        assert_eq!(Client::plaintext().tcp(feed.site.host.proxy(TCP)).await.round_trip().await, Closed);
        feed.envoy.stat("tcp.rbac.denied").await > Some(0)
    })
    .await;
    assert_eq!(feed.dialled(), 0);
}

#[tokio::test]
async fn silent_callers_are_reported_with_their_rules() {
    let feed = Feed::start(Proxy::Meshed, json!({})).await;
    let on = |port: u16, caller: &str| json!([{"from": [{"source": {"principals": [caller]}}], "to": [{"operation": {"ports": [port.to_string()]}}]}]);
    let policies = [
        policy("closed", "DENY", on(TCP, BATCH)),
        dry_run(policy("soon", "DENY", on(TCP, FRONT))),
        policy("watch", "AUDIT", on(OTHER_TCP, FRONT)),
        policy("known", "ALLOW", from(json!({"principals": [FRONT, BATCH]}))),
    ];
    feed.site.apply(&policies).await;
    let (front, batch, other) = (feed.caller(FRONT), feed.caller(BATCH), feed.caller("cluster.local/ns/a/sa/other"));
    for (caller, port) in [(&front, TCP), (&batch, TCP), (&front, OTHER_TCP), (&batch, OTHER_TCP), (&other, SNIFFED)] {
        feed.listen(caller, port).await;
    }
    let expected = [
        "1 would-deny 9000 front [soon][0]",
        "1 denied 9000 batch [closed][0]",
        "1 audited 9001 front [watch][0]",
        "1 denied 7000 other",
    ];
    reported(&feed.site.rbacd, &expected).await;
}
