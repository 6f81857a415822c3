//! What is read from stores. Replicas send these types to each other.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use rbacd_policy::{Catalog, Labels, Name, Workload};
use serde::{Deserialize, Serialize};

use crate::{CallOutcome, Sighting};

/// How far a reader has come in each store, by the store's id.
pub type Cursor = BTreeMap<String, u64>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selection {
    /// `None` is all of them.
    pub namespaces: Option<BTreeSet<String>>,
    pub workload: Option<Name>,
    pub outcome: Option<CallOutcome>,
    /// Only what was last seen this recently.
    pub since_seconds: Option<u32>,
    /// Only the calls that were seen last.
    pub limit: Option<usize>,
    /// Only what has come since, and counted from there.
    pub after: Option<Cursor>,
}

impl Selection {
    pub(crate) fn admits_workload(&self, name: &Name) -> bool {
        self.workload.as_ref().is_none_or(|wanted| wanted == name)
            && self.namespaces.as_ref().is_none_or(|wanted| wanted.contains(&*name.namespace))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Tally {
    pub count: u64,
    pub first_seen: Timestamp,
    pub last_seen: Timestamp,
}

impl Tally {
    pub(crate) fn at(now: Timestamp, count: u64) -> Self {
        Self { count, first_seen: now, last_seen: now }
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.first_seen = self.first_seen.min(other.first_seen);
        self.last_seen = self.last_seen.max(other.last_seen);
    }
}

/// Sums the tallies of equal keys.
pub(crate) fn summed<K: Ord>(entries: impl IntoIterator<Item = (K, Tally)>) -> BTreeMap<K, Tally> {
    let mut sums = BTreeMap::<K, Tally>::new();
    for (key, tally) in entries {
        sums.entry(key).and_modify(|sum| sum.add(tally)).or_insert(tally);
    }
    sums
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Evidence {
    /// A workload is here once for each store that knows it.
    pub(crate) files: Vec<File>,
    /// Dropped requests of which not even the workload is known any more.
    pub(crate) lost: u64,
    pub(crate) collected_since: Timestamp,
    pub cursor: Cursor,
    /// The selection's limit left something out.
    pub truncated: bool,
}

/// About one workload.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct File {
    pub workload: Name,
    pub labels: Arc<Labels>,
    pub dropped: u64,
    pub records: Vec<(Arc<Sighting>, Tally)>,
}

/// How far an answer can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Coverage {
    /// From this time on, every replica that answered was listening.
    pub collected_since: Timestamp,
    /// Requests that were reported and not kept.
    pub dropped: u64,
}

impl Evidence {
    pub fn merge(&mut self, other: Self) {
        self.files.extend(other.files);
        self.lost = self.lost.saturating_add(other.lost);
        self.collected_since = self.collected_since.max(other.collected_since);
        self.cursor.extend(other.cursor);
        self.truncated |= other.truncated;
    }

    pub fn coverage(&self) -> Coverage {
        self.coverage_of(&self.files)
    }

    pub(crate) fn coverage_of<'a>(&self, files: impl IntoIterator<Item = &'a File>) -> Coverage {
        let dropped = files.into_iter().map(|file| file.dropped).fold(self.lost, u64::saturating_add);
        Coverage { collected_since: self.collected_since, dropped }
    }
}

impl File {
    /// A Pod that is gone still stands for the one that has replaced it.
    pub fn workload(&self, catalog: &Catalog) -> Workload {
        match catalog.workload(&self.workload) {
            Some(known) => Workload::clone(known),
            None => Workload::described(self.workload.clone(), Labels::clone(&self.labels)),
        }
    }
}
