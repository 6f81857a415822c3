//! Keeps the key sets that JWT rules name, off the path of any push.

mod backend;
mod demand;
mod download;
mod guard;
mod store;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashSet},
    mem::{replace, take},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use jiff::Timestamp;
use parking_lot::Mutex;
use rbacd_policy::{Change, KeyDemand, KeySource, Keys};
use serde::{Deserialize, Serialize};
use tokio::{
    runtime::Handle,
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;
use url::{Position, Url};

pub use self::{
    backend::{Folder as RecordFolder, KeyRecords, StoreError},
    download::KEY_FETCH_HEADER,
    store::KeyStore,
};
use self::{
    demand::Demand,
    download::{Downloader, FetchError},
    guard::Guard,
    store::{is_expired, name_of},
};
use crate::Sink;

#[derive(Clone, Copy)]
struct Schedule {
    refresh: Duration,
    first_retry: Duration,
    longest_retry: Duration,
    /// How long keys outlive failed refreshes.
    keep: Duration,
    /// How often the stored keys of dropped sources are removed.
    sweep: Duration,
}

impl Schedule {
    fn backoff(&self) -> ExponentialBackoff {
        let builder = ExponentialBuilder::new().with_min_delay(self.first_retry).with_max_delay(self.longest_retry);
        builder.without_max_times().build()
    }
}

const SCHEDULE: Schedule = Schedule {
    refresh: Duration::from_mins(20),
    first_retry: Duration::from_secs(1),
    longest_retry: Duration::from_mins(1),
    keep: Duration::from_hours(7 * 24),
    sweep: Duration::from_mins(1),
};
const SWEEPS_PER_EXPIRY: u64 = 60;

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
    store: Option<KeyStore>,
    /// The names in `store` of the sources that were dropped since the last sweep.
    dropped: Mutex<HashSet<String>>,
    /// Filled under the lock on `slots`, so the sink learns of each source in the order of events.
    outbox: mpsc::UnboundedSender<Change>,
    runtime: Handle,
    stop: CancellationToken,
}

struct Slot {
    keys: Keys,
    /// When the issuer last answered this or another replica.
    fetched: Option<Timestamp>,
    health: KeyHealth,
    demand: watch::Sender<KeyDemand>,
    dropped: CancellationToken,
}

fn fits(keys: &Keys, max_bytes: usize) -> bool {
    !matches!(keys, Keys::Known(text) if text.len() > max_bytes)
}

impl KeyFetcher {
    /// Its tasks run on the current Tokio runtime, whichever thread calls `want`. The last good keys are kept in
    /// `store`, and taken from there when a fetch fails.
    pub fn new(sink: Sink, store: Option<KeyStore>, stop: CancellationToken) -> Self {
        Self::with(Guard::default(), SCHEDULE, sink, store, stop)
    }

    fn with(guard: Guard, schedule: Schedule, sink: Sink, store: Option<KeyStore>, stop: CancellationToken) -> Self {
        let (outbox, mut queued) = mpsc::unbounded_channel();
        tokio::spawn(stop.clone().run_until_cancelled_owned(async move {
            let mut changes = Vec::new();
            while queued.recv_many(&mut changes, usize::MAX).await > 0 {
                sink(take(&mut changes));
            }
        }));
        let (downloader, runtime) = (Downloader::new(guard), Handle::current());
        let (slots, dropped) = Default::default();
        let inner =
            Arc::new(Inner { downloader, schedule, slots, store, dropped, outbox, runtime, stop: stop.clone() });
        tokio::spawn(stop.run_until_cancelled_owned(inner.clone().sweep()));
        Self(inner)
    }

    /// Sets the sources that are needed now. It neither blocks nor calls the sink, so a sink may call it.
    ///
    /// A new source is fetched at once, and is unavailable from its first failure, or after `grace` without an
    /// answer, until a fetch succeeds, unless its keys are stored. A dropped source is forgotten with `Keys::Pending`.
    /// So are keys for which there is no longer room.
    pub fn want(&self, sources: BTreeMap<KeySource, KeyDemand>, grace: Duration) {
        let mut slots = self.0.slots.lock();
        let stays =
            |source: &KeySource, slot: &Slot| sources.get(source).is_some_and(|it| fits(&slot.keys, it.max_bytes));
        for (source, slot) in slots.extract_if(.., |source, slot| !stays(source, slot)) {
            slot.dropped.cancel();
            self.0.dropped.lock().extend(self.0.store.as_ref().map(|_| name_of(&source)));
            let _ = self.0.outbox.send(Change::Keys(source, Keys::Pending));
        }
        for (source, demand) in sources {
            if let Some(slot) = slots.get(&source) {
                slot.demand.send_if_modified(|known| replace(known, demand) != *known);
                continue;
            }
            let (demand, dropped) = (watch::Sender::new(demand), self.0.stop.child_token());
            let refresher = Refresher {
                inner: self.0.clone(),
                source: source.clone(),
                demand: Demand(demand.subscribe()),
                dropped: dropped.clone(),
            };
            self.0.runtime.spawn(dropped.clone().run_until_cancelled_owned(refresher.run(grace)));
            let url = public_url(&source.url);
            let health = KeyHealth { url, state: KeyState::Pending, last_success: None, last_error: None };
            slots.insert(source, Slot { keys: Keys::Pending, fetched: None, health, demand, dropped });
        }
    }

    pub fn health(&self) -> Vec<KeyHealth> {
        self.0.slots.lock().values().map(|slot| slot.health.clone()).collect()
    }
}

impl Inner {
    /// What a failure leaves behind expires, and is removed by a later sweep.
    async fn sweep(self: Arc<Self>) {
        let Some(store) = self.store.as_ref() else { return };
        for round in 0_u64.. {
            sleep(self.schedule.sweep).await;
            let dropped = take(&mut *self.dropped.lock());
            let wanted: HashSet<_> = self.slots.lock().keys().map(name_of).collect();
            for name in dropped.difference(&wanted) {
                let _ = store.backend.remove(name).await;
            }
            if round % SWEEPS_PER_EXPIRY == 0 {
                let _ = store.remove_expired(&wanted, self.schedule.keep).await;
            }
        }
    }
}

/// Fetches one source for as long as it is wanted.
struct Refresher {
    inner: Arc<Inner>,
    source: KeySource,
    demand: Demand,
    dropped: CancellationToken,
}

impl Refresher {
    async fn run(self, grace: Duration) {
        let Inner { downloader, schedule, .. } = &*self.inner;
        let mut first = pin!(downloader.keys(&self.source, &self.demand));
        let mut fetched = match timeout(grace, &mut first).await {
            Ok(fetched) => fetched,
            Err(_) => {
                self.record(Err(FetchError::Pending), self.load(grace).await);
                first.await
            }
        };
        let (mut retries, mut has_warned) = (schedule.backoff(), false);
        loop {
            let pause = if matches!(fetched, Ok(Keys::Known(_))) {
                retries = schedule.backoff();
                schedule.refresh
            } else {
                retries.next().unwrap_or(schedule.longest_retry)
            };
            match fetched {
                Ok(keys) => {
                    let (now, next_fetch) = (Timestamp::now(), Instant::now() + pause);
                    self.record(Ok(()), Some((keys.clone(), now)));
                    let _ = timeout_at(next_fetch, self.save(&keys, now, &mut has_warned)).await;
                    sleep_until(next_fetch).await;
                }
                Err(cause) => {
                    self.record(Err(cause), self.load(grace).await);
                    sleep(pause).await;
                }
            }
            fetched = downloader.keys(&self.source, &self.demand).await;
        }
    }

    /// Outlasts a short outage of the store, since giving up takes good keys from proxies.
    async fn load(&self, patience: Duration) -> Option<(Keys, Timestamp)> {
        let store = self.inner.store.as_ref()?;
        let attempts = async {
            loop {
                let turn = self.demand.turn(&store.turns).await;
                match store.load(&self.source).await {
                    Err(StoreError::Unreachable(_)) => drop(turn),
                    loaded => return loaded.ok()?,
                }
                sleep(self.inner.schedule.first_retry).await;
            }
        };
        timeout(patience, attempts).await.ok()?
    }

    /// Does not give up, since the store may hold keys that these have replaced.
    async fn save(&self, keys: &Keys, fetched: Timestamp, has_warned: &mut bool) {
        let Some(store) = self.inner.store.as_ref() else { return };
        let mut warn = |cause: &str| {
            if !replace(has_warned, true) {
                tracing::warn!(url = public_url(&self.source.url), "these keys will not survive a restart: {cause}");
            }
        };
        if let Keys::Known(jwks) = keys
            && let Some(cause) = store.backend.refusal(jwks)
        {
            warn(cause);
        }
        for pause in self.inner.schedule.backoff() {
            let turn = self.demand.turn(&store.turns).await;
            let Err(error) = store.save(&self.source, keys, fetched).await else { return };
            drop(turn);
            warn(&error.to_string());
            sleep(pause).await;
        }
    }

    /// `found` is what this fetch gave or, after a failure, what is stored.
    fn record(&self, outcome: Result<(), FetchError>, found: Option<(Keys, Timestamp)>) {
        let mut slots = self.inner.slots.lock();
        // Once this source was dropped, a slot of its name belongs to another refresher.
        let Some(slot) = slots.get_mut(&self.source).filter(|_| !self.dropped.is_cancelled()) else { return };
        let Slot { keys, fetched, health, .. } = slot;
        // The room may have shrunk since these keys were fetched or stored.
        let max_bytes = self.demand.max_bytes();
        let (outcome, found) = match found {
            Some((found, _)) if !fits(&found, max_bytes) => (outcome.and(Err(FetchError::TooLarge(max_bytes))), None),
            found => (outcome, found),
        };
        let mut latest = keys.clone();
        if let Some((found, time)) = found.filter(|(_, time)| outcome.is_ok() || Some(*time) > *fetched) {
            (latest, *fetched) = (found, Some(time));
        }
        let may_keep = fetched.is_some_and(|time| !is_expired(time, self.inner.schedule.keep));
        let (new_keys, state, error) = match (outcome.map_err(|error| error.to_string()), latest) {
            (Ok(()), new @ Keys::Known(_)) => (new, KeyState::Fresh, None),
            (Ok(()), _) => (Keys::Unavailable, KeyState::Unavailable, Some("the key set is empty".to_owned())),
            (Err(error), kept @ Keys::Known(_)) if may_keep => (kept, KeyState::Stale, Some(error)),
            (Err(error), _) => (Keys::Unavailable, KeyState::Unavailable, Some(error)),
        };
        if let Some(cause) = error.as_ref().filter(|_| error != health.last_error || state != health.state) {
            tracing::warn!(url = health.url, ?state, "cannot fetch keys: {cause}");
        }
        if state != KeyState::Unavailable {
            health.last_success = *fetched;
        }
        (health.state, health.last_error) = (state, error);
        if *keys != new_keys {
            *keys = new_keys.clone();
            let _ = self.inner.outbox.send(Change::Keys(self.source.clone(), new_keys));
        }
    }
}

fn public_url(url: &str) -> String {
    match Url::parse(url) {
        Ok(url) if url.has_host() => format!("{}://{}", url.scheme(), &url[Position::BeforeHost..Position::AfterPath]),
        _ => "(not a URL)".to_owned(),
    }
}
