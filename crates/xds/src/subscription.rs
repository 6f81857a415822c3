//! What one proxy asks for, is offered and holds, for one kind of resource.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use crate::{Interest, Kind, Receipt, Request, Resource, Response, TooManyNames, Version};

pub(crate) const MAX_NAMES: usize = 20_000;
pub(crate) const MAX_NAME_BYTES: usize = 4 << 20;
const MAX_ERROR_CHARACTERS: usize = 2_000;
const WILDCARD: &str = "*";

/// How an offer stands with the proxy, from best to worst.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Held,
    Pending,
    /// With Envoy's reason.
    Rejected(Arc<str>),
}

/// A response as status shows it. One from an earlier stream has nonce 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exchange {
    pub nonce: u64,
    pub version: Version,
    pub at: Timestamp,
}

#[derive(Debug, Default)]
struct Slot {
    /// The proxy asked for it by name.
    named: bool,
    offered: Option<Resource>,
    held: Holding,
    /// What the last response did to it, if the proxy rejected that.
    rejected: Option<(Option<Version>, Arc<str>)>,
    in_flight: bool,
    sent_before: bool,
    /// The first request of the stream named it, so an earlier stream may have left rejected bytes.
    is_inherited: bool,
    /// The proxy would give a version of it on its next stream.
    is_reported: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Holding {
    #[default]
    Nothing,
    Unknown,
    Is(Version),
}

impl From<Option<Version>> for Holding {
    fn from(version: Option<Version>) -> Self {
        version.map_or(Self::Nothing, Self::Is)
    }
}

#[derive(Debug)]
struct Flight {
    nonce: u64,
    version: Version,
    /// `None` removes.
    contents: Vec<(Arc<str>, Option<Version>)>,
    /// It replaces bytes that the proxy has rejected, or may have on an earlier stream.
    may_mend: bool,
}

#[derive(Debug)]
pub struct Subscription {
    kind: Kind,
    /// When the first request came.
    opened: Option<Timestamp>,
    delta: bool,
    wildcard: bool,
    /// The version that a state-of-the-world proxy brought from an earlier stream, until an offer is compared to it.
    claimed: Option<Version>,
    resumed: bool,
    has_offer: bool,
    has_mended: bool,
    /// All was held when `next` last looked, and nothing has changed since.
    is_settled: bool,
    /// Boxed, because a map has room for eleven however few it holds.
    slots: BTreeMap<Arc<str>, Box<Slot>>,
    flights: Vec<Flight>,
    sent: Option<Exchange>,
    accepted: Option<Exchange>,
}

impl Slot {
    fn target(&self) -> Option<Version> {
        self.offered.as_ref().map(|resource| resource.version)
    }

    fn standing(&self) -> Standing {
        match &self.rejected {
            Some((version, reason)) if *version == self.target() => Standing::Rejected(reason.clone()),
            // Envoy remembers rejected bytes, so even going back to what it holds takes a response.
            Some(_) => Standing::Pending,
            None if !self.in_flight && self.held == self.target().into() => Standing::Held,
            None => Standing::Pending,
        }
    }
}

impl Subscription {
    pub(crate) fn new(kind: Kind) -> Self {
        Self {
            kind,
            opened: None,
            delta: false,
            wildcard: false,
            claimed: None,
            resumed: false,
            has_offer: false,
            has_mended: false,
            is_settled: false,
            slots: BTreeMap::new(),
            flights: Vec::new(),
            sent: None,
            accepted: None,
        }
    }

    /// The proxy has asked for this kind.
    pub fn is_open(&self) -> bool {
        self.opened.is_some()
    }

    /// The proxy came with resources of this kind from an earlier stream of ours.
    pub fn is_resumed(&self) -> bool {
        self.resumed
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

    /// The worst standing of all that is offered. A name that the proxy has yet to ask for is pending.
    pub fn standing(&self) -> Standing {
        if self.is_settled {
            return Standing::Held;
        }
        let worst = self.slots.values().filter(|slot| self.counts(slot)).map(|slot| slot.standing()).max();
        worst.unwrap_or(Standing::Held).max(if self.owes_first_response() { Standing::Pending } else { Standing::Held })
    }

    pub fn standing_of(&self, name: &str) -> Standing {
        self.slots.get(name).filter(|slot| slot.offered.is_some()).map_or(Standing::Pending, |slot| slot.standing())
    }

    /// Replaces what the proxy should hold. A listener or cluster that is left out is removed. A filter or secret is
    /// left as it is, because a draining listener may still use it.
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
        (self.has_offer, self.is_settled) = (true, false);
        self.forget_idle_slots();
        self.recognize_claim();
    }

    /// Neither an offer to remove nor a removal counts for a filter or secret.
    fn counts(&self, slot: &Slot) -> bool {
        slot.offered.is_some() || (self.kind.is_wildcard() && self.has_offer)
    }

    /// Envoy waits for a first answer about listeners and clusters, even an empty one.
    fn owes_first_response(&self) -> bool {
        self.kind.is_wildcard() && self.has_offer && self.is_open() && self.sent.is_none()
    }

    fn forget_idle_slots(&mut self) {
        self.slots
            .retain(|_, slot| slot.named || slot.offered.is_some() || slot.in_flight || slot.held != Holding::Nothing);
    }

    /// If the proxy came with exactly what is offered, there is nothing to send.
    fn recognize_claim(&mut self) {
        let (Some(opened), true, None) = (self.opened, self.has_offer, self.sent) else { return };
        let wanted = || self.slots.values().filter(|slot| self.is_wanted(slot)).filter_map(|slot| slot.target());
        let version = Version::of_set(wanted());
        // Envoy may since have applied some listeners of a response that it rejected, and kept the old version.
        let is_recognized = self.claimed == Some(version) && (self.kind != Kind::Listener || wanted().count() == 1);
        if is_recognized {
            let wildcard = self.wildcard;
            for slot in self.slots.values_mut().filter(|slot| wildcard || slot.named) {
                slot.held = slot.target().into();
            }
        }
        let all_held = self.slots.values().all(|slot| !self.counts(slot) || slot.standing() == Standing::Held);
        if all_held && (is_recognized || (self.delta && self.resumed)) {
            self.sent = Some(Exchange { nonce: 0, version, at: opened });
            self.accepted = self.sent;
        }
    }

    fn is_wanted(&self, slot: &Slot) -> bool {
        self.wildcard || slot.named
    }

    pub(crate) fn receive(&mut self, request: Request, now: Timestamp) -> Result<Receipt, TooManyNames> {
        let listed = match &request.interest {
            Interest::StateOfTheWorld { names, .. } => names.len(),
            Interest::Delta { subscribe, unsubscribe, held } => subscribe.len().max(unsubscribe.len()).max(held.len()),
        };
        if listed > MAX_NAMES {
            return Err(TooManyNames);
        }
        self.is_settled = false;
        let is_first = self.opened.is_none();
        self.opened.get_or_insert(now);
        let answer = self.settle(&request, now);
        let interest_changed = match request.interest {
            Interest::StateOfTheWorld { names, version } => {
                if is_first {
                    self.claimed = Version::parse(&version);
                    self.resumed = self.claimed.is_some_and(|claimed| claimed != Version::of_set([]));
                }
                self.replace_names(names, is_first)
            }
            Interest::Delta { subscribe, unsubscribe, held } => {
                self.delta = true;
                self.wildcard |= is_first && subscribe.is_empty() && self.kind.is_wildcard();
                self.unsubscribe(&unsubscribe);
                subscribe.iter().for_each(|name| self.subscribe(name));
                for (name, version) in held.into_iter().filter(|_| is_first) {
                    let version = Version::parse(&version);
                    self.resumed |= version.is_some();
                    let slot = self.slots.entry(name.into()).or_default();
                    (slot.held, slot.is_reported) = (version.map_or(Holding::Unknown, Holding::Is), true);
                }
                !subscribe.is_empty() || !unsubscribe.is_empty()
            }
        };
        if self.slots.len() > MAX_NAMES || self.slots.keys().map(|name| name.len()).sum::<usize>() > MAX_NAME_BYTES {
            return Err(TooManyNames);
        }
        self.forget_idle_slots();
        if is_first {
            self.slots.values_mut().for_each(|slot| slot.is_inherited = slot.named);
            self.recognize_claim();
        }
        Ok(Receipt { answer, interest_changed: interest_changed || is_first })
    }

    /// Only the first request with a response's nonce answers it. Later ones repeat the nonce, even after a
    /// rejection and without its error, when the proxy's names change.
    fn settle(&mut self, request: &Request, now: Timestamp) -> Option<Result<(), Arc<str>>> {
        let nonce: u64 = request.nonce.parse().ok()?;
        let flight = self.flights.swap_remove(self.flights.iter().position(|flight| flight.nonce == nonce)?);
        self.flights.shrink_to(2 * self.flights.len() + 1);
        let answer: Result<(), Arc<str>> = match (&request.error, &request.interest) {
            (Some(error), _) => Err(error.chars().take(MAX_ERROR_CHARACTERS).collect::<String>().into()),
            (None, Interest::StateOfTheWorld { version, .. }) if Version::parse(version) != Some(flight.version) => {
                Err("the proxy kept its old version without giving a reason".into())
            }
            (None, _) => Ok(()),
        };
        for (name, version) in flight.contents {
            let Some(slot) = self.slots.get_mut(&name) else { continue };
            slot.in_flight = false;
            slot.rejected = answer.clone().err().map(|reason| (version, reason));
            match answer {
                Ok(()) => (slot.held, slot.is_reported) = (version.into(), version.is_some()),
                // Envoy applies the good listeners and clusters of a response that it rejects.
                Err(_) if self.kind.is_wildcard() => slot.held = Holding::Unknown,
                Err(_) => {}
            }
        }
        if answer.is_ok() {
            self.has_mended |= flight.may_mend;
            self.accepted = Some(Exchange { nonce, version: flight.version, at: now });
        }
        Some(answer)
    }

    /// What the proxy holds from an earlier stream may have been followed there by bytes that it rejected.
    pub(crate) fn send_inherited_again(&mut self) {
        let inherited = self.slots.values_mut().filter(|slot| slot.named && !slot.sent_before);
        inherited.for_each(|slot| slot.held = Holding::Unknown);
        self.is_settled = false;
    }

    /// True once, when the proxy has replaced or dropped the last of some resources that it may have rejected.
    pub(crate) fn take_mended(&mut self) -> bool {
        self.has_mended && self.flights.is_empty() && self.first_due().is_none() && std::mem::take(&mut self.has_mended)
    }

    pub(crate) fn forget_rejections(&mut self) {
        self.slots.values_mut().for_each(|slot| slot.rejected = None);
        self.is_settled = false;
    }

    fn sendable(&self) -> impl Iterator<Item = (&Arc<str>, &Box<Slot>)> {
        self.slots.iter().filter(|(_, slot)| self.is_wanted(slot) && self.counts(slot) && !slot.in_flight)
    }

    fn first_due(&self) -> Option<&Arc<str>> {
        self.sendable().find(|(_, slot)| slot.standing() == Standing::Pending).map(|(name, _)| name)
    }

    /// Envoy applies part of a response that it rejects, and does not say which. It would go on reporting the old
    /// version of a listener that it replaced that way.
    fn travels_alone(&self, slot: &Slot) -> bool {
        let replaces_listener = self.kind == Kind::Listener && slot.is_reported && slot.offered.is_some();
        !self.kind.is_wildcard() || (self.delta && replaces_listener)
    }

    fn replace_names(&mut self, mut names: Vec<String>, is_first: bool) -> bool {
        names.sort_unstable();
        let is_listed = |name: &str| names.binary_search_by(|listed| listed.as_str().cmp(name)).is_ok();
        self.wildcard =
            self.kind.is_wildcard() && (is_listed(WILDCARD) || (names.is_empty() && (is_first || self.wildcard)));
        let dropped: Vec<Arc<str>> = self.names().filter(|name| !is_listed(name)).cloned().collect();
        names.retain(|name| name != WILDCARD && !self.slots.get(name.as_str()).is_some_and(|slot| slot.named));
        self.unsubscribe(&dropped);
        names.iter().for_each(|name| self.subscribe(name));
        !dropped.is_empty() || !names.is_empty()
    }

    fn subscribe(&mut self, name: &str) {
        if name == WILDCARD {
            self.wildcard = self.kind.is_wildcard();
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
            self.wildcard &= name != WILDCARD;
            if let Some(slot) = self.slots.get_mut(name) {
                any_in_flight |= slot.in_flight;
                self.has_mended |= slot.rejected.is_some() || (slot.is_inherited && !slot.sent_before);
                **slot = Slot { offered: slot.offered.take(), ..Slot::default() };
            }
        }
        for flight in self.flights.iter_mut().filter(|_| any_in_flight) {
            flight.contents.retain(|(sent, _)| self.slots.get(sent).is_some_and(|slot| slot.in_flight));
        }
    }

    pub(crate) fn next(&mut self, nonce: u64, now: Timestamp) -> Option<Response> {
        // Only delta answers each of several responses for certain.
        let may_overlap = self.delta && !self.kind.is_wildcard() && self.flights.len() < MAX_NAMES;
        if self.is_settled || !self.is_open() || !(self.flights.is_empty() || may_overlap) {
            return None;
        }
        let names: Vec<Arc<str>> = match self.first_due() {
            None if !self.owes_first_response() => {
                self.is_settled = self.standing() == Standing::Held;
                return None;
            }
            Some(name) if self.travels_alone(&self.slots[name]) => vec![name.clone()],
            _ => self
                .sendable()
                .filter(|(_, slot)| !self.delta || (slot.standing() != Standing::Held && !self.travels_alone(slot)))
                .map(|(name, _)| name.clone())
                .collect(),
        };

        let (mut resources, mut removed, mut contents) = (Vec::new(), Vec::new(), Vec::new());
        let (mut needs_salt, mut may_mend) = (false, false);
        for name in names {
            let slot = self.slots.get_mut(&name)?;
            needs_salt |= !slot.sent_before && !self.kind.is_wildcard();
            may_mend |= !slot.sent_before || slot.rejected.is_some();
            (slot.in_flight, slot.sent_before) = (true, true);
            match &slot.offered {
                Some(resource) => resources.push(resource.clone()),
                None if self.delta => removed.push(name.clone()),
                None => {}
            }
            contents.push((name, slot.target()));
        }
        let version = self.version_once_accepted();
        self.flights.push(Flight { nonce, version, contents, may_mend });
        self.sent = Some(Exchange { nonce, version, at: now });
        Some(Response { kind: self.kind, nonce, version, resources, removed, needs_salt })
    }

    /// It covers all that is held, not just this response, so that it can be recognised on the next stream.
    fn version_once_accepted(&self) -> Version {
        Version::of_set(self.slots.values().filter(|slot| slot.offered.is_some()).filter_map(|slot| match slot.held {
            _ if slot.in_flight => slot.target(),
            Holding::Is(version) => Some(version),
            Holding::Nothing | Holding::Unknown => None,
        }))
    }
}
