//! What proxies count: the uses of each ALLOW rule, and the decisions of each workload.

mod census;
mod decisions;
mod istio;
pub(crate) mod keeper;
pub(crate) mod service;
mod shelf;
mod unprotected;

use std::{collections::BTreeMap, sync::Arc};

pub(crate) use decisions::Decisions;
use istio::IstioReporters;
use jiff::Timestamp;
use parking_lot::Mutex;
use rbacd_counts::{Change, Ledger, is_counted};
use rbacd_index::{Applied, SharedIndex};
use rbacd_policy::{Kind, Object};
pub use shelf::CountStore;
use shelf::Shelf;
pub(crate) use shelf::ShelfError;
use tokio::sync::Notify;
use unprotected::Unprotected;

#[derive(Default)]
pub(crate) struct Counts {
    start: Timestamp,
    books: Mutex<Books>,
    has_news: Notify,
    shelf: Shelf,
    unprotected: Unprotected,
    pub decisions: Decisions,
    pub istio: IstioReporters,
}

#[derive(Default)]
struct Books {
    by_namespace: BTreeMap<Arc<str>, Book>,
    /// From when the stored records have been asked for, until the last save. At other times proxies keep their reports.
    is_open: bool,
}

#[derive(Default)]
struct Book {
    ledger: Ledger,
    /// Since it was last saved.
    change: Change,
}

impl Counts {
    /// Follows the policies of `index`, which may have loaded them already.
    pub fn new(index: &SharedIndex) -> Arc<Self> {
        let counts = Arc::new(Self { start: Timestamp::now(), ..Self::default() });
        // No batch is applied meanwhile.
        let loaded = index.read();
        counts.load(loaded.catalog());
        let follower = counts.clone();
        index.subscribe(move |applied| follower.follow(applied));
        counts
    }

    fn load(&self, catalog: &rbacd_policy::Catalog) {
        let mut books = self.books.lock();
        for policy in catalog.policies().filter(|policy| is_counted(policy)) {
            books.by_namespace.entry(policy.meta.name.namespace.clone()).or_default().ledger.load(policy);
        }
    }

    fn follow(&self, applied: &Applied<'_>) {
        if applied.is_first {
            return self.load(applied.catalog);
        }
        let counted = |object: &Option<Object>| match object {
            Some(Object::AuthorizationPolicy(policy)) if is_counted(policy) => Some(policy.clone()),
            _ => None,
        };
        for edit in applied.edits.iter().filter(|edit| edit.key.kind == Kind::AuthorizationPolicy) {
            let (name, after) = (&edit.key.name, counted(&edit.after));
            if after.is_some() || counted(&edit.before).is_some() {
                self.change(&name.namespace, |ledger| ledger.edit(&name.name, after.as_deref(), Timestamp::now()));
            }
        }
    }

    fn change(&self, namespace: &Arc<str>, change: impl FnOnce(&mut Ledger) -> Change) {
        self.change_in(&mut self.books.lock(), namespace, change);
    }

    fn change_in(&self, books: &mut Books, namespace: &Arc<str>, change: impl FnOnce(&mut Ledger) -> Change) {
        let book = books.by_namespace.entry(namespace.clone()).or_default();
        let change = change(&mut book.ledger);
        book.change = book.change.max(change);
        if change == Change::News {
            self.has_news.notify_one();
        }
    }

    /// Has each record saved now and then, so that a later server can tell how long nobody was counting.
    fn attend(&self, now: Timestamp) {
        for book in self.books.lock().by_namespace.values_mut() {
            book.change = book.change.max(book.ledger.attend(now));
        }
    }

    /// Copies, of one namespace or of all.
    pub fn ledgers(&self, only: Option<&str>) -> BTreeMap<String, Ledger> {
        let names = self.namespaces(|name, _| only.is_none_or(|only| only == name));
        // One at a time, since an edit waits for the lock.
        let copy = |name: Arc<str>| Some((name.to_string(), self.books.lock().by_namespace.get(&name)?.ledger.clone()));
        names.into_iter().filter_map(copy).collect()
    }

    fn namespaces(&self, is_wanted: impl Fn(&str, &Book) -> bool) -> Vec<Arc<str>> {
        let books = self.books.lock();
        books.by_namespace.iter().filter(|(name, book)| is_wanted(name, book)).map(|(name, _)| name.clone()).collect()
    }
}
