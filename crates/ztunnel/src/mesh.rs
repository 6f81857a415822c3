//! What all ztunnels are to hold, kept up to date one change at a time.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use parking_lot::RwLock;
use rbacd_index::{Inventory, Stale, WeakSet};
use rbacd_policy::{Enforcer, Name, Workload, WorkloadKind};

use crate::{
    addresses::{Lister, pod_named},
    directory::Directory,
    plan::Plan,
};

/// The ambient Pods of one node.
pub(crate) type Wards = BTreeMap<Name, Charge>;

#[derive(Clone)]
pub(crate) struct Charge {
    pub plan: Arc<Plan>,
    /// Otherwise its traffic does not pass ztunnel, or not yet.
    pub is_captured: bool,
}

#[derive(Default)]
pub(crate) struct Mesh {
    pub directory: Arc<RwLock<Directory>>,
    wards: HashMap<Box<str>, Arc<Wards>>,
    nodes: HashMap<Name, Box<str>>,
    plans: WeakSet<Plan>,
}

/// Whose ztunnels have something new to hold.
pub(crate) enum Audience {
    All,
    Nodes(BTreeSet<Box<str>>),
}

impl Mesh {
    pub fn new(inventory: &Inventory) -> Self {
        let (mut mesh, mut stale) = (Self::default(), Stale::default());
        (stale.everything, stale.profiles.everything) = (true, true);
        mesh.refresh(inventory, &stale);
        mesh
    }

    pub fn wards_on(&self, node: &str) -> Arc<Wards> {
        self.wards.get(node).cloned().unwrap_or_default()
    }

    pub fn refresh(&mut self, inventory: &Inventory, stale: &Stale) -> Audience {
        let nodes = self.refresh_wards(inventory, stale);
        if self.refresh_directory(inventory, stale) { Audience::All } else { Audience::Nodes(nodes) }
    }

    /// True if it has changed.
    fn refresh_directory(&self, inventory: &Inventory, stale: &Stale) -> bool {
        let mut directory = self.directory.write();
        let before = directory.last();
        let mut namespaces = stale.namespaces.clone();
        if stale.everything {
            namespaces.extend(inventory.catalog.namespaces().map(Arc::from).chain(directory.namespaces()));
        }
        let mut lister = Lister { inventory, directory: &mut directory };
        namespaces.iter().for_each(|namespace| lister.relist_namespace(namespace));
        // One Pod can take an address from another.
        let claims = stale.addresses.iter().flat_map(|address| inventory.addresses.claims(*address));
        let pods: BTreeSet<&Name> = stale.profiles.workloads.iter().chain(claims.map(|key| &key.name)).collect();
        pods.into_iter().filter(|pod| !namespaces.contains(&pod.namespace)).for_each(|pod| lister.relist_pod(pod));
        directory.last() != before
    }

    fn refresh_wards(&mut self, inventory: &Inventory, stale: &Stale) -> BTreeSet<Box<str>> {
        let (catalog, reached) = (&inventory.catalog, &stale.profiles);
        let whole: Vec<&str> = match reached.everything {
            true => catalog.namespaces().collect(),
            false => reached.namespaces.iter().map(|namespace| &**namespace).collect(),
        };
        let pods = whole.into_iter().flat_map(|namespace| catalog.workloads_in(namespace));
        let pods = pods.filter(|it| it.kind == WorkloadKind::Pod).map(|pod| (&pod.name, Some(&**pod)));
        let singly = reached.workloads.iter().map(|name| (name, pod_named(catalog, name)));
        let (mut changed, mut last) = (BTreeSet::new(), None::<(&Workload, Arc<Plan>)>);
        for (name, pod) in pods.chain(singly) {
            let place = pod.and_then(|pod| Some((pod, inventory.ward_node(pod)?))).map(|(pod, node)| {
                // The Pods of one ReplicaSet come in a row, and all get the same plan.
                let alike = last.take().filter(|(other, _)| other.is_selected_like(pod)).map(|(_, plan)| plan);
                let plan = alike
                    .unwrap_or_else(|| self.plans.get(catalog.ztunnel_profile(pod), |plan| &plan.profile, Plan::new));
                last = Some((pod, plan.clone()));
                (node, Charge { plan, is_captured: catalog.enforcer(pod) == Enforcer::Ztunnel })
            });
            self.place(name, place, &mut changed);
        }
        changed
    }

    fn place(&mut self, pod: &Name, place: Option<(&str, Charge)>, changed: &mut BTreeSet<Box<str>>) {
        let has_left = self.nodes.get(pod).is_some_and(|old| place.as_ref().is_none_or(|(node, _)| **old != **node));
        if has_left && let Some(old) = self.nodes.remove(pod) {
            let wards = Arc::make_mut(self.wards.entry(old.clone()).or_default());
            wards.remove(pod);
            if wards.is_empty() {
                self.wards.remove(&old);
            }
            changed.insert(old);
        }
        let Some((node, new)) = place else { return };
        let old = self.wards.get(node).and_then(|wards| wards.get(pod));
        if old.is_none_or(|old| !Arc::ptr_eq(&old.plan, &new.plan) || old.is_captured != new.is_captured) {
            Arc::make_mut(self.wards.entry(node.into()).or_default()).insert(pod.clone(), new);
            self.nodes.insert(pod.clone(), node.into());
            changed.insert(node.into());
        }
    }
}
