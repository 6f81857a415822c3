//! The Leases as the watch shows them, and which have lapsed.
//!
//! Time is counted in this replica's own renewals as they come back from the watch. So clocks need not agree, and an
//! outage of the API makes nobody look dead.

use std::{collections::BTreeMap, time::Duration};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use kube::{ResourceExt, runtime::watcher::Event};
use tokio::time::Instant;

use super::Member;

pub const RENEWAL_INTERVAL: Duration = Duration::from_secs(3);
pub(super) const LAPSES_AFTER: u32 = 4;
const ABANDONED_AFTER: u32 = 20;
/// At first sight, a Lease that was renewed longer ago than this has lapsed, whatever the clocks say.
const LONG_AGO: SignedDuration = SignedDuration::from_secs(60);

pub(super) struct Roster {
    own_lease: String,
    /// With the number of renewals that each has missed.
    leases: BTreeMap<String, (Lease, u32)>,
    relisted: Vec<String>,
    last_beat: Option<Instant>,
    pub is_listed: bool,
}

impl Roster {
    pub fn new(own_lease: String) -> Self {
        Self { own_lease, leases: BTreeMap::new(), relisted: Vec::new(), last_beat: None, is_listed: false }
    }

    pub fn observe(&mut self, event: Event<Lease>, now: Instant) {
        match event {
            Event::Init => self.relisted.clear(),
            Event::InitApply(lease) => {
                self.relisted.push(lease.name_any());
                self.put(lease);
            }
            Event::InitDone => {
                self.leases.retain(|name, _| self.relisted.contains(name));
                self.is_listed = true;
            }
            Event::Apply(lease) => {
                let is_due = self.last_beat.is_none_or(|last| now - last > RENEWAL_INTERVAL / 2);
                if lease.name_any() == self.own_lease && is_due {
                    self.last_beat = Some(now);
                    self.leases.values_mut().for_each(|(_, missed)| *missed = missed.saturating_add(1));
                }
                self.put(lease);
            }
            Event::Delete(lease) => _ = self.leases.remove(&lease.name_any()),
        }
    }

    pub fn put(&mut self, lease: Lease) {
        let renewed = lease.spec.as_ref().and_then(|spec| spec.renew_time.as_ref());
        let missed = match self.leases.get(&lease.name_any()) {
            Some((known, missed)) if known.spec == lease.spec => *missed,
            None if renewed.is_none_or(|time| Timestamp::now().duration_since(time.0) > LONG_AGO) => LAPSES_AFTER,
            _ => 0,
        };
        self.leases.insert(lease.name_any(), (lease, missed));
    }

    /// With its holder, unless it has lapsed.
    pub fn get(&self, name: &str) -> Option<(&Lease, Option<&str>)> {
        let (lease, missed) = self.leases.get(name)?;
        let holder = lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref());
        Some((lease, holder.filter(|holder| !holder.is_empty() && *missed < LAPSES_AFTER)))
    }

    /// The other replicas that live.
    pub fn others(&self) -> impl Iterator<Item = Member> {
        let live = self.leases.iter().filter(|(name, (_, missed))| **name != self.own_lease && *missed < LAPSES_AFTER);
        live.filter_map(|(_, (lease, _))| Member::of(lease))
    }

    pub fn abandoned(&self) -> Option<&Lease> {
        self.leases.values().find(|(_, missed)| *missed >= ABANDONED_AFTER).map(|(lease, _)| lease)
    }
}
