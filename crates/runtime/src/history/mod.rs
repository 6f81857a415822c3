//! Records each namespace's policies once they have settled, away from the path of a push.

mod backlog;

use std::{collections::HashSet, mem::replace, sync::Arc, time::Duration};

use backlog::Backlog;
use jiff::Timestamp;
use parking_lot::Mutex;
use rbacd_history::{Log, PolicySet};
use rbacd_index::{Edit, SharedIndex};
use rbacd_kube::{HistoryError, HistoryStore};
use rbacd_policy::Object;
use rbacd_sources::{CatchUpError, Source, SourceHealth};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, timeout_at},
};

use crate::while_leading;

/// Between two writes, whatever their namespaces.
const WRITE_PAUSE: Duration = Duration::from_millis(25);
const RETRY_PAUSE: Duration = Duration::from_secs(5);

pub struct Recorder {
    index: Arc<SharedIndex>,
    store: HistoryStore,
    /// `None` while another replica leads. Lock the index first.
    backlog: Mutex<Option<Backlog>>,
    /// Keeps sets in the order in which they held. Lock it before the index.
    capturing: Mutex<()>,
    has_work: Notify,
}

/// A state that somebody waits for or asks about is a revision, however soon the next edit follows.
pub struct Checkpointing(pub Arc<dyn Source>, pub Arc<Recorder>);

#[async_trait::async_trait]
impl Source for Checkpointing {
    fn health(&self) -> SourceHealth {
        self.0.health()
    }

    async fn catch_up(&self, namespaces: &[String]) -> Result<(), CatchUpError> {
        self.0.catch_up(namespaces).await?;
        self.1.capture(|namespace, _| namespaces.is_empty() || namespaces.iter().any(|it| it == namespace));
        self.1.has_work.notify_one();
        Ok(())
    }
}

/// A new status alters nothing.
fn alters_a_policy(edit: &&Edit) -> bool {
    fn meaning(object: &Option<Object>) -> Option<(&str, &str)> {
        object.as_ref()?.meta().map(|meta| (&*meta.digest, &*meta.spec))
    }
    meaning(&edit.before) != meaning(&edit.after)
}

impl Recorder {
    pub fn new(index: &Arc<SharedIndex>, store: HistoryStore) -> Arc<Self> {
        let recorder = Arc::new(Self {
            index: index.clone(),
            store,
            backlog: Mutex::default(),
            capturing: Mutex::default(),
            has_work: Notify::new(),
        });
        let subscriber = recorder.clone();
        index.subscribe(move |applied| {
            subscriber
                .note_edits(applied.edits.iter().filter(alters_a_policy).map(|edit| edit.key.name.namespace.clone()));
        });
        recorder
    }

    pub async fn run(self: Arc<Self>, leading: watch::Receiver<bool>) {
        self.index.until_loaded().await;
        let (started, had_policies) = (Timestamp::now(), self.namespaces_with_policies());
        while_leading(leading, || self.lead(started, &had_policies)).await;
    }

    fn namespaces_with_policies(&self) -> HashSet<Arc<str>> {
        self.index.catalog().security_resources().map(|(_, meta)| meta.name.namespace.clone()).collect()
    }

    fn note_edits(&self, namespaces: impl IntoIterator<Item = Arc<str>>) {
        if let Some(backlog) = &mut *self.backlog.lock() {
            let was_idle = backlog.next_due().is_none();
            namespaces.into_iter().for_each(|namespace| backlog.note_edit(namespace, Instant::now()));
            if was_idle && backlog.next_due().is_some() {
                self.has_work.notify_one();
            }
        }
    }

    /// Queues the present sets of the edited namespaces that `is_wanted` picks, given when each is due.
    fn capture(&self, is_wanted: impl Fn(&str, Instant) -> bool) {
        let (_capturing, index) = (self.capturing.lock(), self.index.read());
        let Some(settled) = self.backlog.lock().as_mut().map(|backlog| backlog.take_settled(is_wanted)) else { return };
        // Copying a large namespace under either lock would hold up every other's edits.
        let catalog = index.catalog().clone();
        drop(index);
        for namespace in settled {
            if let Err(error) = Log::check_size(&catalog, &namespace) {
                tracing::warn!("the history of {namespace} is not kept: {error}");
                continue;
            }
            let set = PolicySet::of(&catalog, &namespace);
            if let Some(backlog) = &mut *self.backlog.lock() {
                backlog.push(&namespace, Timestamp::now(), set);
            }
        }
    }

    /// `started` is when this process first saw the cluster, and `had_policies` are the namespaces that had any then.
    async fn lead(&self, started: Timestamp, had_policies: &HashSet<Arc<str>>) {
        *self.backlog.lock() = Some(Backlog::default());
        let _term = scopeguard::guard((), |()| *self.backlog.lock() = None);
        // Anything may have changed while nobody recorded, and a namespace may have lost its last policy.
        self.note_edits(self.namespaces_with_policies());
        self.capture(|_, _| true);
        let mut has_warned = false;
        loop {
            match self.store.namespaces().await {
                Ok(stored) => break self.note_edits(stored.difference(&self.namespaces_with_policies()).cloned()),
                Err(error) if !replace(&mut has_warned, true) => tracing::warn!("history is not kept: {error}"),
                Err(_) => {}
            }
            sleep(RETRY_PAUSE).await;
        }
        loop {
            let now = Instant::now();
            self.capture(|_, due| due <= now);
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
            let empty_at = (!had_policies.contains(&namespace)).then_some(started);
            let outcome = self.store.append(&namespace, empty_at, &sets).await;
            match &outcome {
                Ok(()) => has_warned = false,
                Err(HistoryError::Unusable(error)) => tracing::warn!("the history of {namespace} is not kept: {error}"),
                Err(error) if !replace(&mut has_warned, true) => tracing::warn!("history is not kept for now: {error}"),
                Err(_) => {}
            }
            if let Err(HistoryError::Api(_)) = outcome {
                self.backlog.lock().iter_mut().for_each(|backlog| backlog.put_back(namespace.clone(), sets.clone()));
                sleep(RETRY_PAUSE).await;
            }
            sleep(WRITE_PAUSE).await;
        }
    }
}
