//! The index as the parts of a server share it. It tells them of each change.

use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};
use rbacd_policy::{Catalog, Change, Key, Object, Reach};
use tokio::sync::watch;

use crate::Index;

/// What one batch of changes did.
pub struct Applied<'a> {
    pub catalog: &'a Catalog,
    pub is_first: bool,
    /// The mesh configuration or a key set of the root namespace changed.
    pub reaches_everything: bool,
    /// The other namespaces with a key set that changed.
    pub rekeyed: Vec<Arc<str>>,
    pub edits: Vec<Edit>,
}

/// `None` is an object that is absent.
pub struct Edit {
    pub key: Key,
    pub before: Option<Object>,
    pub after: Option<Object>,
}

type Subscriber = Box<dyn Fn(&Applied<'_>) + Send>;

pub struct SharedIndex {
    index: RwLock<Index>,
    subscribers: Mutex<Vec<Subscriber>>,
    batches: watch::Sender<u64>,
}

impl SharedIndex {
    pub fn new(index: Index) -> Arc<Self> {
        Arc::new(Self { index: RwLock::new(index), subscribers: Mutex::default(), batches: watch::Sender::new(0) })
    }

    pub fn read(&self) -> RwLockReadGuard<'_, Index> {
        self.index.read()
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, Index> {
        self.index.write()
    }

    /// A snapshot, so that a slow reader holds up no push.
    pub fn catalog(&self) -> Catalog {
        self.read().catalog().clone()
    }

    /// `subscriber` runs under the index's lock, so whoever sees a change knows that it has been told.
    pub fn subscribe(&self, subscriber: impl Fn(&Applied<'_>) + Send + 'static) {
        self.subscribers.lock().push(Box::new(subscriber));
    }

    /// Counts the batches that have been applied.
    pub fn batches(&self) -> watch::Receiver<u64> {
        self.batches.subscribe()
    }

    pub async fn until_loaded(&self) {
        // It cannot fail while `self` holds the sender.
        let _ = self.batches().wait_for(|batches| *batches > 0).await;
    }

    pub fn apply(&self, changes: Vec<Change>) {
        let mut index = self.write();
        let (is_first, mut reaches_everything, mut edits) = (!index.is_loaded(), false, Vec::new());
        let mut rekeyed = Vec::new();
        let unedited = |key: Key| Edit { before: index.catalog().object(&key), after: None, key };
        for change in &changes {
            match change {
                Change::Put(object) => edits.push(unedited(object.key())),
                Change::Remove(key) => edits.push(unedited(key.clone())),
                Change::Mesh(mesh) => reaches_everything |= *mesh != **index.catalog().mesh(),
                Change::Keys(source, _) => match index.catalog().users_of(source) {
                    Reach::Namespaces(namespaces) => rekeyed.extend(namespaces),
                    _ => reaches_everything = true,
                },
            }
        }
        index.apply(changes, Timestamp::now());
        let catalog = index.catalog();
        edits.iter_mut().for_each(|edit| edit.after = catalog.object(&edit.key));
        if is_first {
            let (policies, workloads) = (catalog.security_resources().count(), catalog.workloads().count());
            tracing::info!(policies, workloads, "loaded");
        }
        let applied = Applied { catalog, is_first, reaches_everything, rekeyed, edits };
        self.subscribers.lock().iter().for_each(|subscriber| subscriber(&applied));
        drop(index);
        self.batches.send_modify(|count| *count += 1);
    }
}
