use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use bytes::Bytes;
use ipnet::IpNet;
use jiff::Timestamp;
use rbacd_counts::Report;
use rbacd_evidence::IstioEntry;
use rbacd_policy::{Catalog, KeySource, Profile, Service, Transport, Workload, WorkloadKind};
use rbacd_xds::ResourceType;

use crate::{Addresses, Delivery, Demand, Description, Owner, PlaneError, Proxy, Stale, Target};

/// All that a proxy's configuration follows from.
pub struct Inventory {
    pub catalog: Catalog,
    pub addresses: Addresses,
    /// The Pod and Service addresses, once they are known. Sorted and disjoint.
    pub cluster_ranges: Option<Arc<[IpNet]>>,
    /// No operator stated them, so they may hold any host.
    pub are_ranges_discovered: bool,
    pub revocations: Revocations,
    /// Those of the first load of which nothing has been heard yet.
    pub first_key_sources: BTreeSet<KeySource>,
}

impl Inventory {
    /// Whether sidecars ask before they connect to it.
    pub fn is_in_cluster(&self, address: IpAddr) -> bool {
        self.cluster_ranges.as_ref().is_none_or(|ranges| {
            let next = ranges.partition_point(|range| range.broadcast() < address);
            ranges.get(next).is_some_and(|range| range.contains(&address))
        })
    }

    /// The Node whose ztunnel is to enforce for `pod`. It must be able to before istio-cni hands the Pod over.
    pub fn ward_node<'a>(&self, pod: &'a Workload) -> Option<&'a str> {
        let is_ward = pod.kind == WorkloadKind::Pod && !pod.marks.has_finished && self.catalog.is_ambient(pod);
        pod.node.as_deref().filter(|_| is_ward)
    }

    /// The workloads at an address that an EndpointSlice of `service` lists. `None` if calling it could reach a meshed
    /// Pod that they leave out.
    pub fn behind(&self, service: &Service, address: IpAddr) -> Option<Vec<&Workload>> {
        let root = &self.catalog.mesh().root_namespace;
        // Another tenant's entry could cut the Service off, by calling its endpoint meshed.
        match self.addresses.owner(address, |other| *other == *service.name.namespace || other == root) {
            Owner::Workloads(owners) => Some(owners),
            Owner::Service(_) => None,
            Owner::Nobody => (!self.is_in_cluster(address) || self.addresses.is_vacant(address)).then(Vec::new),
        }
    }
}

/// The CA's revocation lists. They are sent rather than named as a file, so they reach every proxy at once.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Revocations {
    /// As PEM.
    pub lists: Option<Arc<str>>,
    /// Stands for the set of revoked certificates, unless that is empty.
    pub digest: Option<u64>,
}

/// One kind of proxy. It serves one index, and is handed back only the descriptions and targets that it made.
/// The methods that take a proxy or an inventory run under the index's lock, so they compile no policy.
pub trait DataPlane: Send + Sync {
    fn resource_types(&self) -> &'static [&'static ResourceType];

    /// Whether a proxy with this node id is of its kind. An index's first plane gets those that no other claims.
    fn claims(&self, _id: &str) -> bool {
        false
    }

    /// `metadata` is that of the xDS node, an encoded `google.protobuf.Struct`.
    fn describe(&self, id: &str, metadata: &[u8]) -> Result<Box<dyn Description>, PlaneError>;

    /// Why a proxy of this version is served nothing.
    fn unsupported(&self, version: (u32, u32, u32)) -> Option<String>;

    /// For a new stream. A proxy without a description may still hold something that must be locked down.
    fn delivery(&self, description: Option<&dyn Description>) -> Box<dyn Delivery>;

    /// Makes a resource's bytes unique without changing their meaning.
    fn salted(&self, kind: &ResourceType, body: &[u8], salt: u64) -> Result<Bytes, PlaneError>;

    /// Takes the name of each counter that a proxy sends, and how much it has grown.
    fn read_counters(&self, counters: &[(&str, u64)]) -> Report;

    /// Of an access log whose sidecar istiod configures. `None` if it cannot be read.
    fn read_istio_entry(&self, _transport: Transport, _entry: Bytes) -> Option<IstioEntry> {
        None
    }

    /// Foresees the ports on which a change from one profile to another closes connections.
    fn drained_ports(&self) -> fn(&Profile, &Profile) -> BTreeSet<Option<u16>>;

    /// What a proxy that serves `workloads` should hold, or `None` while the inventory lacks something for it.
    /// `alike` has just been given its target, for workloads that every policy and Service treats like these.
    fn target(
        &self,
        inventory: &Inventory,
        proxy: &Arc<Proxy>,
        workloads: &[&Workload],
        alike: Option<(&Proxy, &Arc<dyn Target>)>,
    ) -> Option<Arc<dyn Target>>;

    /// The address that a resource which is asked for on demand is about.
    fn address_of(&self, name: &str) -> Option<IpAddr>;

    /// Keeps the proxy supplied with resources that it has asked for on demand, until it disconnects.
    fn watch(&self, inventory: &Inventory, proxy: &Arc<Proxy>, demands: &[Demand]);

    /// Withdraws those of them that are of no more use. It is called every second.
    fn expire(&self, inventory: &Inventory, now: Timestamp);

    /// Supplies proxies with the endpoints that changed, and returns those that need another target for it.
    fn refresh(&self, inventory: &Inventory, stale: &Stale) -> Vec<Arc<Proxy>>;

    /// The proxy still gets targets, so that status can tell whether it is current.
    fn disconnect(&self, proxy: &Proxy);

    fn forget(&self, proxy: &Proxy);
}
