//! The stored ledgers. All replicas share one record for each namespace, and add to it only if it is as they read it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, OnceLock},
};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use parking_lot::Mutex;
use rbacd_counts::{Change, Ledger, RecordError};
use rbacd_kube::{Error, EvidenceStore};
use rbacd_sources::{KeyRecords, RecordFolder, StoreError};

use super::Counts;

const CONCURRENT_READS: usize = 8;
const EVERY_NAMESPACE: &str = "";
const SUFFIX: &str = ".json";

pub enum CountStore {
    Kubernetes(Box<EvidenceStore>),
    Folder(RecordFolder),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ShelfError {
    #[error(transparent)]
    Api(#[from] Error),
    #[error(transparent)]
    Folder(#[from] StoreError),
    #[error("the stored record is left as it is, since {0}")]
    Record(#[from] RecordError),
}

impl ShelfError {
    /// Then no replica can have stored anything either.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Api(Error::Status { code: 403 | 404, .. }) | Self::Folder(_))
    }

    /// It would befall any namespace's record.
    pub(super) fn is_of_store(&self) -> bool {
        !matches!(self, Self::Record(_) | Self::Api(Error::Status { code: 409 | 413 | 422, .. }))
    }

    pub(super) fn is_conflict(&self) -> bool {
        matches!(self, Self::Api(Error::Status { code: 409, .. }))
    }
}

/// Only one server writes a folder, so its records have the empty version.
impl CountStore {
    async fn versions(&self) -> Result<Vec<(String, String)>, ShelfError> {
        Ok(match self {
            Self::Kubernetes(maps) => maps.list().await?.into_iter().map(|entry| (entry.id, entry.version)).collect(),
            Self::Folder(folder) => {
                let names = folder.names().await?;
                names.iter().filter_map(|name| Some((name.strip_suffix(SUFFIX)?.to_owned(), String::new()))).collect()
            }
        })
    }

    /// The version and the text.
    async fn read(&self, namespace: &str) -> Result<Option<(String, String)>, ShelfError> {
        Ok(match self {
            Self::Kubernetes(maps) => maps.read(namespace).await?.map(|(entry, text)| (entry.version, text)),
            Self::Folder(folder) => {
                let bytes = folder.read(&format!("{namespace}{SUFFIX}")).await?;
                bytes.map(|bytes| (String::new(), String::from_utf8_lossy(&bytes).into_owned()))
            }
        })
    }

    async fn write(&self, namespace: &str, version: Option<&str>, text: String) -> Result<(), ShelfError> {
        match self {
            Self::Kubernetes(maps) => drop(maps.write(namespace, version, &text).await?),
            Self::Folder(folder) => folder.write(&format!("{namespace}{SUFFIX}"), text).await?,
        }
        Ok(())
    }

    async fn delete(&self, namespace: &str, version: &str) -> Result<(), ShelfError> {
        match self {
            Self::Kubernetes(maps) => maps.delete(namespace, version).await?,
            Self::Folder(folder) => folder.remove(&format!("{namespace}{SUFFIX}")).await?,
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Shelf {
    pub store: OnceLock<CountStore>,
    /// The version of each record that has been merged. Held while one is read or written, or a count that is being
    /// saved would be seen both in the record and as unsaved.
    merged: tokio::sync::Mutex<HashMap<String, String>>,
    /// By namespace, why its last save failed.
    unsaved: Mutex<BTreeMap<Arc<str>, String>>,
}

impl Counts {
    /// Merges the records that others have written. Returns by namespace why some could not be read.
    pub async fn refresh(&self, only: Option<&str>) -> Result<BTreeMap<String, ShelfError>, ShelfError> {
        let (Some(store), mut faults) = (self.shelf.store.get(), BTreeMap::new()) else { return Ok(BTreeMap::new()) };
        let mut listed = store.versions().await?;
        let mut merged = self.shelf.merged.lock().await;
        listed.retain(|(name, version)| only.is_none_or(|only| only == name) && merged.get(name) != Some(version));
        let reads = stream::iter(listed).map(|(namespace, _)| async move {
            let found = store.read(&namespace).await;
            (namespace, found)
        });
        let mut reads = reads.buffer_unordered(CONCURRENT_READS);
        while let Some((namespace, found)) = reads.next().await {
            let taken = found.and_then(|found| found.map_or(Ok(()), |it| self.take_in(&mut merged, &namespace, &it)));
            if let Err(fault) = taken {
                faults.insert(namespace, fault);
            }
        }
        Ok(faults)
    }

    fn take_in(
        &self,
        merged: &mut HashMap<String, String>,
        namespace: &str,
        (version, text): &(String, String),
    ) -> Result<(), ShelfError> {
        let mut stored = Ledger::decode(text)?;
        stored.note_absence(self.start);
        merged.insert(namespace.to_owned(), version.clone());
        let mut books = self.books.lock();
        let is_starting = !books.is_open;
        let book = books.by_namespace.entry(namespace.into()).or_default();
        if is_starting {
            book.ledger.resume(&stored, Timestamp::now());
            // Its policies may have changed or gone meanwhile.
            book.change = book.change.max(Change::Routine);
        } else {
            book.ledger.merge(&stored);
        }
        Ok(())
    }

    /// Why the counts of `namespace` would not survive a restart.
    pub fn unsaved(&self, namespace: &str) -> Option<String> {
        match self.shelf.store.get() {
            Some(_) => [namespace, EVERY_NAMESPACE].iter().find_map(|key| self.shelf.unsaved.lock().get(*key).cloned()),
            None => Some("rbacd has no folder for them; name one with --state-dir".to_owned()),
        }
    }

    /// After a failure, the namespace is as due as it was.
    pub(super) async fn save(&self, namespace: &Arc<str>) -> Result<(), ShelfError> {
        let change = self.books.lock().by_namespace.get_mut(namespace).map(|book| std::mem::take(&mut book.change));
        let saved = self.write(namespace).await;
        match &saved {
            Ok(()) => self.shelf.unsaved.lock().retain(|key, _| key != namespace && **key != *EVERY_NAMESPACE),
            Err(fault) => {
                self.change(namespace, |_| change.unwrap_or_default());
                let key = if fault.is_of_store() { EVERY_NAMESPACE.into() } else { namespace.clone() };
                let is_new = !fault.is_conflict() && self.shelf.unsaved.lock().insert(key, fault.to_string()).is_none();
                if is_new {
                    tracing::warn!(%namespace, "the counts of rules cannot be saved, and would be lost with this replica: {fault}");
                }
            }
        }
        saved
    }

    async fn write(&self, namespace: &Arc<str>) -> Result<(), ShelfError> {
        let mut merged = self.shelf.merged.lock().await;
        let store = self.shelf.store.get();
        let found = if let Some(store) = store { store.read(namespace).await? } else { None };
        if let Some(found) = &found {
            self.take_in(&mut merged, namespace, found)?;
        }
        let Some(copy) = self.pruned_copy(namespace) else { return Ok(()) };
        let Some(store) = store else { return Ok(()) };
        let (text, version) = (copy.encode()?, found.as_ref().map(|(version, _)| version.as_str()));
        match version {
            None if copy.is_empty() => {}
            Some(version) if copy.is_empty() => store.delete(namespace, version).await?,
            _ if found.as_ref().is_some_and(|(_, stored)| *stored == text) => {}
            _ => store.write(namespace, version, text).await?,
        }
        if let Some(book) = self.books.lock().by_namespace.get_mut(namespace) {
            book.ledger.mark_saved(&copy);
        }
        if copy.is_empty() {
            merged.remove(&**namespace);
        }
        Ok(())
    }

    fn pruned_copy(&self, namespace: &str) -> Option<Ledger> {
        let mut books = self.books.lock();
        let book = books.by_namespace.get_mut(namespace)?;
        if book.ledger.prune(Timestamp::now()) {
            // What is left of absent rules goes at a later save.
            book.change = book.change.max(Change::Routine);
        }
        let copy = book.ledger.clone();
        if copy == Ledger::default() {
            books.by_namespace.remove(namespace);
        }
        Some(copy)
    }
}
