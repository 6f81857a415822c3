//! What is read from stores. Replicas send these types to each other.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use rbacd_policy::{Catalog, Labels, Name, Workload};
use serde::{Deserialize, Serialize};

use crate::{Filter, Grouping, Origin, Sighting};

/// How far a reader has come in each store, by the store's id.
pub type Cursor = BTreeMap<String, u64>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selection {
    /// `None` is all of them.
    pub namespaces: Option<BTreeSet<String>>,
    /// A workload, or the owner of some.
    pub workload: Option<Name>,
    /// The present workloads of that name. Records of earlier releases name no owner.
    pub members: BTreeSet<Name>,
    pub filter: Filter,
    /// What the limit counts.
    pub grouping: Grouping,
    /// Only what was last seen this recently.
    pub since_seconds: Option<u32>,
    /// Only the calls that were seen last.
    pub limit: Option<usize>,
    /// Only what has come since, and counted from there.
    pub after: Option<Cursor>,
    /// Also the counts of requests that passed a dry-run DENY without a match.
    pub with_routine: bool,
}

impl Selection {
    pub(crate) fn admits_workload(&self, name: &Name, owner: Option<&Name>) -> bool {
        let is_named = |wanted| wanted == name || Some(wanted) == owner || self.members.contains(name);
        self.workload.as_ref().is_none_or(is_named) && self.admits_namespace(&name.namespace)
    }

    pub(crate) fn admits_namespace(&self, namespace: &str) -> bool {
        self.namespaces.as_ref().is_none_or(|wanted| wanted.contains(namespace))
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
    /// A connection or stream counts by one of its reports. Without that one, it is still there.
    pub(crate) fn at_least_one(self) -> Self {
        Self { count: self.count.max(1), ..self }
    }

    pub(crate) fn add(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.first_seen = self.first_seen.min(other.first_seen);
        self.last_seen = self.last_seen.max(other.last_seen);
    }
}

/// The requests of one row.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Counted {
    #[serde(flatten)]
    pub tally: Tally,
    #[serde(default)]
    pub latest: Origin,
    /// Others had another origin.
    #[serde(default)]
    pub varies: bool,
}

impl Counted {
    pub fn at(now: Timestamp, count: u64, latest: Origin) -> Self {
        Self { tally: Tally { count, first_seen: now, last_seen: now }, latest, varies: false }
    }

    pub fn add(&mut self, other: &Self) {
        self.varies |= other.varies || self.latest != other.latest;
        if other.tally.last_seen >= self.tally.last_seen {
            self.latest = other.latest.clone();
        }
        self.tally.add(other.tally);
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
    #[serde(default)]
    pub(crate) lost_beside: u64,
    pub(crate) losses: Vec<Loss>,
    /// What was last seen before this is left out.
    pub(crate) window_start: Timestamp,
    /// When the oldest and the youngest of the stores began.
    pub(crate) first_start: Timestamp,
    pub(crate) last_start: Timestamp,
    /// What the replicas hear outlasts them.
    pub(crate) is_saved: bool,
    pub cursor: Cursor,
    /// The selection's limit left something out.
    pub truncated: bool,
    /// Some workload of the selection has reported, if only what the filter leaves out.
    #[serde(default)]
    pub has_reporter: bool,
}

/// About one workload.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct File {
    pub workload: Name,
    pub owner: Option<Name>,
    pub labels: Arc<Labels>,
    #[serde(flatten)]
    pub missing: Missing,
    pub records: Vec<(Arc<Sighting>, Counted)>,
}

/// Requests that were reported and not kept.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Missing {
    pub dropped: u64,
    /// Further ones, which could have changed the answer of no dry run.
    pub dropped_beside: u64,
}

impl Missing {
    pub fn add(&mut self, other: Self) {
        self.dropped = self.dropped.saturating_add(other.dropped);
        self.dropped_beside = self.dropped_beside.saturating_add(other.dropped_beside);
    }

    pub fn all(self) -> u64 {
        self.dropped.saturating_add(self.dropped_beside)
    }
}

/// How far an answer can be trusted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Coverage {
    /// The answer has what was reported from this time on, but for the gaps below.
    pub collected_since: Timestamp,
    /// Requests that were reported and not kept.
    pub dropped: u64,
    pub losses: Vec<Loss>,
}

/// A time of which reports may be missing. Nobody knows how many, or whose.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Loss {
    pub cause: LossCause,
    pub since: Timestamp,
    pub until: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LossCause {
    /// A replica ended without saving.
    Crashed,
    /// A record was deleted to make room.
    Evicted,
    /// A record is damaged, or of a newer release.
    Unreadable,
    /// A replica started while records could not be kept.
    NotStored,
}

impl Evidence {
    pub fn merge(&mut self, other: Self) {
        self.files.extend(other.files);
        self.lost = self.lost.saturating_add(other.lost);
        self.lost_beside = self.lost_beside.saturating_add(other.lost_beside);
        self.losses.extend(other.losses);
        self.window_start = self.window_start.max(other.window_start);
        self.first_start = self.first_start.min(other.first_start);
        self.last_start = self.last_start.max(other.last_start);
        self.is_saved &= other.is_saved;
        self.cursor.extend(other.cursor);
        self.truncated |= other.truncated;
        self.has_reporter |= other.has_reporter;
    }

    pub fn add_loss(&mut self, loss: Loss) {
        self.losses.push(loss);
    }

    /// The records of replicas that have ended cannot be had.
    pub fn mark_unsaved(&mut self) {
        self.is_saved = false;
    }

    pub fn workloads(&self) -> impl Iterator<Item = &Name> {
        self.files.iter().map(|file| &file.workload)
    }

    /// For the rows of earlier releases.
    pub fn add_owners(&mut self, catalog: &Catalog) {
        for file in self.files.iter_mut().filter(|file| file.owner.is_none()) {
            file.owner = catalog.workload(&file.workload).map(|workload| workload.owner_name());
        }
    }

    /// As it was when it reported.
    pub fn reporter(&self, name: &Name) -> Option<Workload> {
        let file = self.files.iter().find(|file| file.workload == *name)?;
        Some(Workload::described(name.clone(), Labels::clone(&file.labels)))
    }

    pub fn coverage(&self) -> Coverage {
        let mut missing = Missing { dropped: self.lost, dropped_beside: self.lost_beside };
        self.files.iter().for_each(|file| missing.add(file.missing));
        Coverage { dropped: missing.all(), ..self.dry_run_coverage(&self.files) }
    }

    /// Counts only the dropped requests that a dry run might have judged otherwise.
    pub(crate) fn dry_run_coverage<'a>(&self, files: impl IntoIterator<Item = &'a File>) -> Coverage {
        let (mut dropped, mut predates_a_replica) = (self.lost, false);
        for file in files {
            dropped = dropped.saturating_add(file.missing.dropped);
            predates_a_replica |= file.records.iter().any(|(_, counted)| counted.tally.first_seen < self.last_start);
        }
        let mut losses = self.losses.clone();
        // The youngest replica may have replaced one that heard the other half of that time.
        if !self.is_saved && predates_a_replica && self.first_start < self.last_start {
            losses.push(Loss { cause: LossCause::NotStored, since: self.first_start, until: self.last_start });
        }
        losses.retain(|loss| loss.until >= self.window_start);
        losses.sort_by_key(|loss| (loss.since, loss.until));
        losses.dedup();
        let start = if self.is_saved { self.first_start } else { self.last_start };
        Coverage { collected_since: start.max(self.window_start), dropped, losses }
    }
}

impl File {
    /// A Pod that is gone still stands for the one that has replaced it.
    pub fn workload(&self, catalog: &Catalog) -> Workload {
        if let Some(known) = catalog.workload(&self.workload) {
            return Workload::clone(known);
        }
        let mut gone = Workload::described(self.workload.clone(), Labels::clone(&self.labels));
        let gateway = gone.gateway().and_then(|name| catalog.waypoint(&Name::new(&gone.name.namespace, name)));
        if let Some(waypoint) = gateway.and_then(|gateway| gateway.waypoint.as_ref()) {
            gone.service_account.clone_from(&waypoint.service_account);
        }
        gone
    }
}
