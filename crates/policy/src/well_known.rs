//! The ports, labels and annotations that injection, capture, the proxies and the readers must agree on.

use std::net::{Ipv4Addr, Ipv6Addr};

/// Envoy's admin interface, on loopback.
pub const ADMIN_PORT: u16 = 15000;
pub const OUTBOUND_PORT: u16 = 15001;
pub const INBOUND_PORT: u16 = 15006;
/// Where ztunnels, waypoints and sidecars accept tunnels.
pub const HBONE_PORT: u16 = 15008;
/// The agent's readiness, and the forwarded probes and scrapes. Never captured.
pub const STATUS_PORT: u16 = 15021;
/// The probes and metrics of Istio's sidecar, which it never captures.
pub const ISTIO_OWN_PORTS: [u16; 3] = [15020, STATUS_PORT, 15090];
/// Runs the agent and Envoy. Its connections are not captured again.
pub const PROXY_UID: u32 = 1337;
/// The source address with which a sidecar reaches its own application. Capture lets it pass.
pub const SIDECAR_SOURCE: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 6);
/// The same over IPv6, where capture has to add it to the Pod. Applications trust `::1`, the only loopback address.
pub const SIDECAR_SOURCE_V6: Ipv6Addr = Ipv6Addr::new(0, 0, 0, 0, 0, 0, 0, 6);

/// A label or annotation with which a Pod opts out.
pub const INJECT: &str = "sidecar.istio.io/inject";
/// The annotation that injection leaves.
pub const SIDECAR_STATUS: &str = "sidecar.istio.io/status";
pub const EXCLUDE_INBOUND_PORTS: &str = "traffic.sidecar.istio.io/excludeInboundPorts";
/// The label that has the value `MESH_TLS` on a workload that speaks mTLS.
pub const TLS_MODE: &str = "security.istio.io/tlsMode";
pub const MESH_TLS: &str = "istio";
/// Injection adds these labels, and policies may select by them.
pub const CANONICAL_NAME: &str = "service.istio.io/canonical-name";
pub const CANONICAL_REVISION: &str = "service.istio.io/canonical-revision";
pub const NAMESPACE_INJECTION: &str = "istio-injection";
pub const REVISION: &str = "istio.io/rev";
pub const DEFAULT_REVISION: &str = "default";
pub const DATAPLANE_MODE: &str = "istio.io/dataplane-mode";
pub const USE_WAYPOINT: &str = "istio.io/use-waypoint";
pub const USE_WAYPOINT_NAMESPACE: &str = "istio.io/use-waypoint-namespace";
pub const WAYPOINT_FOR: &str = "istio.io/waypoint-for";
pub const WAYPOINT_CLASS: &str = "istio-waypoint";
/// The label that has the value `allow` on a Pod or a Namespace that may be called round its waypoints.
pub const WAYPOINT_BYPASS: &str = "rbacd.io/waypoint-bypass";
/// The label that has the value `rbacd` on the Pods of a ztunnel that rbacd configures.
pub const ZTUNNEL_OWNER: &str = "rbacd.io/control-plane";
/// The annotation that istio-cni leaves.
pub const REDIRECTION: &str = "ambient.istio.io/redirection";
/// The label that has the value `http` on a workload that accepts tunnels.
pub const TUNNEL: &str = "networking.istio.io/tunnel";
pub const GATEWAY_NAME: &str = "gateway.networking.k8s.io/gateway-name";

/// The annotation that lists the warnings which a policy or a Pod accepts.
pub const IGNORE: &str = "rbacd.io/ignore";
pub const UNPROTECTED: &str = "unprotected";

/// Istio's names, which people and their tools already know.
pub const PROXY_CONTAINER: &str = "istio-proxy";
pub const CAPTURE_CONTAINER: &str = "istio-init";
pub const CAPTURE_COMMAND: &str = "capture";
pub const EXCLUDE_INBOUND_FLAG: &str = "--exclude-inbound-port=";
pub const SIDECAR_FLAG: &str = "--sidecar";
pub const SCRAPE_FLAG: &str = "--scrape=";
/// The last two are the usual way to ask for a longer interval.
pub const SCRAPE_WISHES: [&str; 3] = ["prometheus.io/scrape", "prometheus.io/scrape-slow", "prometheus.io/scrape_slow"];
/// Istio's way to have those annotations left alone.
pub const MERGE_METRICS: &str = "prometheus.istio.io/merge-metrics";
/// Starts the names of the volumes that rbacd injects.
pub const VOLUME_PREFIX: &str = "rbacd-";

pub const TOKEN_AUDIENCE: &str = "rbacd";
/// Holds the trusted roots, in each namespace of the mesh.
pub const ROOTS_CONFIG_MAP: &str = "rbacd-root-cert";

/// Whether an annotation's comma-separated list has `word`.
pub fn lists(list: &str, word: &str) -> bool {
    list.split(',').any(|listed| listed.trim() == word)
}
