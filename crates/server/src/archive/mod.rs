//! The evidence of replicas that have ended.
//!
//! Each process saves what it heard itself, and nothing else, under its own id. An answer takes each id once: from the
//! replica if it answers, and otherwise from its record. So nothing is counted twice.

pub(crate) mod writer;

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
    time::Duration,
};

use jiff::Timestamp;
use rbacd_api::{Gathered, Unasked};
use rbacd_evidence::{Evidence, Loss, LossCause, Record, Selection};
use rbacd_kube::{Error, EvidenceEntry, EvidenceStore};
use tokio::{sync::Mutex, time::Instant};

use crate::{Replicas, background::off_thread, error::ApiError};

/// However many ask, Kubernetes is asked no more often than this.
const MAX_AGE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Archive {
    /// Empty without Kubernetes.
    store: OnceLock<EvidenceStore>,
    shelf: Mutex<Shelf>,
}

#[derive(Default)]
struct Shelf {
    /// When it was filled, and the ids that were left out.
    filled: Option<(Instant, BTreeSet<String>)>,
    records: Vec<Arc<Shelved>>,
    fault: Option<Error>,
}

struct Shelved {
    entry: EvidenceEntry,
    /// `None` if this release cannot read it.
    record: Option<Record>,
}

/// The Leases show the fingerprint of each process's key, so they tell whose records are still being written.
pub(crate) fn store_id(key_fingerprint: &str) -> String {
    key_fingerprint.chars().take(16).collect()
}

/// Those of the other replicas. `None` until the Leases have been read.
fn running_ids(replicas: &Replicas) -> Option<BTreeSet<String>> {
    Some(replicas.others.borrow().as_ref()?.iter().map(|member| store_id(&member.key_fingerprint)).collect())
}

impl Archive {
    /// Adds the records of the replicas that have no part in `live`.
    pub async fn complete(
        &self,
        mut live: Gathered<Evidence>,
        selection: &Selection,
        replicas: &Replicas,
    ) -> Result<Gathered<Evidence>, ApiError> {
        // A record has nothing new.
        if selection.after.is_some() {
            return Ok(live);
        }
        let (records, fault) = self.records_but(live.answer.cursor.keys().cloned().collect()).await;
        match fault {
            None => {}
            Some(Error::Status { code: 403 | 404, .. }) => live.answer.mark_unsaved(),
            Some(fault) => {
                let reason = format!("the records of earlier replicas cannot be read: {fault}");
                live.unasked.push(Unasked { replica: "*".to_owned(), reason });
            }
        }
        let (selection, running) = (selection.clone(), running_ids(replicas).unwrap_or_default());
        off_thread(move || {
            let (now, evidence) = (Timestamp::now(), &mut live.answer);
            for Shelved { entry, record } in records.iter().map(|shelved| &**shelved) {
                let loss = match record {
                    Some(record) => {
                        evidence.merge(record.read(&selection, now));
                        record.loss(now)
                    }
                    None => Some(Loss { cause: LossCause::Unreadable, since: entry.created, until: entry.written }),
                };
                // One that runs and did not answer is among the unasked.
                if let Some(loss) = loss.filter(|_| !running.contains(&entry.id)) {
                    evidence.add_loss(loss);
                }
            }
            live
        })
        .await
    }

    /// After a fault, those that were read before.
    async fn records_but(&self, left_out: BTreeSet<String>) -> (Vec<Arc<Shelved>>, Option<Error>) {
        let Some(store) = self.store.get() else { return (Vec::new(), None) };
        let mut shelf = self.shelf.lock().await;
        if !shelf.filled.as_ref().is_some_and(|(at, ids)| at.elapsed() < MAX_AGE && *ids == left_out) {
            shelf.records.retain(|shelved| !left_out.contains(&shelved.entry.id));
            shelf.fault = shelf.fill(store, &left_out).await.err();
            shelf.filled = Some((Instant::now(), left_out));
        }
        (shelf.records.clone(), shelf.fault.clone())
    }
}

impl Shelf {
    async fn fill(&mut self, store: &EvidenceStore, left_out: &BTreeSet<String>) -> Result<(), Error> {
        let mut records = Vec::new();
        for listed in store.list().await?.into_iter().filter(|entry| !left_out.contains(&entry.id)) {
            let is_same = |known: &&Arc<Shelved>| known.entry.id == listed.id && known.entry.version == listed.version;
            if let Some(known) = self.records.iter().find(is_same) {
                records.push(known.clone());
            } else if let Some((entry, text)) = store.read(&listed.id).await? {
                let id = listed.id;
                let warn =
                    move |fault: &_| tracing::warn!("the evidence record {id} is left as it is, unread: {fault}");
                let record = off_thread(move || Record::decode(&text).inspect_err(warn).ok()).await.ok().flatten();
                records.push(Arc::new(Shelved { entry, record }));
            }
        }
        self.records = records;
        Ok(())
    }
}
