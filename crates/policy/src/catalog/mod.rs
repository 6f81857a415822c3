//! All known objects, by namespace.

mod ambient;
mod namespace;
mod parts;
mod policies;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    iter::once,
    sync::Arc,
};

pub use namespace::MAX_KEY_SOURCES_PER_NAMESPACE;
pub(crate) use namespace::Namespace;
use namespace::put;
pub(crate) use policies::Policies;

use crate::{
    AuthorizationPolicy, Authorizer, BudgetState, Enrolment, Gateway, GatewayApi, Key, KeyDemand, KeySource, Keys,
    Kind, MeshConfig, Meta, Name, Object, PeerAuthentication, RequestAuthentication, Service, ServiceEntry, Shared,
    Verdicts, Workload, WorkloadKind,
    ambient::{Guards, Links},
};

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
            (_, Some(Object::AuthorizationPolicy(new))) => space.policies.put(new),
            (_, Some(Object::PeerAuthentication(new))) => put(&mut space.peer_authentications, own, new),
            (_, Some(Object::RequestAuthentication(new))) => put(&mut space.request_authentications, own, new),
            (_, Some(Object::Service(new))) => put(&mut space.services, own, new),
            (_, Some(Object::ServiceEntry(new))) => put(&mut space.service_entries, own, new),
            (_, Some(Object::Workload(new))) => put(&mut space.workloads, (own, new.kind), new),
            (_, Some(Object::Namespace(new))) => put(&mut space.enrolment, own, new),
            (_, Some(Object::Gateway(new))) => put(Arc::make_mut(&mut self.gateways), key, new),
            (Kind::Namespace, None) => space.enrolment.remove(&own).is_some(),
            (Kind::Gateway(_), None) => Arc::make_mut(&mut self.gateways).remove(&key).is_some(),
            (Kind::AuthorizationPolicy, None) => space.policies.remove(&own),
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

    /// These workloads have a proxy of ours, whatever their manifests say.
    pub fn with_streams(self, workloads: impl IntoIterator<Item = Name>) -> Self {
        Self { streams: Arc::new(workloads.into_iter().collect()), ..self }
    }

    pub fn has_stream(&self, workload: &Name) -> bool {
        self.streams.contains(workload)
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
