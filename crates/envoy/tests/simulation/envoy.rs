//! A model of Envoy's xDS client, with its traps:
//!
//! - it acknowledges rejected bytes that come again without applying them;
//! - it applies the good part of a response that it rejects;
//! - it rejects a new listener that names a filter whose last bytes it rejected;
//! - it acknowledges a listener that is still warming, and a rejected first filter ends the warming;
//! - in state of the world, a change of names repeats the last nonce, without its error;
//! - its network RBAC filters never see a caller that sends nothing;
//! - it keeps asking for a drained chain's filters until the drain ends.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use rbacd_envoy::{CLUSTER, FILTER, LISTENER};
use rbacd_xds::{Interest, Request, Resource, ResourceType, Response};

use crate::{
    config::{Chain, Filter, Listener},
    world::Calls,
};

#[derive(Default)]
pub struct Envoy {
    pub delta: bool,
    active: BTreeMap<String, Rc<Listener>>,
    warming: BTreeMap<String, Rc<Listener>>,
    draining: Vec<Rc<Chain>>,
    filters: BTreeMap<String, Slot>,
    protocol: BTreeMap<&'static ResourceType, Protocol>,
    connections: Vec<(Calls, Rc<Chain>)>,
    pub requests: Vec<Request>,
}

#[derive(Default)]
struct Slot {
    config: Option<Rc<Filter>>,
    last_bytes: Option<Vec<u8>>,
    last_was_rejected: bool,
}

#[derive(Default)]
struct Protocol {
    nonce: String,
    version: String,
    held: BTreeMap<String, String>,
}

impl Envoy {
    pub fn new(delta: bool) -> Self {
        Self { delta, ..Self::default() }
    }

    pub fn open_stream(&mut self) {
        self.requests.clear();
        self.protocol.values_mut().for_each(|protocol| protocol.nonce.clear());
        self.ask(CLUSTER, Vec::new(), Vec::new());
        self.ask(LISTENER, Vec::new(), Vec::new());
        if !self.filters.is_empty() {
            self.ask(FILTER, self.filters.keys().cloned().collect(), Vec::new());
        }
    }

    /// With `cannot_bind`, a listener on a new address fails. Returns whether one did.
    pub fn receive(&mut self, response: &Response, cannot_bind: bool) -> bool {
        let mut failed_to_bind = false;
        let mut accepted = true;
        for resource in &response.resources {
            accepted &= match response.kind {
                LISTENER if cannot_bind && !self.listener_names().any(|name| **name == *resource.name) => {
                    failed_to_bind = true;
                    false
                }
                LISTENER => self.update_listener(resource),
                FILTER => self.update_filter(resource),
                _ => true,
            };
        }
        if response.kind == LISTENER {
            let is_gone = |name: &&String| match self.delta {
                true => response.removed.iter().any(|removed| **removed == **name),
                false => !response.resources.iter().any(|resource| *resource.name == **name),
            };
            for name in self.listener_names().filter(is_gone).cloned().collect::<Vec<_>>() {
                self.warming.remove(&name);
                self.draining.extend(self.active.remove(&name).iter().flat_map(|old| old.chains.iter().cloned()));
            }
        }
        if response.kind == LISTENER || !self.warming.is_empty() {
            self.follow_references();
        }
        self.answer(response, accepted);
        failed_to_bind
    }

    pub fn end_drains(&mut self) {
        let drained = std::mem::take(&mut self.draining);
        self.connections.retain(|(_, chain)| !drained.iter().any(|drained| Rc::ptr_eq(drained, chain)));
        self.follow_references();
    }

    pub fn admitted(&self) -> Calls {
        self.serving().fold(Calls::default(), |calls, chain| calls.or(self.passing(chain)))
    }

    /// Keeps connections open for those of `calls` that are admitted.
    pub fn connect(&mut self, calls: Calls) {
        let opened: Vec<_> = self.serving().map(|chain| (self.passing(chain).and(calls), chain.clone())).collect();
        self.connections.extend(opened.into_iter().filter(|(calls, _)| *calls != Calls::default()));
    }

    /// The open connections on which an HTTP request would pass now, and the TCP ones that no drain will end.
    pub fn lasting_connections(&self) -> Calls {
        let lasting = |(calls, chain): &(Calls, Rc<Chain>)| match chain.is_http {
            true => calls.and(self.passing(chain)),
            false if self.draining.iter().any(|draining| Rc::ptr_eq(draining, chain)) => Calls::default(),
            false => *calls,
        };
        self.connections.iter().map(lasting).fold(Calls::default(), Calls::or)
    }

    /// Of the filters that new connections meet.
    pub fn rule_names(&self) -> impl Iterator<Item = &String> {
        let names = self.active.values().flat_map(|listener| listener.filters());
        names.flat_map(|name| &self.filters[name].config).flat_map(|filter| &filter.rule_names)
    }

    fn listener_names(&self) -> impl Iterator<Item = &String> {
        self.active.keys().chain(self.warming.keys())
    }

    fn serving(&self) -> impl Iterator<Item = &Rc<Chain>> {
        self.active.values().flat_map(|listener| &listener.chains).filter(|chain| chain.takes != Calls::default())
    }

    fn passing(&self, chain: &Chain) -> Calls {
        let passes = |name| self.filters[name].config.as_ref().map_or(Calls::default(), |filter| filter.passes);
        chain.filters.iter().map(passes).fold(chain.takes, Calls::and)
    }

    fn update_listener(&mut self, resource: &Resource) -> bool {
        let (name, listener) = (resource.name.to_string(), Listener::read(resource));
        if self.warming.get(&name).or(self.active.get(&name)).is_some_and(|latest| latest.version == listener.version) {
            return true;
        }
        if listener.filters().any(|name| self.filters.get(name).is_some_and(|slot| slot.last_was_rejected)) {
            return false;
        }
        self.warming.insert(name, listener);
        true
    }

    fn update_filter(&mut self, resource: &Resource) -> bool {
        let Some(slot) = self.filters.get_mut(&*resource.name) else { return true };
        if slot.last_bytes.replace(resource.body.to_vec()).is_some_and(|last| last == resource.body) {
            return true;
        }
        let filter = Filter::read(resource);
        slot.last_was_rejected = filter.is_poisoned;
        if !filter.is_poisoned {
            slot.config = Some(filter);
        }
        !slot.last_was_rejected
    }

    /// Swaps in the listeners that are warm, and asks for exactly the filters that some chain names.
    fn follow_references(&mut self) {
        let has_come = |name: &String| self.filters.get(name).is_some_and(|slot| slot.last_bytes.is_some());
        let warm: Vec<_> = self.warming.extract_if(.., |_, listener| listener.filters().all(has_come)).collect();
        for (name, listener) in warm {
            let old = self.active.remove(&name).map(|old| old.chains.clone()).unwrap_or_default();
            let (kept, drained): (Vec<_>, Vec<_>) = old.into_iter().partition(|chain| listener.chains.contains(chain));
            // A chain that comes back is a new one, even while its twin still drains.
            let instance = |chain: &Rc<Chain>| {
                kept.iter().find(|old| *old == chain).cloned().unwrap_or_else(|| Rc::new(Chain::clone(chain)))
            };
            let chains = listener.chains.iter().map(instance).collect();
            self.active.insert(name, Rc::new(Listener { version: listener.version, chains }));
            self.draining.extend(drained);
        }
        let listeners = self.active.values().chain(self.warming.values());
        let named: BTreeSet<String> = (listeners.flat_map(|listener| listener.filters()))
            .chain(self.draining.iter().flat_map(|chain| &chain.filters))
            .cloned()
            .collect();
        for name in &named {
            if !self.filters.contains_key(name) {
                self.filters.insert(name.clone(), Slot::default());
                self.ask(FILTER, vec![name.clone()], Vec::new());
            }
        }
        while let Some(name) = self.filters.keys().find(|name| !named.contains(*name)).cloned() {
            self.filters.remove(&name);
            self.protocol.entry(FILTER).or_default().held.remove(&name);
            self.ask(FILTER, Vec::new(), vec![name]);
        }
    }

    fn answer(&mut self, response: &Response, accepted: bool) {
        let protocol = self.protocol.entry(response.kind).or_default();
        protocol.nonce = response.nonce.to_string();
        if accepted {
            protocol.version = response.version.to_string();
            let is_wanted = |name: &str| response.kind != FILTER || self.filters.contains_key(name);
            let wanted = response.resources.iter().filter(|resource| is_wanted(&resource.name));
            protocol.held.extend(wanted.map(|resource| (resource.name.to_string(), resource.version.to_string())));
            protocol.held.retain(|name, _| !response.removed.iter().any(|removed| **removed == **name));
        }
        let request = self.request(response.kind, Vec::new(), Vec::new());
        let error = (!accepted).then(|| "rejected".to_owned());
        self.requests.push(Request { nonce: response.nonce.to_string(), error, ..request });
    }

    fn ask(&mut self, kind: &'static ResourceType, subscribe: Vec<String>, unsubscribe: Vec<String>) {
        let request = self.request(kind, subscribe, unsubscribe);
        self.requests.push(request);
    }

    fn request(&mut self, kind: &'static ResourceType, subscribe: Vec<String>, unsubscribe: Vec<String>) -> Request {
        let Protocol { nonce, version, held } = self.protocol.entry(kind).or_default();
        let (nonce, interest) = if self.delta {
            let held = held.iter().map(|(name, version)| (name.clone(), version.clone())).collect();
            (String::new(), Interest::Delta { subscribe, unsubscribe, held })
        } else {
            let names = self.filters.keys().filter(|_| kind == FILTER).cloned().collect();
            (nonce.clone(), Interest::StateOfTheWorld { names, version: version.clone() })
        };
        Request { kind, nonce, error: None, interest }
    }
}
