//! The Services `orders` and `other` of namespace `shop`, behind a waypoint. Both lead to one ambient Pod.

use std::net::SocketAddr;

use rbacd_testkit::{
    App, Ca, Client, Envoy, Folder, Identity, Loopback, Rbacd,
    static_config::{credentials, extension, socket},
};
use serde_json::{Value, json};

use crate::site::{HTTP, Host, OTHER_TCP, SNIFFED, TCP};

pub const HBONE: u16 = 15008;
/// The port of the Services that leads to `HTTP`, beside that one itself.
pub const WEB: u16 = 80;
pub const ORDERS: &str = "cluster.local/ns/shop/sa/orders";
const GATEWAY_API: &str = "gateway.networking.k8s.io";

/// Only tunnels name these addresses. Nothing dials them.
pub fn orders(port: u16) -> SocketAddr {
    ([127, 2, 0, 10], port).into()
}

pub fn other(port: u16) -> SocketAddr {
    ([127, 3, 0, 10], port).into()
}

pub fn gateway(namespace: &str, name: &str) -> Value {
    let metadata = json!({"namespace": namespace, "name": name, "labels": {"istio.io/waypoint-for": "all"}});
    let listener =
        json!({"name": "mesh", "port": HBONE, "protocol": "HBONE", "allowedRoutes": {"namespaces": {"from": "All"}}});
    let spec = json!({"gatewayClassName": "istio-waypoint", "listeners": [listener]});
    json!({"apiVersion": "gateway.networking.k8s.io/v1", "kind": "Gateway", "metadata": metadata, "spec": spec})
}

pub fn service(name: &str, address: SocketAddr) -> Value {
    let ports = json!([
        {"name": "http-web", "port": WEB, "targetPort": HTTP},
        {"name": "http", "port": HTTP},
        {"name": "tcp-a", "port": TCP},
        {"name": "tcp-b", "port": OTHER_TCP},
        {"name": "unknown", "port": SNIFFED},
    ]);
    let spec = json!({"selector": {"app": "orders"}, "clusterIP": address.ip(), "ports": ports});
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": "shop", "name": name}, "spec": spec})
}

/// Has a policy target `kind`/`name` in place of Pods.
pub fn targeting(kind: &str, name: &str, mut policy: Value) -> Value {
    let group = if kind == "Service" { "" } else { GATEWAY_API };
    policy["spec"].as_object_mut().unwrap().remove("selector");
    policy["spec"]["targetRefs"] = json!([{"group": group, "kind": kind, "name": name}]);
    policy
}

fn pod(name: &str, labels: Value, address: Loopback) -> Value {
    let status =
        json!({"phase": "Running", "podIP": address.ip(), "conditions": [{"type": "Ready", "status": "True"}]});
    let metadata = json!({"namespace": "shop", "name": name, "labels": labels});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"serviceAccountName": name}, "status": status})
}

pub struct Ambient {
    pub host: Host,
    pub ca: Ca,
    address: Loopback,
    certs: Folder,
    _ztunnel: Envoy,
}

impl Ambient {
    /// Whoever ends the Pod's tunnels proves `identity`.
    pub async fn start(identity: &str) -> Self {
        let (host, ca, certs) = (Host::start_with(App::greeting).await, Ca::new(), Folder::new());
        ca.issue("cluster.local/ns/shop/sa/waypoint").write_to(&certs);
        let ztunnel = Envoy::start(&ending_tunnels(host.ip, &ca.issue(identity))).await;
        Self { host, ca, address: Loopback::unique(), certs, _ztunnel: ztunnel }
    }

    pub fn objects(&self) -> Vec<Value> {
        let labels = json!({"istio.io/dataplane-mode": "ambient", "istio.io/use-waypoint": "waypoint"});
        let own = json!({"gateway.networking.k8s.io/gateway-name": "waypoint", "istio.io/dataplane-mode": "none"});
        vec![
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop", "labels": labels}}),
            gateway("shop", "waypoint"),
            pod("waypoint", own, self.address),
            pod("orders", json!({"app": "orders"}), self.host.ip),
            service("orders", orders(0)),
            service("other", other(0)),
        ]
    }

    pub async fn bootstrap(&self, rbacd: &Rbacd) -> Value {
        let address = format!("--waypoint={}", self.address);
        rbacd.bootstrap(&["--workload=shop/waypoint", &address, "--cert-dir", self.certs.as_str()]).await
    }

    pub async fn caller(&self, principal: &str) -> Client {
        self.through(Client::mtls(&self.ca.issue(principal))).await
    }

    pub async fn through(&self, caller: Client) -> Client {
        caller.through(self.address.port(HBONE)).await
    }
}

/// Stands in for the Pod's ztunnel, and enforces nothing.
fn ending_tunnels(pod: Loopback, identity: &Identity) -> Value {
    let format = json!({"text_format_source": {"inline_string": "%REQ(:AUTHORITY)%"}});
    let state = json!({"object_key": "envoy.network.transport_socket.original_dst_address", "format_string": format});
    let forward = json!({"cluster": "app", "timeout": "0s", "upgrade_configs": [{"upgrade_type": "CONNECT", "connect_config": {}}]});
    let own_ports = json!([{"name": ":authority", "string_match": {"prefix": format!("{pod}:")}}]);
    let route = json!({"match": {"connect_matcher": {}, "headers": own_ports}, "route": forward});
    let manager = json!({
        "stat_prefix": "tunnel",
        "codec_type": "HTTP2",
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        "http_filters": [
            extension("filters.http.set_filter_state.v3.Config", json!({"on_request_headers": [state]})),
            extension("filters.http.router.v3.Router", json!({})),
        ],
    });
    let context = json!({"require_client_certificate": true, "common_tls_context": credentials(identity)});
    let chain = json!({
        "filters": [extension("filters.network.http_connection_manager.v3.HttpConnectionManager", manager)],
        "transport_socket": extension("transport_sockets.tls.v3.DownstreamTlsContext", context),
    });
    let listener = json!({"address": socket(pod.port(HBONE)), "filter_chains": [chain]});
    let cluster = json!({"name": "app", "type": "ORIGINAL_DST", "lb_policy": "CLUSTER_PROVIDED"});
    json!({"admin": {"address": socket(pod.port(15000))}, "static_resources": {"listeners": [listener], "clusters": [cluster]}})
}
