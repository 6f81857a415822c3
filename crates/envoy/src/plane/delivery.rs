//! Turns a target into the offers of one stream, in an order that is safe.

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use rbacd_index::{Delivery, Demand, RefusedStream, Target};
use rbacd_policy::Transport;
use rbacd_status::Drain;
use rbacd_xds::{Receipt, Request, Resource, ResourceType, Response, Stream, SyncState, TooManyNames};

use super::{
    calls::{Calls, take_demands},
    draining::drains,
    http_epochs::HttpEpochs,
    inspectors::Inspectors,
    target::{CompiledLayout, EnvoyTarget, Plan},
    tcp_epochs::{TcpEpochs, WantedTcp},
};
use crate::{
    CLUSTER, DestinationName, Epochs, FILTER, FilterName, LISTENER, Ports, RESOURCE_TYPES, Role, SECRET, TcpSlot,
    listener::{REPORT_INTERVAL, tunnel_end::ENTRANCE_PREFIX},
    refusing_resource,
};

/// Time for two reports of every open stream, each of which Envoy may hold back for a second.
const CHECK_TIME: Duration = Duration::from_secs(2 * (REPORT_INTERVAL.as_secs() + 1));
const MAX_FILTERS: usize = 8_000;
/// As many as a stream may name. A waypoint needs up to seven for each port of all that is behind it.
const MAX_FILTERS_OF_WAYPOINT: usize = 20_000;

/// Its ports and its epoch.
type HttpFilter = (Ports, u32);

#[derive(Default)]
pub(crate) struct EnvoyDelivery {
    is_sidecar: bool,
    max_filters: usize,
    stream: Stream,
    /// The endpoints of authorizers and of what is behind a waypoint, by the name of their cluster.
    endpoints: BTreeMap<Arc<str>, Resource>,
    /// `None` until a sidecar calls something in the cluster.
    calls: Option<Box<Calls>>,
    /// Why the offers fall short of the target.
    shortfall: Option<String>,
    has_offered: bool,
    has_seen_filters: bool,
    /// It may still use filters from an earlier stream, and they may name an authorizer that no target has now.
    inherits_filters: bool,
    is_locked_down: bool,
    /// Every cluster of a target on this stream. A draining listener or an unacknowledged filter may use an old one.
    clusters: BTreeMap<Arc<str>, Resource>,
    authorizer_clusters: Box<[Arc<str>]>,
    /// Held so that other proxies in the same epochs share them.
    listeners: Arc<Vec<Resource>>,
    http_plan: Option<Arc<Plan>>,
    http: HttpEpochs,
    tcp: TcpEpochs,
    inspectors: Inspectors,
    /// As of the last offer with listeners.
    draining: BTreeSet<Drain>,
    last_offer: Option<LastOffer>,
    prepared: Option<Box<Response>>,
}

/// A whole offer with listeners, for as long as the proxy asks for the same.
struct LastOffer {
    layout: Arc<CompiledLayout>,
    http_filters: Box<[HttpFilter]>,
    chains: usize,
}

/// The filters that a proxy asks for.
#[derive(Default)]
struct Wanted {
    /// With their epochs.
    http: BTreeMap<Ports, BTreeSet<u32>>,
    tcp: WantedTcp,
    unknown: Option<Arc<str>>,
}

impl Delivery for EnvoyDelivery {
    fn types(&self) -> rbacd_index::Types {
        rbacd_index::types_of(&self.stream)
    }

    fn receive(&mut self, mut request: Request, now: Timestamp) -> Result<Receipt, TooManyNames> {
        let mut demands = Vec::new();
        if self.is_sidecar && request.kind == CLUSTER {
            demands = take_demands(&mut request.interest, !self.stream.of(CLUSTER).is_open(), now);
        }
        let mut receipt = self.stream.receive(request, now)?;
        if !demands.is_empty() {
            receipt.interest_changed = true;
            self.calls.get_or_insert_default().demands = demands;
        }
        if receipt.interest_changed {
            self.last_offer = None;
        } else {
            self.release_inherited_clusters();
        }
        Ok(receipt)
    }

    fn take_demands(&mut self) -> Vec<Demand> {
        self.calls.as_mut().map(|calls| std::mem::take(&mut calls.demands)).unwrap_or_default()
    }

    fn supply(&mut self, cluster: Resource) {
        match DestinationName::parse(&cluster.name) {
            Some(name) => self.calls.get_or_insert_default().supply(name, cluster),
            None if cluster.body.is_empty() => _ = self.endpoints.remove(&cluster.name),
            None => _ = self.endpoints.insert(cluster.name.clone(), cluster),
        }
        self.last_offer = None;
    }

    fn offer(&mut self, target: &dyn Target) {
        let Some(target) = (target as &dyn Any).downcast_ref::<EnvoyTarget>() else { return self.lock_down() };
        if self.replace_http_filters(target) {
            return;
        }
        self.last_offer = None;
        let EnvoyTarget { plan, layout } = target;
        let wanted = self.wanted_filters();
        // What a waypoint still asks for may be a guest's that has left, and must close nobody else.
        let asked_for = if layout.spec.is_waypoint() { 0 } else { wanted.http.len().max(wanted.tcp.len()) };
        let (chains, most) = (asked_for.max(layout.chains), plan.most_chains);
        if chains > most {
            self.lock_down();
            self.shortfall = Some(format!(
                "it needs filters for {chains} ports, and at their size the limit is {most}; give it fewer ports, or \
                 smaller policies"
            ));
            return;
        }
        self.shortfall = plan.awaits_keys().then(|| "the keys of a JWT rule are being fetched".to_owned());
        // Held to the end, so that the new plan finds the chains that it has in common with the old.
        let _old_plan = if plan.awaits_keys() { None } else { self.http_plan.replace(plan.clone()) };
        let Some(http_plan) = self.http_plan.clone() else { return };
        (self.has_offered, self.is_locked_down) = (true, false);
        self.offer_clusters(target);
        let secrets = self.stream.of_mut(SECRET);
        let named: Vec<Resource> =
            layout.secrets.iter().filter(|secret| secrets.names().any(|name| *name == secret.name)).cloned().collect();
        secrets.offer(named);

        let (http_filters, surplus) = self.http_filters(target, &http_plan, &wanted);
        let refusing = surplus.into_iter().map(|(ports, epoch)| refusing_resource(&FilterName::Http { ports, epoch }));
        let current = http_filters.iter().map(|(ports, epoch)| http_plan.http(ports, *epoch));
        let http: Vec<Resource> = current.chain(refusing).collect();
        if layout.spec.role == Role::OwnListeners {
            self.offer_to_own_listeners(plan, &wanted, http);
        } else {
            self.offer_with_listeners(target, &wanted, &http);
            self.draining = self.drains(layout);
            let last = LastOffer { layout: layout.clone(), http_filters: http_filters.into(), chains };
            self.last_offer = self.shortfall.is_none().then_some(last);
        }
        self.release_inherited_clusters();
    }

    fn lock_down(&mut self) {
        self.last_offer = None;
        if !self.has_offered && !self.is_resumed() {
            return;
        }
        let filters = self.stream.of_mut(FILTER);
        let names = filters.names().take(self.max_filters).filter_map(|name| FilterName::parse(name));
        let refusing: Vec<Resource> = names.map(|name| refusing_resource(&name)).collect();
        filters.offer(refusing);
        self.stream.of_mut(LISTENER).offer([]);
        self.is_locked_down = true;
        self.tcp.clear();
        self.inspectors.forget_spare();
        self.http.retain(|_| false);
        self.draining = drains(self.stream.of(FILTER).names().filter_map(|name| FilterName::parse(name)), |_, _| None);
        (self.http_plan, self.authorizer_clusters) = (None, Box::default());
    }

    fn settle(&mut self, now: Timestamp) {
        self.http.settle(self.stream.of(FILTER), now);
    }

    fn prepare(&mut self, now: Timestamp) {
        self.prepared = self.next(now).map(Box::new);
    }

    fn next(&mut self, now: Timestamp) -> Option<Response> {
        if let Some(prepared) = self.prepared.take() {
            return Some(*prepared);
        }
        self.inspectors.switch_off_spare(&mut self.stream);
        self.settle(now);
        let mut response = RESOURCE_TYPES
            .into_iter()
            .find_map(|kind| if self.must_wait(kind) { None } else { self.stream.next(kind, now) })?;
        response.resources.iter_mut().filter(|it| !it.is_whole()).for_each(|it| *it = it.whole());
        Some(response)
    }

    fn end_stream(&mut self, stream: &RefusedStream, now: Timestamp) -> bool {
        self.settle(now);
        let is_ending = self.http.end(stream, now);
        self.last_offer.take_if(|_| is_ending);
        is_ending
    }

    fn state(&self) -> SyncState {
        let is_offered = self.has_offered && self.shortfall.is_none() && !self.inspectors.has_spare();
        let own = if is_offered { SyncState::Synced } else { SyncState::Pending };
        RESOURCE_TYPES.into_iter().map(|kind| self.stream.of(kind).state()).fold(own, SyncState::max)
    }

    fn has_offered(&self) -> bool {
        self.has_offered
    }

    fn shortfall(&self) -> Option<&str> {
        self.shortfall.as_deref()
    }

    fn draining(&self) -> &BTreeSet<Drain> {
        &self.draining
    }

    fn streams_checked_by(&self) -> Option<Timestamp> {
        self.http.last_change()?.checked_add(CHECK_TIME).ok()
    }
}

impl EnvoyDelivery {
    pub fn new(role: Option<&Role>) -> Self {
        let is_sidecar = role == Some(&Role::Sidecar);
        let max_filters = if let Some(Role::Waypoint { .. }) = role { MAX_FILTERS_OF_WAYPOINT } else { MAX_FILTERS };
        let mut stream = Stream::new(&RESOURCE_TYPES);
        stream.of_mut(CLUSTER).defer_removals(true);
        Self { is_sidecar, max_filters, stream, inherits_filters: true, ..Self::default() }
    }

    /// The HTTP filters to keep current, and those past the limit, which are to refuse everything.
    fn http_filters(
        &mut self,
        target: &EnvoyTarget,
        plan: &Plan,
        wanted: &Wanted,
    ) -> (Vec<HttpFilter>, Vec<HttpFilter>) {
        let served: BTreeSet<&Ports> = target.layout.spec.http_ports().collect();
        self.http.retain(|ports| served.contains(ports));
        let mut filters = Vec::new();
        for ports in served {
            let asked_for = wanted.http.get(ports).and_then(BTreeSet::last).copied().unwrap_or_default();
            self.http.offer(ports, &plan.http(ports, 0), asked_for);
            filters.push((ports.clone(), self.http.current(ports).unwrap_or_default()));
        }
        // A draining listener keeps asking for its HTTP filters, and must keep getting the current ones.
        let most = filters.len() + target.plan.most_chains;
        for (ports, epochs) in &wanted.http {
            let others = epochs.iter().rev().filter(|epoch| self.http.current(ports) != Some(**epoch));
            filters.extend(others.map(|epoch| (ports.clone(), *epoch)));
        }
        // Ports that are gone are the first to refuse.
        filters.sort_by_key(|(ports, _)| self.http.current(ports).is_none());
        let surplus = filters.split_off(most.min(filters.len()));
        (filters, surplus)
    }

    fn drains(&self, layout: &CompiledLayout) -> BTreeSet<Drain> {
        let names = self.stream.of(FILTER).names().take(self.max_filters);
        let tcp: BTreeSet<&Ports> = layout.spec.tcp_ports().collect();
        drains(names.filter_map(|name| FilterName::parse(name)), |ports, transport| match transport {
            Transport::Http => self.http.current(ports),
            Transport::Tcp => self.tcp.latest(ports).filter(|_| tcp.contains(ports)),
        })
    }

    /// The usual edit, which a whole fleet can get at once. False if anything else may differ from the last offer.
    fn replace_http_filters(&mut self, EnvoyTarget { plan, layout }: &EnvoyTarget) -> bool {
        let (Some(last), Some(old_plan)) = (&self.last_offer, &self.http_plan) else { return false };
        let is_enough = Arc::ptr_eq(&last.layout, layout)
            && last.chains <= plan.most_chains
            && !plan.awaits_keys()
            && plan.authorizer_clusters == old_plan.authorizer_clusters
            && self.tcp.are_kept_by(plan);
        if is_enough {
            let filters = last.http_filters.iter().map(|(ports, epoch)| plan.http(ports, *epoch));
            self.stream.of_mut(FILTER).amend(filters);
            for ports in layout.spec.http_ports() {
                self.http.offer(ports, &plan.http(ports, 0), 0);
            }
            self.http_plan = Some(plan.clone());
        }
        is_enough
    }

    fn is_resumed(&self) -> bool {
        self.stream.of(LISTENER).is_resumed() || self.stream.of(FILTER).is_resumed()
    }

    /// Without its authorizer's cluster, an inherited filter may fail open. That of a TCP chain serves until it drains.
    fn release_inherited_clusters(&mut self) {
        let is_synced = |kind| self.stream.of(kind).state() == SyncState::Synced;
        if self.inherits_filters
            && self.has_offered
            && self.stream.of(FILTER).is_open()
            && is_synced(FILTER)
            && is_synced(LISTENER)
            && self.draining.iter().all(|drain| drain.transport == Transport::Http)
        {
            self.inherits_filters = false;
            self.stream.of_mut(CLUSTER).defer_removals(false);
        }
    }

    /// State of the world cannot defer a removal, so there the HTTP filters go first, unless they need a cluster.
    fn would_drop_an_authorizer(&self) -> bool {
        if !self.inherits_filters || self.is_locked_down || !self.authorizer_clusters.is_empty() {
            return false;
        }
        let [clusters, listeners, filters] = [CLUSTER, LISTENER, FILTER].map(|kind| self.stream.of(kind));
        if clusters.is_delta() || !clusters.is_resumed() || clusters.last_sent().is_some() {
            return false;
        }
        if !filters.is_open() {
            return !listeners.is_open() || listeners.is_resumed();
        }
        let is_http = |name: &&Arc<str>| matches!(FilterName::parse(name), Some(FilterName::Http { .. }));
        filters.names().filter(is_http).any(|name| filters.state_of(name) != SyncState::Synced)
    }

    /// A destination's cluster may lead to one of them, and is removed only once they no longer lead to it.
    fn owes_caller_listeners(&self) -> bool {
        let (Some(calls), false) = (&self.calls, self.is_locked_down) else { return false };
        let listeners = self.stream.of(LISTENER);
        if !listeners.is_open() {
            return self.stream.of(CLUSTER).is_resumed();
        }
        calls.listeners().iter().any(|listener| listeners.is_due(&listener.name))
    }

    fn must_wait(&self, kind: &'static ResourceType) -> bool {
        let clusters = self.stream.of(CLUSTER);
        match kind {
            // A listener may need its cluster.
            CLUSTER | LISTENER if self.would_drop_an_authorizer() => true,
            CLUSTER => self.owes_caller_listeners(),
            // Only its clusters tell which listeners it needs for its calls.
            LISTENER if self.is_sidecar && self.stream.of(kind).is_resumed() && !clusters.is_open() => true,
            // Without listeners it would pass for a new proxy on its next stream, and be given the first epoch. A
            // draining chain may still hold filters of those names, so they must all refuse by then.
            LISTENER if self.is_locked_down && self.stream.of(FILTER).state() == SyncState::Pending => true,
            // Only the names of its filters tell which epochs a returning proxy is in.
            LISTENER => self.stream.of(kind).is_resumed() && !self.stream.of(FILTER).is_open(),
            // A filter without its cluster cannot ask the authorizer, and may be set to fail open.
            FILTER => {
                let is_pending = |name: &Arc<str>| clusters.state_of(name) == SyncState::Pending;
                clusters.is_open() && self.authorizer_clusters.iter().any(is_pending)
            }
            _ => false,
        }
    }

    fn offer_clusters(&mut self, EnvoyTarget { plan, layout }: &EnvoyTarget) {
        // An address that has left a waypoint must lead nowhere.
        self.clusters.retain(|name, _| !name.starts_with(ENTRANCE_PREFIX));
        for cluster in layout.clusters.iter().chain(&plan.authorizer_clusters) {
            self.clusters.insert(cluster.name.clone(), cluster.clone());
        }
        self.authorizer_clusters = plan.authorizer_clusters.iter().map(|cluster| cluster.name.clone()).collect();
        let supplied = self.endpoints.values().chain(self.calls.iter().flat_map(|calls| calls.clusters()));
        self.stream.of_mut(CLUSTER).offer(self.clusters.values().chain(supplied).cloned());
    }

    fn wanted_filters(&self) -> Wanted {
        let mut wanted = Wanted::default();
        for (count, name) in self.stream.of(FILTER).names().enumerate() {
            match FilterName::parse(name).filter(|_| count < self.max_filters) {
                Some(FilterName::Http { ports, epoch }) => _ = wanted.http.entry(ports).or_default().insert(epoch),
                Some(FilterName::Tcp { ports, slot, epoch }) => {
                    _ = wanted.tcp.entry(ports).or_default().insert((epoch, slot))
                }
                Some(FilterName::Inspector(_)) | None => wanted.unknown = Some(name.clone()),
            }
        }
        wanted
    }

    /// Such a listener cannot be swapped, so its TCP filters change in place.
    fn offer_to_own_listeners(&mut self, plan: &Plan, wanted: &Wanted, mut filters: Vec<Resource>) {
        for (ports, slots) in &wanted.tcp {
            if TcpSlot::REQUIRED.iter().all(|slot| slots.contains(&(0, *slot))) {
                let all = TcpSlot::ALL.into_iter().zip(plan.tcp(ports, 0));
                filters.extend(all.filter(|(slot, _)| slots.contains(&(0, *slot))).map(|(_, filter)| filter));
            } else {
                // The missing one may be the one that denies.
                self.shortfall = Some(format!("it asks for only some of the four filters rbacd.tcp.{ports}.*"));
            }
        }
        if let Some(name) = &wanted.unknown {
            self.shortfall = Some(format!("it asks for {name:?}, which is no filter of rbacd's"));
        } else if filters.is_empty() && wanted.tcp.is_empty() {
            self.shortfall = Some("none of its listeners asks for a filter".to_owned());
        } else if !self.authorizer_clusters.is_empty() && !self.stream.of(CLUSTER).is_open() {
            self.shortfall = Some("it needs `cds_config` to reach the authorizer of a CUSTOM policy".to_owned());
        }
        self.stream.of_mut(FILTER).offer(filters);
    }

    fn offer_with_listeners(&mut self, target: &EnvoyTarget, wanted: &Wanted, http: &[Resource]) {
        if !self.has_seen_filters && self.stream.of(FILTER).is_open() {
            self.has_seen_filters = true;
            if self.is_resumed() {
                self.tcp.clear();
            }
        }
        let inherited = self.tcp.offer(target, &wanted.tcp);
        self.inspectors.choose(target);
        self.offer_filters(target, http);
        if self.tcp.drain_outdated(&inherited, &target.plan, self.stream.of(FILTER)) {
            self.offer_filters(target, http);
        }
        let tcp = self.tcp.of(&target.layout.spec).map(|(ports, epoch)| (ports.clone(), epoch)).collect();
        self.listeners = target.layout.listeners(Epochs { http: self.http.all(), tcp });
        let mut listeners = self.listeners.to_vec();
        if let Some(calls) = &mut self.calls {
            calls.lay_out(&target.layout);
            // Of two with one name, the later counts.
            listeners.extend_from_slice(calls.listeners());
        }
        self.stream.of_mut(LISTENER).offer(listeners);
    }

    fn offer_filters(&mut self, EnvoyTarget { plan, layout }: &EnvoyTarget, http: &[Resource]) {
        let tcp: Vec<Resource> = self.tcp.of(&layout.spec).flat_map(|(ports, epoch)| plan.tcp(ports, epoch)).collect();
        self.stream.of_mut(FILTER).offer(http.iter().cloned().chain(tcp).chain(self.inspectors.resources()));
    }
}
