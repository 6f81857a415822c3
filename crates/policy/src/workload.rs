//! Pods, WorkloadEntries and Pod templates, reduced to what selection and proxies need.

use std::net::IpAddr;

use jiff::Timestamp;

use crate::{
    Code, ConnectionSettings, Labels, Marks, Name, Node, Owner,
    diagnostic::Diagnostics,
    document::{
        Shape::{Map, Open, Text},
        conform, only_document,
    },
    proxy_config::{ISTIO_PROXY_CONFIG, PROXY_CONFIG, trusted_proxies},
    selects,
    well_known::{
        CAPTURE_COMMAND, CAPTURE_CONTAINER, EXCLUDE_INBOUND_FLAG, EXCLUDE_INBOUND_PORTS, GATEWAY_NAME, MESH_TLS,
        TLS_MODE,
    },
};

const TRUSTED_HOPS: &str = "rbacd.io/trusted-proxy-hops";

/// In order of precedence, for when two workloads of a cluster share a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, strum::Display)]
pub enum WorkloadKind {
    Pod,
    #[strum(serialize = "WorkloadEntry")]
    Entry,
    #[strum(serialize = "Workload")]
    Template,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Workload {
    pub name: Name,
    pub kind: WorkloadKind,
    /// `None` for a Pod that was named by hand, and a WorkloadEntry.
    pub owner: Option<Owner>,
    /// Tells a Pod from an earlier one of the same name. Empty in files.
    pub uid: String,
    pub created: Option<Timestamp>,
    /// Of a WorkloadEntry only. With `created`, it shows since when that can have had its address.
    pub generation: Option<i64>,
    pub labels: Labels,
    pub service_account: String,
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<ContainerPort>,
    /// How many proxies in front of it may be believed about the client's address. `None` believes any caller.
    pub trusted_hops: Option<u32>,
    pub connections: ConnectionSettings,
    /// It has a proxy that callers may use mTLS with, whoever configures that.
    pub speaks_mtls: bool,
    pub marks: Marks,
    /// Ports that the sidecar's capture leaves alone, so that they speak no mTLS.
    pub uncaptured_ports: Vec<u16>,
    /// It is in phase Running and not being deleted.
    pub running: bool,
    /// Services may send it traffic.
    pub ready: bool,
    /// It is being deleted.
    pub terminating: bool,
    /// It passes its readiness checks, even if it is being deleted.
    pub serving: bool,
    /// The Node that it is bound to.
    pub node: Option<Box<str>>,
}

/// Whether a Service sends traffic to an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    Ready,
    /// It still serves, and is used while none is ready.
    Terminating,
    Unready,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ContainerPort {
    pub name: String,
    pub number: u16,
}

impl ContainerPort {
    fn read(name: String, written: &Node, report: &mut Diagnostics) -> Option<Self> {
        let number = written.quotable_integer();
        if number.is_none() && !written.is_null() {
            let message = format!("{} is not a port, so no Service can lead to it by name", written.to_json());
            report.warn(written.position, Code::InvalidPort, message, "write a number from 1 to 65535");
        }
        Some(Self { name, number: number? })
    }
}

impl Workload {
    /// A workload that is known by nothing but its labels.
    pub fn described(name: Name, labels: Labels) -> Self {
        Self {
            name,
            kind: WorkloadKind::Template,
            owner: None,
            uid: String::new(),
            created: None,
            generation: None,
            labels,
            service_account: "default".to_owned(),
            addresses: Vec::new(),
            ports: Vec::new(),
            trusted_hops: None,
            connections: ConnectionSettings::default(),
            speaks_mtls: false,
            marks: Marks::default(),
            uncaptured_ports: Vec::new(),
            running: false,
            ready: false,
            terminating: false,
            serving: false,
            node: None,
        }
    }

    /// What people call it and its replicas: its owner's name, or else its own.
    pub fn owner_name(&self) -> Name {
        let name = self.owner.as_ref().map_or(&self.name.name, |owner| &owner.name);
        Name { namespace: self.name.namespace.clone(), name: name.clone() }
    }

    pub fn readiness(&self) -> Readiness {
        if self.ready {
            Readiness::Ready
        } else if self.terminating && self.serving {
            Readiness::Terminating
        } else {
            Readiness::Unready
        }
    }

    /// It is a Pod of a cluster, so what it lacks now it will never get.
    pub fn is_live(&self) -> bool {
        self.kind == WorkloadKind::Pod && !self.uid.is_empty()
    }

    pub fn has_labels(&self, selector: &Labels) -> bool {
        selects(selector, &self.labels)
    }

    /// The Gateway API gateway that this Pod implements.
    pub fn gateway(&self) -> Option<&String> {
        self.labels.get(GATEWAY_NAME)
    }

    /// Every catalog gives both the same profile, as it does the Pods of one ReplicaSet.
    pub fn is_selected_like(&self, other: &Self) -> bool {
        (&self.name.namespace, self.kind, self.trusted_hops, &self.labels, &self.ports)
            == (&other.name.namespace, other.kind, other.trusted_hops, &other.labels, &other.ports)
            && self.connections == other.connections
    }

    /// Those at which another's proxy may call it. A tenant writes an entry's address, and a proxy that dialled a local
    /// one would reach its own admin port or application, round policy.
    pub fn remote_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let is_tenants = self.kind == WorkloadKind::Entry && !self.uid.is_empty();
        self.addresses.iter().copied().filter(move |address| !(is_tenants && is_local(*address)))
    }

    /// Its SPIFFE identity as policies write it.
    pub fn principal(&self, trust_domain: &str) -> String {
        format!("{trust_domain}/ns/{}/sa/{}", self.name.namespace, self.service_account)
    }

    /// `pod` is `document` itself, or the template in it.
    pub(crate) fn read_pod(document: &Node, pod: &Node, kind: WorkloadKind, report: &mut Diagnostics) -> Self {
        let (metadata, spec, status) = (pod.get("metadata"), pod.get("spec"), pod.get("status"));
        let containers = spec.get("containers").items().iter().chain(spec.get("initContainers").items());
        let ports = containers
            .flat_map(|container| container.get("ports").items())
            .filter(|port| port.get("protocol").text().is_none_or(|protocol| protocol == "TCP"))
            .filter_map(|port| ContainerPort::read(port.get("name").string(), port.get("containerPort"), report));
        let listed = status.get("podIPs").items().iter().map(|entry| entry.get("ip"));
        let mut addresses: Vec<IpAddr> =
            [status.get("podIP")].into_iter().chain(listed).filter_map(Node::parsed).collect();
        addresses.dedup();
        let marks = Marks::read(pod);
        // A finished Pod's address may already belong to another, and a host's address is not the Pod's own.
        if marks.has_finished || marks.host_network {
            addresses.clear();
        }
        let terminating = !metadata.get("deletionTimestamp").is_null();
        let running = status.get("phase").text() == Some("Running") && !terminating;
        let is_ready = |condition: &Node| {
            condition.get("type").text() == Some("Ready") && condition.get("status").text() == Some("True")
        };
        let serving = status.get("conditions").items().iter().any(is_ready);
        let account = [spec.get("serviceAccountName"), spec.get("serviceAccount")];
        let owner =
            if kind == WorkloadKind::Pod { Owner::of_pod(metadata) } else { Some(Owner::of_template(document)) };
        Self {
            kind,
            owner,
            addresses,
            ports: ports.collect(),
            // Istio's own callers go by this label, which its gateways lack.
            speaks_mtls: marks.sidecar.as_ref().is_some_and(|sidecar| {
                !sidecar.is_istio || metadata.get("labels").get(TLS_MODE).text() == Some(MESH_TLS)
            }),
            marks,
            uncaptured_ports: left_out_by_capture(pod)
                .unwrap_or_else(|| read_excluded_ports(metadata.get("annotations"), report)),
            running,
            ready: running && serving,
            terminating,
            serving,
            node: spec.get("nodeName").text().filter(|node| !node.is_empty()).map(Box::from),
            ..Self::read_common(document, metadata, &account, report)
        }
    }

    pub(crate) fn read_entry(document: &Node, report: &mut Diagnostics) -> Self {
        let spec = document.get("spec");
        let mut common = Self::read_common(document, document.get("metadata"), &[spec.get("serviceAccount")], report);
        // As in Istio, a label of the resource wins over the same label in its spec.
        let mut labels = read_labels(spec.get("labels"), "spec.labels", report);
        labels.append(&mut common.labels);
        let ports = spec.get("ports").entries().iter();
        Self {
            kind: WorkloadKind::Entry,
            generation: document.get("metadata").get("generation").integer(),
            ready: true,
            marks: Marks { accepts_gaps: Marks::read(document).accepts_gaps, ..Marks::default() },
            speaks_mtls: entry_speaks_mtls(&labels, spec),
            labels,
            addresses: spec.get("address").parsed().into_iter().collect(),
            ports: ports.filter_map(|port| ContainerPort::read(port.key.clone(), &port.value, report)).collect(),
            ..common
        }
    }

    fn read_common(document: &Node, metadata: &Node, account: &[&Node], report: &mut Diagnostics) -> Self {
        let labels = read_labels(metadata.get("labels"), "metadata.labels", report);
        let account = account.iter().filter_map(|node| node.text()).find(|account| !account.is_empty());
        Self {
            uid: document.get("metadata").get("uid").string(),
            created: document.get("metadata").get("creationTimestamp").parsed(),
            service_account: account.unwrap_or("default").to_owned(),
            trusted_hops: read_trusted_hops(metadata.get("annotations"), report),
            connections: ConnectionSettings::of_annotations(metadata.get("annotations"), report),
            ..Self::described(Name::read(document.get("metadata")), labels)
        }
    }
}

fn is_local(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => address.is_loopback() || address.is_unspecified() || address.is_link_local(),
        // `::/96` holds `::`, `::1` and the sidecar's own `::6`.
        IpAddr::V6(address) => address.to_bits() >> 32 == 0 || address.is_unicast_link_local(),
    }
}

/// Of a WorkloadEntry's spec, or an endpoint of a ServiceEntry. As in Istio, the label wins over naming an account.
pub(crate) fn entry_speaks_mtls(labels: &Labels, spec: &Node) -> bool {
    match labels.get(TLS_MODE) {
        Some(mode) => mode == MESH_TLS,
        None => spec.get("serviceAccount").text().is_some_and(|account| !account.is_empty()),
    }
}

/// A label that is not a string would match no selector, and so escape its DENY policies.
pub(crate) fn read_labels(node: &Node, path: &str, report: &mut Diagnostics) -> Labels {
    if node.is_null() { Labels::new() } else { conform(node, &Map(&Text), path, report).string_map() }
}

/// What rbacd's capture was told when a cluster's Pod was made. Its annotation can be edited afterwards, to no effect.
fn left_out_by_capture(pod: &Node) -> Option<Vec<u16>> {
    let containers = pod.get("spec").get("initContainers").items();
    let args = containers.iter().find(|it| it.get("name").text() == Some(CAPTURE_CONTAINER))?.get("args").texts();
    let ports = args.iter().filter_map(|arg| arg.strip_prefix(EXCLUDE_INBOUND_FLAG)?.parse().ok());
    let is_ours = args.first() == Some(&CAPTURE_COMMAND) && !pod.get("metadata").get("uid").is_null();
    is_ours.then(|| ports.collect())
}

/// A port that was left out here would be called protected.
fn read_excluded_ports(annotations: &Node, report: &mut Diagnostics) -> Vec<u16> {
    let value = annotations.get(EXCLUDE_INBOUND_PORTS);
    let list =
        if value.is_null() { String::new() } else { conform(value, &Text, EXCLUDE_INBOUND_PORTS, report).string() };
    let mut ports = Vec::from_iter(value.integer());
    for word in list.split(',').map(str::trim).filter(|word| !word.is_empty()) {
        match word.parse() {
            Ok(port) => ports.push(port),
            Err(_) => {
                let message = format!("{word:?} in {EXCLUDE_INBOUND_PORTS} is not a port");
                report.error(value.position, Code::InvalidPort, message, "write numbers with commas between them");
                break;
            }
        }
    }
    ports
}

fn read_proxy_config(annotations: &Node, report: &mut Diagnostics) -> Option<u32> {
    let entry = annotations.entry(ISTIO_PROXY_CONFIG).filter(|entry| !entry.value.is_null())?;
    // Its findings have positions within the annotation's text, which are none of the file's.
    let mut inner = Diagnostics::default();
    let text = conform(&entry.value, &Text, "its value", &mut inner).string();
    let config = only_document(&text, &mut inner).map(|config| conform(&config, &PROXY_CONFIG, "", &mut inner));
    let hops = config.and_then(|config| trusted_proxies(&config, &mut inner));
    let Some(fault) = inner.0.first() else { return hops };
    let message = format!("{ISTIO_PROXY_CONFIG} cannot be read, so no proxy is trusted: {}", fault.message);
    report.error(entry.position, Code::InvalidTrustedHops, message, &fault.remedy);
    Some(0)
}

fn read_trusted_hops(annotations: &Node, report: &mut Diagnostics) -> Option<u32> {
    if !annotations.is_null() && conform(annotations, &Open(&[]), "metadata.annotations", report).is_invalid() {
        return Some(0);
    }
    let Some(entry) = annotations.entry(TRUSTED_HOPS) else { return read_proxy_config(annotations, report) };
    entry.value.parsed().or_else(|| {
        let message = format!("{TRUSTED_HOPS} is not a quoted whole number, so no proxy is trusted");
        let remedy = "write the number of proxies in front, like \"1\"";
        report.error(entry.position, Code::InvalidTrustedHops, message, remedy);
        Some(0)
    })
}
