//! The catalog and the proxies, and which target each proxy has.

mod doubts;
mod nodes;

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet, VecDeque},
    iter::{from_fn, once},
    net::IpAddr,
    slice,
    sync::Arc,
};

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use rbacd_policy::{
    AuthorizationPolicy, BudgetState, Catalog, Change, Enforcer, Key, Kind, Name, Object, Reach, Shared, Verdicts,
    Workload, WorkloadKind,
};
use rbacd_turns::FairQueue;

use crate::{
    Addresses, Connection, DataPlane, Demand, Description, Inventory, Proxy, Reached, Revocations, Stale, Target,
    lookups::Lookups, proxy::Assignment,
};

const MAX_DISCONNECTED: usize = 20_000;
const MAX_REMEMBERED_DELETIONS: usize = 10_000;

#[derive(Clone, Debug)]
pub struct Options {
    pub revision: String,
    /// Whether a proxy may describe a workload that the source does not have.
    pub accept_described_workloads: bool,
    /// How long a disconnected proxy stays listed.
    pub retention: SignedDuration,
}

/// The proxies that claim each workload of one namespace, by workload name and then serial number.
type ByWorkload = BTreeMap<(Arc<str>, u64), Arc<Proxy>>;

pub struct Index {
    options: Options,
    plane: Arc<dyn DataPlane>,
    other_planes: Vec<Arc<dyn DataPlane>>,
    /// The one whose Pods may enforce for their nodes.
    ztunnel_account: Option<Name>,
    inventory: Inventory,
    ranges_changed_at: Timestamp,
    lookups: Lookups,
    /// The Pods whose proxies are not served yet.
    held: BTreeSet<Name>,
    loaded: bool,
    /// Proxies that name no workload are under the empty namespace.
    proxies: BTreeMap<Arc<str>, ByWorkload>,
    /// Those of them that enforce for a Node's Pods, by Node and then serial number.
    by_node: BTreeMap<(Arc<str>, u64), Arc<Proxy>>,
    disconnected: FairQueue<VecDeque<(Timestamp, Name, u64)>>,
    deletions: FairQueue<VecDeque<Name>>,
    last_serial: u64,
}

impl Index {
    pub fn new(options: Options, plane: Arc<dyn DataPlane>) -> Self {
        Self {
            inventory: Inventory {
                catalog: Catalog::new(&options.revision).with_ambient(Verdicts::Istio),
                addresses: Addresses::default(),
                cluster_ranges: None,
                are_ranges_discovered: false,
                revocations: Revocations::default(),
                first_key_sources: BTreeSet::new(),
            },
            options,
            plane,
            other_planes: Vec::new(),
            ztunnel_account: None,
            ranges_changed_at: Timestamp::MIN,
            lookups: Lookups::default(),
            held: BTreeSet::new(),
            loaded: false,
            proxies: BTreeMap::new(),
            by_node: BTreeMap::new(),
            disconnected: FairQueue::default(),
            deletions: FairQueue::default(),
            last_serial: 0,
        }
    }

    /// `plane` serves the proxies that it claims.
    pub fn with_plane(mut self, plane: Arc<dyn DataPlane>) -> Self {
        self.other_planes.push(plane);
        self
    }

    pub fn catalog(&self) -> &Catalog {
        &self.inventory.catalog
    }

    pub fn addresses(&self) -> &Addresses {
        &self.inventory.addresses
    }

    /// The first, whose proxies report decisions and counters.
    pub fn plane(&self) -> &Arc<dyn DataPlane> {
        &self.plane
    }

    /// That of a proxy with this node id.
    pub fn plane_for(&self, id: &str) -> &Arc<dyn DataPlane> {
        self.other_planes.iter().find(|plane| plane.claims(id)).unwrap_or(&self.plane)
    }

    pub fn planes(&self) -> impl Iterator<Item = &Arc<dyn DataPlane>> {
        once(&self.plane).chain(&self.other_planes)
    }

    pub fn is_loaded(&self) -> bool {
        self.loaded
    }

    /// Applies `changes` as one. The first call is the complete load: no proxy is served before it.
    pub fn apply(&mut self, changes: Vec<Change>, now: Timestamp) {
        let is_first = !std::mem::replace(&mut self.loaded, true);
        let mut everything = is_first;
        let (mut namespaces, mut workloads) = (BTreeSet::new(), BTreeSet::new());
        let mut stale = Stale { everything, ..Stale::default() };
        let budgets = self.budgets_at_stake(&changes);
        for change in changes {
            self.inventory.addresses.apply(&change, &self.inventory.catalog, &mut stale);
            self.remember_deletion(&change);
            if let Change::Keys(source, _) = &change {
                self.inventory.first_key_sources.remove(source);
            }
            let edited = self.policy_edited_by(&change, &budgets);
            let may_rebind = may_rebind(&change);
            let reach = self.inventory.catalog.apply(change);
            match &reach {
                Reach::Namespace(namespace) if may_rebind => _ = stale.namespaces.insert(namespace.clone()),
                Reach::Namespaces(names) if may_rebind => stale.namespaces.extend(names.iter().cloned()),
                Reach::Everything => stale.everything |= may_rebind,
                _ => {}
            }
            match reach {
                Reach::Nothing => {}
                Reach::Workload(name) => _ = workloads.insert(name),
                Reach::Namespace(namespace) => match edited.and_then(|edited| self.selected_by(edited)) {
                    Some(selected) => workloads.extend(selected),
                    None => _ = namespaces.insert(namespace),
                },
                Reach::Namespaces(names) => namespaces.extend(names),
                Reach::Everything => everything = true,
            }
        }
        if is_first {
            self.inventory.first_key_sources = self.catalog().key_sources().into_keys().collect();
        }
        let moved = budgets.into_iter().filter(|(namespace, before)| self.catalog().budget_state(namespace) != *before);
        namespaces.extend(moved.map(|(namespace, _)| namespace));
        self.inventory.addresses.settle(&self.inventory.catalog, &mut stale);
        let slices = &self.inventory.addresses.slices;
        let relisted = stale.services.iter().flat_map(|service| slices.addresses_of(service));
        self.look_up_endpoints(relisted.chain(stale.addresses.iter().copied()).collect());
        stale.profiles = Reached { everything, namespaces, workloads };
        let rerouted = Vec::from_iter(self.planes().flat_map(|plane| plane.refresh(&self.inventory, &stale)));
        let Reached { namespaces, workloads, .. } = stale.profiles;
        let reached: Vec<Arc<Proxy>> = if everything {
            self.proxies(None)
        } else {
            let singly = workloads.iter().filter(|name| !namespaces.contains(&name.namespace));
            namespaces
                .iter()
                .flat_map(|namespace| self.proxies(Some(namespace)))
                .chain(singly.flat_map(|name| self.claiming(name).cloned()))
                .chain(rerouted)
                .collect()
        };
        self.assign(&reached, now);
    }

    /// Sidecars are served only once this has been called, since they send plaintext to all other addresses.
    pub fn set_cluster_ranges(&mut self, ranges: &[IpNet], now: Timestamp) {
        let ranges: Option<Arc<[IpNet]>> = Some(IpNet::aggregate(&ranges.to_vec()).into());
        if ranges != self.inventory.cluster_ranges {
            (self.inventory.cluster_ranges, self.ranges_changed_at) = (ranges, now);
            self.look_up_endpoints(self.inventory.addresses.slices.addresses().collect());
            self.assign(&self.proxies(None), now);
        }
    }

    /// Call it before the first load.
    pub fn expect_discovered_ranges(&mut self) {
        self.inventory.are_ranges_discovered = true;
    }

    /// When the ranges last changed, if they now cover `addresses`.
    pub fn ranges_cover_since(&self, addresses: &[IpAddr]) -> Option<Timestamp> {
        let are_known = self.loaded && self.inventory.cluster_ranges.is_some();
        (are_known && addresses.iter().all(|it| self.inventory.is_in_cluster(*it))).then_some(self.ranges_changed_at)
    }

    /// Whether it was injected with a sidecar of this control plane.
    pub fn serves_sidecar_of(&self, workload: &Workload) -> bool {
        workload.marks.sidecar.is_some() && self.catalog().enforcer(workload) == Enforcer::Rbacd
    }

    /// From the next change to the Pod on, its proxies are sent nothing until `release`.
    pub fn hold(&mut self, pod: Name) {
        self.held.insert(pod);
    }

    pub fn release(&mut self, pods: &[Name], now: Timestamp) {
        for pod in pods {
            self.held.remove(pod);
            self.assign(&self.proxies_of(pod), now);
        }
    }

    pub fn set_revocations(&mut self, revocations: Revocations, now: Timestamp) {
        if revocations != self.inventory.revocations {
            self.inventory.revocations = revocations;
            self.assign(&self.proxies(None), now);
        }
    }

    pub fn connect(&mut self, connection: Connection, now: Timestamp) -> Arc<Proxy> {
        self.last_serial += 1;
        let plane = self.plane_for(&connection.id);
        let delivery = plane.delivery(connection.description.as_deref().ok());
        let unsupported = connection.version.and_then(|version| plane.unsupported(version));
        let proxy = Arc::new(Proxy::new(self.last_serial, connection, delivery, unsupported, now));
        let name = filed_under(&proxy);
        let earlier = self.claiming(&name).find(|other| is_same_process(other, &proxy) && other.presence().1.is_some());
        if let Some(serial) = earlier.map(|earlier| earlier.serial) {
            self.forget(&name, serial);
        }
        self.proxies.entry(name.namespace).or_default().insert((name.name, proxy.serial), proxy.clone());
        self.by_node.extend(proxy.node().map(|node| ((node.into(), proxy.serial), proxy.clone())));
        self.assign(slice::from_ref(&proxy), now);
        proxy
    }

    /// The proxy stays listed for a while, since it still enforces what it last had.
    pub fn disconnect(&mut self, proxy: &Proxy, now: Timestamp) {
        let name = filed_under(proxy);
        self.plane_for(proxy.id()).disconnect(proxy);
        proxy.mark_disconnected(now);
        // A dead stream can be noticed long after its proxy has opened a new one.
        let last_heard = proxy.presence().0;
        let is_successor = |other: &Arc<Proxy>| {
            other.serial > proxy.serial && is_same_process(other, proxy) && other.connected_since >= last_heard
        };
        if self.claiming(&name).any(is_successor) {
            self.forget(&name, proxy.serial);
        } else {
            self.disconnected.push(&name.namespace.clone(), (now, name, proxy.serial));
        }
    }

    /// Forgets the proxies that disconnected too long ago, or too many, and returns their workloads. The data plane
    /// expires what it has supplied.
    pub fn expire(&mut self, now: Timestamp) -> Vec<Name> {
        self.planes().for_each(|plane| plane.expire(&self.inventory, now));
        let is_old = |(since, ..): &(Timestamp, Name, u64)| now.duration_since(*since) >= self.options.retention;
        let (mut expired, mut workloads, mut nodes) = (Vec::new(), Vec::new(), BTreeSet::new());
        while let Some(namespace) = self.disconnected.next_turn(|_, line| line.front().is_some_and(is_old)) {
            self.disconnected.edit(&namespace, |line| expired.extend(from_fn(|| line.pop_front_if(|it| is_old(it)))));
        }
        expired.extend(from_fn(|| self.disconnected.evict(MAX_DISCONNECTED)));
        for (_, name, serial) in expired {
            nodes.extend(self.forget(&name, serial).and_then(|proxy| proxy.node().map(str::to_owned)));
            workloads.push(name);
        }
        if !nodes.is_empty() {
            let is_on_one = |pod: &Workload| pod.node.as_deref().is_some_and(|node| nodes.contains(node));
            workloads.extend(self.catalog().workloads().filter(|pod| is_on_one(pod)).map(|pod| pod.name.clone()));
        }
        workloads
    }

    /// Starts supplying the resources that a proxy has asked for on demand, each once its addresses are not in doubt.
    pub fn watch(&mut self, proxy: &Arc<Proxy>, demands: &[Demand]) {
        let settled: Vec<Demand> = demands.iter().filter(|demand| !self.defer(proxy, demand)).cloned().collect();
        self.plane.watch(&self.inventory, proxy, &settled);
    }

    /// Those that claim a workload of `namespace`, or all. Read them after releasing the index.
    pub fn proxies(&self, namespace: Option<&str>) -> Vec<Arc<Proxy>> {
        match namespace {
            Some(namespace) => self.proxies.get(namespace).into_iter().flat_map(BTreeMap::values).cloned().collect(),
            None => self.proxies_in(|_| true),
        }
    }

    /// Those of some namespaces, sorted by workload. Read them after releasing the index.
    pub fn proxies_in(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<Arc<Proxy>> {
        let wanted = self.proxies.iter().filter(|(namespace, _)| is_wanted(namespace));
        wanted.flat_map(|(_, proxies)| proxies.values()).cloned().collect()
    }

    /// Those that claim `workload`. Read them after releasing the index.
    pub fn proxies_of(&self, workload: &Name) -> Vec<Arc<Proxy>> {
        self.claiming(workload).cloned().collect()
    }

    /// The workload that a proxy claims, if the source has it or the proxy may describe it.
    pub fn workload_of(&self, description: &dyn Description) -> Option<Cow<'_, Workload>> {
        match self.catalog().workload(description.workload()) {
            Some(known) => Some(Cow::Borrowed(known)),
            None if self.options.accept_described_workloads => description.described_workload().map(Cow::Owned),
            None => None,
        }
    }

    /// Whether a Pod has this address.
    pub fn is_pod_address(&self, address: IpAddr) -> bool {
        self.inventory.addresses.claims(address).any(|key| key.kind == Kind::Workload(WorkloadKind::Pod))
    }

    pub fn was_deleted(&self, name: &Name) -> bool {
        self.deletions.line(&name.namespace).is_some_and(|names| names.contains(name))
    }

    /// `None` unless a policy's workloads and the state of its namespace's budget are all that `change` can alter.
    fn policy_edited_by(&self, change: &Change, budgets: &BTreeMap<Arc<str>, BudgetState>) -> Option<EditedPolicy> {
        let name = policy_of(change).filter(|name| budgets.contains_key(&name.namespace))?;
        // The catalog does not have the workloads that proxies describe.
        (!self.options.accept_described_workloads).then(|| (name.clone(), self.catalog().policy(name).cloned()))
    }

    /// The workloads that it selected or now does. `None` if it has targets.
    fn selected_by(&self, (name, before): EditedPolicy) -> Option<Vec<Name>> {
        let attachments = Vec::from_iter(before.iter().chain(self.catalog().policy(&name)).map(|it| &it.attachment));
        if attachments.iter().any(|attachment| !attachment.targets.is_empty()) {
            return None;
        }
        let in_reach = self.catalog().workloads_in(&name.namespace);
        let selected = in_reach.filter(|workload| attachments.iter().any(|it| workload.has_labels(&it.selector)));
        Some(selected.map(|workload| workload.name.clone()).collect())
    }

    /// One workload or policy can take its whole namespace past its budget, or back.
    fn budgets_at_stake(&self, changes: &[Change]) -> BTreeMap<Arc<str>, BudgetState> {
        let namespaces = changes.iter().filter_map(|change| match change {
            Change::Put(Object::Workload(workload)) => Some(&workload.name.namespace),
            Change::Remove(key) if matches!(key.kind, Kind::Workload(_)) => Some(&key.name.namespace),
            _ => policy_of(change).map(|name| &name.namespace),
        });
        let uses_waypoint_elsewhere = |namespace: &str| self.catalog().waypoint_namespaces(namespace).next().is_some();
        let served = namespaces.filter(|namespace| {
            self.proxies.contains_key(*namespace) || !self.by_node.is_empty() || uses_waypoint_elsewhere(namespace)
        });
        served.map(|namespace| (namespace.clone(), self.catalog().budget_state(namespace))).collect()
    }

    fn remember_deletion(&mut self, change: &Change) {
        if let Change::Remove(key) = change
            && key.kind.is_security()
        {
            self.deletions.push(&key.name.namespace, key.name.clone());
            self.deletions.evict(MAX_REMEMBERED_DELETIONS);
        }
    }

    fn claiming(&self, workload: &Name) -> impl Iterator<Item = &Arc<Proxy>> + use<'_> {
        let range = (workload.name.clone(), 0)..=(workload.name.clone(), u64::MAX);
        let claiming = self.proxies.get(&workload.namespace).map(|proxies| proxies.range(range));
        claiming.into_iter().flatten().map(|(_, proxy)| proxy)
    }

    fn forget(&mut self, workload: &Name, serial: u64) -> Option<Arc<Proxy>> {
        let proxies = self.proxies.get_mut(&workload.namespace)?;
        let proxy = proxies.remove(&(workload.name.clone(), serial))?;
        if proxies.is_empty() {
            self.proxies.remove(&workload.namespace);
        }
        if let Some(node) = proxy.node() {
            self.by_node.remove(&(node.into(), serial));
        }
        self.plane_for(proxy.id()).forget(&proxy);
        Some(proxy)
    }

    fn assign(&self, proxies: &[Arc<Proxy>], now: Timestamp) {
        let mut last = None;
        for proxy in proxies {
            let assignment = match &proxy.connection.description {
                Err(reason) => Assignment::Unknown(reason.to_string()),
                Ok(_) if !self.loaded => Assignment::Waiting,
                Ok(description) => self.assignment(proxy, &**description, &mut last),
            };
            proxy.assign(assignment, now);
        }
    }

    fn assignment<'a>(
        &'a self,
        proxy: &'a Arc<Proxy>,
        description: &dyn Description,
        last: &mut Option<LastAssigned<'a>>,
    ) -> Assignment {
        let (name, workload) = (description.workload(), self.workload_of(description));
        if let Some(identity) = &proxy.connection.peer.identity
            && (identity.namespace != *name.namespace
                || workload.as_ref().is_some_and(|known| known.service_account != identity.service_account))
        {
            return Assignment::Refused(identity.is_not_for(name));
        }
        let Some(workload) = workload else {
            let hint = match (self.options.accept_described_workloads, description.described_workload()) {
                (true, _) => "; add its manifest, or describe it with `rbacd bootstrap --label`",
                (false, Some(_)) => "; --label is accepted only when rbacd serves from files",
                (false, None) => "",
            };
            return Assignment::Unknown(format!("there is no workload {name}{hint}"));
        };
        if let Some(reason) = description.node().and_then(|node| self.refusal_of_node(&workload, node)) {
            return Assignment::Refused(reason);
        }
        if self.held.contains(name) {
            return Assignment::Held;
        }
        let alike = last.as_ref().filter(|last| last.workload.is_selected_like(&workload));
        let alike = alike.map(|last| (last.proxy, &last.target));
        let Some(target) = self.plane_for(proxy.id()).target(&self.inventory, proxy, &[&workload], alike) else {
            return Assignment::Waiting;
        };
        if let Cow::Borrowed(workload) = workload {
            *last = Some(LastAssigned { workload, proxy, target: target.clone() });
        }
        Assignment::Serve(target)
    }
}

/// The Pods of one ReplicaSet come in a row, and all get the same target.
struct LastAssigned<'a> {
    workload: &'a Workload,
    proxy: &'a Proxy,
    target: Arc<dyn Target>,
}

/// With its revision before the edit.
type EditedPolicy = (Name, Option<Shared<AuthorizationPolicy>>);

fn policy_of(change: &Change) -> Option<&Name> {
    match change {
        Change::Put(Object::AuthorizationPolicy(policy)) => Some(&policy.meta.name),
        Change::Remove(key) if key.kind == Kind::AuthorizationPolicy => Some(&key.name),
        _ => None,
    }
}

/// Whether it can change which waypoint a call goes through, or whether it is tunnelled.
fn may_rebind(change: &Change) -> bool {
    matches!(
        change,
        Change::Put(Object::Namespace(_) | Object::Gateway(_))
            | Change::Remove(Key { kind: Kind::Namespace | Kind::Gateway(_), .. })
    )
}

fn filed_under(proxy: &Proxy) -> Name {
    proxy.workload().cloned().unwrap_or_else(|| Name::new("", proxy.id()))
}

fn is_same_process(a: &Proxy, b: &Proxy) -> bool {
    let host = |proxy: &Proxy| proxy.connection.peer.address.map(|address| address.ip());
    a.id() == b.id() && host(a) == host(b) && a.connection.peer.identity == b.connection.peer.identity
}
