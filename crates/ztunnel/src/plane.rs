use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use rbacd_counts::Report;
use rbacd_index::{DataPlane, Delivery, Demand, Description, Inventory, PlaneError, Proxy, Stale, Target};
use rbacd_policy::{Profile, Workload};
use rbacd_xds::ResourceType;

use crate::{
    ADDRESS, AUTHORIZATION,
    delivery::{NodeTarget, ZtunnelDelivery},
    mesh::{Audience, Mesh},
    node::{ID_PREFIX, NodeDescription},
};

#[derive(Default)]
pub struct ZtunnelPlane(Mutex<State>);

#[derive(Default)]
struct State {
    /// `None` while no ztunnel is listed, so that it costs nothing until one is.
    mesh: Option<Mesh>,
    /// By node and serial number.
    ztunnels: BTreeMap<(Box<str>, u64), Ztunnel>,
}

struct Ztunnel {
    proxy: Arc<Proxy>,
    /// How far its stream has read the directory.
    place: Arc<AtomicU64>,
}

impl DataPlane for ZtunnelPlane {
    fn resource_types(&self) -> &'static [&'static ResourceType] {
        &[ADDRESS, AUTHORIZATION]
    }

    fn claims(&self, id: &str) -> bool {
        id.starts_with(ID_PREFIX)
    }

    fn describe(&self, _: &str, metadata: &[u8]) -> Result<Box<dyn Description>, PlaneError> {
        Ok(Box::new(NodeDescription::decode(metadata)?))
    }

    /// ztunnel states no version.
    fn unsupported(&self, _: (u32, u32, u32)) -> Option<String> {
        None
    }

    fn delivery(&self, _: Option<&dyn Description>) -> Box<dyn Delivery> {
        Box::<ZtunnelDelivery>::default()
    }

    /// ztunnel reads all that it is sent.
    fn salted(&self, _: &ResourceType, body: &[u8], _: u64) -> Result<Bytes, PlaneError> {
        Ok(Bytes::copy_from_slice(body))
    }

    fn read_counters(&self, _: &[(&str, u64)]) -> Report {
        Report::default()
    }

    /// ztunnel closes only the connections that it would now refuse.
    fn drained_ports(&self) -> fn(&Profile, &Profile) -> BTreeSet<Option<u16>> {
        |_, _| BTreeSet::new()
    }

    fn target(
        &self,
        inventory: &Inventory,
        proxy: &Arc<Proxy>,
        _: &[&Workload],
        _: Option<(&Proxy, &Arc<dyn Target>)>,
    ) -> Option<Arc<dyn Target>> {
        let node = proxy.node()?;
        let State { mesh, ztunnels } = &mut *self.0.lock();
        let mesh = mesh.get_or_insert_with(|| Mesh::new(inventory));
        let new = || Ztunnel { proxy: proxy.clone(), place: Arc::default() };
        let place = ztunnels.entry((node.into(), proxy.serial())).or_insert_with(new).place.clone();
        Some(Arc::new(NodeTarget::new(node, mesh, place)))
    }

    fn address_of(&self, _: &str) -> Option<IpAddr> {
        None
    }

    fn watch(&self, _: &Inventory, _: &Arc<Proxy>, _: &[Demand]) {}

    fn expire(&self, _: &Inventory, _: Timestamp) {
        let state = self.0.lock();
        let Some(mesh) = &state.mesh else { return };
        let connected = state.ztunnels.values().filter(|it| it.proxy.disconnected_at().is_none());
        let passed = connected.map(|it| it.place.load(Ordering::Relaxed)).min();
        mesh.directory.write().forget_removals_up_to(passed.unwrap_or(u64::MAX));
    }

    fn refresh(&self, inventory: &Inventory, stale: &Stale) -> Vec<Arc<Proxy>> {
        let State { mesh: Some(mesh), ztunnels } = &mut *self.0.lock() else { return Vec::new() };
        match mesh.refresh(inventory, stale) {
            Audience::All => ztunnels.values().map(|it| it.proxy.clone()).collect(),
            Audience::Nodes(nodes) => {
                let on_nodes = nodes.into_iter().flat_map(|node| ztunnels.range((node.clone(), 0)..=(node, u64::MAX)));
                on_nodes.map(|(_, it)| it.proxy.clone()).collect()
            }
        }
    }

    fn disconnect(&self, _: &Proxy) {}

    fn forget(&self, proxy: &Proxy) {
        let mut state = self.0.lock();
        state.ztunnels.remove(&(proxy.node().unwrap_or_default().into(), proxy.serial()));
        if state.ztunnels.is_empty() {
            state.mesh = None;
        }
    }
}
