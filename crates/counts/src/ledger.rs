//! The counts of one namespace's rules.
//!
//! Merging two ledgers takes the earliest start and the latest of all else, so it can be repeated in any order.
//! Only `unsaved` adds up, and it is one replica's alone.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use rbacd_policy::{AuthorizationPolicy, Rule};
use serde::{Deserialize, Serialize};

use crate::{
    Hit, Use,
    key::{Key, keys},
};

/// A time that moves by more than this is saved at once.
const NEWS: SignedDuration = SignedDuration::from_hours(1);
/// A record that is older has missed whatever happened since.
const LONGEST_ABSENCE: SignedDuration = SignedDuration::from_hours(2);
/// How long the count of an absent rule is kept. This replica may be the one that has yet to hear of it.
const GRACE: SignedDuration = SignedDuration::from_mins(10);
/// How long after an edit a late report may be from a proxy that had not heard of it.
const LONGEST_DELAY: SignedDuration = SignedDuration::from_hours(1);
/// For an edit to reach a proxy that keeps up.
const DELIVERY: SignedDuration = SignedDuration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    policies: BTreeMap<Arc<str>, PolicyCounts>,
    /// To within `NEWS`, the last time at which a server was counting.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    attended: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct PolicyCounts {
    /// The rules as they stand. Empty once the policy is gone.
    order: Vec<Key>,
    rules: BTreeMap<Key, RuleCount>,
    /// When the rule at each index took the place of another, or moved there.
    #[serde(skip)]
    placed: Vec<Option<Timestamp>>,
    /// When it last lost a rule.
    #[serde(skip)]
    shrunk: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RuleCount {
    /// When a proxy that counts first held it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub began: Option<Timestamp>,
    /// The last time at which it was absent, or a use would have gone unseen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gap: Option<Timestamp>,
    /// The last time at which traffic was counted that may have been its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub doubt: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_used: Option<Timestamp>,
    /// As the stored record had it.
    #[serde(skip_serializing_if = "is_zero")]
    pub requests: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub unsaved: u64,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

/// How soon a ledger should be saved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Change {
    #[default]
    None,
    Routine,
    /// Losing it could make a rule look unused.
    News,
}

/// The time that a report covers.
#[derive(Clone, Copy)]
pub struct Window {
    pub start: Timestamp,
    pub received: Timestamp,
    /// It was held up, so its proxy may have been cut off.
    pub is_late: bool,
    /// Its proxy has yet to acknowledge an edit of the policies that it names.
    pub is_behind: bool,
}

impl Window {
    fn follows(&self, edit: Timestamp) -> bool {
        let may_have_missed = self.is_late && self.received.duration_since(edit) < LONGEST_DELAY;
        self.start.duration_since(edit) > DELIVERY && !self.is_behind && !may_have_missed
    }
}

impl RuleCount {
    /// Since when every use has been seen.
    pub fn since(&self) -> Option<Timestamp> {
        self.began.and(self.began.max(self.gap).max(self.doubt))
    }

    fn merge(&mut self, other: &Self) {
        self.began = self.began.into_iter().chain(other.began).min();
        self.gap = self.gap.max(other.gap);
        self.doubt = self.doubt.max(other.doubt);
        self.last_used = self.last_used.max(other.last_used);
        self.requests = self.requests.max(other.requests);
        self.unsaved = self.unsaved.saturating_add(other.unsaved);
    }

    fn begin(&mut self, time: Timestamp) -> Change {
        if self.began.is_some() {
            return Change::None;
        }
        self.began = Some(time);
        Change::News
    }
}

fn advance(time: &mut Option<Timestamp>, to: Timestamp) -> Change {
    let change = match *time {
        Some(before) if before >= to => return Change::None,
        Some(before) if to.duration_since(before) < NEWS => Change::Routine,
        _ => Change::News,
    };
    *time = Some(to);
    change
}

impl PolicyCounts {
    fn count(&mut self, index: usize) -> Option<&mut RuleCount> {
        Some(self.rules.entry(self.order.get(index)?.clone()).or_default())
    }

    /// `before` is the order that proxies may have counted by until `now`.
    fn note_moves(&mut self, before: &[Key], now: Timestamp) {
        let known: HashSet<&Key> = before.iter().collect();
        self.placed.resize(self.order.len(), None);
        for (index, (key, placed)) in self.order.iter().zip(&mut self.placed).enumerate() {
            match before.get(index) {
                Some(old) if old == key => {}
                None if !known.contains(key) => *placed = self.shrunk,
                _ => *placed = Some(now),
            }
        }
        if before.len() > self.order.len() {
            self.shrunk = Some(now);
        }
    }

    /// The edit since which `index` has meant what it does now.
    fn edited(&self, index: usize) -> Option<Timestamp> {
        self.placed.get(index).copied().unwrap_or(self.shrunk)
    }

    fn doubt_placed_since(&mut self, edit: Timestamp, now: Timestamp) -> Change {
        let mut change = Change::None;
        for (key, _) in self.order.iter().zip(&self.placed).filter(|(_, placed)| **placed >= Some(edit)) {
            change = change.max(advance(&mut self.rules.entry(key.clone()).or_default().doubt, now));
        }
        change
    }
}

impl Ledger {
    pub fn is_empty(&self) -> bool {
        self.policies.values().all(|policy| policy.order.is_empty() && policy.rules.is_empty())
    }

    /// Of a policy that was there when the server started.
    pub fn load(&mut self, policy: &AuthorizationPolicy) {
        let order = keys(policy);
        let counts = PolicyCounts { placed: vec![None; order.len()], order, ..PolicyCounts::default() };
        self.policies.insert(policy.meta.name.name.clone(), counts);
    }

    /// `policy` is `None` once it is deleted, or no longer an enforced ALLOW.
    pub fn edit(&mut self, name: &Arc<str>, policy: Option<&AuthorizationPolicy>, now: Timestamp) -> Change {
        let (counts, order) = (self.policies.entry(name.clone()).or_default(), policy.map(keys).unwrap_or_default());
        if counts.order == order {
            return Change::None;
        }
        let before = std::mem::replace(&mut counts.order, order);
        counts.note_moves(&before, now);
        let mut kept: HashMap<Key, RuleCount> =
            before.into_iter().map(|key| (key.clone(), counts.rules.remove(&key).unwrap_or_default())).collect();
        let absent_until_now = RuleCount { gap: Some(now), ..RuleCount::default() };
        for key in &counts.order {
            counts.rules.entry(key.clone()).or_default().merge(&kept.remove(key).unwrap_or(absent_until_now));
        }
        Change::Routine
    }

    /// A proxy that counts has held the policy since `time`, or since the rule was written.
    pub fn begin(&mut self, name: &str, time: Timestamp) -> Change {
        let Some(counts) = self.policies.get_mut(name) else { return Change::None };
        (0..counts.order.len()).filter_map(|index| Some(counts.count(index)?.begin(time))).max().unwrap_or_default()
    }

    /// Until `time`, a use of the rules that `is_unseen` picks would not have been counted.
    pub fn interrupt(
        &mut self,
        policy: &AuthorizationPolicy,
        is_unseen: impl Fn(&Rule) -> bool,
        time: Timestamp,
    ) -> Change {
        self.change_each(policy, is_unseen, |count| advance(&mut count.gap, time))
    }

    /// Any of the rules that `may_be_used` picks may be what keeps a connection open.
    pub fn doubt(
        &mut self,
        policy: &AuthorizationPolicy,
        may_be_used: impl Fn(&Rule) -> bool,
        now: Timestamp,
    ) -> Change {
        self.change_each(policy, may_be_used, |count| advance(&mut count.doubt, now))
    }

    fn change_each(
        &mut self,
        policy: &AuthorizationPolicy,
        is_picked: impl Fn(&Rule) -> bool,
        change: impl Fn(&mut RuleCount) -> Change,
    ) -> Change {
        let Some(counts) = self.policies.get_mut(&policy.meta.name.name) else { return Change::None };
        let picked = policy.rules.iter().enumerate().filter(|(_, rule)| is_picked(rule));
        picked.filter_map(|(index, _)| counts.count(index).map(&change)).max().unwrap_or_default()
    }

    /// The edit that a proxy must have acknowledged for `hit` to be about the rule that has its index now.
    pub fn edited(&self, hit: &Hit) -> Option<Timestamp> {
        self.policies.get(&hit.policy.name).filter(|_| hit.digest.is_none())?.edited(hit.index)
    }

    /// `None` if the hit names the text of a rule that `policy` no longer has.
    pub fn record(&mut self, policy: &AuthorizationPolicy, hit: &Hit, window: Window) -> Option<Change> {
        let (counts, now) = (self.policies.get_mut(&hit.policy.name)?, window.received);
        let index = match hit.digest {
            Some(digest) if policy.rules.get(hit.index).is_some_and(|rule| rule.digest == digest) => hit.index,
            Some(digest) => policy.rules.iter().position(|rule| rule.digest == digest)?,
            None => match counts.edited(hit.index).filter(|edit| !window.follows(*edit)) {
                Some(edit) => return Some(counts.doubt_placed_since(edit, now)),
                None => hit.index,
            },
        };
        let count = counts.count(index)?;
        if let Use::Admitted(requests) = hit.used {
            count.unsaved = count.unsaved.saturating_add(requests);
        }
        Some(advance(&mut count.last_used, now).max(Change::Routine))
    }

    /// Of each of the policy's rules, in order.
    pub fn counts(&self, policy: &AuthorizationPolicy) -> Vec<RuleCount> {
        let rules = self.policies.get(&policy.meta.name.name).map(|counts| &counts.rules);
        keys(policy).iter().map(|key| rules.and_then(|rules| rules.get(key)).copied().unwrap_or_default()).collect()
    }

    /// A server is counting.
    pub fn attend(&mut self, now: Timestamp) -> Change {
        if self.is_empty() || self.attended.is_some_and(|last| now.duration_since(last) < NEWS) {
            return Change::None;
        }
        self.attended = Some(now);
        Change::Routine
    }

    /// Of a stored record. Nothing is known of the time from its last save until the reader's `start`, if that was long.
    pub fn note_absence(&mut self, start: Timestamp) {
        if self.attended.is_some_and(|last| start.duration_since(last) > LONGEST_ABSENCE) {
            for count in self.policies.values_mut().flat_map(|policy| policy.rules.values_mut()) {
                count.gap = count.gap.max(Some(start));
            }
        }
    }

    /// Keeps its own order of rules.
    pub fn merge(&mut self, other: &Self) {
        self.attended = self.attended.max(other.attended);
        for (name, theirs) in &other.policies {
            let ours = self.policies.entry(name.clone()).or_default();
            theirs.rules.iter().for_each(|(key, count)| ours.rules.entry(key.clone()).or_default().merge(count));
        }
    }

    /// Takes over from the record of an earlier server. Proxies may still count by the order that it had.
    pub fn resume(&mut self, earlier: &Self, now: Timestamp) {
        self.merge(earlier);
        for (name, ours) in &mut self.policies {
            if let Some(theirs) = earlier.policies.get(name).filter(|theirs| !theirs.order.is_empty()) {
                ours.note_moves(&theirs.order, now);
            }
        }
    }

    /// Forgets the rules and policies that are gone. Tells whether some of them must be kept for now.
    pub fn prune(&mut self, now: Timestamp) -> bool {
        let is_recent = |time: Option<Timestamp>| time.is_some_and(|time| now.duration_since(time) < GRACE);
        self.policies.retain(|_, counts| {
            let present: HashSet<&Key> = counts.order.iter().collect();
            counts.rules.retain(|key, count| present.contains(key) || is_recent(count.since().max(count.last_used)));
            !counts.order.is_empty() || !counts.rules.is_empty() || is_recent(counts.shrunk)
        });
        self.attended.take_if(|_| self.policies.is_empty());
        self.policies.values().any(|counts| counts.rules.len() > counts.order.len() || is_recent(counts.shrunk))
    }

    /// What the stored record holds once this ledger is saved.
    pub(crate) fn settled(&self) -> Self {
        let mut settled = self.clone();
        for count in settled.policies.values_mut().flat_map(|policy| policy.rules.values_mut()) {
            count.requests = count.requests.saturating_add(std::mem::take(&mut count.unsaved));
        }
        settled
    }

    /// `saved` is the copy of this ledger that has been stored.
    pub fn mark_saved(&mut self, saved: &Self) {
        for (name, theirs) in &saved.policies {
            let Some(ours) = self.policies.get_mut(name) else { continue };
            for (key, stored) in &theirs.rules {
                let Some(count) = ours.rules.get_mut(key) else { continue };
                count.requests = count.requests.max(stored.requests.saturating_add(stored.unsaved));
                count.unsaved = count.unsaved.saturating_sub(stored.unsaved);
            }
        }
    }
}
