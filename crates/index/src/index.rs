//! The catalog and the proxies, and which target each proxy has.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    net::IpAddr,
    slice,
    sync::Arc,
};

use ipnet::IpNet;
use jiff::{SignedDuration, Timestamp};
use rbacd_envoy::{Layout, NodeDescription, Role};
use rbacd_policy::{Catalog, Change, Kind, Name, Profile, Reach, Shared, Workload, WorkloadKind};

use crate::{
    Hello, Proxy,
    authorizers::{Authorizers, Call},
    cache::Interner,
    chain::Chains,
    directory::Directory,
    proxy::Assignment,
    target::{Frame, Plan, Target},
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
type Claimants = BTreeMap<(Arc<str>, u64), Arc<Proxy>>;

pub struct Index {
    options: Options,
    catalog: Catalog,
    loaded: bool,
    cluster_ranges: Option<Arc<[IpNet]>>,
    revocations: rbacd_envoy::Revocations,
    directory: Directory,
    authorizers: Authorizers,
    plans: Interner<Profile, Plan>,
    frames: Interner<Layout, Frame>,
    chains: Arc<Chains>,
    /// Proxies that name no workload are under the empty namespace.
    proxies: HashMap<Arc<str>, Claimants>,
    disconnected: VecDeque<(Timestamp, Name, u64)>,
    deletions: VecDeque<Name>,
    last_serial: u64,
}

impl Index {
    pub fn new(options: Options) -> Self {
        Self {
            catalog: Catalog::new(&options.revision),
            options,
            loaded: false,
            cluster_ranges: None,
            revocations: rbacd_envoy::Revocations::default(),
            directory: Directory::default(),
            authorizers: Authorizers::default(),
            plans: Interner::default(),
            frames: Interner::default(),
            chains: Arc::default(),
            proxies: HashMap::new(),
            disconnected: VecDeque::new(),
            deletions: VecDeque::new(),
            last_serial: 0,
        }
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn is_loaded(&self) -> bool {
        self.loaded
    }

    /// Applies `changes` as one. The first call is the complete load: no proxy is served before it.
    pub fn apply(&mut self, changes: Vec<Change>, now: Timestamp) {
        let mut everything = !std::mem::replace(&mut self.loaded, true);
        let (mut namespaces, mut workloads) = (BTreeSet::new(), BTreeSet::new());
        for change in changes {
            self.directory.note(&change);
            self.remember_deletion(&change);
            match self.catalog.apply(change) {
                Reach::Nothing => {}
                Reach::Workload(name) => _ = workloads.insert(name),
                Reach::Namespace(namespace) => _ = namespaces.insert(namespace),
                Reach::Namespaces(names) => namespaces.extend(names),
                Reach::Everything => everything = true,
            }
        }
        let stale = self.directory.refresh(&self.catalog);
        let turned = self.authorizers.refresh(&self.catalog, &self.directory.claims, &stale);
        let reached: Vec<Arc<Proxy>> = if everything {
            self.proxies(None)
        } else {
            let singly = workloads.iter().filter(|name| !namespaces.contains(&name.namespace));
            let claimants = singly.flat_map(|name| self.claimants(name).cloned());
            namespaces
                .iter()
                .flat_map(|namespace| self.proxies(Some(namespace)))
                .chain(claimants)
                .chain(turned)
                .collect()
        };
        self.assign(&reached, now);
    }

    /// Sidecars are served only once this has been called, since they send plaintext to all other addresses.
    pub fn set_cluster_ranges(&mut self, ranges: &[IpNet], now: Timestamp) {
        let ranges: Option<Arc<[IpNet]>> = Some(IpNet::aggregate(&ranges.to_vec()).into());
        if ranges != self.cluster_ranges {
            self.cluster_ranges = ranges;
            self.assign(&self.proxies(None), now);
        }
    }

    pub fn set_revocations(&mut self, revocations: rbacd_envoy::Revocations, now: Timestamp) {
        if revocations != self.revocations {
            self.revocations = revocations;
            self.assign(&self.proxies(None), now);
        }
    }

    pub fn connect(&mut self, hello: Hello, now: Timestamp) -> Arc<Proxy> {
        self.last_serial += 1;
        let proxy = Arc::new(Proxy::new(self.last_serial, hello, now));
        let name = filed_under(&proxy);
        let earlier = self.claimants(&name).find(|other| is_same_envoy(other, &proxy) && other.presence().1.is_some());
        if let Some(serial) = earlier.map(|earlier| earlier.serial) {
            self.forget(&name, serial);
        }
        self.proxies.entry(name.namespace).or_default().insert((name.name, proxy.serial), proxy.clone());
        self.assign(slice::from_ref(&proxy), now);
        proxy
    }

    /// The proxy stays listed for a while, since it still enforces what it last had.
    pub fn disconnect(&mut self, proxy: &Proxy, now: Timestamp) {
        let name = filed_under(proxy);
        self.directory.unwatch(proxy);
        proxy.mark_disconnected(now);
        // A dead stream can be noticed long after its Envoy has opened a new one.
        let last_heard = proxy.presence().0;
        let is_successor = |other: &Arc<Proxy>| {
            other.serial > proxy.serial && is_same_envoy(other, proxy) && other.connected_since >= last_heard
        };
        if self.claimants(&name).any(is_successor) {
            self.forget(&name, proxy.serial);
        } else {
            self.disconnected.push_back((now, name, proxy.serial));
        }
        self.expire(now);
    }

    /// Forgets the proxies that disconnected too long ago.
    pub fn expire(&mut self, now: Timestamp) {
        while let Some((since, name, serial)) = self.disconnected.front().cloned()
            && (now.duration_since(since) >= self.options.retention || self.disconnected.len() > MAX_DISCONNECTED)
        {
            self.disconnected.pop_front();
            self.forget(&name, serial);
        }
    }

    /// Starts serving the on-demand clusters that a sidecar has asked for.
    pub fn watch_destinations(&mut self, proxy: &Arc<Proxy>) {
        self.directory.watch(&self.catalog, proxy);
    }

    /// Those that claim a workload of `namespace`, or all. Read them after releasing the index.
    pub fn proxies(&self, namespace: Option<&str>) -> Vec<Arc<Proxy>> {
        match namespace {
            Some(namespace) => self.proxies.get(namespace).into_iter().flat_map(BTreeMap::values).cloned().collect(),
            None => self.proxies.values().flat_map(BTreeMap::values).cloned().collect(),
        }
    }

    /// The workload that a proxy claims, if the source has it or the proxy may describe it.
    pub fn workload_of(&self, node: &NodeDescription) -> Option<Cow<'_, Workload>> {
        let name = &node.workload;
        self.catalog.workload(name).map(|known| Cow::Borrowed(&**known)).or_else(|| {
            let labels = node.labels.clone().filter(|_| self.options.accept_described_workloads)?;
            Some(Cow::Owned(Workload { trusted_hops: node.trusted_hops, ..Workload::described(name.clone(), labels) }))
        })
    }

    /// Whether a Pod has this address.
    pub fn is_pod_address(&self, address: IpAddr) -> bool {
        self.directory.claims.claimants(address).any(|key| key.kind == Kind::Workload(WorkloadKind::Pod))
    }

    pub(crate) fn was_deleted(&self, name: &Name) -> bool {
        self.deletions.contains(name)
    }

    fn remember_deletion(&mut self, change: &Change) {
        if let Change::Remove(key) = change
            && !matches!(key.kind, Kind::Workload(_) | Kind::Service | Kind::ServiceEntry)
        {
            self.deletions.truncate(MAX_REMEMBERED_DELETIONS);
            self.deletions.push_front(key.name.clone());
        }
    }

    pub(crate) fn claimants(&self, workload: &Name) -> impl Iterator<Item = &Arc<Proxy>> + use<'_> {
        let range = (workload.name.clone(), 0)..=(workload.name.clone(), u64::MAX);
        self.proxies
            .get(&workload.namespace)
            .map(|claimants| claimants.range(range))
            .into_iter()
            .flatten()
            .map(|(_, proxy)| proxy)
    }

    fn forget(&mut self, workload: &Name, serial: u64) {
        self.authorizers.unwatch(serial);
        let claimants = self.proxies.entry(workload.namespace.clone()).or_default();
        claimants.remove(&(workload.name.clone(), serial));
        if claimants.is_empty() {
            self.proxies.remove(&workload.namespace);
        }
    }

    fn assign(&mut self, proxies: &[Arc<Proxy>], now: Timestamp) {
        let mut precedent = None;
        for proxy in proxies {
            let assignment = match &proxy.node {
                Err(reason) => Assignment::Unknown(reason.clone()),
                Ok(_) if !self.loaded => Assignment::Waiting,
                Ok(node) => self.assignment(proxy, node, &mut precedent),
            };
            proxy.assign(assignment, now);
        }
    }

    fn assignment<'a>(
        &mut self,
        proxy: &Arc<Proxy>,
        node: &'a NodeDescription,
        precedent: &mut Option<Precedent<'a>>,
    ) -> Assignment {
        let name = &node.workload;
        let workload = self.workload_of(node);
        let workload = workload.as_deref();
        if let Some(identity) = &proxy.peer.identity
            && (identity.namespace != *name.namespace
                || workload.is_some_and(|known| known.service_account != identity.service_account))
        {
            return Assignment::Refused(identity.is_not_for(name));
        }
        let Some(workload) = workload else {
            let hint = match (self.options.accept_described_workloads, &node.labels) {
                (true, _) => "; add its manifest, or describe it with `rbacd bootstrap --label`",
                (false, Some(_)) => "; --label is accepted only when rbacd serves from files",
                (false, None) => "",
            };
            return Assignment::Unknown(format!("there is no workload {name}{hint}"));
        };
        if node.role == Role::Sidecar && self.cluster_ranges.is_none() {
            return Assignment::Waiting;
        }
        if let Some(like) = precedent.as_ref().filter(|like| like.fits(workload, node)) {
            self.authorizers.watch(&self.catalog, &self.directory.claims, proxy, like.call.as_ref());
            return Assignment::Serve(like.target.clone());
        }
        let mut profile = self.catalog.profile(workload);
        let has_certificates = node.cert_dir.is_some();
        let call =
            profile.authorizer.clone().and_then(Result::ok).map(|authorizer| Call { authorizer, has_certificates });
        self.authorizers.watch(&self.catalog, &self.directory.claims, proxy, call.as_ref());
        // Left to fail, every check would count as an outage, and might fail open.
        if call.as_ref().is_some_and(|call| self.authorizers.refuses(call)) {
            profile.authorizer = Some(Err(rbacd_policy::AuthorizerError::NoCertificate));
        }
        let layout = Layout::new(node, &profile, &self.cluster_ranges.clone().unwrap_or_default());
        let target = Target {
            frame: self.frames.get(layout.revoking(&self.revocations), Frame::new),
            plan: self.plans.get(profile, |profile| Plan::new(profile, self.chains.clone())),
        };
        *precedent = self.catalog.workload(name).map(|known| Precedent {
            workload: known.clone(),
            node,
            call,
            target: target.clone(),
        });
        Assignment::Serve(target)
    }
}

/// The target last worked out. The Pods of one ReplicaSet come in a row, and all get the same.
struct Precedent<'a> {
    workload: Shared<Workload>,
    node: &'a NodeDescription,
    call: Option<Call>,
    target: Target,
}

impl Precedent<'_> {
    fn fits(&self, workload: &Workload, node: &NodeDescription) -> bool {
        self.workload.is_selected_like(workload)
            && (&self.node.role, &self.node.cert_dir) == (&node.role, &node.cert_dir)
    }
}

fn filed_under(proxy: &Proxy) -> Name {
    proxy.workload().cloned().unwrap_or_else(|| Name::new("", &proxy.id))
}

fn is_same_envoy(a: &Proxy, b: &Proxy) -> bool {
    let host = |proxy: &Proxy| proxy.peer.address.map(|address| address.ip());
    a.id == b.id && host(a) == host(b) && a.peer.identity == b.peer.identity
}
