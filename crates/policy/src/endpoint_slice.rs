//! EndpointSlices, reduced to what kube-proxy reads of them.

use std::{net::IpAddr, sync::Arc};

use crate::{ContainerPort, Name, Node, Readiness};

const SERVICE_NAME: &str = "kubernetes.io/service-name";
const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
const CONTROLLER: &str = "endpointslice-controller.k8s.io";

/// Tenants can write any of it. So it says where a Service leads, and never who is there: `targetRef` is not read.
#[derive(Clone, Debug, PartialEq)]
pub struct EndpointSlice {
    pub name: Name,
    /// In its own namespace.
    pub service: Option<Arc<str>>,
    /// Kubernetes made it from the Service's selector.
    pub is_generated: bool,
    pub ports: Box<[ContainerPort]>,
    pub endpoints: Box<[SliceEndpoint]>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SliceEndpoint {
    pub address: IpAddr,
    pub readiness: Readiness,
    /// Left out of a generated slice, since its Pods say the same.
    pub node: Option<Box<str>>,
}

impl EndpointSlice {
    /// Like kube-proxy, it skips what it cannot use, such as host names.
    pub(crate) fn read(document: &Node) -> Self {
        let labels = document.get("metadata").get("labels");
        let is_generated = labels.get(MANAGED_BY).text() == Some(CONTROLLER);
        let ports = document.get("ports").items().iter();
        let ports = ports.filter(|port| port.get("protocol").text().is_none_or(|protocol| protocol == "TCP"));
        let port = |it: &Node| Some(ContainerPort { name: it.get("name").string(), number: it.get("port").integer()? });
        // Kubernetes refuses `127.0.0.1` as an address, but takes it as a name.
        let has_addresses = document.get("addressType").text() != Some("FQDN");
        let endpoint = |endpoint: &Node| {
            Some(SliceEndpoint {
                address: endpoint.get("addresses").items().first()?.parsed::<IpAddr>()?.to_canonical(),
                readiness: read_readiness(endpoint.get("conditions")),
                node: endpoint.get("nodeName").text().filter(|_| !is_generated).map(Box::from),
            })
        };
        Self {
            name: Name::read(document.get("metadata")),
            service: labels.get(SERVICE_NAME).text().map(Arc::from),
            is_generated,
            ports: ports.filter_map(port).collect(),
            endpoints: document
                .get("endpoints")
                .items()
                .iter()
                .filter(|_| has_addresses)
                .filter_map(endpoint)
                .collect(),
        }
    }

    /// The port of its endpoints that the Service's port of this name leads to.
    pub fn target(&self, port_name: &str) -> Option<u16> {
        self.ports.iter().find(|port| port.name == port_name).map(|port| port.number)
    }
}

fn read_readiness(conditions: &Node) -> Readiness {
    let is_true_or_unset = |name| conditions.get(name).is_null() || conditions.get(name).is_true();
    if is_true_or_unset("ready") {
        Readiness::Ready
    } else if is_true_or_unset("serving") && conditions.get("terminating").is_true() {
        Readiness::Terminating
    } else {
        Readiness::Unready
    }
}
