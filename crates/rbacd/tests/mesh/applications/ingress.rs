//! docs/ingress.md, with nginx.

use rbacd_testkit::{Host, RunningPod, Signal, Verdict, isolated};
use serde_json::json;

use super::shop::{Caller, NEW, OLD, PORT, SHOP, Shop, without_a_failed_call};
use crate::install::policy;

const SITE: &str = "shop.example";

/// Controllers call either a Service or its Pods. Retries are off, since they could hide a failure.
fn proxy(shop: &Shop, pods: &[&RunningPod]) -> String {
    let pods: String = pods.iter().map(|pod| format!("server {}:{PORT};", pod.ip)).collect();
    let http = format!(
        "upstream service {{ server {}:{PORT}; keepalive 4; }}
         upstream pods {{ {pods} keepalive 4; }}
         server {{
           listen {PORT};
           proxy_http_version 1.1;
           proxy_next_upstream off;
           proxy_set_header Connection '';
           proxy_set_header Host $host;
           proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
           proxy_set_header X-Forwarded-Proto https;
           location /service {{ proxy_pass http://service; }}
           location /pods {{ proxy_pass http://pods; }}
         }}",
        shop.service_ip
    );
    shop.nginx("client", &http)
}

async fn point_at(shop: &Shop, ingress: &RunningPod, pods: &[&RunningPod]) {
    proxy(shop, pods);
    let nginx = ingress.process("app");
    let reloads = || nginx.log().matches("exited with code 0").count();
    let before = reloads();
    nginx.signal(Signal::HUP);
    nginx.eventually("has replaced its worker", async || reloads() > before).await;
}

async fn web(shop: &Shop, name: &str) -> RunningPod {
    let answer = format!("{name} $http_host $http_x_forwarded_proto $http_x_forwarded_for");
    let script = shop.nginx(name, &format!("server {{ listen {PORT}; return 200 '{answer}'; }}"));
    shop.run(&shop.server(name, &script)).await
}

async fn admit_only(shop: &Shop, visitor: &Host) {
    let source = json!({ "serviceAccounts": ["shop/client"], "remoteIpBlocks": [visitor.ip] });
    let rules = json!([{ "from": [{ "source": source }], "to": [{ "operation": { "hosts": [SITE] } }] }]);
    let spec = json!({ "selector": { "matchLabels": { "app": "server" } }, "rules": rules });
    shop.mesh.apply(&policy(SHOP, "access", spec)).await;
}

#[test]
#[ignore = "needs root: run `make test-mesh`"]
fn nginx_in_front() {
    isolated(async |node| {
        let shop = Shop::open(node, "http").await;
        let node = &shop.mesh.cluster.node;
        let (visitor, stranger) = (node.outside_host().await, node.outside_host().await);
        admit_only(&shop, &visitor).await;
        let old = web(&shop, OLD).await;
        let mut ingress = shop.client();
        ingress["metadata"]["annotations"] = json!({
            "traffic.sidecar.istio.io/excludeInboundPorts": PORT.to_string(), "rbacd.io/ignore": "unprotected",
        });
        ingress["spec"]["containers"][0] = shop.container("client", &proxy(&shop, &[&old]));
        let ingress = shop.run(&ingress).await;
        shop.mesh.wait().await;

        let (site, forged) = (format!("-Hhost: {SITE}"), format!("-Hx-forwarded-for: {}", visitor.ip));
        for route in ["service", "pods"] {
            let url = format!("{}{route}", ingress.url(PORT));
            let seen = format!("{OLD} {SITE} https {}", visitor.ip);
            assert_eq!(visitor.curl(&[&site, &url]).await, (Verdict::Status(200), seen), "{route}");
            assert_eq!(visitor.curl(&["-Hhost: admin.example", &url]).await.0, Verdict::Deny, "{route}");
            assert_eq!(stranger.curl(&[&site, &forged, &url]).await.0, Verdict::Deny, "{route}");
        }
        assert_eq!(visitor.curl(&[&site, &old.url(PORT)]).await.0, Verdict::Closed);

        let curl =
            format!("curl --disable --silent --show-error --noproxy '*' '{site}' {}\"$route\"", ingress.url(PORT));
        let script = format!(r#"while read -r route; do echo "$({curl} 2>&1 | tr '\n' ' ')"; done"#);
        let update = async {
            let new = web(&shop, NEW).await;
            point_at(&shop, &ingress, &[&old, &new]).await;
            // A controller follows the EndpointSlices, and so is late.
            old.delete(&shop.mesh.cluster, point_at(&shop, &ingress, &[&new])).await;
            new
        };
        without_a_failed_call(&mut ["service", "pods"].map(|route| Caller::new(&visitor, &script, route)), update)
            .await;
    });
}
