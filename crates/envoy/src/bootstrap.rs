//! The file that Envoy starts from.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use crate::{HostPort, NodeDescription, Role, XdsTls, counters};

/// The static cluster that leads to rbacd in a bootstrap of any format. Each access log has a connection of its own.
pub(crate) const XDS_CLUSTER: &str = "rbacd-xds";
/// Has one connection, which the counters share with ADS. rbacd closes it with the ADS stream.
pub const ADS_CLUSTER: &str = "rbacd-ads";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum XdsProtocol {
    #[default]
    Delta,
    StateOfTheWorld,
}

#[derive(Clone, Debug)]
pub struct Bootstrap {
    pub node: NodeDescription,
    /// How status names the proxy.
    pub id: String,
    pub xds_addr: HostPort,
    pub admin_addr: SocketAddr,
    /// A sidecar needs delta.
    pub protocol: XdsProtocol,
    /// Without it, ADS is plaintext.
    pub tls: Option<XdsTls>,
    /// Envoy reports its counters when its statistics are read, and has no timer for it.
    pub flushes_on_admin: bool,
}

impl Bootstrap {
    pub fn new(node: NodeDescription, xds_addr: HostPort, admin_addr: SocketAddr) -> Self {
        let workload = format!("{}.{}", node.workload.name, node.workload.namespace);
        let id = match &node.role {
            Role::Sidecar => workload,
            // No two Envoys on one host share an admin address.
            _ => format!("{workload}@{admin_addr}"),
        };
        Self { node, id, xds_addr, admin_addr, protocol: XdsProtocol::default(), tls: None, flushes_on_admin: false }
    }

    pub fn to_json(&self) -> Value {
        let from_ads = json!({"ads": {}, "resource_api_version": "V3", "initial_fetch_timeout": "0s"});
        let internal_listeners = matches!(self.node.role, Role::Standalone { .. });
        let metadata = NodeDescription { internal_listeners, counts: true, ..self.node.clone() }.to_metadata();
        let mut bootstrap = json!({
            "node": {"id": self.id, "cluster": self.node.workload, "metadata": metadata},
            "admin": {"address": address(&self.admin_addr.ip().to_string(), self.admin_addr.port())},
            "dynamic_resources": {"ads_config": self.ads_config(), "cds_config": from_ads},
            "static_resources": {"clusters": [self.ads_cluster(), self.log_cluster()]},
            "stats_sinks": [counters::sink(ADS_CLUSTER, &self.node.workload)],
            // Otherwise Prometheus finds the port in the name of each metric.
            "stats_config": {"stats_tags": [{"tag_name": "port", "regex": r"^http\.(inbound_0\.0\.0\.0_(\d+)\.)"}]},
            "layered_runtime": {"layers": [
                {"name": "rbacd", "static_layer": {
                    // The regex for a long service account is over Envoy's default of 100.
                    "re2.max_program_size.error_level": 32768,
                    "envoy.reloadable_features.http_reject_path_with_fragment": false,
                    // The gate picks a TCP connection's cluster after the handshake.
                    "envoy.reloadable_features.tcp_proxy_delay_route_selection": true,
                }},
                {"name": "admin", "admin_layer": {}},
            ]},
        });
        if self.flushes_on_admin {
            bootstrap["stats_flush_on_admin"] = true.into();
        } else {
            bootstrap["stats_flush_interval"] = format!("{}s", counters::FLUSH_INTERVAL.as_secs()).into();
        }
        if self.node.role != Role::OwnListeners {
            bootstrap["dynamic_resources"]["lds_config"] = from_ads;
            let kind = "type.googleapis.com/envoy.extensions.bootstrap.internal_listener.v3.InternalListener";
            bootstrap["bootstrap_extensions"] =
                json!([{"name": "envoy.bootstrap.internal_listener", "typed_config": {"@type": kind}}]);
        }
        if self.node.role.is_meshed() {
            // With it, Envoy 1.40 resets the application's connection when an internal listener closes in good order.
            let flags = &mut bootstrap["layered_runtime"]["layers"][0]["static_layer"];
            flags["envoy.reloadable_features.enable_send_rst_on_user_space_socket"] = false.into();
        }
        bootstrap
    }

    fn ads_config(&self) -> Value {
        let retry_policy = json!({"retry_back_off": {"base_interval": "0.25s", "max_interval": "3s"}});
        json!({
            "api_type": if self.protocol == XdsProtocol::Delta { "DELTA_GRPC" } else { "GRPC" },
            "transport_api_version": "V3",
            "set_node_on_first_message_only": true,
            "grpc_services": [{"envoy_grpc": {"cluster_name": ADS_CLUSTER, "retry_policy": retry_policy}}],
        })
    }

    fn ads_cluster(&self) -> Value {
        let mut cluster = self.cluster(ADS_CLUSTER, json!({}));
        cluster["alt_stat_name"] = XDS_CLUSTER.into();
        cluster["circuit_breakers"] = json!({"thresholds": [{"max_retries": counters::MAX_WAITING_REPORTS}]});
        cluster
    }

    /// A log that rbacd ends must be able to reach another replica, and a flood in one must not hold up another.
    fn log_cluster(&self) -> Value {
        self.cluster(XDS_CLUSTER, json!({"max_requests_per_connection": 1}))
    }

    fn cluster(&self, name: &str, http_options: Value) -> Value {
        let HostPort { host, port } = &self.xds_addr;
        let options = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";
        let mut cluster = json!({
            "name": name,
            "connect_timeout": "5s",
            "load_assignment": {
                "cluster_name": name,
                "endpoints": [{"lb_endpoints": [{"endpoint": {"address": address(host, *port)}}]}],
            },
            "typed_extension_protocol_options": {options: {
                "@type": format!("type.googleapis.com/{options}"),
                "common_http_protocol_options": http_options,
                "explicit_http_config": {
                    "http2_protocol_options": {"connection_keepalive": {"interval": "30s", "timeout": "10s"}},
                },
            }},
        });
        if host.parse::<IpAddr>().is_err() {
            cluster["cluster_type"] = json!({"name": "envoy.cluster.dns", "typed_config": {
                "@type": "type.googleapis.com/envoy.extensions.clusters.dns.v3.DnsCluster",
                "dns_lookup_family": "V4_PREFERRED",
                // Otherwise every proxy asks every five seconds.
                "respect_dns_ttl": true,
            }});
        }
        if let Some(tls) = &self.tls {
            cluster["transport_socket"] = tls.transport_socket();
        }
        cluster
    }
}

fn address(host: &str, port: u16) -> Value {
    json!({"socket_address": {"address": host, "port_value": port}})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_name_is_looked_up_and_as_often_as_its_ttl_says() {
        for (xds_addr, expected) in
            [("rbacd.test:1", json!(true)), ("10.0.0.1:1", Value::Null), ("[fd00::1]:1", Value::Null)]
        {
            let node = NodeDescription::new("shop/orders".parse().unwrap(), Role::Sidecar);
            let cluster = Bootstrap::new(node, xds_addr.parse().unwrap(), ([127, 0, 0, 1], 2).into()).ads_cluster();
            assert_eq!(cluster["cluster_type"]["typed_config"]["respect_dns_ttl"], expected, "{xds_addr}");
        }
    }
}
