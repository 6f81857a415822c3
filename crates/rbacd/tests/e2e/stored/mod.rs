//! What users have stored with earlier releases. These samples are never regenerated.

use rbacd_testkit::{Envoy, Verdict};

use crate::site::{Site, paths, policy};

#[tokio::test]
async fn a_bootstrap_of_format_1_is_served() {
    let site = Site::start(&[policy("guard", "DENY", paths(&["/admin"]))]).await;
    let moved = include_str!("bootstrap-format-1.json").replace("127.0.0.1", &site.host.ip.to_string());
    let mut bootstrap: serde_json::Value = serde_json::from_str(&moved).unwrap();
    let xds = "/static_resources/clusters/0/load_assignment/endpoints/0/lb_endpoints/0/endpoint/address/socket_address/address";
    *bootstrap.pointer_mut(xds).unwrap() = site.rbacd.xds_addr().ip().to_string().into();
    let envoy = Envoy::start(&bootstrap).await;
    site.wait().await;
    assert_eq!([site.host.get("/").await, site.host.get("/admin").await], [Verdict::Allow, Verdict::Deny]);

    // An Envoy that has run since then would reject listeners with other socket options.
    let listeners = envoy.admin_get("/config_dump?resource=dynamic_listeners").await;
    assert!(!listeners.contains("tcp_keepalive") && listeners.contains(r#""idle_timeout": "3600s""#), "{listeners}");
}
