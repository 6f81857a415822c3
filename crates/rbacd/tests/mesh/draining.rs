//! A Pod's end, in the kubelet's order: the preStop hooks, the application's exit, and then SIGTERM for the sidecar.

use rbacd_testkit::{Families, Host, Signal, Verdict::Allow, isolated, run};
use serde_json::json;

use crate::{
    RBACD,
    install::{Mesh, pod},
};

const PORT: u16 = 8080;

async fn is_kept_alive(caller: &Host, url: &str) -> bool {
    let (verdict, response) = caller.curl(&["--include", url]).await;
    assert_eq!(verdict, Allow, "{url}");
    !response.contains("connection: close")
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn a_leaving_pod_sends_its_callers_away_and_can_still_call() {
    isolated(async |node| {
        // No other test has Pods without IPv6.
        let mesh = Mesh::install(node.with(Families::Ipv4), 1, &[]).await;
        mesh.namespace("shop", json!({ "istio-injection": "enabled" })).await;
        let [leaving, staying] = ["leaving", "staying"].map(|name| pod("shop", name, json!({})));
        let (leaving, staying) = tokio::join!(mesh.cluster.run(&leaving, &[PORT]), mesh.cluster.run(&staying, &[PORT]));
        let caller = mesh.cluster.node.host().await;
        mesh.wait().await;
        let (url, address) = (leaving.url(PORT), leaving.ip.to_string());
        assert!(is_kept_alive(&caller, &url).await && is_kept_alive(&staying, &url).await);
        let (mut idle, mut tcp) = (caller.connect(&address, PORT), caller.connect(&address, PORT));
        assert_eq!(idle.exchange("GET / HTTP/1.1\r\nhost: shop\r\n\r\n").await.as_deref(), Some("HTTP/1.1 200 OK"));
        assert!(tcp.echoes().await);

        let hook = &leaving.object["spec"]["initContainers"][1]["lifecycle"]["preStop"]["exec"]["command"];
        let hook: Vec<String> = serde_json::from_value(hook.clone()).unwrap();
        assert_eq!(hook[0], "rbacd", "the image has few other programs");
        let mut command = leaving.command(RBACD);
        command.args(&hook[1..]);
        run(command, "").await.expect_success();
        assert!(!is_kept_alive(&caller, &url).await && !is_kept_alive(&staying, &url).await);
        assert!(is_kept_alive(&leaving, &staying.url(PORT)).await);

        let sidecar = leaving.process("istio-proxy");
        sidecar.signal(Signal::TERM);
        sidecar.wait_for_log("draining Envoy").await;
        assert!(tcp.echoes().await, "what is under way may finish");
        drop(tcp);
        assert!(sidecar.exited().await.success());
        assert!(!sidecar.log().contains("still open"), "it does not wait for an idle connection");
    });
}
