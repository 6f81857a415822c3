//! The addresses that every ztunnel holds, in the order of their last changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound::{Excluded, Unbounded},
    sync::Arc,
};

use rbacd_policy::Name;
use rbacd_xds::Resource;

/// Counts the directory's changes. A stream's place in it is one such number.
pub(crate) type Serial = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    Pod,
    Service,
}

pub(crate) type Key = (Name, Subject);

#[derive(PartialEq)]
pub(crate) struct Listing {
    pub resource: Resource,
    /// Of a Pod that lists policies: the node whose ztunnel must hold them first.
    pub guarded_on: Option<Box<str>>,
    /// Of a Pod: the Services that select it.
    pub services: Vec<Name>,
}

pub(crate) struct Entry {
    pub key: Key,
    /// Of its resource.
    pub name: Arc<str>,
    /// `None` is a removal.
    pub listing: Option<Listing>,
}

#[derive(Default)]
pub(crate) struct Directory {
    last: Serial,
    serials: BTreeMap<Key, Serial>,
    /// Only the last change of each.
    log: BTreeMap<Serial, Entry>,
    removals: BTreeSet<Serial>,
}

impl Directory {
    pub fn last(&self) -> Serial {
        self.last
    }

    pub fn get(&self, key: &Key) -> Option<&Listing> {
        self.log.get(self.serials.get(key)?)?.listing.as_ref()
    }

    pub fn after(&self, serial: Serial) -> impl Iterator<Item = (Serial, &Entry)> {
        self.log.range((Excluded(serial), Unbounded)).map(|(serial, entry)| (*serial, entry))
    }

    pub fn keys_in(&self, namespace: &str) -> Vec<Key> {
        let from = self.serials.range((Name::new(namespace, ""), Subject::Pod)..).map(|(key, _)| key);
        from.take_while(|(name, _)| *name.namespace == *namespace).cloned().collect()
    }

    pub fn namespaces(&self) -> BTreeSet<Arc<str>> {
        self.serials.keys().map(|(name, _)| name.namespace.clone()).collect()
    }

    pub fn set(&mut self, key: Key, listing: Option<Listing>) {
        let old = self.get(&key);
        let Some(named) = listing.as_ref().or(old).filter(|_| old != listing.as_ref()) else { return };
        let name = named.resource.name.clone();
        self.last += 1;
        if let Some(earlier) = self.serials.insert(key.clone(), self.last) {
            self.log.remove(&earlier);
            self.removals.remove(&earlier);
        }
        if listing.is_none() {
            self.removals.insert(self.last);
        }
        self.log.insert(self.last, Entry { key, name, listing });
    }

    /// Call it with a serial that every stream has passed. A new stream tells what it holds instead.
    pub fn forget_removals_up_to(&mut self, passed: Serial) {
        for serial in self.removals.extract_if(..=passed, |_| true) {
            self.log.remove(&serial).and_then(|entry| self.serials.remove(&entry.key));
        }
    }
}
