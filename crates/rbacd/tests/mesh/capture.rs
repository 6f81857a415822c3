//! The capture rules alone. Counting applications stand in for the sidecar's two listeners.

use std::process::Command;

use rbacd_testkit::{Host, HostApp, isolated, run};

use crate::RBACD;

const APP: u16 = 8080;
const OPEN: u16 = 9090;
const OUTBOUND: u16 = 15001;
const INBOUND: u16 = 15006;
const STATUS: u16 = 15021;
const PORTS: [u16; 5] = [APP, OPEN, OUTBOUND, INBOUND, STATUS];

async fn capture(pod: &Host, args: &[&str]) {
    let mut command = pod.command(RBACD);
    command.arg("capture").args(args);
    run(command, "").await.expect_success();
}

#[derive(Debug, PartialEq)]
enum Lands {
    InPod(u16),
    Elsewhere,
    Nowhere,
}

/// Where a request ends up that `user` sends from `caller`.
async fn lands(pod: &HostApp, caller: &Host, user: &str, curl_args: &[&str]) -> Lands {
    let mut before = Vec::new();
    for port in PORTS {
        before.push(pod.requests(port).await);
    }
    let mut curl = caller.command("setpriv");
    curl.args(["--reuid", user, "curl", "-qsSg", "--noproxy", "*", "--max-time", "30"]).args(curl_args);
    let output = run(curl, "").await;
    if output.code == Some(7) {
        return Lands::Nowhere;
    }
    output.expect_success();
    for (port, before) in PORTS.into_iter().zip(before) {
        if pod.requests(port).await > before {
            return Lands::InPod(port);
        }
    }
    Lands::Elsewhere
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn every_connection_meets_the_sidecar_or_is_excluded_or_refused() {
    isolated(async |node| {
        use Lands::{Elsewhere, InPod, Nowhere};
        let (pod, peer, database) = (node.host().await, node.host().await, node.outside_host().await);
        let (app, _peer_app, _database) =
            (pod.app(&PORTS).await, peer.app(&[APP, 5432]).await, database.app(&[APP]).await);

        // The second run must replace the first, not add to it.
        capture(&pod, &["--exclude-inbound-port=8080"]).await;
        let ranges = [database.ip.to_string(), database.ipv6.to_string(), pod.ip.to_string()];
        let ranges = ranges.map(|range| format!("--exclude-outbound-range={range}"));
        let ports = ["--exclude-inbound-port=9090", "--exclude-inbound-port=15006", "--exclude-outbound-port=5432"];
        capture(&pod, &[ports, ranges.each_ref().map(String::as_str)].concat()).await;

        let (user, proxy) = ("1000", "1337");
        let local = |host: &str, port: u16| format!("http://{host}:{port}/");
        for (caller, user, url, expected) in [
            (&peer, user, pod.url(APP), InPod(INBOUND)),
            (&peer, user, pod.url(1), InPod(INBOUND)),
            (&peer, user, pod.url(OUTBOUND), InPod(INBOUND)),
            (&peer, user, pod.url(INBOUND), Nowhere),
            (&peer, user, pod.url(OPEN), InPod(OPEN)),
            (&peer, user, pod.url(STATUS), InPod(STATUS)),
            (&peer, user, pod.url_v6(APP), InPod(INBOUND)),
            (&peer, user, pod.url_v6(OUTBOUND), InPod(INBOUND)),
            (&peer, user, pod.url_v6(STATUS), InPod(STATUS)),
            (&peer, user, pod.url_v6(INBOUND), Nowhere),
            (&peer, user, pod.url_v6(OPEN), InPod(OPEN)),
            (&pod, user, peer.url(APP), InPod(OUTBOUND)),
            (&pod, user, peer.url(5432), Elsewhere),
            (&pod, user, database.url(APP), Elsewhere),
            (&pod, user, peer.url_v6(APP), InPod(OUTBOUND)),
            (&pod, user, peer.url_v6(5432), Elsewhere),
            (&pod, user, database.url_v6(APP), Elsewhere),
            (&pod, user, pod.url(APP), InPod(OUTBOUND)),
            (&pod, user, pod.url(5432), InPod(OUTBOUND)),
            (&pod, user, pod.url(OPEN), InPod(OPEN)),
            (&pod, user, pod.url_v6(APP), InPod(OUTBOUND)),
            (&pod, user, local(&format!("[::ffff:{}]", peer.ip), APP), InPod(OUTBOUND)),
            (&pod, user, local("127.0.0.1", APP), InPod(APP)),
            (&pod, user, local("[::1]", APP), InPod(APP)),
            (&pod, user, local("127.0.0.1", OUTBOUND), Nowhere),
            (&pod, user, local("[::1]", OUTBOUND), Nowhere),
            (&pod, proxy, peer.url(APP), Elsewhere),
            (&pod, proxy, pod.url(APP), InPod(INBOUND)),
            (&pod, proxy, peer.url_v6(APP), Elsewhere),
            (&pod, proxy, pod.url_v6(APP), InPod(INBOUND)),
        ] {
            assert_eq!(lands(&app, caller, user, &[&url]).await, expected, "user {user} at {} calls {url}", caller.ip);
        }
        for (user, expected) in [(proxy, InPod(APP)), (user, InPod(OUTBOUND))] {
            assert_eq!(lands(&app, &pod, user, &["--interface", "127.0.0.6", &pod.url(APP)]).await, expected);
            assert_eq!(lands(&app, &pod, user, &["--interface", "::6", &pod.url_v6(APP)]).await, expected);
        }

        // A neighbour has more names for the Pod than Kubernetes knows.
        let mut ip = pod.command("ip");
        ip.args(["address", "add", "fe80::2/64", "dev", "eth0", "nodad"]);
        run(ip, "").await.expect_success();
        let mut ip = Command::new("ip");
        ip.args(["route", "add", "::6", "via", "fe80::2", "dev", "host2"]);
        run(ip, "").await.expect_success();
        assert_eq!(lands(&app, &peer, user, &[&local("[::6]", APP)]).await, Nowhere);
        let mut curl = Command::new("curl");
        curl.args(["-qsSg", "--noproxy", "*", "--max-time", "30", &local("[fe80::2%25host2]", APP)]);
        let before = (app.requests(APP).await, app.requests(INBOUND).await);
        run(curl, "").await.expect_success();
        assert_eq!((app.requests(APP).await, app.requests(INBOUND).await), (before.0, before.1 + 1));
    });
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn capture_fails_where_it_cannot_install_its_rules() {
    isolated(async |node| {
        let pod = node.host().await;
        for (wrapper, cause) in [(["setpriv", "--bounding-set=-all"], "NET_ADMIN"), (["env", "PATH=/none"], "nftables")]
        {
            let mut command = pod.command(wrapper[0]);
            command.args([wrapper[1], RBACD, "capture"]);
            let output = run(command, "").await.expect_code(1);
            assert!(output.stderr.contains(cause), "{output:#?}");
        }
    });
}
