//! The rows of one workload.

use std::{cmp::Reverse, collections::HashMap, sync::Arc};

use jiff::Timestamp;
use rbacd_policy::{Labels, Name};
use strum::EnumCount;

use super::dropped::Dropped;
use crate::{Kind, Sighting, evidence::Counted};

/// Fewer paths than this are not merged, since their common start would say too little about them.
const MIN_MERGED: usize = 16;
const MAX_MERGE_DEPTH: usize = 6;

#[derive(Clone, Default)]
pub(super) struct Ledger {
    pub owner: Option<Name>,
    pub labels: Arc<Labels>,
    pub last_heard: Timestamp,
    pub dropped: Dropped,
    /// By kind.
    pools: [Pool; Kind::COUNT],
}

#[derive(Clone, Default)]
struct Pool(HashMap<Arc<Sighting>, Counted>);

impl Ledger {
    pub fn len(&self) -> usize {
        self.pools.iter().map(|pool| pool.0.len()).sum()
    }

    pub fn len_of(&self, kind: Kind) -> usize {
        self.pools[kind as usize].0.len()
    }

    pub fn bears_on_dry_runs(&self) -> bool {
        self.len_of(Kind::Tried) + self.len_of(Kind::WouldAllow) > 0
    }

    pub fn rows(&self) -> impl Iterator<Item = (&Arc<Sighting>, &Counted)> {
        self.pools.iter().flat_map(|pool| &pool.0)
    }

    /// Returns the row's own copy of the sighting.
    pub fn add(&mut self, sighting: Sighting, counted: Counted) -> Arc<Sighting> {
        self.pools[sighting.kind() as usize].merge(Arc::new(sighting), counted)
    }

    pub fn expire(&mut self, oldest: Timestamp) {
        self.pools.iter_mut().for_each(|pool| pool.0.retain(|_, counted| counted.tally.last_seen >= oldest));
        self.dropped.expire(oldest);
    }

    /// Merges paths that start alike, and then drops the oldest rows. Returns how many decisions those stood for.
    pub fn shrink(&mut self, kind: Kind, quota: usize) -> u64 {
        let pool = &mut self.pools[kind as usize];
        if pool.0.len() <= quota {
            return 0;
        }
        let slashes = |row: &Arc<Sighting>| row.call.path.as_ref().map_or(0, |path| path.matches('/').count());
        let most_slashes = pool.0.keys().map(slashes).max().unwrap_or(0);
        for depth in (0..most_slashes.min(MAX_MERGE_DEPTH + 1)).rev() {
            if pool.0.len() > quota.max(MIN_MERGED - 1) {
                pool.merge_paths(depth, quota);
            }
        }
        let mut dropped = 0;
        // Without a routine row there is less evidence, but nothing that it would have warned of.
        for Counted { tally, .. } in pool.take_oldest(quota).into_iter().filter(|_| kind != Kind::Routine) {
            let count = tally.at_least_one().count;
            self.dropped.merge(Dropped::of(kind, count, tally.last_seen));
            dropped += count;
        }
        dropped
    }
}

impl Pool {
    /// Leaves `quota` rows.
    fn take_oldest(&mut self, quota: usize) -> Vec<Counted> {
        let mut ages =
            Vec::from_iter(self.0.iter().map(|(row, counted)| (Reverse(counted.tally.last_seen), Arc::as_ptr(row))));
        if ages.len() <= quota {
            return Vec::new();
        }
        let youngest_to_go = *ages.select_nth_unstable(quota).1;
        let old =
            self.0.extract_if(|row, counted| (Reverse(counted.tally.last_seen), Arc::as_ptr(row)) >= youngest_to_go);
        let old = old.map(|(_, counted)| counted).collect();
        self.0.shrink_to(2 * quota);
        old
    }

    /// The rows that share a caller and the start of a path with enough others. A scan mostly has none, so nothing is copied.
    fn mergeable(&self, depth: usize) -> Vec<&Arc<Sighting>> {
        let mut rows = Vec::new();
        for row in self.0.keys() {
            rows.extend(path_start(depth, row).map(|start| ((row.call.source_ip, start, &row.call.caller), row)));
        }
        rows.sort_unstable_by_key(|(family, _)| *family);
        let families = rows.chunk_by(|a, b| a.0 == b.0).filter(|family| family.len() >= MIN_MERGED);
        families.flatten().map(|(_, row)| *row).collect()
    }

    fn merge_paths(&mut self, depth: usize, quota: usize) {
        let mut families = HashMap::<Sighting, Vec<Arc<Sighting>>>::new();
        for row in self.mergeable(depth) {
            if let Some(parent) = cut_to(depth, row) {
                families.entry(parent).or_default().push(row.clone());
            }
        }
        let mut families: Vec<_> = families.into_iter().filter(|(_, members)| members.len() >= MIN_MERGED).collect();
        families.sort_by_key(|(_, members)| Reverse(members.len()));
        for (parent, members) in families {
            if self.0.len() <= quota {
                return;
            }
            let tallies: Vec<Counted> = members.iter().filter_map(|member| self.0.remove(member)).collect();
            let parent = Arc::new(parent);
            tallies.into_iter().for_each(|tally| drop(self.merge(parent.clone(), tally)));
        }
    }

    fn merge(&mut self, sighting: Arc<Sighting>, counted: Counted) -> Arc<Sighting> {
        let row = self.0.entry(sighting);
        let own = row.key().clone();
        row.and_modify(|sum| sum.add(&counted)).or_insert(counted);
        own
    }
}

/// `depth` segments of the path and the slash after them. `None` if it has no more than that.
fn path_start(depth: usize, sighting: &Sighting) -> Option<&str> {
    let path = sighting.call.path.as_ref()?;
    path.match_indices('/').nth(depth).map(|(slash, _)| &path[..=slash])
}

fn cut_to(depth: usize, sighting: &Sighting) -> Option<Sighting> {
    let start = path_start(depth, sighting)?;
    let mut parent = sighting.clone();
    (parent.call.path, parent.call.path_is_prefix) = (Some(start.to_owned()), true);
    Some(parent)
}
