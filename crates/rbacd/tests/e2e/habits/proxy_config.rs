use std::{fs, os::unix::fs::PermissionsExt};

use rbacd_testkit::{Folder, Rbacd, Verdict, eventually};
use serde_json::json;

use super::{assert_says, replica, run};
use crate::site::{RBACD, Site, cluster, paths, policy};

#[tokio::test]
async fn a_proxy_shows_the_rules_that_it_kept_while_rbacd_is_down() {
    let mut trial = policy("trial", "DENY", paths(&["/new"]));
    trial["metadata"]["annotations"] = json!({"istio.io/dry-run": "true"});
    let site = Site::start(&[policy("guard", "DENY", paths(&["/admin"])), trial]).await;
    let envoy = site.envoy(&[]).await;
    let line = format!("proxy-config --admin-addr={}", envoy.admin_addr());
    let held =
        async || run(&site.rbacd, &format!("{line} -o=json")).await.expect_success().json()["proxies"][0].clone();
    assert_eq!(held().await["connected"], true);

    site.rbacd.process().kill().await;
    site.write(&[]);
    eventually("the stream has ended", async || held().await["connected"] == false).await;
    assert_eq!(site.host.get("/admin").await, Verdict::Deny);
    let proxy = held().await;
    let rules = |name: &str| {
        proxy["filters"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap()["rules"].clone()
    };
    assert_says(&rules("rbacd.http.8080")["DENY"].to_string(), &["ns[shop]-policy[guard]-rule[0]"]);
    assert_eq!(rules("rbacd.http.8080")["dry-run DENY"], json!(["ns[shop]-policy[trial]-rule[0]"]));
    assert!(!rules("rbacd.tcp.9000.deny").to_string().contains("guard"));
    assert!(run(&site.rbacd, &format!("{line} --dump")).await.expect_success().json()["configs"].is_array());

    // Without a kubelet nothing can forward a port, so a script stands in for kubectl.
    let (kube, tools) = (cluster(&[replica("v1"), replica("v2")]).await, Folder::new());
    let script = format!(
        "#!/bin/sh\ncase \"$*\" in *'--context test'*=shop' pod/orders-v1-0 :15000')\n\
         echo 'Forwarding from {} -> 15000';; *) echo 'pod is not running' >&2;; esac\n",
        envoy.admin_addr()
    );
    fs::set_permissions(tools.write("kubectl", script), fs::Permissions::from_mode(0o755)).unwrap();
    let command = Rbacd::new(RBACD).env("PATH", tools.path()).env("KUBECONFIG", kube.kubeconfig());
    let output = run(&command, "proxy-config --context=test -n=shop --workload=deploy/orders").await.expect_code(1);
    assert_says(&output.stdout, &["NOT connected", "ns[shop]-policy[guard]-rule[0]"]);
    assert_says(&output.stderr, &["shop/orders-v2-0: kubectl port-forward: pod is not running"]);
}
