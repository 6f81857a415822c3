//! Pieces of an Envoy configuration that no control plane serves.

use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::Identity;

/// `kind` is the message's name after `envoy.extensions.`.
pub fn extension(kind: &str, mut config: Value) -> Value {
    config["@type"] = format!("type.googleapis.com/envoy.extensions.{kind}").into();
    json!({"name": kind, "typed_config": config})
}

pub fn socket(address: SocketAddr) -> Value {
    json!({"socket_address": {"address": address.ip(), "port_value": address.port()}})
}

/// A network filter that answers 200 to what passes the HTTP `filters`.
pub fn answering_filter(mut filters: Vec<Value>, access_logs: &Value) -> Value {
    filters.push(extension("filters.http.router.v3.Router", json!({})));
    let route = json!({"match": {"prefix": "/"}, "direct_response": {"status": 200}});
    let manager = json!({
        "stat_prefix": "answering",
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        "http_filters": filters,
        "access_log": access_logs,
    });
    extension("filters.network.http_connection_manager.v3.HttpConnectionManager", manager)
}

pub fn cluster(name: &str, target: SocketAddr) -> Value {
    let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": socket(target)}}]}]);
    json!({"name": name, "load_assignment": {"cluster_name": name, "endpoints": endpoints}})
}

/// A `common_tls_context` that shows this identity and trusts its root.
pub fn credentials(Identity { cert_chain, key, root_cert }: &Identity) -> Value {
    json!({
        "tls_certificates": [{"certificate_chain": {"inline_string": cert_chain}, "private_key": {"inline_string": key}}],
        "validation_context": {"trusted_ca": {"inline_string": root_cert}},
    })
}
