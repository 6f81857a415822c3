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
        let pool = &mut self.pools[sighting.kind() as usize];
        let known = pool.0.get_key_value(&sighting).map(|(known, _)| known.clone());
        let sighting = known.unwrap_or_else(|| Arc::new(sighting));
        pool.merge(sighting.clone(), counted);
        sighting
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
        for depth in (0..=MAX_MERGE_DEPTH).rev() {
            if pool.0.len() > quota.max(MIN_MERGED - 1) {
                pool.merge_paths(depth, quota);
            }
        }
        let mut rows: Vec<_> = pool.0.drain().collect();
        rows.sort_by_key(|(_, counted)| Reverse(counted.tally.last_seen));
        let mut dropped = 0;
        // Without a routine row there is less evidence, but nothing that it would have warned of.
        for (_, Counted { tally, .. }) in rows.drain(quota.min(rows.len())..).filter(|_| kind != Kind::Routine) {
            let count = tally.at_least_one().count;
            self.dropped.merge(Dropped::of(kind, count, tally.last_seen));
            dropped += count;
        }
        pool.0 = rows.into_iter().collect();
        dropped
    }
}

impl Pool {
    fn merge_paths(&mut self, depth: usize, quota: usize) {
        let mut families = HashMap::<Sighting, Vec<Arc<Sighting>>>::new();
        for row in self.0.keys() {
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
            tallies.into_iter().for_each(|tally| self.merge(parent.clone(), tally));
        }
    }

    fn merge(&mut self, sighting: Arc<Sighting>, counted: Counted) {
        self.0.entry(sighting).and_modify(|sum| sum.add(&counted)).or_insert(counted);
    }
}

/// Keeps `depth` segments of the path and the slash after them. `None` if it has no more than that.
fn cut_to(depth: usize, sighting: &Sighting) -> Option<Sighting> {
    let path = sighting.call.path.as_ref()?;
    let (slash, _) = path.match_indices('/').nth(depth)?;
    let mut parent = sighting.clone();
    (parent.call.path, parent.call.path_is_prefix) = (Some(path[..=slash].to_owned()), true);
    Some(parent)
}
