//! All known objects, by namespace.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    iter::once,
    sync::{Arc, OnceLock},
};

use crate::{
    AuthorizationPolicy, Authorizer, BudgetState, Enrolment, Gateway, GatewayApi, Key, KeyDemand, KeySource, Keys,
    Kind, MeshConfig, Meta, Name, Object, PeerAuthentication, RequestAuthentication, Service, ServiceEntry, Shared,
    Verdicts, WaypointLabel, Workload, WorkloadKind,
    ambient::{Guards, Links},
    well_known::ZTUNNEL_OWNER,
};

pub const MAX_KEY_SOURCES_PER_NAMESPACE: usize = 256;
/// Only a namespace's oldest key sets may be large. That bounds its memory in a way on which all replicas agree.
const LARGE_KEY_SETS_PER_NAMESPACE: usize = 4;
const LARGE_KEY_SET_BYTES: usize = 1 << 20;
const KEY_SET_BYTES: usize = 64 << 10;
/// Beside the root namespace. A tenant's Pod that looks like a ztunnel says nothing about the mesh.
const ZTUNNEL_NAMESPACES: [&str; 2] = ["kube-system", "rbacd-system"];

/// One edit to a catalog.
#[derive(Clone, Debug)]
pub enum Change {
    Put(Object),
    Remove(Key),
    Mesh(MeshConfig),
    /// The outcome of fetching a key set. `Keys::Pending` forgets it.
    Keys(KeySource, Keys),
}

/// The workloads whose profile a change may have altered. That of a workload reaches its whole namespace too, if it
/// alters `Catalog::budget_state`. Any other reaches the namespaces of the waypoints that it may bear on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reach {
    Nothing,
    Workload(Name),
    Namespace(Arc<str>),
    Namespaces(Vec<Arc<str>>),
    Everything,
}

type ByName<T> = BTreeMap<Arc<str>, Shared<T>>;

#[derive(Clone, Debug, Default)]
pub(crate) struct Namespace {
    pub policies: ByName<AuthorizationPolicy>,
    pub peer_authentications: ByName<PeerAuthentication>,
    pub request_authentications: ByName<RequestAuthentication>,
    pub services: ByName<Service>,
    pub service_entries: ByName<ServiceEntry>,
    pub workloads: BTreeMap<(Arc<str>, WorkloadKind), Shared<Workload>>,
    /// At most one.
    pub enrolment: ByName<Enrolment>,
    /// The security resources that the catalog's revision does not read.
    of_other_revisions: BTreeMap<Key, Object>,
    /// With the most bytes that each may have.
    key_sources: OnceLock<Arc<BTreeMap<KeySource, usize>>>,
    pub budget_state: OnceLock<BudgetState>,
}

/// A clone is a snapshot that shares everything. While one lives, an edit copies the namespace that it touches.
#[derive(Clone, Debug, Default)]
pub struct Catalog {
    revision: Arc<str>,
    verdicts: Option<Verdicts>,
    mesh: Shared<MeshConfig>,
    namespaces: Arc<BTreeMap<Arc<str>, Arc<Namespace>>>,
    /// Not by namespace, because they select across namespaces.
    gateways: Arc<BTreeMap<Key, Shared<Gateway>>>,
    /// The workloads that are known by a stream to have a proxy of ours.
    streams: Arc<BTreeSet<Name>>,
    keys: Arc<HashMap<KeySource, Keys>>,
    /// Who configures the ztunnels and waypoints, if that was stated.
    ambient: Option<Verdicts>,
    /// The workloads that run ztunnel, and whether each is marked as rbacd's.
    ztunnels: Arc<BTreeMap<Key, bool>>,
    links: Arc<Links>,
    guards: Arc<Guards>,
    /// The namespaces that it was cut down to. `None` if it is whole.
    visible: Option<BTreeSet<String>>,
}

impl Catalog {
    /// An empty catalog that leaves out resources whose `istio.io/rev` label names another revision.
    pub fn new(revision: &str) -> Self {
        Self { revision: revision.into(), ..Self::default() }
    }

    /// An unchanged object keeps its identity, and reaches nothing.
    pub fn apply(&mut self, change: Change) -> Reach {
        match change {
            Change::Put(object) => self.replace(object.key(), Some(object)),
            Change::Remove(key) => self.replace(key, None),
            Change::Mesh(mesh) if mesh == *self.mesh => Reach::Nothing,
            Change::Mesh(mesh) => {
                self.mesh = Shared::new(mesh);
                Reach::Everything
            }
            Change::Keys(source, keys) => {
                let before = match &keys {
                    Keys::Pending => Arc::make_mut(&mut self.keys).remove(&source),
                    _ => Arc::make_mut(&mut self.keys).insert(source.clone(), keys.clone()),
                };
                if before.unwrap_or(Keys::Pending) == keys { Reach::Nothing } else { self.users_of(&source) }
            }
        }
    }

    /// A copy with `changes` applied.
    pub fn with(&self, changes: impl IntoIterator<Item = Change>) -> Self {
        let mut changed = self.clone();
        changes.into_iter().for_each(|change| drop(changed.apply(change)));
        changed
    }

    pub fn users_of(&self, source: &KeySource) -> Reach {
        if self.is_fetched_for(&self.mesh.root_namespace, source) {
            return Reach::Everything;
        }
        let users = self.namespaces.iter().filter(|(_, space)| space.key_sources().contains_key(source));
        let reached = users.flat_map(|(name, _)| once(name).chain(self.waypoint_namespaces(name)));
        Reach::Namespaces(Vec::from_iter(BTreeSet::from_iter(reached.cloned())))
    }

    /// `set`, with what follows for the waypoints and ztunnels.
    fn replace(&mut self, key: Key, object: Option<Object>) -> Reach {
        let (user, owner) = (key.name.namespace.clone(), self.ambient_owner());
        let [was, is] = [self.object(&key).as_ref(), object.as_ref()].map(|it| foreign_waypoint_namespace(it?));
        if was != is {
            let links = Arc::make_mut(&mut self.links);
            was.iter().for_each(|host| links.remove(&user, host));
            is.iter().for_each(|host| links.add(&user, host));
        }
        match &object {
            Some(Object::Workload(workload)) if workload.marks.is_ztunnel => {
                let is_ours = workload.labels.get(ZTUNNEL_OWNER).is_some_and(|owner| owner == "rbacd");
                Arc::make_mut(&mut self.ztunnels).insert(key.clone(), is_ours);
            }
            _ if self.ztunnels.contains_key(&key) => _ = Arc::make_mut(&mut self.ztunnels).remove(&key),
            _ => {}
        }
        let is_gateway = key.kind == Kind::Gateway(GatewayApi::Kubernetes);
        match self.set(key, object) {
            _ if self.ambient_owner() != owner => Reach::Everything,
            Reach::Namespace(own) => {
                let users = self.waypoint_users(&own).filter(|_| is_gateway);
                let others = BTreeSet::from_iter(self.waypoint_namespaces(&own).chain(users).chain(&was).cloned());
                match others.is_empty() {
                    true => Reach::Namespace(own),
                    false => Reach::Namespaces(once(own).chain(others).collect()),
                }
            }
            reach => reach,
        }
    }

    fn set(&mut self, key: Key, mut object: Option<Object>) -> Reach {
        let namespaces = Arc::make_mut(&mut self.namespaces);
        let space = Arc::make_mut(namespaces.entry(key.name.namespace.clone()).or_default());
        match object.take_if(|object| object.meta().is_some_and(|meta| !meta.is_seen_by(&self.revision))) {
            Some(unseen) => space.of_other_revisions.insert(key.clone(), unseen),
            None => space.of_other_revisions.remove(&key),
        };
        let Key { kind, name } = key.clone();
        let own = name.name.clone();
        let is_status_update = matches!(&object, Some(Object::Workload(new))
            if space.workloads.get(&(own.clone(), new.kind)).is_some_and(|old| old.is_selected_like(new)));
        let changed = match (kind, object) {
            // No verdict depends on them, so the index keeps them apart.
            (_, Some(Object::EndpointSlice(_))) | (Kind::EndpointSlice, None) => false,
            (_, Some(Object::AuthorizationPolicy(new))) => put(&mut space.policies, own, new),
            (_, Some(Object::PeerAuthentication(new))) => put(&mut space.peer_authentications, own, new),
            (_, Some(Object::RequestAuthentication(new))) => put(&mut space.request_authentications, own, new),
            (_, Some(Object::Service(new))) => put(&mut space.services, own, new),
            (_, Some(Object::ServiceEntry(new))) => put(&mut space.service_entries, own, new),
            (_, Some(Object::Workload(new))) => put(&mut space.workloads, (own, new.kind), new),
            (_, Some(Object::Namespace(new))) => put(&mut space.enrolment, own, new),
            (_, Some(Object::Gateway(new))) => put(Arc::make_mut(&mut self.gateways), key, new),
            (Kind::Namespace, None) => space.enrolment.remove(&own).is_some(),
            (Kind::Gateway(_), None) => Arc::make_mut(&mut self.gateways).remove(&key).is_some(),
            (Kind::AuthorizationPolicy, None) => space.policies.remove(&own).is_some(),
            (Kind::PeerAuthentication, None) => space.peer_authentications.remove(&own).is_some(),
            (Kind::RequestAuthentication, None) => space.request_authentications.remove(&own).is_some(),
            (Kind::Service, None) => space.services.remove(&own).is_some(),
            (Kind::ServiceEntry, None) => space.service_entries.remove(&own).is_some(),
            (Kind::Workload(kind), None) => space.workloads.remove(&(own, kind)).is_some(),
        };
        if kind == Kind::RequestAuthentication {
            space.key_sources.take();
        }
        if changed && !is_status_update {
            space.budget_state.take();
        }
        if space.is_empty() {
            namespaces.remove(&name.namespace);
        }
        match kind {
            _ if !changed => Reach::Nothing,
            Kind::Workload(_) => Reach::Workload(name),
            Kind::Service if self.is_provider_service(&name) => Reach::Everything,
            Kind::Service | Kind::Namespace | Kind::Gateway(_) => Reach::Namespace(name.namespace),
            Kind::ServiceEntry if self.is_provider_namespace(&name.namespace) => Reach::Everything,
            _ if *name.namespace == *self.mesh.root_namespace => Reach::Everything,
            _ => Reach::Namespace(name.namespace),
        }
    }

    fn authorizers(&self) -> impl Iterator<Item = &Authorizer> {
        self.mesh.providers.iter().flat_map(|provider| &provider.authorizer)
    }

    fn is_provider_service(&self, name: &Name) -> bool {
        self.authorizers().any(|authorizer| authorizer.service_name().as_ref() == Some(name))
    }

    fn is_provider_namespace(&self, namespace: &str) -> bool {
        self.authorizers().any(|authorizer| authorizer.namespace.as_deref() == Some(namespace))
    }

    /// With `Some`, that product is taken to enforce every workload.
    pub fn with_verdicts(self, verdicts: Option<Verdicts>) -> Self {
        Self { verdicts, ..self }
    }

    /// States who configures the ztunnels and waypoints. No Pod that they front shows it.
    pub fn with_ambient(self, owner: Verdicts) -> Self {
        Self { ambient: Some(owner), ..self }
    }

    /// Unless that was stated, it is Istio if anything leaves a doubt.
    pub fn ambient_owner(&self) -> Verdicts {
        self.ambient.unwrap_or_else(|| {
            let counts = |name: &str| name == self.mesh.root_namespace || ZTUNNEL_NAMESPACES.contains(&name);
            let mut ztunnels = self.ztunnels.iter().filter(|(key, _)| counts(&key.name.namespace)).peekable();
            let are_ours = ztunnels.peek().is_some() && ztunnels.all(|(_, is_ours)| *is_ours);
            if are_ours { Verdicts::Rbacd } else { Verdicts::Istio }
        })
    }

    /// The other namespaces in which something of `namespace` names a waypoint.
    pub fn waypoint_namespaces(&self, namespace: &str) -> impl Iterator<Item = &Arc<str>> + use<'_> {
        self.links.hosts_of(namespace)
    }

    /// The reverse.
    pub fn waypoint_users(&self, namespace: &str) -> impl Iterator<Item = &Arc<str>> + use<'_> {
        self.links.users_of(namespace).filter(|user| !self.hides(user))
    }

    pub(crate) fn guards(&self) -> &Guards {
        &self.guards
    }

    /// These workloads have a proxy of ours, whatever their manifests say.
    pub fn with_streams(self, workloads: impl IntoIterator<Item = Name>) -> Self {
        Self { streams: Arc::new(workloads.into_iter().collect()), ..self }
    }

    pub(crate) fn has_stream(&self, workload: &Name) -> bool {
        self.streams.contains(workload)
    }

    /// What the control plane of `revision` reads for the workloads of `namespace`. `None` if that is the same.
    pub(crate) fn as_revision(&self, revision: &str, namespace: &str) -> Option<Self> {
        let spaces = [namespace, &self.mesh.root_namespace].into_iter().filter_map(|name| self.namespace(name));
        let resources =
            spaces.flat_map(|space| space.security_objects().chain(space.of_other_revisions.values().cloned()));
        let differs = |meta: &Meta| meta.is_seen_by(revision) != meta.is_seen_by(&self.revision);
        let differing: Vec<Change> = resources.filter(|it| it.meta().is_some_and(differs)).map(Change::Put).collect();
        let is_same = differing.is_empty() || self.revision.is_empty();
        (!is_same).then(|| Self { revision: revision.into(), ..self.under_root(&[namespace]) }.with(differing))
    }

    pub fn stated_verdicts(&self) -> Option<Verdicts> {
        self.verdicts
    }

    pub fn revision(&self) -> &str {
        &self.revision
    }

    pub fn mesh(&self) -> &Shared<MeshConfig> {
        &self.mesh
    }

    pub(crate) fn namespace(&self, name: &str) -> Option<&Namespace> {
        self.namespaces.get(name).map(|space| &**space)
    }

    /// It is worked out when it is first asked for after an edit, so ask after a batch and not after each change.
    pub fn budget_state(&self, namespace: &str) -> BudgetState {
        self.namespace(namespace).map(Namespace::budget_state).unwrap_or_default()
    }

    pub(crate) fn keys(&self, namespace: &str, source: &KeySource) -> Keys {
        if !self.is_fetched_for(namespace, source) {
            return Keys::Unavailable;
        }
        self.keys.get(source).cloned().unwrap_or(Keys::Pending)
    }

    /// The namespaces that hold any object.
    pub fn namespaces(&self) -> impl Iterator<Item = &str> {
        self.namespaces.keys().map(|name| &**name).filter(|name| !self.hides(name))
    }

    pub fn workload(&self, name: &Name) -> Option<&Shared<Workload>> {
        let kinds = (name.name.clone(), WorkloadKind::Pod)..=(name.name.clone(), WorkloadKind::Template);
        self.namespace(&name.namespace)?.workloads.range(kinds).map(|(_, workload)| workload).next()
    }

    /// The workload of this name, and those whose owner has it.
    pub fn workloads_named<'a>(&'a self, name: &'a Name) -> impl Iterator<Item = &'a Shared<Workload>> {
        self.workloads_in(&name.namespace).filter(move |it| it.name == *name || it.owner_name() == *name)
    }

    pub fn workloads(&self) -> impl Iterator<Item = &Shared<Workload>> {
        self.namespaces.values().flat_map(|space| space.workloads.values())
    }

    pub fn workloads_in(&self, namespace: &str) -> impl Iterator<Item = &Shared<Workload>> + use<'_> {
        self.namespace(namespace).into_iter().flat_map(|space| space.workloads.values())
    }

    pub fn service(&self, name: &Name) -> Option<&Shared<Service>> {
        self.namespace(&name.namespace)?.services.get(&name.name)
    }

    pub fn services_in(&self, namespace: &str) -> impl Iterator<Item = &Shared<Service>> + use<'_> {
        self.namespace(namespace).into_iter().flat_map(|space| space.services.values())
    }

    pub fn service_entry(&self, name: &Name) -> Option<&Shared<ServiceEntry>> {
        self.namespace(&name.namespace)?.service_entries.get(&name.name)
    }

    pub fn service_entries(&self) -> impl Iterator<Item = &Shared<ServiceEntry>> {
        self.namespaces.values().flat_map(|space| space.service_entries.values())
    }

    pub fn service_entries_in(&self, namespace: &str) -> impl Iterator<Item = &Shared<ServiceEntry>> + use<'_> {
        self.namespace(namespace).into_iter().flat_map(|space| space.service_entries.values())
    }

    pub fn enrolment(&self, namespace: &str) -> Option<&Shared<Enrolment>> {
        self.namespace(namespace)?.enrolment.get(namespace)
    }

    pub fn gateway(&self, api: GatewayApi, name: &Name) -> Option<&Shared<Gateway>> {
        self.gateways.get(&Key { kind: Kind::Gateway(api), name: name.clone() })
    }

    pub fn gateways(&self) -> impl Iterator<Item = &Shared<Gateway>> {
        self.gateways.values()
    }

    /// The security resources that are left out, because they are labelled for another revision.
    pub fn of_other_revisions(&self) -> impl Iterator<Item = &Object> {
        self.namespaces.values().flat_map(|space| space.of_other_revisions.values())
    }

    /// All that was put in, whatever its revision.
    pub fn objects(&self) -> impl Iterator<Item = Object> {
        let namespaced = self.namespaces.values().flat_map(|space| {
            (space.security_objects().chain(space.of_other_revisions.values().cloned()))
                .chain(space.workloads.values().cloned().map(Object::Workload))
                .chain(space.services.values().cloned().map(Object::Service))
                .chain(space.service_entries.values().cloned().map(Object::ServiceEntry))
                .chain(space.enrolment.values().cloned().map(Object::Namespace))
        });
        namespaced.chain(self.gateways().cloned().map(Object::Gateway))
    }

    pub fn policy(&self, name: &Name) -> Option<&Shared<AuthorizationPolicy>> {
        self.namespace(&name.namespace)?.policies.get(&name.name)
    }

    pub fn object(&self, key: &Key) -> Option<Object> {
        let empty = Namespace::default();
        let (space, name) = (self.namespace(&key.name.namespace).unwrap_or(&empty), &key.name.name);
        match &key.kind {
            Kind::AuthorizationPolicy => space.policies.get(name).cloned().map(Object::AuthorizationPolicy),
            Kind::PeerAuthentication => space.peer_authentications.get(name).cloned().map(Object::PeerAuthentication),
            Kind::RequestAuthentication => {
                space.request_authentications.get(name).cloned().map(Object::RequestAuthentication)
            }
            Kind::Workload(kind) => space.workloads.get(&(name.clone(), *kind)).cloned().map(Object::Workload),
            Kind::Service => space.services.get(name).cloned().map(Object::Service),
            Kind::ServiceEntry => space.service_entries.get(name).cloned().map(Object::ServiceEntry),
            Kind::EndpointSlice => None,
            Kind::Namespace => space.enrolment.get(name).cloned().map(Object::Namespace),
            Kind::Gateway(_) => self.gateways.get(key).cloned().map(Object::Gateway),
        }
    }

    pub fn policies(&self) -> impl Iterator<Item = &Shared<AuthorizationPolicy>> {
        self.namespaces.values().flat_map(|space| space.policies.values())
    }

    pub fn peer_authentications(&self) -> impl Iterator<Item = &Shared<PeerAuthentication>> {
        self.namespaces.values().flat_map(|space| space.peer_authentications.values())
    }

    pub fn request_authentications(&self) -> impl Iterator<Item = &Shared<RequestAuthentication>> {
        self.namespaces.values().flat_map(|space| space.request_authentications.values())
    }

    /// The metadata of every security resource.
    pub fn security_resources(&self) -> impl Iterator<Item = (Kind, &Meta)> {
        (self.policies().map(|policy| (Kind::AuthorizationPolicy, &policy.meta)))
            .chain(self.peer_authentications().map(|policy| (Kind::PeerAuthentication, &policy.meta)))
            .chain(self.request_authentications().map(|policy| (Kind::RequestAuthentication, &policy.meta)))
    }

    pub fn security_resources_in(&self, namespace: &str) -> impl Iterator<Item = (Kind, &Meta)> + use<'_> {
        self.namespace(namespace).into_iter().flat_map(|space| {
            (space.policies.values().map(|it| (Kind::AuthorizationPolicy, &it.meta)))
                .chain(space.peer_authentications.values().map(|it| (Kind::PeerAuthentication, &it.meta)))
                .chain(space.request_authentications.values().map(|it| (Kind::RequestAuthentication, &it.meta)))
        })
    }

    /// The workloads that the policies of `namespace` reach, with all that bears on their verdicts.
    pub fn reached_from(&self, namespace: &str) -> Self {
        let root = self.mesh.root_namespace.as_str();
        if namespace == root {
            return self.clone();
        }
        self.under_root(&[namespace])
    }

    /// `within`, and with the root namespace's policies, which govern those namespaces too.
    pub fn under_root(&self, namespaces: &[&str]) -> Self {
        let root = self.mesh.root_namespace.as_str();
        let mut part = self.within(&[namespaces, &[root]].concat());
        if let Some(space) = Arc::make_mut(&mut part.namespaces).get_mut(root).filter(|_| !namespaces.contains(&root)) {
            let space = Arc::make_mut(space);
            space.workloads.clear();
            space.budget_state.take();
        }
        part
    }

    /// What someone may know who can read only `namespaces`. Of all others it keeps just the objects that the mesh's
    /// providers name, without which their CUSTOM rules would seem to deny, and the waypoints that they may use.
    pub fn within(&self, namespaces: &[&str]) -> Self {
        let own = namespaces.iter().filter_map(|name| self.namespaces.get_key_value(*name));
        let is_used = |gateway: &Gateway, user: &str| {
            self.waypoint_namespaces(user).any(|host| *host == gateway.name.namespace) && self.admits(gateway, user)
        };
        let gateways = self.gateways.iter().filter(|(key, gateway)| {
            namespaces.iter().any(|name| **name == *key.name.namespace || is_used(gateway, name))
        });
        let mut part = Self {
            revision: self.revision.clone(),
            verdicts: self.verdicts,
            mesh: self.mesh.clone(),
            namespaces: Arc::new(own.map(|(name, space)| (name.clone(), space.clone())).collect()),
            gateways: Arc::new(gateways.map(|(key, gateway)| (key.clone(), gateway.clone())).collect()),
            streams: self.streams.clone(),
            keys: self.keys.clone(),
            ambient: Some(self.ambient_owner()),
            ztunnels: Arc::default(),
            links: self.links.clone(),
            guards: self.guards.clone(),
            visible: Some(namespaces.iter().map(|name| (*name).to_owned()).collect()),
        };
        for authorizer in self.authorizers() {
            let service = authorizer.service_name().and_then(|name| self.service(&name).cloned()).map(Object::Service);
            let entry = self.entry_for(authorizer, None).cloned().map(Object::ServiceEntry);
            for object in service.into_iter().chain(entry) {
                part.apply(Change::Put(object));
            }
        }
        part
    }

    /// Whether it was cut down, and then says nothing about what exists in `namespace`.
    pub fn hides(&self, namespace: &str) -> bool {
        self.visible.as_ref().is_some_and(|visible| !visible.contains(namespace))
    }

    pub fn is_whole(&self) -> bool {
        self.visible.is_none()
    }

    /// The key sets that some rule needs fetched.
    pub fn key_sources(&self) -> BTreeMap<KeySource, KeyDemand> {
        let mut demands = BTreeMap::<KeySource, KeyDemand>::new();
        for (namespace, space) in self.namespaces.iter() {
            for (source, max_bytes) in space.key_sources() {
                let demand = demands.entry(source.clone()).or_default();
                demand.namespaces.insert(namespace.clone());
                demand.max_bytes = demand.max_bytes.max(*max_bytes);
            }
        }
        demands
    }

    /// False for a rule's source only if the namespace has too many.
    pub fn is_fetched_for(&self, namespace: &str, source: &KeySource) -> bool {
        self.namespace(namespace).is_some_and(|space| space.key_sources().contains_key(source))
    }
}

impl Namespace {
    /// The oldest come first, so that a new rule takes no keys from one that works.
    fn key_sources(&self) -> &BTreeMap<KeySource, usize> {
        self.key_sources.get_or_init(|| {
            let mut owners: Vec<_> = self.request_authentications.values().collect();
            owners.sort_by(|a, b| a.meta.age_order().cmp(&b.meta.age_order()));
            let mut named = owners.iter().flat_map(|policy| &policy.rules).filter_map(|rule| rule.key_source.as_ref());
            let mut sources = BTreeMap::new();
            while sources.len() < MAX_KEY_SOURCES_PER_NAMESPACE
                && let Some(source) = named.next()
            {
                let may_be_large = sources.len() < LARGE_KEY_SETS_PER_NAMESPACE;
                sources.entry(source.clone()).or_insert(if may_be_large { LARGE_KEY_SET_BYTES } else { KEY_SET_BYTES });
            }
            sources.into()
        })
    }

    fn security_objects(&self) -> impl Iterator<Item = Object> {
        (self.policies.values().cloned().map(Object::AuthorizationPolicy))
            .chain(self.peer_authentications.values().cloned().map(Object::PeerAuthentication))
            .chain(self.request_authentications.values().cloned().map(Object::RequestAuthentication))
    }

    fn is_empty(&self) -> bool {
        self.policies.is_empty()
            && self.enrolment.is_empty()
            && self.of_other_revisions.is_empty()
            && self.peer_authentications.is_empty()
            && self.request_authentications.is_empty()
            && self.services.is_empty()
            && self.service_entries.is_empty()
            && self.workloads.is_empty()
    }
}

/// Of the waypoint that the object's own label names, unless that is beside it.
fn foreign_waypoint_namespace(object: &Object) -> Option<Arc<str>> {
    let (label, name) = match object {
        Object::Service(service) => (&service.waypoint, &service.name),
        Object::ServiceEntry(entry) => (&entry.waypoint, &entry.name),
        Object::Namespace(namespace) => (&namespace.waypoint, &namespace.name),
        Object::Workload(workload) => (&WaypointLabel::of(&workload.labels, &workload.name.namespace), &workload.name),
        _ => return None,
    };
    label.name().map(|waypoint| &waypoint.namespace).filter(|host| **host != name.namespace).cloned()
}

fn put<K: Ord, T: PartialEq>(map: &mut BTreeMap<K, Shared<T>>, key: K, new: Shared<T>) -> bool {
    let changed = map.get(&key).is_none_or(|old| *old != new && **old != *new);
    if changed {
        map.insert(key, new);
    }
    changed
}
