//! Which status is written when. Someone may be waiting for that of a fresh edit; the rest can yield.
//! Within each of those two lanes, namespaces take turns.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use rbacd_policy::Key;
use rbacd_turns::FairQueue;
use tokio::time::Instant;

/// How long after an edit its status counts as awaited.
const AWAITED_FOR: Duration = Duration::from_secs(60);
const GAP_FOR_ONE_POLICY: Duration = Duration::from_secs(1);
/// How long an edit, or a crowd of proxies, keeps the replica busy.
const BUSY_FOR: Duration = Duration::from_secs(2);
/// A namespace that has had no write for this long need not wait for the gap after another's.
const QUIET_AFTER: Duration = Duration::from_secs(1);
/// Each for another namespace, so that one which is slow holds up no other.
const WRITES_AT_ONCE: usize = 4;
const AWAITED: usize = 0;

struct Lane {
    /// The time that a rollout gets to finish, so that most take one write.
    grace: Duration,
    gap: Duration,
    gap_while_busy: Duration,
    queue: FairQueue<BTreeSet<(Instant, Key)>>,
    last_write: Option<Instant>,
}

pub(super) struct Schedule {
    /// For awaited statuses, and for all others.
    lanes: [Lane; 2],
    places: HashMap<Key, (usize, Instant)>,
    edited: HashMap<Key, Instant>,
    written: HashMap<Key, Instant>,
    busy_until: Instant,
    writing: HashSet<Arc<str>>,
    /// For each namespace that is not quiet, when it may write again.
    resting: HashMap<Arc<str>, Instant>,
}

impl Schedule {
    pub fn new(now: Instant) -> Self {
        let lane = |millis: [u64; 3]| {
            let [grace, gap, gap_while_busy] = millis.map(Duration::from_millis);
            Lane { grace, gap, gap_while_busy, queue: FairQueue::default(), last_write: None }
        };
        Self {
            lanes: [lane([500, 20, 20]), lane([3_000, 50, 2_000])],
            places: HashMap::new(),
            edited: HashMap::new(),
            written: HashMap::new(),
            busy_until: now,
            writing: HashSet::new(),
            resting: HashMap::new(),
        }
    }

    pub fn note_edit(&mut self, policy: &Key, now: Instant) {
        self.edited.insert(policy.clone(), now);
        self.note_busy(now);
    }

    pub fn note_busy(&mut self, now: Instant) {
        self.busy_until = now + BUSY_FOR;
    }

    pub fn start_write(&mut self, policy: &Key, now: Instant) {
        let namespace = &policy.name.namespace;
        if let Some((lane, _)) = self.places.get(policy) {
            self.lanes[*lane].last_write = Some(now);
            self.lanes[*lane].queue.next_turn(|other, _| *other == **namespace);
        }
        self.writing.insert(namespace.clone());
        self.written.insert(policy.clone(), now);
        self.cancel(policy);
    }

    /// Only the policy's namespace pauses, since a tenant can make its own writes fail.
    pub fn end_write(&mut self, policy: &Key, pause: Duration, now: Instant) {
        self.writing.remove(&policy.name.namespace);
        self.resting.retain(|_, until| now < *until + QUIET_AFTER);
        self.resting.insert(policy.name.namespace.clone(), now + pause);
    }

    /// Asking again never puts a write off.
    pub fn request(&mut self, policy: &Key, is_settled: bool, now: Instant) {
        let lane = usize::from(self.edited.get(policy).is_none_or(|edited| now >= *edited + AWAITED_FOR));
        let wanted = if is_settled { now } else { now + self.lanes[lane].grace };
        let due = self.written.get(policy).map_or(wanted, |written| wanted.max(*written + GAP_FOR_ONE_POLICY));
        if self.places.get(policy).is_none_or(|place| (lane, due) < *place) {
            self.cancel(policy);
            self.places.insert(policy.clone(), (lane, due));
            self.lanes[lane].queue.edit(&policy.name.namespace, |line| line.insert((due, policy.clone())));
        }
    }

    pub fn cancel(&mut self, policy: &Key) {
        if let Some((lane, due)) = self.places.remove(policy) {
            self.lanes[lane].queue.edit(&policy.name.namespace, |line| line.remove(&(due, policy.clone())));
        }
    }

    pub fn forget(&mut self, policy: &Key) {
        self.cancel(policy);
        self.edited.remove(policy);
        self.written.remove(policy);
    }

    /// The next write, and the earliest time for it.
    pub fn next(&self, now: Instant) -> Option<(Instant, Key)> {
        if self.writing.len() >= WRITES_AT_ONCE {
            return None;
        }
        let mut next: Option<(Instant, &Key)> = None;
        for (index, lane) in self.lanes.iter().enumerate() {
            let after = |last: Instant| self.busy_until.clamp(last + lane.gap, last + lane.gap_while_busy);
            let lane_is_free = lane.last_write.map_or(now, after);
            for (namespace, line) in lane.queue.lines() {
                let Some((due, policy)) = line.first().filter(|_| !self.writing.contains(namespace)) else { continue };
                let free = match self.resting.get(namespace).filter(|until| now < **until + QUIET_AFTER) {
                    Some(until) => lane_is_free.max(*until),
                    None if index == AWAITED => now,
                    None => lane_is_free,
                };
                let time = free.max(*due).max(now);
                if next.is_none_or(|(earliest, _)| time < earliest) {
                    next = Some((time, policy));
                }
            }
        }
        next.map(|(time, policy)| (time, policy.clone()))
    }
}

#[cfg(test)]
mod tests {
    use rbacd_policy::{Kind, Name};

    use super::*;

    fn key(name: impl ToString) -> Key {
        Key { kind: Kind::AuthorizationPolicy, name: Name::new("shop", &name.to_string()) }
    }

    fn write(schedule: &mut Schedule, policy: &Key, now: Instant) {
        schedule.start_write(policy, now);
        schedule.end_write(policy, Duration::ZERO, now);
    }

    fn edit(schedule: &mut Schedule, namespace: &str, policies: usize, now: Instant) {
        for number in 0..policies {
            let policy = Key { name: Name::new(namespace, &number.to_string()), ..key(0) };
            schedule.note_edit(&policy, now);
            schedule.request(&policy, true, now);
        }
    }

    fn next_namespace(schedule: &Schedule, now: Instant) -> Option<(Instant, String)> {
        schedule.next(now).map(|(due, policy)| (due, policy.name.namespace.to_string()))
    }

    #[test]
    fn a_quiet_namespace_waits_neither_for_a_busy_ones_backlog_nor_for_its_gap() {
        let now = Instant::now();
        let mut schedule = Schedule::new(now);
        edit(&mut schedule, "shop", 3_000, now);
        write(&mut schedule, &key(0), now);
        edit(&mut schedule, "quiet", 1, now);
        assert_eq!(next_namespace(&schedule, now), Some((now, "quiet".to_owned())));
    }

    #[test]
    fn two_backlogs_share_the_rate_in_turn() {
        let start = Instant::now();
        let (mut schedule, mut now, mut order) = (Schedule::new(start), start, String::new());
        edit(&mut schedule, "a", 3_000, now);
        edit(&mut schedule, "b", 3, now);
        for _ in 0..8 {
            let (due, policy) = schedule.next(now).unwrap();
            now = due;
            write(&mut schedule, &policy, now);
            order += &policy.name.namespace;
        }
        assert_eq!((&*order, now - start), ("abababaa", Duration::from_millis(6 * 20)));
    }

    #[test]
    fn a_write_that_hangs_or_fails_holds_up_only_its_own_namespace() {
        let (now, pause) = (Instant::now(), Duration::from_secs(30));
        let mut schedule = Schedule::new(now);
        edit(&mut schedule, "shop", 2, now);
        schedule.start_write(&key(0), now);
        assert_eq!(schedule.next(now), None);
        edit(&mut schedule, "quiet", 1, now);
        assert_eq!(next_namespace(&schedule, now), Some((now, "quiet".to_owned())));
        schedule.end_write(&key(0), pause, now);
        let (due, policy) = schedule.next(now).unwrap();
        assert_eq!((due, &*policy.name.namespace), (now, "quiet"));
        write(&mut schedule, &policy, now);
        assert_eq!(next_namespace(&schedule, now), Some((now + pause, "shop".to_owned())));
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
                write(&mut schedule, &policy, now);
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
        write(&mut schedule, &edited, now);
        (0..1_100).for_each(|number| schedule.cancel(&key(number)));
        schedule.request(&edited, true, now);
        assert_eq!(schedule.next(now), Some((now + GAP_FOR_ONE_POLICY, edited)));
    }
}
