//! The rows of one workload.

use std::{cmp::Reverse, collections::HashMap, sync::Arc};

use jiff::Timestamp;
use rbacd_policy::Labels;

use super::{Dropped, Rate};
use crate::{Sighting, Tally};

/// Fewer paths than this are not merged, since their common start would say too little about them.
const MIN_MERGED: usize = 16;
const MAX_MERGE_DEPTH: usize = 6;

#[derive(Clone, Default)]
pub(super) struct Ledger {
    pub labels: Arc<Labels>,
    pub last_heard: Timestamp,
    pub rate: Rate,
    pub routine_rate: Rate,
    pub dropped: Dropped,
    pub rows: HashMap<Arc<Sighting>, Tally>,
}

impl Ledger {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Returns the sighting if it was counted. A repeat only shows that there is one, since any replica may count it.
    pub fn add(&mut self, sighting: Sighting, is_repeat: bool, now: Timestamp) -> Option<Arc<Sighting>> {
        let known = self.rows.get_key_value(&sighting).map(|(known, _)| known.clone());
        let sighting = known.unwrap_or_else(|| Arc::new(sighting));
        self.merge(sighting.clone(), Tally::at(now, (!is_repeat).into()));
        (!is_repeat).then_some(sighting)
    }

    pub fn expire(&mut self, oldest: Timestamp) {
        self.rows.retain(|_, tally| tally.last_seen >= oldest);
        self.dropped.count = self.dropped.since(oldest);
    }

    /// Merges paths that start alike, and then drops the oldest rows. Returns how many requests those stood for.
    pub fn shrink(&mut self, quota: usize) -> u64 {
        for depth in (0..=MAX_MERGE_DEPTH).rev() {
            if self.len() > quota.max(MIN_MERGED - 1) {
                self.merge_paths(depth, quota);
            }
        }
        let mut rows: Vec<_> = self.rows.drain().collect();
        rows.sort_by_key(|(_, tally)| Reverse(tally.last_seen));
        let before = self.dropped.count;
        // Without a routine row there is less evidence, but nothing that it would have warned of.
        for (_, tally) in rows.drain(quota.min(rows.len())..).filter(|(sighting, _)| !sighting.is_routine()) {
            self.dropped.add(tally.at_least_one().count, tally.last_seen);
        }
        self.rows = rows.into_iter().collect();
        self.dropped.count - before
    }

    fn merge_paths(&mut self, depth: usize, quota: usize) {
        let mut families = HashMap::<Sighting, Vec<Arc<Sighting>>>::new();
        for row in self.rows.keys() {
            if let Some(parent) = cut_to(depth, row) {
                families.entry(parent).or_default().push(row.clone());
            }
        }
        let mut families: Vec<_> = families.into_iter().filter(|(_, members)| members.len() >= MIN_MERGED).collect();
        families.sort_by_key(|(_, members)| Reverse(members.len()));
        for (parent, members) in families {
            if self.len() <= quota {
                return;
            }
            let tallies: Vec<Tally> = members.iter().filter_map(|member| self.rows.remove(member)).collect();
            let parent = Arc::new(parent);
            tallies.into_iter().for_each(|tally| self.merge(parent.clone(), tally));
        }
    }

    fn merge(&mut self, sighting: Arc<Sighting>, tally: Tally) {
        self.rows.entry(sighting).and_modify(|sum| sum.add(tally)).or_insert(tally);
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
