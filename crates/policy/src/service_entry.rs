//! ServiceEntries, read for where an extension provider's host leads, and for their waypoints.

use std::net::IpAddr;

use ipnet::IpNet;
use jiff::Timestamp;

use crate::{
    ContainerPort, Labels, Name, Node, ServicePort, TargetPort, WaypointLabel, Workload, WorkloadKind,
    diagnostic::Diagnostics,
    workload::{entry_speaks_mtls, read_labels},
};

#[derive(Clone, Debug, PartialEq)]
pub struct ServiceEntry {
    pub name: Name,
    pub created: Option<Timestamp>,
    pub hosts: Vec<String>,
    /// Those of its spec, and those that were allocated to it.
    pub addresses: Vec<IpNet>,
    pub ports: Vec<ServicePort>,
    pub waypoint: WaypointLabel,
    /// Empty if it selects no workloads.
    selector: Labels,
    pub endpoints: Vec<EntryEndpoint>,
    /// Without endpoints, each host stands for itself.
    resolves_by_dns: bool,
    /// Identities that its meshed endpoints may prove, beside their own.
    pub subject_alt_names: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct EntryEndpoint {
    /// As written: an IP address or a name.
    pub host: String,
    /// The WorkloadEntry that would say the same.
    pub workload: Workload,
}

impl ServiceEntry {
    pub fn selects(&self, workload: &Workload) -> bool {
        self.name.namespace == workload.name.namespace && self.has_selector() && workload.has_labels(&self.selector)
    }

    pub fn has_selector(&self) -> bool {
        !self.selector.is_empty()
    }

    /// Whether it says where `host` is. One that only lets callers out to it does not.
    pub fn locates(&self, host: &str) -> bool {
        self.hosts.iter().any(|own| own.eq_ignore_ascii_case(host))
            && (self.resolves_by_dns || self.has_selector() || !self.endpoints.is_empty())
    }

    /// The port of `workload` that `port` leads to.
    pub fn target_on(&self, port: u16, workload: &Workload) -> u16 {
        self.ports.iter().find(|own| own.port == port).and_then(|own| own.target_on(workload)).unwrap_or(port)
    }

    /// Most entries are about egress, which is none of rbacd's business, so no fault in one is reported.
    pub(crate) fn read(document: &Node) -> Self {
        let (metadata, spec) = (document.get("metadata"), document.get("spec"));
        let name = Name::read(metadata);
        let mut faults = Diagnostics::default();
        let selector = read_labels(spec.get("workloadSelector").get("labels"), "", &mut faults);
        let allocated = document.get("status").get("addresses").items().iter().map(|address| address.get("value"));
        let addresses = spec.get("addresses").items().iter().chain(allocated);
        Self {
            addresses: addresses.filter_map(|it| it.parsed().or(it.parsed::<IpAddr>().map(IpNet::from))).collect(),
            waypoint: WaypointLabel::of(&metadata.get("labels").string_map(), &name.namespace),
            created: metadata.get("creationTimestamp").parsed(),
            hosts: spec.get("hosts").strings(),
            ports: spec.get("ports").items().iter().filter_map(read_port).collect(),
            // What is left of a faulty selector would select more.
            selector: if faults.0.is_empty() { selector } else { Labels::new() },
            endpoints: spec.get("endpoints").items().iter().map(|node| EntryEndpoint::read(node, &name)).collect(),
            resolves_by_dns: matches!(spec.get("resolution").text(), Some("DNS" | "DNS_ROUND_ROBIN")),
            subject_alt_names: spec.get("subjectAltNames").strings(),
            name,
        }
    }
}

fn read_port(node: &Node) -> Option<ServicePort> {
    let port = node.get("number").integer()?;
    let target = TargetPort::Number(node.get("targetPort").integer().filter(|number| *number != 0).unwrap_or(port));
    Some(ServicePort::speaking(
        &node.get("protocol").string().to_ascii_lowercase(),
        node.get("name").string(),
        port,
        target,
    ))
}

impl EntryEndpoint {
    fn read(node: &Node, entry: &Name) -> Self {
        let (host, labels) = (node.get("address").string(), node.get("labels").string_map());
        let ports = node.get("ports").entries().iter();
        let account = node.get("serviceAccount").text().filter(|account| !account.is_empty());
        let workload = Workload {
            kind: WorkloadKind::Entry,
            service_account: account.unwrap_or("default").to_owned(),
            addresses: host.parse().into_iter().collect(),
            ports: ports
                .filter_map(|port| Some(ContainerPort { name: port.key.clone(), number: port.value.integer()? }))
                .collect(),
            speaks_mtls: entry_speaks_mtls(&labels, node),
            ready: true,
            ..Workload::described(entry.clone(), labels)
        };
        Self { host, workload }
    }
}
