//! What an address that an application dials leads to.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use rbacd_index::{Inventory, Owner};
use rbacd_policy::{
    Binding, Catalog, Gateway, MtlsMode, Name, Profile, Protocol, Readiness, Service, ServicePort, Verdicts, Workload,
    WorkloadKind,
    well_known::{HBONE_PORT, ISTIO_OWN_PORTS, STATUS_PORT},
};

use crate::outbound::{Destination, Endpoint, tunnel::Tunnel};

/// Where an address leads, for a caller on any Node.
#[derive(Default, PartialEq)]
pub(super) struct Routes {
    /// With every endpoint that some caller may be sent to.
    all: Destination,
    /// Places in `all.endpoints`.
    cluster_wide: Vec<usize>,
    /// The same for each Node, if callers are kept to their own.
    by_node: Option<BTreeMap<Box<str>, Vec<usize>>>,
    /// Each caller is kept to one endpoint.
    pub is_sticky: bool,
    /// The endpoints are the Pods of this waypoint.
    pub waypoint: Option<Name>,
}

/// One place that a Service's port leads to.
pub(super) struct Backend<'a> {
    pub address: SocketAddr,
    /// Whoever may answer there. Nobody, for a host outside the cluster.
    pub owners: Vec<&'a Workload>,
    pub readiness: Readiness,
    node: Option<&'a str>,
}

impl Routes {
    /// For the callers in `namespace`, or with `None` for those in none of the `claimants`.
    pub fn to(inventory: &Inventory, dialled: SocketAddr, namespace: Option<&str>) -> Self {
        let Inventory { catalog, addresses, are_ranges_discovered, .. } = inventory;
        // A tenant could cut another's database off, by calling its address meshed.
        let is_believed =
            |other: &str| !*are_ranges_discovered || Some(other) == namespace || other == catalog.mesh().root_namespace;
        let owner = addresses.owner(dialled.ip(), is_believed);
        match binding(catalog, &owner) {
            Binding::None => {}
            Binding::Bound(gateway) => return Self::through_waypoint(catalog, &gateway, &owner, dialled),
            // The Pods may have no proxy that would refuse a call which goes straight to them.
            Binding::Missing(_) | Binding::Refused(..) => return Self::default(),
        }
        match owner {
            Owner::Nobody if addresses.is_vacant(dialled.ip()) => Self::straight_to(catalog, dialled, &[]),
            // It may be a new meshed Pod's, so it leads nowhere rather than to plaintext.
            Owner::Nobody => Self::default(),
            Owner::Service(service) => Self::to_service(inventory, service, dialled, None),
            Owner::Workloads(owners) => Self::straight_to(catalog, dialled, &owners),
        }
    }

    /// The endpoints for a caller on `node`, as places for `through`.
    pub fn places_for(&self, node: Option<&str>) -> &[usize] {
        match self.by_node.as_ref().zip(node) {
            Some((by_node, node)) => by_node.get(node).map_or(&[], Vec::as_slice),
            None => &self.cluster_wide,
        }
    }

    pub fn has_endpoints(&self) -> bool {
        !self.all.endpoints.is_empty()
    }

    pub fn endpoint(&self, place: usize) -> &Endpoint {
        &self.all.endpoints[place]
    }

    pub fn through(&self, places: &[usize]) -> Destination {
        let endpoints = places.iter().map(|place| self.endpoint(*place).clone()).collect();
        Destination { endpoints, sni: self.all.sni.clone(), ..self.all }
    }

    fn through_waypoint(catalog: &Catalog, gateway: &Gateway, owner: &Owner<'_>, dialled: SocketAddr) -> Self {
        let is_http = |port: &ServicePort| port.port == dialled.port() && port.protocol == Protocol::Http;
        let is_http = matches!(owner, Owner::Service(service) if service.ports.iter().any(is_http));
        let endpoints = waypoint_endpoints(catalog, gateway, dialled);
        Self {
            cluster_wide: (0..endpoints.len()).collect(),
            all: Destination { endpoints, is_http, ..Default::default() },
            waypoint: Some(gateway.name.clone()),
            ..Self::default()
        }
    }

    pub fn straight_to(catalog: &Catalog, address: SocketAddr, owners: &[&Workload]) -> Self {
        let all = to_workloads(catalog, [(address, owners)], String::new());
        Self { all, cluster_wide: vec![0], ..Self::default() }
    }

    /// To its endpoints, whatever waypoint it has. `caller` is the waypoint that is to call them, if one is.
    pub fn to_service(inventory: &Inventory, service: &Service, dialled: SocketAddr, caller: Option<&Name>) -> Self {
        let catalog = &inventory.catalog;
        let members = catalog.workloads_in(&service.name.namespace).filter(|workload| service.selects(workload));
        let members: Vec<&Workload> = members.map(|workload| &**workload).collect();
        if is_unmeshed(inventory, service, &members) {
            return Self::straight_to(catalog, dialled, &[]);
        }
        let Some(port) = service.ports.iter().find(|port| port.port == dialled.port()) else { return Self::default() };
        let mut backends: Vec<Backend> =
            members.iter().filter_map(|member| selected(inventory, service, port, member, dialled)).collect();
        let mut taken: BTreeSet<SocketAddr> = backends.iter().map(|backend| backend.address).collect();
        let is_new = |it: &Backend| it.address.is_ipv4() == dialled.is_ipv4() && taken.insert(it.address);
        let usable = listed(inventory, service, port).into_iter().filter(|it| it.readiness != Readiness::Unready);
        backends.extend(usable.filter(is_new));
        // A tenant can list another's Pod, which admits a waypoint that they share whatever was dialled.
        if caller.is_some_and(|waypoint| waypoint.namespace != service.name.namespace) {
            backends.retain(|it| it.owners.iter().all(|owner| owner.name.namespace == service.name.namespace));
        }

        let sni = format!("outbound_.{}_._.{}", port.port, service.host());
        let all = to_workloads(catalog, backends.iter().map(|it| (it.address, it.owners.as_slice())), sni);
        Self {
            all: Destination { is_http: port.protocol == Protocol::Http, ..all },
            cluster_wide: preferred(&backends, (0..backends.len()).collect()),
            by_node: service.is_node_local.then(|| by_node(&backends)),
            is_sticky: service.is_sticky,
            waypoint: None,
        }
    }
}

/// Whether the ztunnels and waypoints are ours. Only then do our proxies take and open tunnels.
pub(super) fn is_ambient_ours(catalog: &Catalog) -> bool {
    catalog.ambient_owner() == Verdicts::Rbacd
}

/// The waypoint that callers of ours must go through.
pub(super) fn binding(catalog: &Catalog, owner: &Owner<'_>) -> Binding {
    use rbacd_policy::Destination::{Service, Workload};
    match owner {
        _ if !is_ambient_ours(catalog) => Binding::None,
        Owner::Nobody => Binding::None,
        Owner::Service(service) => catalog.binding(Service(service)),
        Owner::Workloads(owners) => {
            let mut bindings = owners.iter().map(|owner| catalog.binding(Workload(owner)));
            bindings.find(|binding| !matches!(binding, Binding::None)).unwrap_or(Binding::None)
        }
    }
}

/// The ready Pods, or else those that still serve while they terminate.
pub(super) fn waypoint_endpoints(catalog: &Catalog, gateway: &Gateway, dialled: SocketAddr) -> Vec<Endpoint> {
    let with = |readiness| -> Vec<Endpoint> {
        let pods = catalog.waypoint_pods(gateway).filter(|pod| pod.readiness() == readiness);
        let endpoint = |pod: &Workload| {
            let address = pod.addresses.iter().min_by_key(|address| address.is_ipv4() != dialled.is_ipv4())?;
            Some(tunnel_to(catalog, pod, *address, Tunnel::To(dialled)))
        };
        pods.filter_map(|pod| endpoint(pod)).collect()
    };
    Some(with(Readiness::Ready)).filter(|ready| !ready.is_empty()).unwrap_or_else(|| with(Readiness::Terminating))
}

/// For any port that a waypoint's caller has dialled. Only a tunnel can carry that.
pub(super) fn onward_to(catalog: &Catalog, workload: &Workload, address: IpAddr) -> Option<Endpoint> {
    catalog.speaks_hbone(workload).then(|| tunnel_to(catalog, workload, address, Tunnel::Onward))
}

pub(super) fn tunnel_to(catalog: &Catalog, workload: &Workload, address: IpAddr, tunnel: Tunnel) -> Endpoint {
    let identities = identities(catalog, workload);
    Endpoint { host: address.to_string(), port: HBONE_PORT, identities, tunnel: Some(tunnel) }
}

/// Whether our proxies call it by HBONE. They call a sidecar with its own mTLS, and a waypoint takes no tunnel for itself.
pub(super) fn is_tunnelled_to(catalog: &Catalog, workload: &Workload) -> bool {
    !workload.speaks_mtls
        && is_ambient_ours(catalog)
        && catalog.speaks_hbone(workload)
        && catalog.waypoint_run_by(workload).is_none()
}

/// Whether it takes mTLS in some way, or is about to.
pub(super) fn is_meshed(catalog: &Catalog, workload: &Workload) -> bool {
    workload.speaks_mtls
        || is_tunnelled_to(catalog, workload)
        || (is_ambient_ours(catalog) && catalog.is_ambient(workload))
}

/// The namespaces whose WorkloadEntries make `address` lead elsewhere for their own callers.
pub(super) fn claimants(inventory: &Inventory, address: IpAddr) -> BTreeSet<Arc<str>> {
    let addresses = &inventory.addresses;
    if !inventory.are_ranges_discovered || !matches!(addresses.owner(address, |_| false), Owner::Nobody) {
        return BTreeSet::new();
    }
    addresses.claims(address).map(|key| key.name.namespace.clone()).collect()
}

/// Whether nothing meshed can be behind it, so that the cluster's own service proxy may do the work.
fn is_unmeshed(inventory: &Inventory, service: &Service, members: &[&Workload]) -> bool {
    let slices = &inventory.addresses.slices;
    if service.selector.is_empty() && slices.of(service).next().is_none() {
        return !slices.are_all_known();
    }
    let mut listed = slices.of(service).flat_map(|slice| &slice.endpoints).peekable();
    let is_plain = |owners: Vec<&Workload>| owners.iter().all(|owner| !is_meshed(&inventory.catalog, owner));
    // The first endpoint to come may be meshed, and the service proxy may hear of it first.
    (!members.is_empty() || listed.peek().is_some())
        && members.iter().all(|member| !is_meshed(&inventory.catalog, member))
        && listed.all(|endpoint| inventory.behind(service, endpoint.address).is_some_and(is_plain))
}

fn selected<'a>(
    inventory: &'a Inventory,
    service: &Service,
    port: &ServicePort,
    member: &'a Workload,
    dialled: SocketAddr,
) -> Option<Backend<'a>> {
    let readiness = if service.publishes_not_ready { Readiness::Ready } else { member.readiness() };
    let ip = member.remote_addresses().find(|ip| ip.is_ipv4() == dialled.is_ipv4())?;
    // A tenant writes an entry's address, which may be that of a meshed Pod or of its Service.
    let owners = match (member.kind == WorkloadKind::Entry).then(|| inventory.addresses.owner(ip, |_| false)) {
        None | Some(Owner::Nobody) => vec![member],
        Some(Owner::Workloads(pods)) => pods,
        Some(Owner::Service(_)) => return None,
    };
    let address = SocketAddr::new(ip, port.target_on(member)?);
    (readiness != Readiness::Unready).then_some(Backend { address, owners, readiness, node: member.node.as_deref() })
}

/// What the Service's EndpointSlices add to its selector.
pub(super) fn listed<'a>(inventory: &'a Inventory, service: &Service, port: &ServicePort) -> Vec<Backend<'a>> {
    let mut backends = Vec::new();
    for slice in inventory.addresses.slices.of(service) {
        let Some(target) = slice.target(&port.name) else { continue };
        for endpoint in &slice.endpoints {
            let Some(owners) = inventory.behind(service, endpoint.address) else { continue };
            let node = endpoint.node.as_deref().or(owners.first().copied().and_then(|owner| owner.node.as_deref()));
            let address = SocketAddr::new(endpoint.address, target);
            backends.push(Backend { address, owners, readiness: endpoint.readiness, node });
        }
    }
    backends
}

/// The ready ones among `places`, or else those that still serve while they terminate.
fn preferred(backends: &[Backend], mut places: Vec<usize>) -> Vec<usize> {
    let is_ready = |place: &usize| backends[*place].readiness == Readiness::Ready;
    if places.iter().any(is_ready) {
        places.retain(is_ready);
    }
    places
}

fn by_node(backends: &[Backend]) -> BTreeMap<Box<str>, Vec<usize>> {
    let mut by_node = BTreeMap::<&str, Vec<usize>>::new();
    for (place, backend) in backends.iter().enumerate() {
        if let Some(node) = backend.node {
            by_node.entry(node).or_default().push(place);
        }
    }
    by_node.into_iter().map(|(node, places)| (node.into(), preferred(backends, places))).collect()
}

/// An endpoint gets mTLS if any of its owners takes it, so that no claim can turn another's into plaintext.
fn to_workloads<'a>(
    catalog: &Catalog,
    endpoints: impl IntoIterator<Item = (SocketAddr, &'a [&'a Workload])>,
    sni: String,
) -> Destination {
    let mut destination = Destination { sni, ..Default::default() };
    for (address, owners) in endpoints {
        let mut endpoint =
            Endpoint { host: address.ip().to_string(), port: address.port(), identities: Vec::new(), tunnel: None };
        for owner in owners {
            let Some(profile) = mesh_profile(catalog, owner, address.port()) else { continue };
            destination.needs_sniffing |= profile.protocol(address.port()) == Protocol::Sniffed;
            endpoint.identities.extend(identities(catalog, owner));
        }
        let ambient = owners.iter().find(|owner| endpoint.identities.is_empty() && is_tunnelled_to(catalog, owner));
        let tunnelled = ambient.map(|owner| tunnel_to(catalog, owner, address.ip(), Tunnel::To(address)));
        destination.endpoints.push(tunnelled.unwrap_or(endpoint));
    }
    destination
}

/// The profile of `workload`, if `port` of it takes mTLS.
pub(crate) fn mesh_profile(catalog: &Catalog, workload: &Workload, port: u16) -> Option<Profile> {
    let is_agent = workload.kind == WorkloadKind::Pod && port == STATUS_PORT;
    let is_captured = workload.speaks_mtls && !is_agent && !workload.uncaptured_ports.contains(&port);
    let profile = match workload.marks.sidecar.as_ref().is_some_and(|sidecar| sidecar.is_istio) {
        // It may capture fewer ports, and reads the PeerAuthentications of its own revision.
        true => (is_captured && !ISTIO_OWN_PORTS.contains(&port)).then(|| catalog.effective_profile(workload)),
        false => is_captured.then(|| catalog.profile(workload)),
    };
    profile.filter(|profile| !profile.unguarded.contains(port) && profile.mtls_mode(Some(port)) != MtlsMode::Disable)
}

/// The SPIFFE URIs, any of which `workload` may prove.
pub(crate) fn identities(catalog: &Catalog, workload: &Workload) -> Vec<String> {
    catalog.mesh().own_trust_domains().map(|domain| format!("spiffe://{}", workload.principal(domain))).collect()
}

#[cfg(test)]
mod tests;
