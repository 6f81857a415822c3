//! ztunnel's two types of resource, and their names.

use std::net::IpAddr;

use rbacd_policy::Name;
use rbacd_xds::{ResourceType, Scope};

pub const ADDRESS: &ResourceType = &ResourceType {
    url: "type.googleapis.com/istio.workload.Address",
    service: "wds",
    scope: Scope::Wildcard,
    misreports_after_nack: false,
    depends_on: None,
};

pub const AUTHORIZATION: &ResourceType =
    &ResourceType { url: "type.googleapis.com/istio.security.Authorization", service: "wads", ..*ADDRESS };

/// No Kubernetes name has a colon.
pub(crate) const POLICY_SUFFIXES: [&str; 2] = [":allow", ":deny"];

/// Those of a Pod's ALLOW and DENY rules. ztunnel checks an open connection again only against the names that its Pod
/// listed when it opened, so they never change.
pub(crate) fn policy_names(pod: &Name) -> [String; 2] {
    POLICY_SUFFIXES.map(|suffix| format!("{pod}{suffix}"))
}

pub(crate) fn workload_name(pod: &Name) -> String {
    format!("Kubernetes//Pod/{pod}")
}

pub(crate) fn host(service: &Name) -> String {
    format!("{}.{}.svc.cluster.local", service.name, service.namespace)
}

pub(crate) fn service_name(service: &Name) -> String {
    format!("{}/{}", service.namespace, host(service))
}

pub(crate) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
