//! One replica's evidence. Every limit here costs the noisiest workload first.

mod ledger;
mod read;
mod record;

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use ledger::Ledger;
use rbacd_policy::{Name, Workload};
pub use record::{End, Record, RecordError};

use crate::{Call, Loss, LossCause, Sighting};

const RETENTION: SignedDuration = SignedDuration::from_hours(24);
const EXPIRY_INTERVAL: SignedDuration = SignedDuration::from_mins(1);
const MAX_ROWS: usize = 50_000;
const MAX_ROWS_OF_WORKLOAD: usize = 1_000;
const MAX_WORKLOADS: usize = 20_000;
const MAX_PER_SECOND: usize = 50_000;
const MAX_PER_SECOND_OF_WORKLOAD: usize = 5_000;
const MAX_ROUTINE_PER_SECOND: usize = 20_000;
const MAX_ROUTINE_PER_SECOND_OF_WORKLOAD: usize = 1_000;
const MAX_TAIL: usize = 10_000;

#[derive(Default)]
pub struct Store {
    id: String,
    started: Timestamp,
    last_expiry: Timestamp,
    ledgers: HashMap<Name, Ledger>,
    rows: usize,
    rate: Rate,
    routine_rate: Rate,
    /// By namespace, the requests of workloads that were forgotten whole.
    lost: BTreeMap<Arc<str>, Dropped>,
    /// Spans the records of other replicas that this one has deleted early.
    evicted: Option<Loss>,
    is_saved: bool,
    revision: u64,
    all_dropped: u64,
    tail: VecDeque<Event>,
    /// How many events there have ever been.
    events: u64,
}

struct Event {
    workload: Name,
    at: Timestamp,
    what: Happening,
}

enum Happening {
    Seen(Arc<Sighting>),
    Dropped(u64),
}

#[derive(Clone, Copy, Default)]
struct Dropped {
    count: u64,
    last: Timestamp,
}

impl Dropped {
    fn add(&mut self, count: u64, at: Timestamp) {
        if count > 0 {
            *self = Self { count: self.count.saturating_add(count), last: self.last.max(at) };
        }
    }

    fn since(self, start: Timestamp) -> u64 {
        if self.last >= start { self.count } else { 0 }
    }
}

#[derive(Clone, Default)]
struct Rate {
    second: i64,
    used: usize,
}

impl Rate {
    fn room(&mut self, limit: usize, now: Timestamp) -> usize {
        if self.second != now.as_second() {
            *self = Self { second: now.as_second(), used: 0 };
        }
        limit - self.used
    }
}

impl Store {
    /// `id` must differ between processes, or a cursor would be misread after a restart.
    pub fn new(id: String, now: Timestamp) -> Self {
        Self { id, started: now, last_expiry: now, ..Self::default() }
    }

    /// How many of `offered` reports are worth decoding now. The others count as dropped.
    pub fn admit(&mut self, workload: &Workload, offered: usize, now: Timestamp) -> usize {
        let shared_room = self.rate.room(MAX_PER_SECOND, now);
        let ledger = self.ledger(workload, now);
        let admitted = offered.min(shared_room).min(ledger.rate.room(MAX_PER_SECOND_OF_WORKLOAD, now));
        ledger.rate.used += admitted;
        self.rate.used += admitted;
        self.count_dropped(workload, offered - admitted, now);
        admitted
    }

    /// The same for routine reports. They have room of their own, and the others hide nothing by being left out.
    pub fn admit_routine(&mut self, workload: &Workload, offered: usize, now: Timestamp) -> usize {
        let shared_room = self.routine_rate.room(MAX_ROUTINE_PER_SECOND, now);
        let rate = &mut self.ledger(workload, now).routine_rate;
        let admitted = offered.min(shared_room).min(rate.room(MAX_ROUTINE_PER_SECOND_OF_WORKLOAD, now));
        rate.used += admitted;
        self.routine_rate.used += admitted;
        admitted
    }

    pub fn count_dropped(&mut self, workload: &Workload, count: usize, now: Timestamp) {
        if count > 0 {
            self.ledger(workload, now).dropped.add(count as u64, now);
            self.all_dropped += count as u64;
            self.append(workload, now, Happening::Dropped(count as u64));
        }
    }

    /// `is_repeat` is for a connection or stream that another report counts.
    pub fn record(&mut self, workload: &Workload, mut sighting: Sighting, is_repeat: bool, now: Timestamp) {
        let is_routine = sighting.is_routine();
        if is_routine && sighting.under.is_none() {
            return;
        } else if is_routine {
            sighting.call = Call::tcp(sighting.call.port, None, None);
        }
        let ledger = self.ledger(workload, now);
        let before = ledger.len();
        let counted = ledger.add(sighting, is_repeat, now);
        let dropped = if ledger.len() > MAX_ROWS_OF_WORKLOAD { ledger.shrink(MAX_ROWS_OF_WORKLOAD * 3 / 4) } else { 0 };
        let after = ledger.len();
        self.rows = self.rows + after - before;
        self.all_dropped += dropped;
        if let Some(sighting) = counted.filter(|_| !is_routine) {
            self.append(workload, now, Happening::Seen(sighting));
        }
        if self.rows > MAX_ROWS {
            self.shrink_largest(MAX_ROWS * 9 / 10, 0);
        }
    }

    /// Since the start, for metrics.
    pub fn dropped(&self) -> u64 {
        self.all_dropped
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// Changes whenever there is something new to save.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn mark_saved(&mut self) {
        self.is_saved = true;
    }

    /// Takes over the word that `record` existed, and what it knew of others.
    pub fn note_eviction(&mut self, record: &Record) {
        let own = Loss { cause: LossCause::Evicted, since: record.store.started, until: record.last_alive() };
        let losses = [self.evicted, record.store.evicted, Some(own)].into_iter().flatten();
        self.evicted = losses.reduce(|a, b| Loss { since: a.since.min(b.since), until: a.until.max(b.until), ..a });
        self.revision += 1;
    }

    fn ledger(&mut self, workload: &Workload, now: Timestamp) -> &mut Ledger {
        self.revision += 1;
        if now.duration_since(self.last_expiry) >= EXPIRY_INTERVAL {
            self.expire(now);
        }
        if self.ledgers.len() >= MAX_WORKLOADS && !self.ledgers.contains_key(&workload.name) {
            self.forget_quietest(MAX_WORKLOADS / 10);
        }
        let ledger = self.ledgers.entry(workload.name.clone()).or_default();
        if *ledger.labels != workload.labels {
            ledger.labels = Arc::new(workload.labels.clone());
        }
        ledger.last_heard = now;
        ledger
    }

    fn append(&mut self, workload: &Workload, at: Timestamp, what: Happening) {
        if self.tail.len() == MAX_TAIL {
            self.tail.pop_front();
        }
        self.tail.push_back(Event { workload: workload.name.clone(), at, what });
        self.events += 1;
    }

    fn expire(&mut self, now: Timestamp) {
        let oldest = before(now, RETENTION);
        self.ledgers.retain(|_, ledger| ledger.last_heard >= oldest);
        self.ledgers.values_mut().for_each(|ledger| ledger.expire(oldest));
        self.lost.retain(|_, lost| lost.last >= oldest);
        self.evicted.take_if(|loss| loss.until < oldest);
        self.rows = self.ledgers.values().map(Ledger::len).sum();
        self.last_expiry = now;
    }

    /// Lowers a common quota until at most `rows` are left, but not below `least_quota`.
    fn shrink_largest(&mut self, rows: usize, least_quota: usize) {
        let mut quota = self.ledgers.values().map(Ledger::len).max().unwrap_or_default();
        while self.rows > rows && quota > least_quota {
            quota = least_quota.max(quota * 3 / 4);
            for ledger in self.ledgers.values_mut().filter(|ledger| ledger.len() > quota) {
                self.rows -= ledger.len();
                self.all_dropped += ledger.shrink(quota);
                self.rows += ledger.len();
            }
        }
    }

    fn forget_quietest(&mut self, count: usize) {
        let mut by_age: Vec<_> = self.ledgers.iter().map(|(name, ledger)| (ledger.last_heard, name.clone())).collect();
        by_age.sort_unstable();
        for (name, mut ledger) in by_age.iter().take(count).filter_map(|(_, name)| self.ledgers.remove_entry(name)) {
            self.rows -= ledger.len();
            self.all_dropped += ledger.shrink(0);
            if ledger.dropped.count > 0 {
                self.lost.entry(name.namespace).or_default().add(ledger.dropped.count, ledger.last_heard);
            }
        }
    }
}

fn before(time: Timestamp, span: SignedDuration) -> Timestamp {
    time.checked_sub(span).unwrap_or(Timestamp::MIN)
}
