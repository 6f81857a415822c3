//! The `status` of security resources: what the watches last saw of it, and writing it.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use rbacd_policy::{Change, Key, Meta};
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::{
    api::{Api, Event, Fault},
    item::Version,
    mirror::{Delta, Update},
    resource::Resource,
};

pub struct Statuses {
    api: Api,
    resources: Vec<Resource>,
    seen: Mutex<Seen>,
    changed: Notify,
}

#[derive(Default)]
struct Seen {
    stored: HashMap<Key, Arc<StoredStatus>>,
    changed: BTreeSet<Key>,
}

/// One version of a resource's status.
pub struct StoredStatus {
    url: String,
    version: Version,
    revision: (Option<i64>, Arc<str>),
    json: Box<str>,
}

#[derive(Debug, PartialEq)]
pub enum WriteFault {
    /// The resource has changed or gone, as the watch is about to tell, or its CRD has no status.
    Overtaken,
    Forbidden,
    Failed(String),
}

impl StoredStatus {
    pub fn is_of(&self, meta: &Meta) -> bool {
        self.revision.0 == meta.generation && self.revision.1 == meta.digest
    }

    /// Null if there is none.
    pub fn value(&self) -> Value {
        serde_json::from_str(&self.json).unwrap_or_default()
    }
}

impl Statuses {
    pub(super) fn new(api: Api, resources: Vec<Resource>) -> Self {
        Self { api, resources, seen: Mutex::default(), changed: Notify::new() }
    }

    /// Takes the statuses out of `update`.
    pub(super) fn observe(&self, update: &mut Update) {
        let Update::Resource(index, delta) = update else { return };
        let resource = &self.resources[*index];
        let Some(kind) = resource.security_kind() else { return };
        let mut seen = self.seen.lock();
        let items = match &mut **delta {
            Delta::Listed(list) => {
                seen.stored.retain(|key, _| key.kind != kind);
                list.items.as_mut_slice()
            }
            Delta::Event(Event::Put(item)) => std::slice::from_mut(&mut **item),
            Delta::Event(Event::Delete(name, _)) => {
                let key = Key { kind, name: name.clone() };
                seen.stored.remove(&key);
                seen.changed.remove(&key);
                return;
            }
            Delta::Event(Event::Bookmark(_)) | Delta::NotInstalled | Delta::Failed(_) => return,
        };
        for item in items {
            let Some(Change::Put(object)) = &item.change else { continue };
            let Some(meta) = object.meta() else { continue };
            let stored = StoredStatus {
                url: resource.status_url(&meta.name),
                version: item.version,
                revision: (meta.generation, meta.digest.clone()),
                json: item.status.take().unwrap_or_default(),
            };
            seen.stored.insert(object.key(), Arc::new(stored));
            seen.changed.insert(object.key());
        }
        self.changed.notify_one();
    }

    pub fn get(&self, key: &Key) -> Option<Arc<StoredStatus>> {
        self.seen.lock().stored.get(key).cloned()
    }

    /// The resources that were written since the last call. For one caller at a time.
    pub async fn changed(&self) -> BTreeSet<Key> {
        self.changed.notified().await;
        std::mem::take(&mut self.seen.lock().changed)
    }

    /// Sets the members of `status` and keeps all others, unless the resource has changed since `stored`.
    pub async fn write(&self, stored: &StoredStatus, status: Value) -> Result<(), WriteFault> {
        let patch = json!({"metadata": {"resourceVersion": stored.version.to_string()}, "status": status});
        self.api.patch(&stored.url, &patch).await.map_err(|fault| match fault {
            Fault::NotServed | Fault::Outdated | Fault::Expired => WriteFault::Overtaken,
            Fault::Forbidden { .. } => WriteFault::Forbidden,
            Fault::Unreachable(cause) => WriteFault::Failed(cause),
        })
    }
}
