//! The parts of Envoys that no control plane serves.

use std::net::SocketAddr;

use rbacd_testkit::{
    Envoy, Identity, Loopback,
    static_config::{answering_filter, cluster, credentials, extension, socket},
};
use serde_json::{Value, json};

pub async fn start(listeners: Vec<Value>, clusters: Vec<Value>) -> Envoy {
    let runtime = json!({"name": "regexes", "static_layer": {"re2.max_program_size.error_level": 32768}});
    let bootstrap = json!({
        "admin": {"address": socket(Loopback::unique().port(15000))},
        "static_resources": {"listeners": listeners, "clusters": clusters},
        "layered_runtime": {"layers": [runtime]},
    });
    Envoy::start(&bootstrap).await
}

/// Answers 200 to what passes `filters`, over mTLS if it has an identity.
pub fn answering(address: SocketAddr, filters: Vec<Value>, identity: Option<&Identity>) -> Value {
    let tls = identity.map(|identity| {
        let context = json!({"require_client_certificate": true, "common_tls_context": credentials(identity)});
        extension("transport_sockets.tls.v3.DownstreamTlsContext", context)
    });
    let manager = answering_filter(filters, &json!([]));
    json!({"address": socket(address), "filter_chains": [{"filters": [manager], "transport_socket": tls}]})
}

/// A listener and a cluster that wrap plaintext connections in mTLS, since h2load can show no certificate.
pub fn tunnel(entrance: SocketAddr, target: SocketAddr, identity: &Identity) -> (Value, Value) {
    let name = target.to_string();
    let proxy = extension("filters.network.tcp_proxy.v3.TcpProxy", json!({"stat_prefix": "tunnel", "cluster": name}));
    let mut context = credentials(identity);
    context["alpn_protocols"] = json!(["istio-http/1.1", "istio", "http/1.1"]);
    let mut cluster = cluster(&name, target);
    cluster["transport_socket"] =
        extension("transport_sockets.tls.v3.UpstreamTlsContext", json!({"common_tls_context": context}));
    (json!({"address": socket(entrance), "filter_chains": [{"filters": [proxy]}]}), cluster)
}
