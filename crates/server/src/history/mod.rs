//! Records each namespace's policies once they have settled, away from the path of a push.

mod backlog;

use std::{collections::HashSet, sync::Arc, time::Duration};

use backlog::Backlog;
use jiff::Timestamp;
use parking_lot::Mutex;
use rbacd_analysis::diff::Diff;
use rbacd_history::PolicySet;
use rbacd_kube::{HistoryError, HistoryStore};
use rbacd_policy::{Catalog, Change, Meta, Object};
use tokio::{
    sync::{Notify, Semaphore},
    time::{Instant, sleep, timeout_at},
};

use crate::Control;

/// Between two writes, whatever their namespaces.
const WRITE_PAUSE: Duration = Duration::from_millis(25);
const RETRY_PAUSE: Duration = Duration::from_secs(5);
const CONCURRENT_PLANS: usize = 2;

pub(crate) struct History {
    pub store: HistoryStore,
    pub describe: fn(&Diff) -> String,
    pub plans: Arc<Semaphore>,
    /// `None` while another replica leads.
    backlog: Mutex<Option<Backlog>>,
    has_work: Notify,
}

/// When this process first saw the cluster, and which namespaces had policies then.
struct Start {
    time: Timestamp,
    namespaces: HashSet<Arc<str>>,
}

impl Control {
    /// `describe` words a rollback's diff. Only the first call counts.
    pub fn keep_history(self: &Arc<Self>, store: HistoryStore, describe: fn(&Diff) -> String) {
        let plans = Arc::new(Semaphore::new(CONCURRENT_PLANS));
        let history = Arc::new(History { store, describe, plans, backlog: Mutex::default(), has_work: Notify::new() });
        if self.history.set(history.clone()).is_ok() {
            tokio::spawn(self.stop.clone().run_until_cancelled_owned(history.run(self.clone())));
        }
    }

    /// A state that somebody waits for or asks about is a revision, however soon the next edit follows.
    pub(crate) fn checkpoint(&self, namespaces: &[String]) {
        if let Some(history) = self.history.get() {
            history.capture(self, |namespace, _| namespaces.is_empty() || namespaces.iter().any(|it| it == namespace));
            history.has_work.notify_one();
        }
    }
}

/// The namespaces whose policies `changes` will alter. A new status alters nothing.
pub(crate) fn edited_namespaces(catalog: &Catalog, changes: &[Change]) -> Vec<Arc<str>> {
    fn meaning(meta: &Meta) -> (&str, &str) {
        (&meta.digest, &meta.spec)
    }
    let edited = |change: &Change| {
        let (key, new) = match change {
            Change::Put(object) => (object.meta().map(|_| object.key())?, object.meta()),
            Change::Remove(key) => (key.clone(), None),
            Change::Mesh(_) | Change::Keys(..) => return None,
        };
        let new = new.filter(|meta| meta.is_seen_by(catalog.revision()));
        let old = catalog.security_resource(&key);
        (old.as_ref().and_then(Object::meta).map(meaning) != new.map(meaning)).then_some(key.name.namespace)
    };
    changes.iter().filter_map(edited).collect()
}

fn namespaces_with_policies(control: &Control) -> HashSet<Arc<str>> {
    control.index.read().catalog().security_resources().map(|(_, meta)| meta.name.namespace.clone()).collect()
}

impl History {
    /// Call it once the index has the edits, and without its lock.
    pub fn note_edits(&self, namespaces: impl IntoIterator<Item = Arc<str>>) {
        if let Some(backlog) = &mut *self.backlog.lock() {
            let was_idle = backlog.next_due().is_none();
            namespaces.into_iter().for_each(|namespace| backlog.note_edit(namespace, Instant::now()));
            if was_idle && backlog.next_due().is_some() {
                self.has_work.notify_one();
            }
        }
    }

    /// Queues the present sets of the edited namespaces that `is_wanted` picks, given when each is due.
    fn capture(&self, control: &Control, is_wanted: impl Fn(&str, Instant) -> bool) {
        if let Some(backlog) = &mut *self.backlog.lock() {
            backlog.capture(is_wanted, |namespace| PolicySet::of(control.index.read().catalog(), namespace));
        }
    }

    async fn run(self: Arc<Self>, control: Arc<Control>) {
        control.loaded_mesh().await;
        let start = Start { time: Timestamp::now(), namespaces: namespaces_with_policies(&control) };
        let mut leadership = control.leadership();
        while leadership.wait_for(|leads| *leads).await.is_ok() {
            tokio::select! {
                () = self.lead(&control, &start) => {}
                _ = leadership.wait_for(|leads| !leads) => {}
            }
            *self.backlog.lock() = None;
        }
    }

    async fn lead(&self, control: &Control, start: &Start) {
        *self.backlog.lock() = Some(Backlog::default());
        // Anything may have changed while nobody recorded, and a namespace may have lost its last policy.
        self.note_edits(namespaces_with_policies(control));
        self.capture(control, |_, _| true);
        let mut complaint = Complaint::default();
        loop {
            match self.store.namespaces().await {
                Ok(stored) => break self.note_edits(stored.difference(&namespaces_with_policies(control)).cloned()),
                Err(error) => complaint.make("history is not kept", &error),
            }
            sleep(RETRY_PAUSE).await;
        }
        loop {
            let now = Instant::now();
            self.capture(control, |_, due| due <= now);
            let Some((next, due)) = self.backlog.lock().as_mut().map(|backlog| (backlog.pop(), backlog.next_due()))
            else {
                return;
            };
            let Some((namespace, sets)) = next else {
                match due {
                    Some(due) => drop(timeout_at(due, self.has_work.notified()).await),
                    None => self.has_work.notified().await,
                }
                continue;
            };
            let empty_at = (!start.namespaces.contains(&namespace)).then_some(start.time);
            let outcome = self.store.append(&namespace, empty_at, &sets).await;
            match &outcome {
                Ok(()) => complaint = Complaint::default(),
                Err(HistoryError::Unusable(error)) => tracing::warn!("the history of {namespace} is not kept: {error}"),
                Err(error) => complaint.make("history is not kept for now", error),
            }
            if let Err(HistoryError::Api(_)) = outcome {
                self.backlog.lock().iter_mut().for_each(|backlog| backlog.put_back(namespace.clone(), sets.clone()));
                sleep(RETRY_PAUSE).await;
            }
            sleep(WRITE_PAUSE).await;
        }
    }
}

/// Warns once of a fault that lasts.
#[derive(Default)]
struct Complaint {
    is_made: bool,
}

impl Complaint {
    fn make(&mut self, consequence: &str, error: &HistoryError) {
        if !std::mem::replace(&mut self.is_made, true) {
            tracing::warn!("{consequence}: {error}");
        }
    }
}
