//! Keeps the key sets that JWT rules name, off the path of any push.

mod download;
mod guard;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use rbacd_policy::{Change, KeySource, Keys};
use serde::{Deserialize, Serialize};
use tokio::{
    runtime::Handle,
    sync::mpsc,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use url::{Position, Url};

use self::{download::Downloader, guard::Guard};
use crate::Sink;

#[derive(Clone, Copy)]
struct Schedule {
    refresh: Duration,
    first_retry: Duration,
    longest_retry: Duration,
    /// How long keys outlive failed refreshes.
    keep: Duration,
}

const SCHEDULE: Schedule = Schedule {
    refresh: Duration::from_mins(20),
    first_retry: Duration::from_secs(1),
    longest_retry: Duration::from_mins(1),
    keep: Duration::from_hours(7 * 24),
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KeyState {
    Pending,
    Fresh,
    /// The last fetch failed, and the keys from before are in use.
    Stale,
    /// Every token is refused.
    Unavailable,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KeyHealth {
    /// Without credentials and query.
    pub url: String,
    pub state: KeyState,
    pub last_success: Option<Timestamp>,
    /// Why the state is not fresh.
    pub last_error: Option<String>,
}

#[derive(Clone)]
pub struct KeyFetcher(Arc<Inner>);

struct Inner {
    downloader: Downloader,
    schedule: Schedule,
    slots: Mutex<BTreeMap<KeySource, Slot>>,
    /// Filled under the lock on `slots`, so the sink learns of each source in the order of events.
    outbox: mpsc::UnboundedSender<Change>,
    runtime: Handle,
    stop: CancellationToken,
}

struct Slot {
    keys: Keys,
    health: KeyHealth,
    dropped: CancellationToken,
}

impl KeyFetcher {
    /// Its tasks run on the current Tokio runtime, whichever thread calls `want`.
    pub fn new(sink: Sink, stop: CancellationToken) -> Self {
        Self::with(Guard::default(), SCHEDULE, sink, stop)
    }

    fn with(guard: Guard, schedule: Schedule, sink: Sink, stop: CancellationToken) -> Self {
        let (outbox, mut queued) = mpsc::unbounded_channel();
        tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
            let mut changes = Vec::new();
            while queued.recv_many(&mut changes, usize::MAX).await > 0 {
                sink(std::mem::take(&mut changes));
            }
        }));
        let (downloader, runtime) = (Downloader::new(guard), Handle::current());
        Self(Arc::new(Inner { downloader, schedule, slots: Mutex::default(), outbox, runtime, stop }))
    }

    /// Sets the sources that are needed now. It neither blocks nor calls the sink, so a sink may call it.
    ///
    /// A new source is fetched at once, and is unavailable from its first failure, or after `grace` without an
    /// answer, until a fetch succeeds. A dropped source is forgotten with `Keys::Pending`.
    pub fn want(&self, sources: BTreeSet<KeySource>, grace: Duration) {
        let mut slots = self.0.slots.lock();
        for (source, slot) in slots.extract_if(.., |source, _| !sources.contains(source)) {
            slot.dropped.cancel();
            let _ = self.0.outbox.send(Change::Keys(source, Keys::Pending));
        }
        for source in sources {
            slots.entry(source).or_insert_with_key(|source| {
                let dropped = self.0.stop.child_token();
                let keeper = Keeper { inner: self.0.clone(), source: source.clone(), dropped: dropped.clone() };
                self.0.runtime.spawn(dropped.clone().run_until_cancelled_owned(keeper.run(grace)));
                let url = public_url(&source.url);
                let health = KeyHealth { url, state: KeyState::Pending, last_success: None, last_error: None };
                Slot { keys: Keys::Pending, health, dropped }
            });
        }
    }

    pub fn health(&self) -> Vec<KeyHealth> {
        self.0.slots.lock().values().map(|slot| slot.health.clone()).collect()
    }
}

/// Fetches one source for as long as it is wanted.
struct Keeper {
    inner: Arc<Inner>,
    source: KeySource,
    dropped: CancellationToken,
}

impl Keeper {
    async fn run(self, grace: Duration) {
        let Inner { downloader, schedule, .. } = &*self.inner;
        let mut first = pin!(downloader.keys(&self.source));
        let mut fetched = match timeout(grace, &mut first).await {
            Ok(fetched) => fetched,
            Err(_) => {
                self.record(Err("the first fetch has not finished".to_owned()), false);
                first.await
            }
        };
        let (mut retry, mut last_success) = (schedule.first_retry, Instant::now());
        loop {
            if fetched.is_ok() {
                last_success = Instant::now();
            }
            let state = self.record(fetched, last_success.elapsed() < schedule.keep);
            if state == Some(KeyState::Fresh) {
                retry = schedule.first_retry;
                sleep(schedule.refresh).await;
            } else {
                sleep(retry).await;
                retry = schedule.longest_retry.min(retry * 2);
            }
            fetched = downloader.keys(&self.source).await;
        }
    }

    fn record(&self, fetched: Result<Keys, String>, may_keep: bool) -> Option<KeyState> {
        let mut slots = self.inner.slots.lock();
        // Once this source was dropped, a slot of its name belongs to another keeper.
        let Slot { keys, health, .. } = slots.get_mut(&self.source).filter(|_| !self.dropped.is_cancelled())?;
        let (new_keys, state, error) = match (fetched, &*keys) {
            (Ok(new @ Keys::Known(_)), _) => (new, KeyState::Fresh, None),
            (Ok(_), _) => (Keys::Unavailable, KeyState::Unavailable, Some("the key set is empty".to_owned())),
            (Err(error), Keys::Known(_)) if may_keep => (keys.clone(), KeyState::Stale, Some(error)),
            (Err(error), _) => (Keys::Unavailable, KeyState::Unavailable, Some(error)),
        };
        match &error {
            Some(cause) if error != health.last_error || state != health.state => {
                tracing::warn!(url = health.url, ?state, "cannot fetch keys: {cause}");
            }
            Some(_) => {}
            None => health.last_success = Some(Timestamp::now()),
        }
        (health.state, health.last_error) = (state, error);
        if *keys != new_keys {
            *keys = new_keys.clone();
            let _ = self.inner.outbox.send(Change::Keys(self.source.clone(), new_keys));
        }
        Some(state)
    }
}

fn public_url(url: &str) -> String {
    match Url::parse(url) {
        Ok(url) if url.has_host() => format!("{}://{}", url.scheme(), &url[Position::BeforeHost..Position::AfterPath]),
        _ => "(not a URL)".to_owned(),
    }
}
