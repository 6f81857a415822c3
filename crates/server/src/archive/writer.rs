//! Saves this replica's evidence, and tidies the records of those that have ended. Nothing waits for either.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use rbacd_evidence::{End, Record, RecordError};
use rbacd_kube::{Error, EvidenceStore};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::running_ids;
use crate::{Fleet, Grpc, background::off_thread};

const TICK: Duration = Duration::from_secs(1);
/// Between two saves, and so the most that a crash loses while a record is small.
const PAUSE: Duration = Duration::from_secs(10);
/// A large record is saved less often, since etcd keeps every version for some minutes.
const BYTES_PER_SECOND: usize = 16_000;
const TIDY_INTERVAL: Duration = Duration::from_secs(600);
const MAX_ENDED_RECORDS: usize = 16;

#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error(transparent)]
    Api(#[from] Error),
    #[error("the record is left as it is, since {0}")]
    Record(#[from] RecordError),
    #[error("{0}")]
    Internal(String),
}

struct Writer {
    fleet: Arc<Fleet>,
    store: EvidenceStore,
    id: String,
    /// Of its own record, as it last wrote it.
    version: Option<String>,
    has_warned: bool,
}

/// Starts once `ready` ends, and saves a last time when the server stops.
pub fn keep_evidence<Ready: Future<Output = ()>>(
    grpc: &Grpc,
    store: EvidenceStore,
    ready: Ready,
) -> impl Future<Output = ()> + use<Ready> {
    let (fleet, stop) = (grpc.fleet.clone(), grpc.stop.clone());
    fleet.archive.store.get_or_init(|| store.clone());
    let id = fleet.evidence.lock().id().to_owned();
    let mut writer = Writer { fleet, store, id, version: None, has_warned: false };
    async move {
        if stop.run_until_cancelled(ready).await.is_none() {
            return;
        }
        writer.run(&stop).await;
        if let Err(fault) = writer.leave().await {
            writer.warn(&fault);
        }
    }
}

impl Writer {
    /// A save that has begun is finished, or `leave` would not know of its record.
    async fn run(&mut self, stop: &CancellationToken) {
        let (mut saved, mut next_save) = (None, Instant::now());
        let (mut tidied_with, mut next_tidying) = (None, Instant::now());
        while !stop.is_cancelled() {
            // The first record is saved even if it is empty, so that a crash is never unknown.
            let revision = Some(self.fleet.evidence.lock().revision());
            if revision != saved && Instant::now() >= next_save {
                let mut pause = PAUSE;
                match self.save(None).await {
                    Ok(bytes) => (saved, pause) = (revision, PAUSE.max(TICK * (bytes / BYTES_PER_SECOND) as u32)),
                    Err(fault) => self.warn(&fault),
                }
                next_save = Instant::now() + pause;
            }
            if let Some(running) = running_ids(&self.fleet.replicas)
                && (tidied_with.as_ref() != Some(&running) || Instant::now() >= next_tidying)
            {
                let Some(tidied) = stop.run_until_cancelled(self.tidy(running.clone())).await else { return };
                let pause = if tidied.is_ok() { TIDY_INTERVAL } else { PAUSE };
                (tidied_with, next_tidying) = (Some(running), Instant::now() + pause);
                // Replicas tidy side by side, so one often finds its work done.
                tidied.unwrap_or_else(|fault| tracing::debug!("the records of evidence are tidied later: {fault}"));
            }
            stop.run_until_cancelled(sleep(TICK)).await;
        }
    }

    async fn leave(&mut self) -> Result<(), Fault> {
        let is_empty = self.fleet.evidence.lock().to_record(Timestamp::now()).is_empty();
        if let Some(version) = self.version.as_ref().filter(|_| is_empty)
            && self.store.delete(&self.id, version).await.is_ok()
        {
            return Ok(());
        }
        self.save(Some(End::Stopped)).await.map(drop)
    }

    /// Returns the size of the record.
    async fn save(&mut self, end: Option<End>) -> Result<usize, Fault> {
        let mut record = self.fleet.evidence.lock().to_record(Timestamp::now());
        record.end = end;
        let text = encode(record).await?;
        self.version = match self.store.write(&self.id, self.version.as_deref(), &text).await {
            // Another replica took this one for dead, or the answer to the last write was lost.
            Err(Error::Status { code: 404 | 409, .. }) => {
                let found = self.store.read(&self.id).await?;
                if let Some(Err(newer @ RecordError::Newer(_))) = found.as_ref().map(|(_, text)| Record::decode(text)) {
                    return Err(newer.into());
                }
                self.store.write(&self.id, found.as_ref().map(|(entry, _)| &*entry.version), &text).await?
            }
            written => written?,
        };
        self.fleet.evidence.lock().mark_saved();
        self.has_warned = false;
        Ok(text.len())
    }

    /// Dates crashes, and deletes what is too old or too much. It never touches a record that it cannot read.
    async fn tidy(&self, mut running: BTreeSet<String>) -> Result<(), Fault> {
        running.insert(self.id.clone());
        let ((shelved, fault), now) = (self.fleet.archive.records_but(running).await, Timestamp::now());
        if let Some(fault) = fault {
            return Err(fault.into());
        }
        let mut ended = Vec::from_iter(shelved.iter().filter_map(|it| Some((&it.entry, it.record.as_ref()?))));
        // The empty records of a replica that keeps crashing must not push out any evidence.
        ended.sort_by_key(|(_, record)| (!record.has_expired(now), !record.is_empty(), record.last_alive()));
        let surplus = ended.len().saturating_sub(MAX_ENDED_RECORDS);
        for (place, (entry, record)) in ended.into_iter().enumerate() {
            if record.has_expired(now) {
                self.store.delete(&entry.id, &entry.version).await?;
            } else if place < surplus {
                self.fleet.evidence.lock().note_eviction(record);
                self.store.delete(&entry.id, &entry.version).await?;
            } else if record.end.is_none() {
                let text = encode(record.ended(End::MissedAt(now))).await?;
                self.store.write(&entry.id, Some(&entry.version), &text).await?;
            }
        }
        Ok(())
    }

    fn warn(&mut self, fault: &Fault) {
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!("what proxies report cannot be stored, and would be lost with this replica: {fault}");
        }
    }
}

async fn encode(record: Record) -> Result<String, Fault> {
    Ok(off_thread(move || record.encode()).await.map_err(|error| Fault::Internal(error.1))??)
}
