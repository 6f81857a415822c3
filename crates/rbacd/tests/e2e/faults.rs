//! A network or an API that misbehaves changes no verdict, and status names the trouble.

use rbacd_testkit::{ApiFault, Envoy, Rbacd, Relay, Verdict, eventually};

use crate::site::{Host, RBACD, Site, cluster, paths, policy, proxy_in_state};

/// Takes the minute in which the keepalives of both sides run out.
#[tokio::test]
async fn a_half_open_connection_is_noticed_at_both_ends() {
    let site = Site::start(&[policy("guard", "DENY", paths(&["/old"]))]).await;
    let relay = Relay::start(site.rbacd.xds_addr()).await;
    let _envoy = site.envoy(&["--xds-addr", &relay.addr().to_string()]).await;
    let answers = async || [site.host.get("/old").await, site.host.get("/new").await];

    relay.cut();
    site.write(&[policy("guard", "DENY", paths(&["/new"]))]);
    eventually("wait counts the proxy as behind", async || {
        let waited = site.rbacd.run(&["wait", "--timeout=1s"]).await.expect_code(1).stdout;
        if waited.contains("0 of 1 prox") { Ok(()) } else { Err(waited) }
    })
    .await;
    assert_eq!(proxy_in_state(&site.rbacd, "DISCONNECTED").await["current"], false);
    assert_eq!(answers().await, [Verdict::Deny, Verdict::Allow]);

    relay.mend();
    proxy_in_state(&site.rbacd, "SYNCED").await;
    assert_eq!(answers().await, [Verdict::Allow, Verdict::Deny]);
}

#[tokio::test]
async fn throttling_and_expired_watches_lose_no_edit() {
    let guard = |name: &str| policy(name, "DENY", paths(&["/admin", &format!("/{name}")]));
    let kube = cluster(&[guard("first")]).await;
    let relay = kube.relay().await;
    let (rbacd, host) = (Rbacd::new(RBACD).kube(relay.kubeconfig()).start().await, Host::start().await);
    let _envoy = Envoy::start(&host.bootstrap(&rbacd, &[]).await).await;

    for (fault, words, old, new) in [
        (ApiFault::Throttled, "throttles", "first", "second"),
        (ApiFault::ExpiredWatches, "expired", "second", "third"),
    ] {
        relay.set(Some(fault));
        kube.apply(&guard(new).to_string()).await;
        kube.kubectl(&["delete", "-n=shop", "ap", old], "").await.expect_success();
        let until_source = async |wanted: &str| {
            eventually(&format!("the source's health shows {wanted}"), async || {
                assert_eq!([host.get("/").await, host.get("/admin").await], [Verdict::Allow, Verdict::Deny]);
                let source = rbacd.get_json("/v1/proxies").await["source"].to_string();
                if source.contains(wanted) { Ok(()) } else { Err(source) }
            })
            .await;
        };
        until_source(words).await;
        if fault == ApiFault::Throttled {
            rbacd.run(&["wait", "--timeout=1s"]).await.expect_code(1);
        }

        relay.set(None);
        until_source("\"healthy\"").await;
        rbacd.run(&["wait", "--timeout=100s"]).await.expect_success();
        let answers = [host.get(&format!("/{old}")).await, host.get(&format!("/{new}")).await];
        assert_eq!(answers, [Verdict::Allow, Verdict::Deny]);
    }
}
