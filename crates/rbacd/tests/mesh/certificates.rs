//! Sidecars whose certificates live for a minute.

use std::{collections::BTreeSet, fs, time::Duration};

use rbacd_testkit::{RunningPod, Verdict, isolated};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::install::{Mesh, pod, policy};

const PORT: u16 = 8080;
const LIFE: Duration = Duration::from_secs(60);
const REQUEST_INTERVAL: Duration = Duration::from_millis(200);

/// Takes the minute in which the first certificates expire.
#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn certificates_rotate_through_a_full_disk_without_a_failed_request() {
    isolated(async |node| {
        let mesh = Mesh::install(node, 1, &["--set=workloadCertTTL=1m"]).await;
        mesh.namespace("shop", json!({ "istio-injection": "enabled" })).await;
        let rules = json!([{ "from": [{ "source": { "namespaces": ["shop"] } }] }]);
        mesh.apply(&policy("shop", "only-mtls", json!({ "rules": rules }))).await;
        let [client, server] = ["client", "server"].map(|name| pod("shop", name, json!({})));
        let (client, server) = tokio::join!(mesh.cluster.run(&client, &[]), mesh.cluster.run(&server, &[PORT]));
        let first_have_expired = tokio::time::sleep(LIFE);
        mesh.wait().await;

        let done = CancellationToken::new();
        let faults = async {
            tokio::join!(a_full_disk_only_delays_renewal(&server), first_have_expired);
            done.cancel();
        };
        let traffic = async {
            let (mut kept_open, mut shown) = (client.connect(&server.ip.to_string(), PORT), BTreeSet::new());
            let mut pace = tokio::time::interval(REQUEST_INTERVAL);
            let mut is_over = false;
            while !is_over {
                pace.tick().await;
                is_over = done.is_cancelled();
                let (verdict, body) = client.send("GET", &server.url(PORT)).await;
                assert_eq!(verdict, Verdict::Allow, "{body}");
                assert!(kept_open.echoes().await);
                let hash = body.split_once("Hash=").and_then(|(_, rest)| rest.split_once(';'));
                shown.insert(hash.expect("the hash of the caller's certificate").0.to_owned());
            }
            shown.len()
        };
        let ((), shown) = tokio::join!(faults, traffic);
        assert!(shown >= 2, "the client showed {shown} certificates");
    });
}

async fn a_full_disk_only_delays_renewal(pod: &RunningPod) {
    let agent = pod.process("istio-proxy");
    let work_dir = format!("/proc/{}/root/run/rbacd", agent.pid());
    let (filler, chain) = (format!("{work_dir}/filler"), format!("{work_dir}/certs/cert-chain.pem"));
    let error = fs::write(&filler, vec![0; 2 << 20]).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
    let before = fs::read_to_string(&chain).unwrap();

    agent.wait_for_log("No space left on device").await;
    assert_eq!(fs::read_to_string(&chain).unwrap(), before);
    fs::remove_file(filler).unwrap();
    agent.eventually("renews", async || fs::read_to_string(&chain).unwrap() != before).await;
    assert!(pod.passes(&pod.object["spec"]["initContainers"][1], "/readinessProbe").await);
}
