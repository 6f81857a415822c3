//! The stand-in's listeners and clusters, with Istio's protocols, names and access logs. Every port is STRICT.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use serde_json::{Value, json};

use super::proxy::is_gateway;
use crate::cluster::{backs, items, target_port, text};
use crate::static_config::{extension, socket};

const INBOUND: &str = "InboundPassthroughCluster";

pub struct World {
    pub mesh: Value,
    pub objects: Vec<Value>,
}

/// Those of a Pod's policies.
pub struct Filters {
    pub http: Vec<Value>,
    pub tcp: Vec<Value>,
}

pub fn static_cluster(name: &str, addresses: &[SocketAddr], is_grpc: bool) -> Value {
    let endpoints = Value::from_iter(addresses.iter().map(|it| json!({ "endpoint": { "address": socket(*it) } })));
    let assignment = json!({ "cluster_name": name, "endpoints": [{ "lb_endpoints": endpoints }] });
    let mut cluster = json!({ "name": name, "connect_timeout": "30s", "load_assignment": assignment });
    if is_grpc {
        let kind = "upstreams.http.v3.HttpProtocolOptions";
        let mut options = extension(kind, json!({ "explicit_http_config": { "http2_protocol_options": {} } }));
        cluster["typed_extension_protocol_options"][format!("envoy.extensions.{kind}")] =
            options["typed_config"].take();
    }
    cluster
}

fn host(service: &Value) -> String {
    format!("{}.{}.svc.cluster.local", text(&service["metadata"]["name"]), text(&service["metadata"]["namespace"]))
}

fn cluster_name(host: &str, port: &Value) -> String {
    format!("outbound|{port}||{host}")
}

fn speaks(port: &Value, protocol: &str) -> bool {
    text(&port["name"]).split('-').next() == Some(protocol)
}

fn tls_context(files: &Path, protocols: &[&str], peers: &[Value]) -> Value {
    let file = |name| json!({ "filename": files.join(name) });
    let peers = Value::from_iter(peers.iter().map(|peer| json!({ "san_type": "URI", "matcher": { "exact": peer } })));
    json!({
        "tls_certificates": [{ "certificate_chain": file("cert-chain.pem"), "private_key": file("key.pem") }],
        "validation_context": { "trusted_ca": file("root-cert.pem"), "match_typed_subject_alt_names": peers },
        "alpn_protocols": protocols,
    })
}

fn http_proxy(route: Value, filters: &[Value], logs: &[Value]) -> Value {
    let host = json!({ "name": "all", "domains": ["*"], "routes": [route] });
    let filters = [filters, &[extension("filters.http.router.v3.Router", json!({}))]].concat();
    let manager = json!({
        "stat_prefix": "http", "normalize_path": true, "access_log": logs,
        "route_config": { "virtual_hosts": [host], "validate_clusters": false },
        "http_filters": filters,
    });
    extension("filters.network.http_connection_manager.v3.HttpConnectionManager", manager)
}

fn route_all(cluster: &str) -> Value {
    json!({ "match": { "prefix": "/" }, "route": { "cluster": cluster, "timeout": "0s" } })
}

fn tcp_proxy(cluster: &str, logs: &[Value]) -> Value {
    extension(
        "filters.network.tcp_proxy.v3.TcpProxy",
        json!({ "stat_prefix": "tcp", "cluster": cluster, "access_log": logs }),
    )
}

fn listener(port: u16, chains: Vec<Value>) -> Value {
    let original = extension("filters.listener.original_dst.v3.OriginalDst", json!({}));
    let address = socket((Ipv4Addr::UNSPECIFIED, port).into());
    json!({ "name": port.to_string(), "address": address, "listener_filters": [original], "filter_chains": chains })
}

impl World {
    fn all(&self, kind: &'static str) -> impl Iterator<Item = &Value> {
        self.objects.iter().filter(move |object| object["kind"] == kind)
    }

    fn service_ports(&self) -> impl Iterator<Item = (&Value, &Value)> {
        self.all("Service").flat_map(|service| items(&service["spec"]["ports"]).iter().map(move |port| (service, port)))
    }

    pub fn clusters(&self, files: &Path) -> Vec<Value> {
        let mut clusters = vec![json!({
            "name": INBOUND, "type": "ORIGINAL_DST", "lb_policy": "CLUSTER_PROVIDED", "connect_timeout": "30s",
            "upstream_bind_config": { "source_address": { "address": "127.0.0.6", "port_value": 0 } },
        })];
        for (service, port) in self.service_ports() {
            let (host, members) = (host(service), Vec::from_iter(self.all("Pod").filter(|pod| backs(pod, service))));
            let address =
                |pod: &&Value| format!("{}:{}", text(&pod["status"]["podIP"]), target_port(pod, &port["targetPort"]));
            let addresses = Vec::from_iter(members.iter().map(|pod| address(pod).parse().expect("an address")));
            let mut cluster = static_cluster(&cluster_name(&host, &port["port"]), &addresses, speaks(port, "grpc"));
            let peers = self.peers(&host, &port["port"], &members);
            if !peers.is_empty() {
                let protocols: &[&str] = match (speaks(port, "http"), speaks(port, "grpc")) {
                    (true, _) => &["istio-http/1.1", "istio", "http/1.1"],
                    (_, true) => &["istio-peer-exchange", "istio", "h2"],
                    _ => &["istio-peer-exchange", "istio"],
                };
                let sni = format!("outbound_.{}_._.{host}", port["port"]);
                let context = json!({ "common_tls_context": tls_context(files, protocols, &peers), "sni": sni });
                cluster["transport_socket"] = extension("transport_sockets.tls.v3.UpstreamTlsContext", context);
            }
            clusters.push(cluster);
        }
        clusters
    }

    /// Who may answer over mTLS: as a DestinationRule says, or else the members that are labelled for it.
    fn peers(&self, host: &str, port: &Value, members: &[&Value]) -> Vec<Value> {
        let rules = self.all("DestinationRule").filter(|rule| rule["spec"]["host"] == host);
        let mut settings = rules.flat_map(|rule| items(&rule["spec"]["trafficPolicy"]["portLevelSettings"]));
        if let Some(set) = settings.find(|it| it["port"]["number"] == *port && it["tls"]["mode"] == "ISTIO_MUTUAL") {
            return items(&set["tls"]["subjectAltNames"]).to_vec();
        }
        let labelled = members.iter().filter(|pod| pod["metadata"]["labels"]["security.istio.io/tlsMode"] == "istio");
        let identity = |pod: &&Value| {
            let (namespace, account) = (text(&pod["metadata"]["namespace"]), text(&pod["spec"]["serviceAccountName"]));
            format!("spiffe://cluster.local/ns/{namespace}/sa/{account}").into()
        };
        labelled.map(identity).collect()
    }

    pub fn listeners(&self, pod: &Value, files: &Path, filters: &Filters) -> Vec<Value> {
        if is_gateway(pod) { self.gateway() } else { vec![self.inbound(pod, files, filters), self.outbound()] }
    }

    /// For the first route of each VirtualService.
    fn gateway(&self) -> Vec<Value> {
        let serve = |service: &Value| {
            let rule = &service["spec"]["http"][0];
            let to = &rule["route"][0]["destination"];
            let cluster = cluster_name(text(&to["host"]), &to["port"]["number"]);
            let action = json!({ "cluster": cluster, "prefix_rewrite": rule["rewrite"]["uri"], "timeout": "0s" });
            let route = json!({ "match": rule["match"][0]["uri"], "route": action });
            listener(8080, vec![json!({ "filters": [http_proxy(route, &[], &[])] })])
        };
        self.all("VirtualService").map(serve).collect()
    }

    fn inbound(&self, pod: &Value, files: &Path, filters: &Filters) -> Value {
        let (mut running, logs) = (pod.clone(), self.access_logs());
        running["status"]["phase"] = "Running".into();
        let chains = self.service_ports().filter(|(service, _)| backs(&running, service)).map(|(_, port)| {
            let (protocols, filters): (&[&str], _) = match speaks(port, "http") {
                true => (&["h2", "http/1.1"], vec![http_proxy(route_all(INBOUND), &filters.http, &logs)]),
                false => (
                    &["istio-peer-exchange", "h2", "http/1.1"],
                    [&filters.tcp[..], &[tcp_proxy(INBOUND, &logs)]].concat(),
                ),
            };
            let context =
                json!({ "common_tls_context": tls_context(files, protocols, &[]), "require_client_certificate": true });
            json!({
                "filter_chain_match": { "destination_port": port["targetPort"], "transport_protocol": "tls" },
                "transport_socket": extension("transport_sockets.tls.v3.DownstreamTlsContext", context),
                "filters": filters,
            })
        });
        let mut inbound = listener(15006, chains.collect());
        let inspector = extension("filters.listener.tls_inspector.v3.TlsInspector", json!({}));
        inbound["listener_filters"] = json!([inbound["listener_filters"][0], inspector]);
        inbound
    }

    fn outbound(&self) -> Value {
        let chains = self.service_ports().map(|(service, port)| {
            let cluster = cluster_name(&host(service), &port["port"]);
            let mut route = route_all(&cluster);
            let peer = ["x-envoy-peer-metadata", "x-envoy-peer-metadata-id"];
            route["request_headers_to_add"] =
                peer.map(|key| json!({ "header": { "key": key, "value": "peer" } })).into();
            let ranges = json!([{ "address_prefix": service["spec"]["clusterIP"], "prefix_len": 32 }]);
            json!({
                "filter_chain_match": { "destination_port": port["port"], "prefix_ranges": ranges },
                "filters": [if speaks(port, "http") { http_proxy(route, &[], &[]) } else { tcp_proxy(&cluster, &[]) }],
            })
        });
        listener(15001, chains.collect())
    }

    /// As in Istio, each goes on HTTP and TCP chains alike.
    fn access_logs(&self) -> Vec<Value> {
        let entries = self.all("Telemetry").flat_map(|telemetry| items(&telemetry["spec"]["accessLogging"]));
        let log = |entry: &Value| {
            let mut providers = items(&self.mesh["extensionProviders"]).iter();
            let provider = providers.find(|provider| provider["name"] == entry["providers"][0]["name"])?;
            let (kind, settings) = [("Http", "envoyHttpAls"), ("Tcp", "envoyTcpAls")]
                .into_iter()
                .find_map(|(kind, key)| Some((kind, provider.get(key)?)))?;
            let cluster = cluster_name(text(&settings["service"]).rsplit('/').next()?, &settings["port"]);
            let service = json!({ "envoy_grpc": { "cluster_name": cluster, "authority": "rbacd" } });
            let mut config = json!({ "common_config": { "log_name": kind, "grpc_service": service } });
            if let Some(headers) = settings.get("additionalRequestHeadersToLog") {
                config["additional_request_headers_to_log"] = headers.clone();
            }
            let mut log = extension(&format!("access_loggers.grpc.v3.{kind}GrpcAccessLogConfig"), config);
            let filter = extension("access_loggers.filters.cel.v3.ExpressionFilter", entry["filter"].clone());
            log["filter"] = json!({ "extension_filter": filter });
            Some(log)
        };
        entries.filter_map(log).collect()
    }
}
