//! A cluster without a container runtime: a real API server, and Pods that are network namespaces.
//!
//! Needs root, `ip`, `nft`, `curl` and util-linux. The fixture plays the ReplicaSet controller, the kubelet,
//! kube-proxy and DNS, each only when the test asks.

mod ambient;
mod app;
mod connection;
mod container;
mod isolate;
mod istio;
mod network;
mod pod;
mod session;
mod termination;
mod this_process;

use std::net::IpAddr;
use std::path::PathBuf;

pub use ambient::Ztunnel;
pub use app::HostApp;
pub use connection::HostConnection;
pub use isolate::{isolate_program, isolated};
pub use istio::Istio;
use network::NODE_V6;
pub use network::{Families, Host, Node};
pub use pod::{MACHINE_IMAGE, RunningPod};
use serde_json::{Value, json};
pub use session::Session;

use crate::kube::{API_SERVICE_IP, API_SERVICE_IPV6};
use crate::{Kube, Output};

pub struct Cluster {
    pub kube: Kube,
    pub node: Node,
    rbacd: PathBuf,
}

impl Cluster {
    pub async fn start(node: Node, rbacd: impl Into<PathBuf>) -> Self {
        let ranges =
            format!("--service-cluster-ip-range={}", node.families.pick("10.96.0.0/16", "fd00:96::/108").join(","));
        let advertised = format!("--advertise-address={NODE_V6}");
        let kube = match node.families {
            Families::Ipv6 => Kube::start_with(&[&ranges, "--bind-address=::", &advertised]).await,
            _ => Kube::start_with(&[&ranges]).await,
        };
        let cluster = Self { kube, node, rbacd: rbacd.into() };
        let spec = json!({ "podCIDRs": cluster.node.pod_ranges() });
        let object = json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "node" }, "spec": spec });
        cluster.kube.apply(&object.to_string()).await;
        cluster.route_services().await;
        cluster
    }

    /// One more Pod of a Deployment, not yet created.
    pub async fn pod_of(&self, namespace: &str, deployment: &str) -> Value {
        let mut pod = self.kube.get(&["deployment", deployment, "-n", namespace]).await["spec"]["template"].take();
        pod["apiVersion"] = "v1".into();
        pod["kind"] = "Pod".into();
        pod["metadata"]["namespace"] = namespace.into();
        pod["metadata"]["generateName"] = format!("{deployment}-").into();
        pod
    }

    /// Sends an object through admission without storing it.
    pub async fn admit(&self, object: &Value) -> Output {
        self.kube.kubectl(&["create", "--dry-run=server", "-o=json", "-f", "-"], &object.to_string()).await
    }

    /// Creates the Pod and runs what was admitted, with an application on `app_ports`, until it is ready.
    pub async fn run(&self, pod: &Value, app_ports: &[u16]) -> RunningPod {
        let mut pod = self.start_unready(pod, app_ports).await;
        pod.become_ready(self).await;
        pod
    }

    async fn start_unready(&self, pod: &Value, app_ports: &[u16]) -> RunningPod {
        let created = self.kube.kubectl(&["create", "-o=json", "-f", "-"], &pod.to_string()).await.expect_success();
        RunningPod::start(self, created.json(), app_ports).await
    }

    pub async fn cluster_ip(&self, namespace: &str, service: &str) -> String {
        text(&self.kube.get(&["service", service, "-n", namespace]).await["spec"]["clusterIP"]).to_owned()
    }

    /// Spreads each ClusterIP over the Pods that are running now, and not being deleted.
    pub async fn route_services(&self) {
        let (services, pods) = (self.services().await, self.kube.get(&["pods", "-A"]).await);
        let mut rules = format!("ip daddr {API_SERVICE_IP} tcp dport 443 dnat to {}\n", self.kube.addr());
        rules +=
            &format!("ip6 daddr {API_SERVICE_IPV6} tcp dport 443 dnat to [{NODE_V6}]:{}\n", self.kube.addr().port());
        for (service, from) in
            services.iter().flat_map(|it| addresses(&it["spec"]["clusterIPs"]).map(move |ip| (it, ip)))
        {
            let backends: Vec<_> = items(&pods["items"]).iter().filter(|pod| backs(pod, service)).collect();
            for port in items(&service["spec"]["ports"]) {
                for (earlier, pod) in backends.iter().enumerate() {
                    let to = addresses(&pod["status"]["podIPs"]).find(|ip| ip.is_ipv4() == from.is_ipv4());
                    let (family, to) = match to.expect("the Pod has an address of its Service's family") {
                        IpAddr::V4(ip) => ("ip", ip.to_string()),
                        IpAddr::V6(ip) => ("ip6", format!("[{ip}]")),
                    };
                    let (turns, target) = (backends.len() - earlier, target_port(pod, &port["targetPort"]));
                    let port = &port["port"];
                    rules += &format!(
                        "{family} daddr {from} tcp dport {port} numgen inc mod {turns} 0 dnat to {to}:{target}\n"
                    );
                }
            }
        }
        let table = format!(
            "add table inet services
             delete table inet services
             table inet services {{
               chain spread {{\n{rules}}}
               chain from_pods {{ type nat hook prerouting priority -100; jump spread; }}
               chain from_node {{ type nat hook output priority -100; jump spread; }}
               chain nobody {{ type filter hook forward priority 0; ip daddr 10.96.0.0/16 reject; ip6 daddr fd00:96::/108 reject; }}
             }}\n"
        );
        self.node.nft(&table).await;
    }

    fn api_service_ip(&self) -> &'static str {
        self.node.families.pick(API_SERVICE_IP, API_SERVICE_IPV6)[0]
    }

    async fn hosts_file(&self) -> String {
        let entry = |service: &Value| {
            let (name, namespace) = (text(&service["metadata"]["name"]), text(&service["metadata"]["namespace"]));
            format!("{} {name}.{namespace}.svc\n", text(&service["spec"]["clusterIP"]))
        };
        self.services().await.iter().map(entry).chain(["127.0.0.1 localhost\n".to_owned()]).collect()
    }

    /// Those with an address.
    async fn services(&self) -> Vec<Value> {
        let all = self.kube.get(&["services", "-A"]).await;
        items(&all["items"]).iter().filter(|service| service["spec"]["clusterIP"] != "None").cloned().collect()
    }
}

fn backs(pod: &Value, service: &Value) -> bool {
    let selects =
        |selector: &serde_json::Map<_, _>| selector.iter().all(|(key, value)| pod["metadata"]["labels"][key] == *value);
    pod["metadata"]["namespace"] == service["metadata"]["namespace"]
        && pod["status"]["phase"] == "Running"
        && pod["metadata"]["deletionTimestamp"].is_null()
        && service["spec"]["selector"].as_object().is_some_and(selects)
}

fn target_port<'a>(pod: &'a Value, target: &'a Value) -> &'a Value {
    let mut ports = items(&pod["spec"]["containers"]).iter().flat_map(|container| items(&container["ports"]));
    ports.find(|port| port["name"] == *target).map_or(target, |port| &port["containerPort"])
}

/// Of a Service's `clusterIPs` or a Pod's `podIPs`.
fn addresses(list: &Value) -> impl Iterator<Item = IpAddr> {
    items(list).iter().map(|item| text(item.get("ip").unwrap_or(item)).parse().expect("an IP address"))
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().expect("a string in a Kubernetes object")
}
