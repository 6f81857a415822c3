//! Copies a selection out of the store.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use rbacd_policy::Name;

use super::{RETENTION, Store, before, dropped::Dropped, tail::Happening};
use crate::{
    Cursor, Evidence, Grouping, Selection, Sighting,
    evidence::{Counted, File, Missing},
};

type Row<'a> = (&'a Name, &'a Arc<Sighting>, Counted);

#[derive(Default)]
struct Found<'a> {
    rows: Vec<Row<'a>>,
    dropped: Vec<(&'a Name, Missing)>,
    lost: Missing,
}

impl Store {
    pub fn read(&self, selection: &Selection, now: Timestamp) -> Evidence {
        let asked = selection.since_seconds.map(|seconds| SignedDuration::from_secs(seconds.into()));
        let oldest = before(now, asked.unwrap_or(RETENTION).min(RETENTION));
        let Found { mut rows, dropped, lost } = match &selection.after {
            Some(cursor) => self.after(cursor, selection),
            None => self.since(oldest, selection),
        };
        rows.retain(|(_, sighting, _)| selection.with_routine || !sighting.is_routine());
        let truncated =
            selection.limit.is_some_and(|limit| self.keep_latest_calls(&mut rows, limit, selection.grouping));
        let has_reporter = !dropped.is_empty();

        let mut files = BTreeMap::<&Name, File>::new();
        let empty = |name: &Name| File {
            workload: name.clone(),
            owner: self.owner_of(name).cloned(),
            labels: self.ledgers.get(name).map(|ledger| ledger.labels.clone()).unwrap_or_default(),
            missing: Missing::default(),
            records: Vec::new(),
        };
        for (name, sighting, tally) in rows {
            files.entry(name).or_insert_with(|| empty(name)).records.push((sighting.clone(), tally));
        }
        for (name, missing) in dropped.into_iter().filter(|(_, missing)| missing.all() > 0) {
            files.entry(name).or_insert_with(|| empty(name)).missing.add(missing);
        }
        Evidence {
            files: files.into_values().collect(),
            lost: lost.dropped,
            lost_beside: lost.dropped_beside,
            losses: Vec::from_iter(self.evicted.filter(|_| selection.after.is_none())),
            window_start: oldest,
            first_start: self.started,
            last_start: self.started,
            is_saved: self.is_saved,
            cursor: Cursor::from([(self.id.clone(), self.tail.position)]),
            truncated,
            has_reporter,
        }
    }

    fn since(&self, oldest: Timestamp, selection: &Selection) -> Found<'_> {
        let lost = self.lost.iter().filter(|(namespace, _)| selection.admits_namespace(namespace));
        let mut found = Found::default();
        lost.for_each(|(_, lost)| found.lost.add(lost.since(oldest)));
        for (name, ledger) in
            self.ledgers.iter().filter(|(name, ledger)| selection.admits_workload(name, ledger.owner.as_ref()))
        {
            let recent = ledger.rows().filter(|(sighting, counted)| {
                counted.tally.last_seen >= oldest && selection.filter.admits(name, sighting, &counted.latest)
            });
            found.rows.extend(recent.map(|(sighting, counted)| (name, sighting, counted.clone())));
            found.dropped.push((name, ledger.dropped.since(oldest)));
        }
        found
    }

    /// A store that the cursor does not name has started since, so all of it is new.
    fn after(&self, cursor: &Cursor, selection: &Selection) -> Found<'_> {
        let (position, mut found) = (cursor.get(&self.id).copied().unwrap_or_default(), Found::default());
        let mut sums = HashMap::<(&Name, &Arc<Sighting>), Counted>::new();
        for (_, kind, queue) in self.tail.queues().filter(|(namespace, ..)| selection.admits_namespace(namespace)) {
            let missing = |count| Dropped::of(kind, count, Timestamp::MAX).since(Timestamp::MIN);
            found.lost.add(missing(queue.missed_after(position)));
            for event in queue
                .after(position)
                .filter(|event| selection.admits_workload(&event.workload, self.owner_of(&event.workload)))
            {
                match &event.what {
                    Happening::Seen(seen, origin) if selection.filter.admits(&event.workload, seen, origin) => {
                        let once = Counted::at(event.at, 1, origin.clone());
                        sums.entry((&event.workload, seen)).and_modify(|sum| sum.add(&once)).or_insert(once);
                    }
                    Happening::Seen(..) => {}
                    Happening::Dropped(count) => found.dropped.push((&event.workload, missing(*count))),
                }
            }
        }
        found.rows = sums.into_iter().map(|((name, sighting), tally)| (name, sighting, tally)).collect();
        found
    }

    fn owner_of(&self, workload: &Name) -> Option<&Name> {
        self.ledgers.get(workload)?.owner.as_ref()
    }

    /// A call keeps its older rows too, so that its count is whole. Tells whether any row was left out.
    fn keep_latest_calls<'a>(&'a self, rows: &mut Vec<Row<'a>>, limit: usize, grouping: Grouping) -> bool {
        let all = rows.len();
        rows.sort_unstable_by_key(|(_, _, counted)| Reverse(counted.tally.last_seen));
        let mut calls = HashSet::new();
        rows.retain(|(name, sighting, _)| {
            let call = (self.owner_of(name).filter(|_| grouping == Grouping::Owner).unwrap_or(*name), &sighting.call);
            if calls.len() < limit {
                calls.insert(call);
            }
            calls.contains(&call)
        });
        rows.len() < all
    }
}
