//! A store as text that outlasts its replica. This is format 1: every later release must read it.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use rbacd_policy::{Labels, Name};
use serde::{Deserialize, Serialize};

use super::{
    RETENTION, Store, before,
    dropped::{Count, Dropped},
    ledger::Ledger,
    shares::{fair_shares, rows_of, shrink},
    tail::Tail,
};
use crate::{
    Call, DryRunAllow, Evidence, Held, Loss, LossCause, Origin, Selection, Sighting, Tally, Verdict, evidence::Counted,
};

const FORMAT: u64 = 1;
/// A ConfigMap holds 1 MiB.
const MAX_BYTES: usize = 900_000;
/// Rather than keep fewer rows of every workload, a record leaves the quietest out.
const LEAST_QUOTA: usize = 4;

/// One replica's store at one time.
pub struct Record {
    pub(super) store: Store,
    saved_at: Timestamp,
    /// `None` while its replica runs, and until somebody notices that it does not.
    pub end: Option<End>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum End {
    /// The record has all that the replica heard.
    Stopped,
    /// Another replica found it gone at this time.
    MissedAt(Timestamp),
}

#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("it has format {0}, which only a newer rbacd knows")]
    Newer(u64),
    #[error("it is damaged: {0}")]
    Json(#[from] serde_json::Error),
    #[error("it is damaged: a row refers to nothing")]
    Dangling,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stored {
    format: u64,
    id: String,
    started: Timestamp,
    saved_at: Timestamp,
    end: Option<End>,
    events: u64,
    evicted: Option<(Timestamp, Timestamp)>,
    /// By namespace.
    lost: BTreeMap<Arc<str>, Count>,
    #[serde(default)]
    lost_beside: BTreeMap<Arc<str>, Count>,
    /// Rows name these by their place, counted from 1. 0 is none.
    texts: Vec<String>,
    /// Workloads name these by their place, counted from 0.
    labels: Vec<Arc<Labels>>,
    workloads: Vec<StoredWorkload>,
}

#[derive(Serialize, Deserialize)]
struct StoredWorkload {
    name: Name,
    labels: usize,
    #[serde(default, skip_serializing_if = "Count::is_zero")]
    dropped: Count,
    #[serde(default, skip_serializing_if = "Count::is_zero")]
    beside: Count,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    owner: Option<Name>,
    rows: Vec<Row>,
    /// One for each row. They stand apart so that a replica of the first release, which wrote none, still reads the rows.
    #[serde(default)]
    details: Vec<Detail>,
    /// Of a waypoint, one for each row: what its caller dialled.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    destinations: Vec<usize>,
}

/// The cause, the host and the address; and whether the last two vary.
#[derive(Default, Serialize, Deserialize)]
struct Detail([usize; 3], u8);

/// The port; the caller, address, method and path; whether that is a prefix; the verdict and its rule; the dry-run DENY
/// rule; the dry-run ALLOW result and its rule; the AUDIT rule; the stamp; the count; and the first and last time, in
/// milliseconds from `started`.
#[derive(Serialize, Deserialize)]
struct Row(u16, [usize; 4], u8, (u8, usize), usize, (u8, usize), usize, usize, u64, [i64; 2]);

/// Gives each value a number, from 0.
struct Table<T>(BTreeMap<T, usize>);

impl<T: Ord> Table<T> {
    fn place(&mut self, value: T) -> usize {
        let next = self.0.len();
        *self.0.entry(value).or_insert(next)
    }

    fn into_list(self) -> Vec<T> {
        BTreeMap::from_iter(self.0.into_iter().map(|(value, place)| (place, value))).into_values().collect()
    }
}

impl Store {
    /// Quick, so that the encoding need not hold up reports.
    pub fn to_record(&self, now: Timestamp) -> Record {
        let store = Self {
            id: self.id.clone(),
            ledgers: self.ledgers.clone(),
            lost: self.lost.clone(),
            tail: Tail::starting_at(self.tail.position),
            rates: Default::default(),
            ..*self
        };
        Record { store, saved_at: now, end: None }
    }
}

impl Record {
    /// What does not fit is merged or counted as dropped, as in memory.
    pub fn encode(mut self) -> Result<String, RecordError> {
        self.store.expire(self.saved_at);
        loop {
            let text = serde_json::to_string(&self.stored())?;
            if text.len() <= MAX_BYTES || self.store.ledgers.is_empty() {
                return Ok(text);
            }
            self.cut_down(text.len())?;
        }
    }

    /// Takes from the namespaces that have more than their share of the `bytes`.
    fn cut_down(&mut self, bytes: usize) -> Result<(), RecordError> {
        let started = self.store.started;
        let (mut namespaces, mut sizes, mut surplus) = (self.store.by_namespace(), Vec::new(), Vec::new());
        for ledgers in &namespaces {
            let alone = stored_workloads(ledgers.iter().map(|(name, ledger)| (*name, &**ledger)), started);
            sizes.push(serde_json::to_vec(&alone)?.len());
        }
        let shares = fair_shares(&sizes, sizes.iter().sum::<usize>() * (MAX_BYTES * 9 / 10) / bytes);
        for ((ledgers, size), share) in namespaces.iter_mut().zip(sizes).zip(shares) {
            let (rows, workloads) = (rows_of(ledgers), ledgers.len());
            shrink(ledgers, rows * share / size, LEAST_QUOTA);
            if rows_of(ledgers) == rows {
                surplus.extend(ledgers[..workloads - workloads * share / size].iter().map(|(name, _)| (*name).clone()));
            }
        }
        self.store.forget(&surplus);
        Ok(())
    }

    pub fn decode(text: &str) -> Result<Self, RecordError> {
        #[derive(Deserialize)]
        struct Version {
            format: u64,
        }
        match serde_json::from_str::<Version>(text)?.format {
            ..=FORMAT => Self::restored(serde_json::from_str(text)?).ok_or(RecordError::Dangling),
            newer => Err(RecordError::Newer(newer)),
        }
    }

    /// A copy that says how its replica ended.
    pub fn ended(&self, end: End) -> Self {
        Self { end: Some(end), ..self.store.to_record(self.saved_at) }
    }

    pub fn read(&self, selection: &Selection, now: Timestamp) -> Evidence {
        self.store.read(selection, now)
    }

    /// What its replica may have heard and not saved, given that it runs no more.
    pub fn loss(&self, now: Timestamp) -> Option<Loss> {
        let until = match self.end {
            Some(End::Stopped) => return None,
            Some(End::MissedAt(time)) => time,
            None => now,
        };
        Some(Loss { cause: LossCause::Crashed, since: self.saved_at, until })
    }

    pub fn last_alive(&self) -> Timestamp {
        if let Some(End::MissedAt(time)) = self.end { time } else { self.saved_at }
    }

    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.end.is_some() && self.last_alive() < before(now, RETENTION)
    }

    pub fn is_empty(&self) -> bool {
        let Store { ledgers, lost, evicted, .. } = &self.store;
        ledgers.values().all(|ledger| ledger.len() == 0 && ledger.dropped.is_empty())
            && lost.is_empty()
            && evicted.is_none()
    }

    fn stored(&self) -> Stored {
        let store = &self.store;
        let (workloads, texts, labels) = stored_workloads(BTreeMap::from_iter(&store.ledgers), store.started);
        Stored {
            format: FORMAT,
            id: store.id.clone(),
            started: store.started,
            saved_at: self.saved_at,
            end: self.end,
            events: store.tail.position,
            evicted: store.evicted.map(|loss| (loss.since, loss.until)),
            lost: store.lost.iter().map(|(namespace, lost)| (namespace.clone(), lost.tried)).collect(),
            lost_beside: store.lost.iter().map(|(namespace, lost)| (namespace.clone(), lost.beside)).collect(),
            texts,
            labels,
            workloads,
        }
    }

    fn restored(stored: Stored) -> Option<Self> {
        let mut store = Store::new(stored.id, stored.started);
        store.is_saved = true;
        store.tail = Tail::starting_at(stored.events);
        store.evicted = stored.evicted.map(|(since, until)| Loss { cause: LossCause::Evicted, since, until });
        let lost =
            stored.lost.into_iter().map(|(namespace, tried)| (namespace, Dropped { tried, ..Dropped::default() }));
        store.lost = lost.collect();
        for (namespace, beside) in stored.lost_beside {
            store.lost.entry(namespace).or_default().beside = beside;
        }
        for workload in stored.workloads {
            let mut ledger = Ledger::default();
            ledger.labels = stored.labels.get(workload.labels)?.clone();
            ledger.dropped = Dropped { tried: workload.dropped, beside: workload.beside };
            ledger.owner = workload.owner;
            let (mut details, mut destinations) = (workload.details.into_iter(), workload.destinations.into_iter());
            for row in workload.rows {
                let (mut sighting, counted) =
                    row.restored(details.next().unwrap_or_default(), stored.started, &stored.texts)?;
                if let Some(index) = destinations.next().and_then(|place| place.checked_sub(1)) {
                    sighting.call.destination = Some(Box::new(stored.texts.get(index)?.parse().ok()?));
                }
                ledger.add(sighting, counted);
            }
            ledger.last_heard = ledger.rows().map(|(_, it)| it.tally.last_seen).fold(ledger.dropped.last(), Ord::max);
            store.rows += ledger.len();
            store.ledgers.insert(workload.name, ledger);
        }
        Some(Self { store, saved_at: stored.saved_at, end: stored.end })
    }
}

/// With the texts and the labels that they name.
fn stored_workloads<'a>(
    ledgers: impl IntoIterator<Item = (&'a Name, &'a Ledger)>,
    started: Timestamp,
) -> (Vec<StoredWorkload>, Vec<String>, Vec<Arc<Labels>>) {
    let (mut workloads, mut texts, mut labels) = (Vec::new(), Table(BTreeMap::new()), Table(BTreeMap::new()));
    for (name, ledger) in ledgers {
        let (rows, details) =
            ledger.rows().map(|(sighting, counted)| Row::of(sighting, counted, started, &mut texts)).unzip();
        let dialled = ledger.rows().map(|(sighting, _)| sighting.call.destination.as_ref());
        let mut destinations = Vec::from_iter(dialled.map(|it| it.map_or(0, |it| texts.place(it.to_string()) + 1)));
        if destinations.iter().all(|place| *place == 0) {
            destinations.clear();
        }
        workloads.push(StoredWorkload {
            name: name.clone(),
            rows,
            details,
            destinations,
            owner: ledger.owner.clone(),
            labels: labels.place(ledger.labels.clone()),
            dropped: ledger.dropped.tried,
            beside: ledger.dropped.beside,
        });
    }
    (workloads, texts.into_list(), labels.into_list())
}

impl Row {
    fn of(sighting: &Sighting, counted: &Counted, started: Timestamp, texts: &mut Table<String>) -> (Self, Detail) {
        let Counted { tally, latest, varies } = counted;
        let mut text = |text: Option<&str>| text.map_or(0, |text| texts.place(text.to_owned()) + 1);
        let Sighting { call, verdict, cause, dry_run_deny, dry_run_allow, audit_rule, under } = sighting;
        let Call { port, caller, source_ip, method, path, path_is_prefix, destination: _ } = call;
        let verdict = match verdict {
            Verdict::Passed => (0, 0),
            Verdict::NoAllowRule => (1, 0),
            Verdict::RefusedBy(rule) => (2, text(Some(rule))),
            Verdict::Unauthenticated => (3, 0),
        };
        let allow = match dry_run_allow {
            DryRunAllow::NotAsked => (0, 0),
            DryRunAllow::Missed => (1, 0),
            DryRunAllow::Matched(rule) => (2, text(Some(rule))),
        };
        let (cause, address) = (cause.map(|cause| cause.to_string()), latest.address.map(|ip| ip.to_string()));
        let detail =
            Detail([cause.as_deref(), latest.host.as_deref(), address.as_deref()].map(&mut text), (*varies).into());
        let row = Self(
            *port,
            [caller, &source_ip.map(|ip| ip.to_string()), method, path].map(|part| text(part.as_deref())),
            (*path_is_prefix).into(),
            verdict,
            text(dry_run_deny.as_deref()),
            allow,
            text(audit_rule.as_deref()),
            text(under.as_ref().map(Held::as_str)),
            tally.count,
            [tally.first_seen, tally.last_seen].map(|time| time.duration_since(started).as_millis() as i64),
        );
        (row, detail)
    }

    fn restored(self, detail: Detail, started: Timestamp, texts: &[String]) -> Option<(Sighting, Counted)> {
        let Self(port, [caller, address, method, path], is_prefix, verdict, deny, allow, audit, under, count, times) =
            self;
        let text = |place: usize| place.checked_sub(1).map_or(Some(None), |index| texts.get(index).cloned().map(Some));
        let ip = |place| text(place)?.map(|address| address.parse::<IpAddr>()).transpose().ok();
        let (source_ip, Detail([cause, host, latest_address], varies)) = (ip(address)?, detail);
        let (caller, method, path) = (text(caller)?, text(method)?, text(path)?);
        let sighting = Sighting {
            call: Call { destination: None, port, caller, source_ip, method, path, path_is_prefix: is_prefix != 0 },
            verdict: match verdict {
                (0, _) => Verdict::Passed,
                (1, _) => Verdict::NoAllowRule,
                (2, rule) => Verdict::RefusedBy(text(rule)??),
                (3, _) => Verdict::Unauthenticated,
                _ => return None,
            },
            // A later release may know more causes.
            cause: text(cause)?.and_then(|name| name.parse().ok()),
            dry_run_deny: text(deny)?,
            dry_run_allow: match allow {
                (0, _) => DryRunAllow::NotAsked,
                (1, _) => DryRunAllow::Missed,
                (2, rule) => DryRunAllow::Matched(text(rule)??),
                _ => return None,
            },
            audit_rule: text(audit)?,
            under: text(under)?.and_then(|stamp| Held::parse(stamp.as_bytes())),
        };
        let [first_seen, last_seen] = times.map(|millis| started.checked_add(SignedDuration::from_millis(millis)).ok());
        let tally = Tally { count, first_seen: first_seen?, last_seen: last_seen? };
        let latest = Origin { host: text(host)?.map(Arc::from), address: ip(latest_address)? };
        Some((sighting, Counted { tally, latest, varies: varies != 0 }))
    }
}
