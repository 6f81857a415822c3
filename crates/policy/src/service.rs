//! Services: the source of each port's protocol.

use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Code, Labels, Name, Node, WaypointLabel, Workload, WorkloadKind, diagnostic::Diagnostics, workload::read_labels,
};

/// The server speaks first on these, so waiting to sniff would hang.
const SERVER_FIRST_PORTS: [u16; 4] = [25, 53, 3306, 27017];
/// Anywhere in the name of a TCP port, as in `tcp-smtp`, these say the same.
const SERVER_FIRST_WORDS: [&str; 8] = ["ftp", "imap", "mariadb", "mysql", "nats", "pop3", "smtp", "ssh"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "UPPERCASE")]
pub enum Protocol {
    Http,
    Tcp,
    /// HTTP or TCP, by what each connection sends first.
    #[strum(serialize = "sniffed")]
    Sniffed,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub name: Name,
    pub created: Option<Timestamp>,
    pub selector: Labels,
    /// Empty for a headless Service.
    pub cluster_ips: Vec<IpAddr>,
    pub is_headless: bool,
    /// Of type ExternalName.
    pub is_alias: bool,
    pub publishes_not_ready: bool,
    /// Each caller keeps to one endpoint.
    pub is_sticky: bool,
    /// Each caller keeps to the endpoints on its own Node.
    pub is_node_local: bool,
    pub ports: Vec<ServicePort>,
    pub waypoint: WaypointLabel,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServicePort {
    pub name: String,
    pub port: u16,
    pub target: TargetPort,
    pub protocol: Protocol,
    /// The application speaks HTTP/2 on it.
    pub http2: bool,
    /// Its proxy turns gRPC-Web into gRPC.
    pub grpc_web: bool,
    /// It is TCP, and its callers wait for a greeting.
    pub server_first: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum TargetPort {
    Number(u16),
    Named(String),
}

impl Service {
    pub fn selects(&self, workload: &Workload) -> bool {
        self.name.namespace == workload.name.namespace
            && !self.selector.is_empty()
            && workload.has_labels(&self.selector)
    }

    pub fn host(&self) -> String {
        format!("{}.{}.svc.cluster.local", self.name.name, self.name.namespace)
    }

    /// The reverse of `host`.
    pub fn named_by(host: &str) -> Option<Name> {
        let (name, namespace) = host.strip_suffix(".svc.cluster.local")?.split_once('.')?;
        Some(Name::new(namespace, name))
    }

    pub(crate) fn read(document: &Node, report: &mut Diagnostics) -> Self {
        let (metadata, spec) = (document.get("metadata"), document.get("spec"));
        let listed = [spec.get("clusterIP")].into_iter().chain(spec.get("clusterIPs").items());
        let mut cluster_ips: Vec<IpAddr> = listed.filter_map(Node::parsed).collect();
        cluster_ips.dedup();
        let tcp_ports =
            spec.get("ports").items().iter().filter(|port| port.get("protocol").text().is_none_or(|p| p == "TCP"));
        let name = Name::read(metadata);
        Self {
            created: metadata.get("creationTimestamp").parsed(),
            selector: read_labels(spec.get("selector"), "spec.selector", report),
            cluster_ips,
            is_headless: spec.get("clusterIP").text() == Some("None"),
            is_alias: spec.get("type").text() == Some("ExternalName"),
            publishes_not_ready: spec.get("publishNotReadyAddresses").is_true(),
            is_sticky: spec.get("sessionAffinity").text() == Some("ClientIP"),
            is_node_local: spec.get("internalTrafficPolicy").text() == Some("Local"),
            ports: tcp_ports.filter_map(|port| ServicePort::read(port, report)).collect(),
            waypoint: WaypointLabel::of(&metadata.get("labels").string_map(), &name.namespace),
            name,
        }
    }
}

impl ServicePort {
    /// The port of `workload` that this one leads to.
    pub fn target_on(&self, workload: &Workload) -> Option<u16> {
        let named = |name: &str| workload.ports.iter().find(|port| port.name == name).map(|port| port.number);
        match (&self.target, workload.kind) {
            (TargetPort::Number(number), WorkloadKind::Entry) => named(&self.name).or(Some(*number)),
            (TargetPort::Named(name), WorkloadKind::Entry) => named(name).or(named(&self.name)).or(Some(self.port)),
            (TargetPort::Number(number), _) => Some(*number),
            (TargetPort::Named(name), _) => named(name),
        }
    }

    fn read(node: &Node, report: &mut Diagnostics) -> Option<Self> {
        let Some(port) = node.get("port").integer() else {
            let remedy = "write `port` as a number from 1 to 65535, without quotes";
            report.error(node.position_of("port"), Code::InvalidPort, "this Service port has no valid number", remedy);
            return None;
        };
        let target = match node.get("targetPort").text() {
            Some(name) if !name.is_empty() => {
                name.parse().map_or(TargetPort::Named(name.to_owned()), TargetPort::Number)
            }
            _ => TargetPort::Number(node.get("targetPort").integer().filter(|number| *number != 0).unwrap_or(port)),
        };
        let name = node.get("name").string();
        let label = node.get("appProtocol").text().unwrap_or(&name).to_ascii_lowercase();
        Some(Self::speaking(&label, name, port, target))
    }

    /// `label` names the protocol, in lower case.
    pub(crate) fn speaking(label: &str, name: String, port: u16, target: TargetPort) -> Self {
        let word = label.split('-').next().unwrap_or_default();
        let http2 = matches!(word, "http2" | "grpc" | "kubernetes.io/h2c");
        let grpc_web = label.starts_with("grpc-web");
        let protocol = protocol_of(word, port);
        let server_first = protocol == Protocol::Tcp && names_server_first(label, &name, port, &target);
        Self { name, port, target, protocol, http2, grpc_web, server_first }
    }
}

fn names_server_first(label: &str, name: &str, port: u16, target: &TargetPort) -> bool {
    let name = name.to_ascii_lowercase();
    label.split('-').chain(name.split('-')).any(|word| SERVER_FIRST_WORDS.contains(&word))
        || SERVER_FIRST_PORTS.iter().any(|known| *known == port || *target == TargetPort::Number(*known))
}

fn protocol_of(word: &str, service_port: u16) -> Protocol {
    match word {
        "http" | "http2" | "grpc" | "http_proxy" | "kubernetes.io/h2c" | "kubernetes.io/ws" => Protocol::Http,
        "tcp" | "tls" | "https" | "mongo" | "redis" | "mysql" | "kubernetes.io/wss" => Protocol::Tcp,
        _ if SERVER_FIRST_PORTS.contains(&service_port) => Protocol::Tcp,
        _ => Protocol::Sniffed,
    }
}
