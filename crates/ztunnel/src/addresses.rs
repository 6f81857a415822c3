//! Which Pods and Services ztunnel is told of, and what.
//!
//! It passes a call to any other address on as it is. So it needs only those that a call may be tunnelled to, and the
//! other Pods behind the same Services.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use prost::Message;
use rbacd_index::{Inventory, Owner};
use rbacd_policy::{
    Binding, Catalog, Destination, Name, Service, ServicePort, TargetPort, Workload, WorkloadKind,
    well_known::HBONE_PORT,
};
use rbacd_xds::Resource;

use crate::{
    directory::{Directory, Listing, Subject},
    pb,
    resources::{host, octets, policy_names, service_name, workload_name},
};

/// No Service has this name, so ztunnel fails every call that should go through it.
const NO_WAYPOINT: &str = "no-waypoint.invalid";
/// Of Services and named ports, for one Pod. Every ztunnel holds them for every Pod.
const MAX_MEMBERSHIPS: usize = 1_000;

/// Brings a directory up to date with an inventory.
pub(crate) struct Lister<'a> {
    pub inventory: &'a Inventory,
    pub directory: &'a mut Directory,
}

impl Lister<'_> {
    pub fn relist_namespace(&mut self, namespace: &Arc<str>) {
        let catalog = &self.inventory.catalog;
        let pods = || catalog.workloads_in(namespace).filter(|it| it.kind == WorkloadKind::Pod);
        let mut meshed = Vec::from_iter(pods().filter(|pod| is_meshed(catalog, pod)));
        meshed.dedup_by(|a, b| a.labels == b.labels);
        for (name, subject) in self.directory.keys_in(namespace) {
            let exists = match subject {
                Subject::Pod => pod_named(catalog, &name).is_some(),
                Subject::Service => catalog.service(&name).is_some(),
            };
            if !exists {
                self.directory.set((name, subject), None);
            }
        }
        for service in catalog.services_in(namespace) {
            let is_listed = self.is_listed(service, || meshed.iter().any(|pod| service.selects(pod)));
            self.directory.set((service.name.clone(), Subject::Service), is_listed.then(|| self.service(service)));
        }
        for pod in pods() {
            self.directory.set((pod.name.clone(), Subject::Pod), self.pod(pod));
        }
    }

    /// For a Pod that may have come, changed or gone.
    pub fn relist_pod(&mut self, name: &Name) {
        let (catalog, key) = (&self.inventory.catalog, (name.clone(), Subject::Pod));
        let pod = pod_named(catalog, name);
        let meshed = pod.filter(|pod| is_meshed(catalog, pod));
        let before = self.directory.get(&key).into_iter().flat_map(|listing| &listing.services);
        let before: BTreeSet<&Name> = before.collect();
        let has_meshed_pod = |service: &Service| {
            let mut pods = catalog.workloads_in(&name.namespace);
            pods.any(|pod| pod.kind == WorkloadKind::Pod && service.selects(pod) && is_meshed(catalog, pod))
        };
        let comes_or_goes = |service: &Service| match meshed.is_some_and(|pod| service.selects(pod)) {
            true => !self.has(service) && self.is_listed(service, || true),
            false => before.contains(&service.name) && !self.is_listed(service, || has_meshed_pod(service)),
        };
        if catalog.services_in(&name.namespace).any(|service| comes_or_goes(service)) {
            self.relist_namespace(&name.namespace);
        } else {
            self.directory.set(key, pod.and_then(|pod| self.pod(pod)));
        }
    }

    fn has(&self, service: &Service) -> bool {
        self.directory.get(&(service.name.clone(), Subject::Service)).is_some()
    }

    fn is_listed(&self, service: &Service, has_meshed_pod: impl FnOnce() -> bool) -> bool {
        let has_waypoint = waypoint(&self.inventory.catalog, Destination::Service(service)).is_some();
        !service.cluster_ips.is_empty() && (has_waypoint || has_meshed_pod())
    }

    fn service(&self, service: &Service) -> Listing {
        let port = |port: &ServicePort| pb::Port {
            service_port: port.port.into(),
            target_port: if let TargetPort::Number(number) = port.target { number.into() } else { 0 },
        };
        let on_own_node = pb::Balancing { preferences: vec![pb::balancing::Locality::Subzone.into()], is_strict: true };
        let message = pb::Service {
            name: service.name.name.to_string(),
            namespace: service.name.namespace.to_string(),
            hostname: host(&service.name),
            addresses: service.cluster_ips.iter().map(|it| pb::NetworkAddress { address: octets(*it) }).collect(),
            ports: service.ports.iter().map(port).collect(),
            waypoint: waypoint(&self.inventory.catalog, Destination::Service(service)),
            balancing: service.is_node_local.then_some(on_own_node),
        };
        let resource = resource(&service_name(&service.name), pb::address::Owner::Service(message));
        Listing { resource, guarded_on: None, services: Vec::new() }
    }

    /// The Services of its namespace must be up to date.
    fn pod(&self, pod: &Workload) -> Option<Listing> {
        let catalog = &self.inventory.catalog;
        let selecting = catalog.services_in(&pod.name.namespace).filter(|it| it.selects(pod) && self.has(it));
        // Whatever answers for a waypoint gets the calls of all who use it.
        let own_waypoint = catalog.waypoint_run_by(pod).map(|gateway| &gateway.name);
        let may_serve = |it: &&Service| catalog.waypoint(&it.name).is_none() || own_waypoint == Some(&it.name);
        let (mut services, mut memberships) = (Vec::new(), 0);
        for service in selecting.map(|service| &**service).filter(may_serve) {
            memberships += 1 + named_ports(service).count();
            if memberships > MAX_MEMBERSHIPS {
                break;
            }
            services.push(service);
        }
        if !is_meshed(catalog, pod) && (services.is_empty() || pod.addresses.is_empty()) {
            return None;
        }
        let guarded_on = self.inventory.ward_node(pod);
        let is_own = |address: &&IpAddr| match self.inventory.addresses.owner(**address, |_| false) {
            Owner::Workloads(owners) => owners.iter().any(|owner| owner.name == pod.name),
            Owner::Nobody | Owner::Service(_) => false,
        };
        // Health is the Pod's, so one that a Service takes while it is unready is left out of the others instead.
        let is_taken_unready = !pod.ready && services.iter().any(|service| service.publishes_not_ready);
        let served = services.iter().filter(|service| service.publishes_not_ready || !is_taken_unready);
        let message = pb::Workload {
            uid: workload_name(&pod.name),
            name: pod.name.name.to_string(),
            namespace: pod.name.namespace.to_string(),
            owner: pod.owner_name().name.to_string(),
            addresses: pod.addresses.iter().filter(is_own).copied().map(octets).collect(),
            takes_hbone: catalog.speaks_hbone(pod),
            trust_domain: catalog.mesh().trust_domain.clone(),
            service_account: pod.service_account.clone(),
            waypoint: waypoint(catalog, Destination::Workload(pod)),
            // ztunnel serves any Pod that is said to be on its node, with or without policies. So a node-local Service
            // goes by the subzone.
            node: guarded_on.unwrap_or_default().to_owned(),
            place: pod.node.as_deref().map(|node| pb::Place { subzone: node.to_owned() }),
            policies: guarded_on.iter().flat_map(|_| policy_names(&pod.name)).collect(),
            is_unhealthy: !pod.ready && !is_taken_unready,
            services: served.map(|service| (service_name(&service.name), ports(service, pod))).collect(),
        };
        Some(Listing {
            resource: resource(&workload_name(&pod.name), pb::address::Owner::Workload(message)),
            guarded_on: guarded_on.map(Box::from),
            services: services.iter().map(|service| service.name.clone()).collect(),
        })
    }
}

pub(crate) fn pod_named<'a>(catalog: &'a Catalog, name: &Name) -> Option<&'a Workload> {
    catalog.workload(name).map(|it| &**it).filter(|it| it.kind == WorkloadKind::Pod)
}

/// It counts before it has an address, so that its Services are known before kube-proxy can lead to it.
fn is_meshed(catalog: &Catalog, pod: &Workload) -> bool {
    let has_waypoint = || waypoint(catalog, Destination::Workload(pod)).is_some();
    let has_own_network = !pod.marks.has_finished && !pod.marks.host_network;
    let is_scheduled = pod.node.is_some() || !pod.addresses.is_empty();
    has_own_network && is_scheduled && (catalog.is_ambient(pod) || catalog.speaks_hbone(pod) || has_waypoint())
}

fn waypoint(catalog: &Catalog, destination: Destination<'_>) -> Option<pb::Waypoint> {
    let (namespace, hostname) = match catalog.binding(destination) {
        Binding::None => return None,
        Binding::Bound(gateway) => (gateway.name.namespace.to_string(), host(&gateway.name)),
        Binding::Missing(name) | Binding::Refused(name, _) => (name.namespace.to_string(), NO_WAYPOINT.to_owned()),
    };
    Some(pb::Waypoint { service: Some(pb::Hostname { namespace, hostname }), port: HBONE_PORT.into() })
}

/// For the others, ztunnel takes the Service's own target.
fn named_ports(service: &Service) -> impl Iterator<Item = &ServicePort> {
    service.ports.iter().filter(|port| matches!(port.target, TargetPort::Named(_)))
}

fn ports(service: &Service, pod: &Workload) -> pb::Ports {
    let ports = named_ports(service)
        .filter_map(|port| Some(pb::Port { service_port: port.port.into(), target_port: port.target_on(pod)?.into() }));
    pb::Ports { ports: ports.collect() }
}

fn resource(name: &str, owner: pb::address::Owner) -> Resource {
    Resource::new(name, pb::Address { owner: Some(owner) }.encode_to_vec())
}
