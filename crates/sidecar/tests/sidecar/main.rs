//! Injection, probes and scrapes. The capture rules need privileges, and are tested in `crates/rbacd/tests/mesh`.

mod inject;
mod probes;
mod scrape;

use std::net::SocketAddr;

use axum::Router;
use rbacd_sidecar::inject::{Injector, Resources};
use serde_json::{Value, json};
use tokio::net::TcpListener;

fn injector() -> Injector {
    let [cpu_request, memory_request, cpu_limit, memory_limit] = ["50m", "64Mi", "1", "512Mi"].map(str::to_owned);
    Injector {
        image: "rbacd:test".to_owned(),
        image_pull_policy: "IfNotPresent".to_owned(),
        image_pull_secrets: vec!["pull".to_owned()],
        server_name: "rbacd.rbacd-system.svc".to_owned(),
        xds_port: 15012,
        revision: "default".to_owned(),
        resources: Resources { cpu_request, memory_request, cpu_limit, memory_limit },
    }
}

/// A Pod whose one container, `app`, has these fields.
fn pod(mut container: Value) -> Value {
    container["name"] = "app".into();
    json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "p" }, "spec": { "containers": [container] } })
}

fn injected(pod: &Value) -> Value {
    injector().inject(pod).unwrap().pod
}

fn probes_argument(pod: &Value) -> Option<&str> {
    argument(pod, "--probes=")
}

fn argument<'a>(pod: &'a Value, flag: &str) -> Option<&'a str> {
    let args = pod["spec"]["initContainers"][1]["args"].as_array().unwrap();
    args.iter().find_map(|arg| arg.as_str().unwrap().strip_prefix(flag))
}

async fn serve(addr: SocketAddr, router: Router) -> SocketAddr {
    let listener = TcpListener::bind(addr).await.unwrap();
    let addr = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, router.into_make_service_with_connect_info::<SocketAddr>()).into_future());
    addr
}

fn install_crypto_provider() {
    #[allow(deprecated, reason = "ring is the one provider that is built")]
    rustls::crypto::ring::default_provider().install_default().ok();
}
