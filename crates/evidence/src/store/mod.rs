//! One replica's evidence. Every limit here costs the noisiest namespace first, and a flood only rows of its own kind.

mod dropped;
mod ledger;
mod rates;
mod read;
mod record;
mod shares;
mod tail;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use dropped::Dropped;
use jiff::{SignedDuration, Timestamp};
use ledger::Ledger;
use rates::Rates;
use rbacd_policy::{Name, Workload};
pub use record::{End, Record, RecordError};
use tail::{Happening, Tail};

use crate::{Call, Kind, Loss, LossCause, Report, evidence::Counted};

const RETENTION: SignedDuration = SignedDuration::from_hours(24);
const EXPIRY_INTERVAL: SignedDuration = SignedDuration::from_mins(1);
const MAX_ROWS: usize = 50_000;
/// Of each kind.
const MAX_ROWS_OF_WORKLOAD: usize = 1_000;
const MAX_WORKLOADS: usize = 20_000;

#[derive(Default)]
pub struct Store {
    id: String,
    started: Timestamp,
    last_expiry: Timestamp,
    ledgers: HashMap<Name, Ledger>,
    rows: usize,
    rates: Rates,
    /// By namespace, the requests of workloads that were forgotten whole.
    lost: BTreeMap<Arc<str>, Dropped>,
    /// Spans the records of other replicas that this one has deleted early.
    evicted: Option<Loss>,
    is_saved: bool,
    revision: u64,
    all_dropped: u64,
    tail: Tail,
}

impl Store {
    /// `id` must differ between processes, or a cursor would be misread after a restart.
    pub fn new(id: String, now: Timestamp) -> Self {
        Self { id, started: now, last_expiry: now, ..Self::default() }
    }

    /// How many of `offered` reports are worth decoding now. The others count as dropped.
    pub fn admit(&mut self, workload: &Workload, kind: Kind, offered: usize, now: Timestamp) -> usize {
        let admitted = self.rates.take(&workload.name, kind, offered, now);
        // Routine reports hide nothing by being left out.
        if kind != Kind::Routine {
            self.count_dropped(workload, kind, offered - admitted, now);
        }
        admitted
    }

    pub fn count_dropped(&mut self, workload: &Workload, kind: Kind, count: usize, now: Timestamp) {
        if count > 0 {
            self.ledger(workload, now).dropped.merge(Dropped::of(kind, count as u64, now));
            self.all_dropped += count as u64;
            self.tail.push(&workload.name, kind, now, Happening::Dropped(count as u64));
        }
    }

    pub fn record(&mut self, workload: &Workload, report: impl Into<Report>, now: Timestamp) {
        let Report { mut sighting, mut origin, is_repeat } = report.into();
        origin.address.take_if(|_| sighting.call.caller.is_none());
        let kind = sighting.kind();
        if kind == Kind::Routine && sighting.under.is_none() {
            return;
        } else if kind == Kind::Routine {
            sighting.call =
                Call { destination: sighting.call.destination, ..Call::tcp(sighting.call.port, None, None) };
            origin = Default::default();
        }
        let ledger = self.ledger(workload, now);
        let before = ledger.len();
        // A repeat only shows that there is one, since any replica may count it.
        let sighting = ledger.add(sighting, Counted::at(now, (!is_repeat).into(), origin.clone()));
        let is_full = ledger.len_of(kind) > MAX_ROWS_OF_WORKLOAD;
        let dropped = if is_full { ledger.shrink(kind, MAX_ROWS_OF_WORKLOAD * 3 / 4) } else { 0 };
        let after = ledger.len();
        self.rows = self.rows + after - before;
        self.all_dropped += dropped;
        if !is_repeat && kind != Kind::Routine {
            self.tail.push(&workload.name, kind, now, Happening::Seen(sighting, origin));
        }
        if self.rows > MAX_ROWS {
            self.keep_rows(MAX_ROWS * 9 / 10);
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
            self.keep_workloads(MAX_WORKLOADS * 9 / 10);
        }
        let ledger = self.ledgers.entry(workload.name.clone()).or_default();
        if *ledger.labels != workload.labels {
            ledger.labels = Arc::new(workload.labels.clone());
        }
        ledger.owner = workload.owner.is_some().then(|| workload.owner_name());
        ledger.last_heard = now;
        ledger
    }

    fn expire(&mut self, now: Timestamp) {
        let oldest = before(now, RETENTION);
        self.ledgers.retain(|_, ledger| ledger.last_heard >= oldest);
        self.ledgers.values_mut().for_each(|ledger| ledger.expire(oldest));
        self.lost.retain(|_, lost| lost.last() >= oldest);
        self.tail.expire(oldest);
        self.evicted.take_if(|loss| loss.until < oldest);
        self.rows = self.ledgers.values().map(Ledger::len).sum();
        self.last_expiry = now;
    }
}

fn before(time: Timestamp, span: SignedDuration) -> Timestamp {
    time.checked_sub(span).unwrap_or(Timestamp::MIN)
}
