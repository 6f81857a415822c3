//! Keeps each sidecar supplied with the destinations that it calls, and releases those that are gone or too many.
//!
//! Each lookup of a released destination leaves a name in Envoy for good. So where an address gets a new owner, as a
//! Pod's soon does, those who released it get it back unasked.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use rbacd_index::{Demand, Inventory, Origin, Owner, Proxy, Stale};
use rbacd_xds::Resource;

use super::directory::Directory;
use crate::outbound::{DestinationName, Stage, next_stage};

/// How many destinations one sidecar holds.
const MAX_HELD: usize = 5_000;
/// How many of those that it released are remembered.
const MAX_RELEASED: usize = 65_536;
/// Three stages, and the lookups of one `GRACE`.
const MAX_NAMES_OF_ONE: usize = 7;
/// How long a cluster outlives its use. A lookup's name is in use for ten seconds.
const GRACE: SignedDuration = SignedDuration::from_secs(20);

#[derive(Default)]
pub(crate) struct Callers {
    directory: Directory,
    /// By the proxy's serial number.
    callers: HashMap<u64, Caller>,
    /// The ports and the callers that released them.
    released: HashMap<IpAddr, BTreeSet<(u16, u64)>>,
    /// The next `expire` gives them their time.
    new_timers: Vec<(u64, Timer)>,
    timers: VecDeque<(Timestamp, u64, Timer)>,
}

struct Caller {
    proxy: Arc<Proxy>,
    held: BTreeMap<SocketAddr, Vec<Stage>>,
    oldest_first: VecDeque<SocketAddr>,
    released: BTreeSet<SocketAddr>,
}

enum Timer {
    /// The address lost its owner.
    Gone(SocketAddr),
    /// The address had no owner when it was first called.
    Unknown(SocketAddr),
    Lookup(DestinationName),
}

impl Callers {
    pub fn refresh(&mut self, inventory: &Inventory, stale: &Stale) {
        for (serial, name) in self.directory.refresh(inventory, stale) {
            self.supply(inventory, serial, name);
        }
        for address in &stale.addresses {
            self.follow_owner(inventory, *address);
        }
    }

    pub fn watch(&mut self, inventory: &Inventory, proxy: &Arc<Proxy>, demands: &[Demand]) {
        let serial = proxy.serial();
        for Demand { name, origin } in demands {
            let Some(name) = DestinationName::parse(name) else { continue };
            let (address, caller) = (name.address, self.callers.entry(serial).or_insert_with(|| Caller::new(proxy)));
            if !caller.held.contains_key(&address) {
                let is_owned = is_owned(inventory, address.ip());
                let is_held_host = *origin == Origin::Held && inventory.addresses.is_vacant(address.ip());
                if *origin != Origin::Call && !((is_owned || is_held_host) && caller.has_room()) {
                    self.release(serial, address);
                    continue;
                }
                // One that is called again after its release stays, or each call would cost a lookup.
                if !is_owned && !caller.released.contains(&address) {
                    self.new_timers.push((serial, Timer::Unknown(address)));
                }
                self.hold(inventory, serial, address);
            }
            self.supply(inventory, serial, name);
        }
    }

    pub fn expire(&mut self, inventory: &Inventory, now: Timestamp) {
        let due = now.saturating_add(GRACE).unwrap_or(now);
        self.timers.extend(self.new_timers.drain(..).map(|(serial, timer)| (due, serial, timer)));
        let count = self.timers.iter().take_while(|(due, ..)| *due <= now).count();
        for (_, serial, timer) in Vec::from_iter(self.timers.drain(..count)) {
            match timer {
                Timer::Gone(address) | Timer::Unknown(address) if is_owned(inventory, address.ip()) => {}
                // It is a host beside the cluster.
                Timer::Unknown(address) if self.directory.leads_somewhere(Stage::Dialled.of(address)) => {}
                Timer::Gone(address) | Timer::Unknown(address) => self.release(serial, address),
                Timer::Lookup(name) => self.withdraw(serial, name),
            }
        }
    }

    pub fn unwatch(&mut self, proxy: &Proxy) {
        let Some(caller) = self.callers.remove(&proxy.serial()) else { return };
        for (address, stages) in caller.held {
            stages.into_iter().for_each(|stage| self.directory.unwatch(proxy, stage.of(address)));
        }
        caller.released.into_iter().for_each(|address| self.forget_release(proxy.serial(), address));
    }

    fn follow_owner(&mut self, inventory: &Inventory, ip: IpAddr) {
        if !self.directory.is_watched(ip) && !self.released.contains_key(&ip) {
            return;
        }
        if is_owned(inventory, ip) {
            for (port, serial) in self.released.get(&ip).cloned().unwrap_or_default() {
                if self.callers.get(&serial).is_some_and(Caller::has_room) {
                    self.hold(inventory, serial, SocketAddr::new(ip, port));
                }
            }
            return;
        }
        let callers = self.directory.watchers(ip).filter(|(_, name)| name.stage == Stage::Dialled);
        self.new_timers.extend(callers.map(|(serial, name)| (serial, Timer::Gone(name.address))));
    }

    fn hold(&mut self, inventory: &Inventory, serial: u64, address: SocketAddr) {
        let Some(caller) = self.callers.get_mut(&serial) else { return };
        let surplus = if caller.has_room() { None } else { caller.least_needed() };
        caller.held.insert(address, Vec::new());
        caller.oldest_first.push_back(address);
        caller.released.remove(&address);
        self.forget_release(serial, address);
        if let Some(surplus) = surplus {
            self.release(serial, surplus);
        }
        self.supply(inventory, serial, Stage::Dialled.of(address));
    }

    /// Adds a cluster to a destination that the caller holds, with the one that follows it.
    fn supply(&mut self, inventory: &Inventory, serial: u64, name: DestinationName) {
        let Some(caller) = self.callers.get_mut(&serial) else { return };
        let Some(stages) = caller.held.get_mut(&name.address) else { return };
        let is_lookup = matches!(name.stage, Stage::Lookup(_));
        if stages.contains(&name.stage) || (is_lookup && stages.len() >= MAX_NAMES_OF_ONE) {
            return;
        }
        stages.push(name.stage);
        let cluster = self.directory.watch(inventory, &caller.proxy, name);
        if is_lookup {
            self.new_timers.push((serial, Timer::Lookup(name)));
        }
        if let Some(stage) = next_stage(&cluster) {
            self.supply(inventory, serial, stage.of(name.address));
        }
    }

    fn release(&mut self, serial: u64, address: SocketAddr) {
        let Some(caller) = self.callers.get_mut(&serial) else { return };
        if caller.released.contains(&address) {
            return;
        }
        if caller.released.len() < MAX_RELEASED {
            caller.released.insert(address);
            self.released.entry(address.ip()).or_default().insert((address.port(), serial));
        }
        let Some(stages) = caller.held.remove(&address) else {
            // It may hold it from an earlier stream.
            return withdraw_from(&caller.proxy, Stage::Dialled.of(address));
        };
        if let Some(place) = caller.oldest_first.iter().position(|held| *held == address) {
            caller.oldest_first.remove(place);
        }
        stages.iter().for_each(|stage| withdraw_from(&caller.proxy, stage.of(address)));
        stages.into_iter().for_each(|stage| self.directory.unwatch(&caller.proxy, stage.of(address)));
    }

    fn withdraw(&mut self, serial: u64, name: DestinationName) {
        let Some(caller) = self.callers.get_mut(&serial) else { return };
        let Some(stages) = caller.held.get_mut(&name.address) else { return };
        stages.retain(|stage| *stage != name.stage);
        withdraw_from(&caller.proxy, name);
        self.directory.unwatch(&caller.proxy, name);
    }

    fn forget_release(&mut self, serial: u64, address: SocketAddr) {
        let Some(callers) = self.released.get_mut(&address.ip()) else { return };
        callers.remove(&(address.port(), serial));
        if callers.is_empty() {
            self.released.remove(&address.ip());
        }
    }
}

impl Caller {
    fn new(proxy: &Arc<Proxy>) -> Self {
        Self { proxy: proxy.clone(), held: BTreeMap::new(), oldest_first: VecDeque::new(), released: BTreeSet::new() }
    }

    fn has_room(&self) -> bool {
        self.held.len() < MAX_HELD
    }

    /// An open TCP connection outlives its cluster, while one of HTTP needs it for every request.
    fn least_needed(&self) -> Option<SocketAddr> {
        let is_tcp = |address: &&SocketAddr| self.held.get(address).is_some_and(|it| !it.contains(&Stage::Http));
        self.oldest_first.iter().find(is_tcp).or(self.oldest_first.front()).copied()
    }
}

fn withdraw_from(proxy: &Proxy, name: DestinationName) {
    proxy.supply(Resource::new(&name.to_string(), Vec::new()));
}

fn is_owned(inventory: &Inventory, address: IpAddr) -> bool {
    !matches!(inventory.addresses.owner(address, |_| true), Owner::Nobody)
}

#[cfg(test)]
mod tests;
