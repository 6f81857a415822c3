//! Copies a selection out of the store.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use rbacd_policy::Name;

use super::{Happening, RETENTION, Store, before};
use crate::{Cursor, Evidence, Selection, Sighting, Tally, evidence::File};

type Row<'a> = (&'a Name, &'a Arc<Sighting>, Tally);

#[derive(Default)]
struct Found<'a> {
    rows: Vec<Row<'a>>,
    dropped: Vec<(&'a Name, u64)>,
    lost: u64,
}

impl Store {
    pub fn read(&self, selection: &Selection, now: Timestamp) -> Evidence {
        let asked = selection.since_seconds.map(|seconds| SignedDuration::from_secs(seconds.into()));
        let oldest = before(now, asked.unwrap_or(RETENTION).min(RETENTION));
        let Found { mut rows, dropped, lost } = match &selection.after {
            Some(cursor) => self.after(cursor, selection),
            None => self.since(oldest, selection),
        };
        rows.retain(|(_, sighting, _)| selection.outcome.is_none_or(|wanted| sighting.has_outcome(wanted)));
        rows.retain(|(_, sighting, _)| selection.with_routine || !sighting.is_routine());
        let truncated = selection.limit.is_some_and(|limit| keep_latest_calls(&mut rows, limit));

        let mut files = BTreeMap::<&Name, File>::new();
        let empty = |name: &Name| File {
            workload: name.clone(),
            labels: self.ledgers.get(name).map(|ledger| ledger.labels.clone()).unwrap_or_default(),
            dropped: 0,
            records: Vec::new(),
        };
        for (name, sighting, tally) in rows {
            files.entry(name).or_insert_with(|| empty(name)).records.push((sighting.clone(), tally));
        }
        for (name, count) in dropped.into_iter().filter(|(_, count)| *count > 0) {
            files.entry(name).or_insert_with(|| empty(name)).dropped += count;
        }
        Evidence {
            files: files.into_values().collect(),
            lost,
            losses: Vec::from_iter(self.evicted.filter(|_| selection.after.is_none())),
            window_start: oldest,
            first_start: self.started,
            last_start: self.started,
            is_saved: self.is_saved,
            cursor: Cursor::from([(self.id.clone(), self.events)]),
            truncated,
        }
    }

    fn since(&self, oldest: Timestamp, selection: &Selection) -> Found<'_> {
        let lost = self.lost.iter().filter(|(namespace, _)| selection.admits_namespace(namespace));
        let lost = lost.map(|(_, lost)| lost.since(oldest)).fold(0, u64::saturating_add);
        let mut found = Found { lost, ..Found::default() };
        for (name, ledger) in self.ledgers.iter().filter(|(name, _)| selection.admits_workload(name)) {
            let recent = ledger.rows.iter().filter(|(_, tally)| tally.last_seen >= oldest);
            found.rows.extend(recent.map(|(sighting, tally)| (name, sighting, *tally)));
            found.dropped.push((name, ledger.dropped.since(oldest)));
        }
        found
    }

    /// A store that the cursor does not name has started since, so all of it is new.
    fn after(&self, cursor: &Cursor, selection: &Selection) -> Found<'_> {
        let unread = self.events.saturating_sub(cursor.get(&self.id).copied().unwrap_or_default());
        let mut found = Found { lost: unread.saturating_sub(self.tail.len() as u64), ..Found::default() };
        let mut sums = HashMap::<(&Name, &Arc<Sighting>), Tally>::new();
        let events = self.tail.iter().rev().take(unread.try_into().unwrap_or(usize::MAX));
        for event in events.filter(|event| selection.admits_workload(&event.workload)) {
            let once = Tally::at(event.at, 1);
            match &event.what {
                Happening::Seen(seen) => {
                    sums.entry((&event.workload, seen)).and_modify(|sum| sum.add(once)).or_insert(once);
                }
                Happening::Dropped(count) => found.dropped.push((&event.workload, *count)),
            }
        }
        found.rows = sums.into_iter().map(|((name, sighting), tally)| (name, sighting, tally)).collect();
        found
    }
}

/// A call keeps its older rows too, so that its count is whole. Tells whether any row was left out.
fn keep_latest_calls(rows: &mut Vec<Row<'_>>, limit: usize) -> bool {
    let all = rows.len();
    rows.sort_unstable_by_key(|(_, _, tally)| Reverse(tally.last_seen));
    let mut calls = HashSet::new();
    rows.retain(|(name, sighting, _)| {
        let call = (*name, &sighting.call);
        if calls.len() < limit {
            calls.insert(call);
        }
        calls.contains(&call)
    });
    rows.len() < all
}
