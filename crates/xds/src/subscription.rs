//! What one proxy asks for, is offered and holds, for one type of resource.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use crate::{
    Interest, Receipt, Request, Resource, ResourceType, Response, Scope, SyncState, TooManyNames, Version,
    message::{MAX_HELD, MAX_NAME_BYTES, MAX_NAMES},
    slot::{Holding, Slot, Transmission},
};

const MAX_ERROR_CHARACTERS: usize = 2_000;
/// Answers come in a burst, and HTTP/2 keeps room for the largest burst until the connection ends.
const MAX_UNANSWERED: usize = 6;
const WILDCARD: &str = "*";

/// A response as status shows it. One from an earlier stream has nonce 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exchange {
    pub nonce: u64,
    pub version: Version,
    pub at: Timestamp,
}

/// A response that awaits its ACK or NACK.
#[derive(Debug)]
struct Unanswered {
    nonce: u64,
    version: Version,
    /// `None` removes.
    contents: Vec<(Arc<str>, Option<Version>)>,
    /// It replaces bytes that the proxy has rejected, or may have on an earlier stream.
    replaces_nacked: bool,
}

/// What the first request told.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Opening {
    /// With the version that the proxy brought from an earlier stream of ours.
    StateOfTheWorld(Option<Version>),
    Delta,
    /// The proxy brought resources from an earlier stream of ours.
    DeltaResumed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Offer {
    None,
    Open,
    /// All was held when `next` last looked, and nothing has changed since.
    Settled,
}

#[derive(Debug)]
pub struct Subscription {
    kind: &'static ResourceType,
    opened: Option<(Timestamp, Opening)>,
    /// What the proxy asks for now.
    scope: Scope,
    offer: Offer,
    has_replaced_nacked: bool,
    defers_removals: bool,
    /// Boxed, because a map has room for eleven however few it holds.
    slots: BTreeMap<Arc<str>, Box<Slot>>,
    unanswered: Vec<Unanswered>,
    sent: Option<Exchange>,
    accepted: Option<Exchange>,
}

impl Opening {
    fn of(interest: &Interest) -> Self {
        match interest {
            Interest::StateOfTheWorld { version, .. } => Self::StateOfTheWorld(Version::parse(version)),
            Interest::Delta { held, .. } if held.iter().any(|(_, it)| Version::parse(it).is_some()) => {
                Self::DeltaResumed
            }
            Interest::Delta { .. } => Self::Delta,
        }
    }
}

impl Subscription {
    pub(crate) fn new(kind: &'static ResourceType) -> Self {
        Self {
            kind,
            opened: None,
            scope: Scope::Named,
            offer: Offer::None,
            has_replaced_nacked: false,
            defers_removals: false,
            slots: BTreeMap::new(),
            unanswered: Vec::new(),
            sent: None,
            accepted: None,
        }
    }

    pub fn resource_type(&self) -> &'static ResourceType {
        self.kind
    }

    /// The proxy has asked for this type.
    pub fn is_open(&self) -> bool {
        self.opened.is_some()
    }

    /// The proxy came with resources of this type from an earlier stream of ours.
    pub fn is_resumed(&self) -> bool {
        match self.opening() {
            Some(Opening::StateOfTheWorld(Some(claimed))) => claimed != Version::of_set([]),
            opening => opening == Some(Opening::DeltaResumed),
        }
    }

    fn opening(&self) -> Option<Opening> {
        self.opened.map(|(_, opening)| opening)
    }

    pub fn is_delta(&self) -> bool {
        matches!(self.opening(), Some(Opening::Delta | Opening::DeltaResumed))
    }

    fn is_wildcard_type(&self) -> bool {
        self.kind.scope == Scope::Wildcard
    }

    fn unsettle(&mut self) {
        if self.offer == Offer::Settled {
            self.offer = Offer::Open;
        }
    }

    /// What the proxy asks for by name.
    pub fn names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.slots.iter().filter(|(_, slot)| slot.named).map(|(name, _)| name)
    }

    pub fn last_sent(&self) -> Option<Exchange> {
        self.sent
    }

    pub fn last_accepted(&self) -> Option<Exchange> {
        self.accepted
    }

    /// The worst state of all that is offered. A name that the proxy has yet to ask for is pending.
    pub fn state(&self) -> SyncState {
        if self.offer == Offer::Settled {
            return SyncState::Synced;
        }
        let own = if self.owes_first_response() { SyncState::Pending } else { SyncState::Synced };
        self.slots.values().filter(|slot| self.counts(slot)).map(|slot| slot.state()).fold(own, SyncState::max)
    }

    pub fn state_of(&self, name: &str) -> SyncState {
        self.slots.get(name).filter(|slot| slot.offered.is_some()).map_or(SyncState::Pending, |slot| slot.state())
    }

    /// What is offered under this name has yet to be sent.
    pub fn is_due(&self, name: &str) -> bool {
        let Some(slot) = self.slots.get(name).filter(|slot| slot.offered.is_some()) else { return false };
        let mut in_flight = self.unanswered.iter().flat_map(|response| &response.contents);
        slot.state() == SyncState::Pending
            && !in_flight.any(|(sent, version)| **sent == *name && *version == slot.target())
    }

    /// Replaces what the proxy should hold. A wildcard resource that is left out is removed. A named one is left
    /// as it is, because a draining listener may still use it.
    pub fn offer(&mut self, resources: impl IntoIterator<Item = Resource>) {
        self.slots.values_mut().for_each(|slot| slot.offered = None);
        self.amend(resources);
    }

    /// Like `offer`, but the rest of the last offer stands.
    pub fn amend(&mut self, resources: impl IntoIterator<Item = Resource>) {
        for resource in resources {
            let slot = self.slots.entry(resource.name.clone()).or_default();
            slot.offered = Some(resource);
        }
        self.offer = Offer::Open;
        self.forget_idle_slots();
        self.recognize_claim();
    }

    /// While they are deferred, a delta proxy keeps what is left out of the offer, and counts as synced with it.
    /// In state of the world, every response removes what it leaves out.
    pub fn defer_removals(&mut self, defers: bool) {
        self.defers_removals = defers;
        self.unsettle();
    }

    /// Neither an offer to remove nor a removal counts for a named resource.
    fn counts(&self, slot: &Slot) -> bool {
        let is_deferred = self.defers_removals && self.is_delta();
        slot.offered.is_some() || (self.is_wildcard_type() && self.offer != Offer::None && !is_deferred)
    }

    /// A proxy waits for a first answer about a wildcard type, even an empty one.
    fn owes_first_response(&self) -> bool {
        self.is_wildcard_type() && self.offer != Offer::None && self.is_open() && self.sent.is_none()
    }

    fn forget_idle_slots(&mut self) {
        self.slots.retain(|_, slot| {
            slot.named || slot.offered.is_some() || slot.is_in_flight() || slot.held != Holding::Nothing
        });
    }

    /// If the proxy came with exactly what is offered, there is nothing to send.
    fn recognize_claim(&mut self) {
        let (Some((opened, opening)), Offer::Open | Offer::Settled, None) = (self.opened, self.offer, self.sent) else {
            return;
        };
        let wanted = || self.slots.values().filter(|slot| self.is_wanted(slot)).filter_map(|slot| slot.target());
        let version = Version::of_set(wanted());
        // The proxy may since have applied part of a response that it rejected, and kept the old version.
        let is_recognized = opening == Opening::StateOfTheWorld(Some(version))
            && (!self.kind.misreports_after_nack || wanted().count() == 1);
        if is_recognized {
            let wildcard = self.scope == Scope::Wildcard;
            for slot in self.slots.values_mut().filter(|slot| wildcard || slot.named) {
                slot.held = slot.target().into();
            }
        }
        let all_held = self.slots.values().all(|slot| !self.counts(slot) || slot.state() == SyncState::Synced);
        if all_held && (is_recognized || opening == Opening::DeltaResumed) {
            self.sent = Some(Exchange { nonce: 0, version, at: opened });
            self.accepted = self.sent;
        }
    }

    fn is_wanted(&self, slot: &Slot) -> bool {
        self.scope == Scope::Wildcard || slot.named
    }

    pub(crate) fn receive(&mut self, request: Request, now: Timestamp) -> Result<Receipt, TooManyNames> {
        let (listed, held) = match &request.interest {
            Interest::StateOfTheWorld { names, .. } => (names.len(), 0),
            Interest::Delta { subscribe, unsubscribe, held } => (subscribe.len().max(unsubscribe.len()), held.len()),
        };
        if listed > MAX_NAMES || held > if self.is_wildcard_type() { MAX_HELD } else { MAX_NAMES } {
            return Err(TooManyNames);
        }
        self.unsettle();
        let is_first = self.opened.is_none();
        self.opened.get_or_insert_with(|| (now, Opening::of(&request.interest)));
        let answer = self.settle(&request, now);
        let interest_changed = match request.interest {
            Interest::StateOfTheWorld { names, .. } => self.replace_names(names, is_first),
            Interest::Delta { subscribe, unsubscribe, held } => {
                if is_first && subscribe.is_empty() {
                    self.scope = self.kind.scope;
                }
                self.unsubscribe(&unsubscribe);
                subscribe.iter().for_each(|name| self.subscribe(name));
                for (name, version) in held.into_iter().filter(|_| is_first) {
                    let slot = self.slots.entry(name.into()).or_default();
                    slot.held = Version::parse(&version).map_or(Holding::Misreported, Holding::Is);
                }
                !subscribe.is_empty() || !unsubscribe.is_empty()
            }
        };
        if self.names().count() > MAX_NAMES || self.names().map(|name| name.len()).sum::<usize>() > MAX_NAME_BYTES {
            return Err(TooManyNames);
        }
        self.forget_idle_slots();
        if is_first {
            let named = self.slots.values_mut().filter(|slot| slot.named);
            named.for_each(|slot| slot.transmission = Transmission::Inherited);
            self.recognize_claim();
        }
        Ok(Receipt { answer, interest_changed: interest_changed || is_first })
    }

    /// Only the first request with a response's nonce answers it. Later ones repeat the nonce, even after a
    /// rejection and without its error, when the proxy's names change.
    fn settle(&mut self, request: &Request, now: Timestamp) -> Option<Result<(), Arc<str>>> {
        let nonce: u64 = request.nonce.parse().ok()?;
        let response =
            self.unanswered.swap_remove(self.unanswered.iter().position(|response| response.nonce == nonce)?);
        self.unanswered.shrink_to(2 * self.unanswered.len() + 1);
        let answer: Result<(), Arc<str>> = match (&request.error, &request.interest) {
            (Some(error), _) => Err(error.chars().take(MAX_ERROR_CHARACTERS).collect::<String>().into()),
            (None, Interest::StateOfTheWorld { version, .. }) if Version::parse(version) != Some(response.version) => {
                Err("the proxy kept its old version without giving a reason".into())
            }
            (None, _) => Ok(()),
        };
        for (name, version) in response.contents {
            let Some(slot) = self.slots.get_mut(&name) else { continue };
            slot.transmission = Transmission::Answered;
            slot.rejected = answer.clone().err().map(|reason| Box::new((version, reason)));
            match answer {
                Ok(()) => slot.held = version.into(),
                // Envoy applies the good listeners and clusters of a response that it rejects.
                Err(_) if self.kind.scope == Scope::Wildcard => slot.doubt_holding(),
                Err(_) => {}
            }
        }
        if answer.is_ok() {
            self.has_replaced_nacked |= response.replaces_nacked;
            self.accepted = Some(Exchange { nonce, version: response.version, at: now });
        }
        Some(answer)
    }

    /// What the proxy holds from an earlier stream may have been followed there by bytes that it rejected.
    pub(crate) fn send_inherited_again(&mut self) {
        let inherited = self.slots.values_mut().filter(|slot| slot.named && slot.is_unsent());
        inherited.for_each(|slot| slot.doubt_holding());
        self.unsettle();
    }

    /// True once, when the proxy has replaced or dropped the last of some resources that it may have rejected.
    pub(crate) fn take_recovery(&mut self) -> bool {
        self.has_replaced_nacked
            && self.unanswered.is_empty()
            && self.first_due().is_none()
            && std::mem::take(&mut self.has_replaced_nacked)
    }

    pub(crate) fn forget_rejections(&mut self) {
        self.slots.values_mut().for_each(|slot| slot.rejected = None);
        self.unsettle();
    }

    fn sendable(&self) -> impl Iterator<Item = (&Arc<str>, &Box<Slot>)> {
        self.slots.iter().filter(|(_, slot)| self.is_wanted(slot) && self.counts(slot) && !slot.is_in_flight())
    }

    fn first_due(&self) -> Option<&Arc<str>> {
        self.sendable().find(|(_, slot)| slot.state() == SyncState::Pending).map(|(name, _)| name)
    }

    /// Envoy applies part of a response that it rejects, and does not say which.
    fn travels_alone(&self, slot: &Slot) -> bool {
        let could_be_misreported = self.kind.misreports_after_nack && slot.is_reported() && slot.offered.is_some();
        !self.is_wildcard_type() || (self.is_delta() && could_be_misreported)
    }

    fn replace_names(&mut self, mut names: Vec<String>, is_first: bool) -> bool {
        names.sort_unstable();
        let is_listed = |name: &str| names.binary_search_by(|listed| listed.as_str().cmp(name)).is_ok();
        let wants_all = is_listed(WILDCARD) || (names.is_empty() && (is_first || self.scope == Scope::Wildcard));
        self.scope = if wants_all { self.kind.scope } else { Scope::Named };
        let dropped: Vec<Arc<str>> = self.names().filter(|name| !is_listed(name)).cloned().collect();
        names.retain(|name| name != WILDCARD && !self.slots.get(name.as_str()).is_some_and(|slot| slot.named));
        self.unsubscribe(&dropped);
        names.iter().for_each(|name| self.subscribe(name));
        !dropped.is_empty() || !names.is_empty()
    }

    fn subscribe(&mut self, name: &str) {
        if name == WILDCARD {
            self.scope = self.kind.scope;
            return;
        }
        let slot = self.slots.entry(name.into()).or_default();
        slot.named = true;
        // A proxy asks again for what it has dropped.
        slot.held = Holding::Nothing;
    }

    fn unsubscribe(&mut self, names: &[impl AsRef<str>]) {
        let mut any_in_flight = false;
        for name in names.iter().map(AsRef::as_ref) {
            if name == WILDCARD {
                self.scope = Scope::Named;
            }
            if let Some(slot) = self.slots.get_mut(name) {
                any_in_flight |= slot.is_in_flight();
                self.has_replaced_nacked |= slot.rejected.is_some() || slot.transmission == Transmission::Inherited;
                **slot = Slot { offered: slot.offered.take(), ..Slot::default() };
            }
        }
        for response in self.unanswered.iter_mut().filter(|_| any_in_flight) {
            response.contents.retain(|(sent, _)| self.slots.get(sent).is_some_and(|slot| slot.is_in_flight()));
        }
    }

    pub(crate) fn next(&mut self, nonce: u64, now: Timestamp) -> Option<Response> {
        // Only delta answers each of several responses for certain.
        let may_overlap = self.is_delta() && !self.is_wildcard_type() && self.unanswered.len() < MAX_UNANSWERED;
        if self.offer == Offer::Settled || !self.is_open() || !(self.unanswered.is_empty() || may_overlap) {
            return None;
        }
        let names: Vec<Arc<str>> = match self.first_due() {
            None if !self.owes_first_response() => {
                if self.offer == Offer::Open && self.state() == SyncState::Synced {
                    self.offer = Offer::Settled;
                }
                return None;
            }
            Some(name) if self.travels_alone(&self.slots[name]) => vec![name.clone()],
            _ => self
                .sendable()
                .filter(|(_, slot)| {
                    !self.is_delta() || (slot.state() != SyncState::Synced && !self.travels_alone(slot))
                })
                .map(|(name, _)| name.clone())
                .collect(),
        };

        let (mut resources, mut removed, mut contents) = (Vec::new(), Vec::new(), Vec::new());
        let (mut needs_salt, mut replaces_nacked) = (false, false);
        let is_delta = self.is_delta();
        for name in names {
            let slot = self.slots.get_mut(&name)?;
            needs_salt |= slot.is_unsent() && self.kind.scope == Scope::Named;
            replaces_nacked |= slot.is_unsent() || slot.rejected.is_some();
            slot.transmission = Transmission::InFlight;
            match &slot.offered {
                Some(resource) => resources.push(resource.clone()),
                None if is_delta => removed.push(name.clone()),
                None => {}
            }
            contents.push((name, slot.target()));
        }
        let version = self.version_once_accepted();
        self.unanswered.push(Unanswered { nonce, version, contents, replaces_nacked });
        self.sent = Some(Exchange { nonce, version, at: now });
        Some(Response { kind: self.kind, nonce, version, resources, removed, needs_salt })
    }

    /// It covers all that is held, not just this response, so that it can be recognised on the next stream.
    fn version_once_accepted(&self) -> Version {
        Version::of_set(self.slots.values().filter(|slot| slot.offered.is_some()).filter_map(|slot| match slot.held {
            _ if slot.is_in_flight() => slot.target(),
            Holding::Is(version) => Some(version),
            Holding::Nothing | Holding::Unknown | Holding::Misreported => None,
        }))
    }
}
