//! Which status is written when. Someone may be waiting for that of a fresh edit; the rest can yield.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use rbacd_policy::Key;
use tokio::time::Instant;

/// How long after an edit its status counts as awaited.
const AWAITED_FOR: Duration = Duration::from_secs(60);
const GAP_FOR_ONE_POLICY: Duration = Duration::from_secs(1);
/// How long an edit, or a crowd of proxies, keeps the replica busy.
const BUSY_FOR: Duration = Duration::from_secs(2);

struct Lane {
    /// The time that a rollout gets to finish, so that most take one write.
    grace: Duration,
    gap: Duration,
    gap_while_busy: Duration,
    queue: BTreeSet<(Instant, Key)>,
    last_write: Option<Instant>,
}

pub(super) struct Schedule {
    /// For awaited statuses, and for all others.
    lanes: [Lane; 2],
    places: HashMap<Key, (usize, Instant)>,
    edited: HashMap<Key, Instant>,
    written: HashMap<Key, Instant>,
    busy_until: Instant,
    paused_until: Instant,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        let lane = |millis: [u64; 3]| {
            let [grace, gap, gap_while_busy] = millis.map(Duration::from_millis);
            Lane { grace, gap, gap_while_busy, queue: BTreeSet::new(), last_write: None }
        };
        Self {
            lanes: [lane([500, 20, 20]), lane([3_000, 50, 2_000])],
            places: HashMap::new(),
            edited: HashMap::new(),
            written: HashMap::new(),
            busy_until: now,
            paused_until: now,
        }
    }

    pub fn note_edit(&mut self, policy: &Key, now: Instant) {
        self.edited.insert(policy.clone(), now);
        self.note_busy(now);
    }

    pub fn note_busy(&mut self, now: Instant) {
        self.busy_until = now + BUSY_FOR;
    }

    pub fn note_write(&mut self, policy: &Key, now: Instant) {
        if let Some((lane, _)) = self.places.get(policy) {
            self.lanes[*lane].last_write = Some(now);
        }
        self.written.insert(policy.clone(), now);
        self.cancel(policy);
    }

    pub fn pause_until(&mut self, end: Instant) {
        self.paused_until = end;
    }

    /// Asking again never puts a write off.
    pub fn request(&mut self, policy: &Key, is_settled: bool, now: Instant) {
        let lane = usize::from(self.edited.get(policy).is_none_or(|edited| now >= *edited + AWAITED_FOR));
        let wanted = if is_settled { now } else { now + self.lanes[lane].grace };
        let due = self.written.get(policy).map_or(wanted, |written| wanted.max(*written + GAP_FOR_ONE_POLICY));
        if self.places.get(policy).is_none_or(|place| (lane, due) < *place) {
            self.cancel(policy);
            self.places.insert(policy.clone(), (lane, due));
            self.lanes[lane].queue.insert((due, policy.clone()));
        }
    }

    pub fn cancel(&mut self, policy: &Key) {
        if let Some((lane, due)) = self.places.remove(policy) {
            self.lanes[lane].queue.remove(&(due, policy.clone()));
        }
    }

    pub fn forget(&mut self, policy: &Key) {
        self.cancel(policy);
        self.edited.remove(policy);
        self.written.remove(policy);
    }

    /// The next write, and the earliest time for it.
    pub fn next(&self, now: Instant) -> Option<(Instant, Key)> {
        let heads = self.lanes.iter().filter_map(|lane| {
            let (due, policy) = lane.queue.first()?;
            let free = |last: Instant| self.busy_until.clamp(last + lane.gap, last + lane.gap_while_busy);
            Some((lane.last_write.map_or(now, free).max(*due).max(self.paused_until).max(now), policy))
        });
        heads.min_by_key(|(due, _)| *due).map(|(due, policy)| (due, policy.clone()))
    }
}

#[cfg(test)]
mod tests {
    use rbacd_policy::{Kind, Name};

    use super::*;

    fn key(name: impl ToString) -> Key {
        Key { kind: Kind::AuthorizationPolicy, name: Name::new("shop", &name.to_string()) }
    }

    fn backlog(start: Instant) -> Schedule {
        let mut schedule = Schedule::new(start);
        (0..1_100).for_each(|number| schedule.request(&key(number), true, start));
        schedule
    }

    fn writes_in_ten_seconds(mut schedule: Schedule, start: Instant, is_busy: bool) -> usize {
        let (mut now, mut count) = (start, 0);
        while now < start + Duration::from_secs(10) {
            if is_busy {
                schedule.note_busy(now);
            }
            if let Some((_, policy)) = schedule.next(now).filter(|(due, _)| *due <= now) {
                schedule.note_write(&policy, now);
                count += 1;
            }
            now += Duration::from_millis(10);
        }
        count
    }

    #[test]
    fn a_backlog_is_spread_out_and_yields_to_a_busy_replica() {
        let start = Instant::now();
        assert_eq!(writes_in_ten_seconds(backlog(start), start, false), 200);
        assert_eq!(writes_in_ten_seconds(backlog(start), start, true), 5);
    }

    #[test]
    fn an_edit_overtakes_the_backlog_but_is_written_once_a_second_at_most() {
        let (now, edited) = (Instant::now(), key(999));
        let mut schedule = backlog(now);
        schedule.note_edit(&edited, now);
        schedule.request(&edited, true, now);
        assert_eq!(schedule.next(now), Some((now, edited.clone())));
        schedule.note_write(&edited, now);
        (0..1_100).for_each(|number| schedule.cancel(&key(number)));
        schedule.request(&edited, true, now);
        assert_eq!(schedule.next(now), Some((now + GAP_FOR_ONE_POLICY, edited)));
    }
}
