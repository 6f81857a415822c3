//! The parts of Envoys that no control plane serves.

use std::net::SocketAddr;

use rbacd_testkit::{Envoy, Identity, Loopback};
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
pub fn answering(address: SocketAddr, mut filters: Vec<Value>, identity: Option<&Identity>) -> Value {
    filters.push(extension("filters.http.router.v3.Router", json!({})));
    let route = json!({"match": {"prefix": "/"}, "direct_response": {"status": 200}});
    let manager = json!({
        "stat_prefix": "answering",
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        "http_filters": filters,
    });
    let tls = identity.map(|identity| {
        let context = json!({"require_client_certificate": true, "common_tls_context": credentials(identity)});
        extension("transport_sockets.tls.v3.DownstreamTlsContext", context)
    });
    let manager = extension("filters.network.http_connection_manager.v3.HttpConnectionManager", manager);
    json!({"address": socket(address), "filter_chains": [{"filters": [manager], "transport_socket": tls}]})
}

/// A listener and a cluster that wrap plaintext connections in mTLS, since h2load can show no certificate.
pub fn tunnel(entrance: SocketAddr, target: SocketAddr, identity: &Identity) -> (Value, Value) {
    let name = target.to_string();
    let proxy = extension("filters.network.tcp_proxy.v3.TcpProxy", json!({"stat_prefix": "tunnel", "cluster": name}));
    let mut context = credentials(identity);
    context["alpn_protocols"] = json!(["istio-http/1.1", "istio", "http/1.1"]);
    let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": socket(target)}}]}]);
    let cluster = json!({
        "name": name,
        "load_assignment": {"cluster_name": name, "endpoints": endpoints},
        "transport_socket": extension("transport_sockets.tls.v3.UpstreamTlsContext", json!({"common_tls_context": context})),
    });
    (json!({"address": socket(entrance), "filter_chains": [{"filters": [proxy]}]}), cluster)
}

pub fn extension(kind: &str, mut config: Value) -> Value {
    config["@type"] = format!("type.googleapis.com/envoy.extensions.{kind}").into();
    json!({"name": kind, "typed_config": config})
}

fn credentials(Identity { cert_chain, key, root_cert }: &Identity) -> Value {
    json!({
        "tls_certificates": [{"certificate_chain": {"inline_string": cert_chain}, "private_key": {"inline_string": key}}],
        "validation_context": {"trusted_ca": {"inline_string": root_cert}},
    })
}

fn socket(address: SocketAddr) -> Value {
    json!({"socket_address": {"address": address.ip(), "port_value": address.port()}})
}
