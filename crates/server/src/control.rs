//! The state that every route and stream shares.

use std::{
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use ipnet::IpNet;
use jiff::Timestamp;
use parking_lot::{Mutex, RwLock};
use rbacd_evidence::Store;
use rbacd_index::{DataPlane, Index, Options, ProxyStatus};
use rbacd_policy::{Change, Kind, MeshConfig};
use rbacd_sources::{KeyFetcher, KeyStore, Sink, Source};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{
    Access,
    history::{History, edited_namespaces},
    metrics::Metrics,
    policy_status::{Journal, Marks},
    ranges::Ranges,
    replicas::{Replicas, Streams},
};

/// How long a workload's HTTP filters wait for a new key set before they go out refusing its tokens. At start the
/// wait is longer, because proxies still hold good keys from before.
const KEY_GRACE: Duration = Duration::from_secs(1);
const KEY_GRACE_AT_START: Duration = Duration::from_secs(10);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);

pub struct Control {
    pub(crate) index: RwLock<Index>,
    pub(crate) evidence: Mutex<Store>,
    pub(crate) metrics: Metrics,
    pub(crate) source: OnceLock<Box<dyn Source>>,
    pub(crate) history: OnceLock<Arc<History>>,
    pub(crate) keys: KeyFetcher,
    pub(crate) access: OnceLock<Access>,
    pub(crate) replicas: Replicas,
    pub(crate) streams: Streams,
    pub(crate) journal: Journal,
    /// `None` unless they are being discovered. Lock `index` first.
    pub(crate) ranges: Mutex<Option<Ranges>>,
    pub(crate) stop: CancellationToken,
    /// Counts the batches that the index has applied.
    pub(crate) changes: watch::Sender<u64>,
    /// Each receiver is a part of the server that is still starting.
    starting: watch::Sender<()>,
}

impl Control {
    /// Streams end and background work stops when `stop` is cancelled.
    pub fn start(options: Options, plane: Arc<dyn DataPlane>, stop: CancellationToken) -> Arc<Self> {
        let control = Arc::new_cyclic(|weak| Self {
            journal: Journal::new(options.retention.unsigned_abs()),
            streams: Streams::default(),
            ranges: Mutex::default(),
            metrics: Metrics::new(plane.resource_types()),
            index: RwLock::new(Index::new(options, plane)),
            evidence: Mutex::new(Store::new(format!("{:x}", rand::random::<u64>()), Timestamp::now())),
            source: OnceLock::new(),
            history: OnceLock::new(),
            keys: KeyFetcher::new(sink_of(weak.clone()), stop.clone()),
            access: OnceLock::new(),
            replicas: Replicas::new(),
            stop: stop.clone(),
            changes: watch::Sender::new(0),
            starting: watch::Sender::default(),
        });
        tokio::spawn(stop.run_until_cancelled_owned(control.clone().expire_proxies()));
        control
    }

    /// Where a source puts its changes. The first batch must be the complete load.
    pub fn sink(self: &Arc<Self>) -> Sink {
        sink_of(Arc::downgrade(self))
    }

    /// Names the source that feeds `sink`, for status and `wait`. Only the first call counts.
    pub fn set_source(&self, source: impl Source + 'static) {
        self.source.get_or_init(|| Box::new(source));
    }

    /// Where the last good JWT keys outlive this process. Call it before the source starts.
    pub fn keep_keys(&self, store: KeyStore) {
        self.keys.use_store(store);
    }

    /// Until the first call, which alone counts, the status API answers only on loopback.
    pub fn set_access(&self, access: Access) {
        self.access.get_or_init(|| access);
    }

    /// The Pod and Service addresses. Sidecars wait for the first call.
    pub fn set_cluster_ranges(&self, ranges: &[IpNet]) {
        self.index.write().set_cluster_ranges(ranges, Timestamp::now());
    }

    /// The MeshConfig, once the first load is complete.
    pub async fn loaded_mesh(&self) -> MeshConfig {
        // It cannot fail while `self` holds the sender.
        let _ = self.changes.subscribe().wait_for(|batches| *batches > 0).await;
        MeshConfig::clone(self.index.read().catalog().mesh())
    }

    /// The server is not ready until the result is dropped.
    pub fn hold_readiness(&self) -> impl Send + use<> {
        self.starting.subscribe()
    }

    pub async fn until_ready(&self) {
        self.loaded_mesh().await;
        self.starting.closed().await;
    }

    pub(crate) fn is_ready(&self) -> bool {
        *self.changes.borrow() > 0 && self.starting.is_closed() && !self.stop.is_cancelled()
    }

    /// Of this process's proxies, by workload. Takes a while for a large fleet, but holds up no push.
    pub(crate) fn statuses(&self, namespace: Option<&str>) -> Vec<ProxyStatus> {
        let proxies = self.index.read().proxies(namespace);
        let mut statuses: Vec<ProxyStatus> = proxies.iter().map(|proxy| proxy.status()).collect();
        statuses.sort_by(|a, b| (&a.workload, &a.id, a.connected_since).cmp(&(&b.workload, &b.id, b.connected_since)));
        statuses
    }

    fn apply(&self, changes: Vec<Change>) {
        let may_change_keys = changes.iter().any(|change| match change {
            Change::Put(object) => object.key().kind == Kind::RequestAuthentication,
            Change::Remove(key) => key.kind == Kind::RequestAuthentication,
            Change::Mesh(_) | Change::Keys(..) => false,
        });
        let mut index = self.index.write();
        let is_first = !index.is_loaded();
        if let Some(ranges) = self.ranges.lock().as_mut().and_then(|ranges| ranges.cover_changes(&changes)) {
            index.set_cluster_ranges(&ranges, Timestamp::now());
        }
        let marks = if is_first { Marks::everything() } else { Marks::of(index.catalog(), &changes) };
        let edited = self.history.get().map(|history| (history, edited_namespaces(index.catalog(), &changes)));
        index.apply(changes, Timestamp::now());
        self.journal.add(marks);
        if may_change_keys {
            self.keys.want(index.catalog().key_sources(), if is_first { KEY_GRACE_AT_START } else { KEY_GRACE });
        }
        if is_first {
            let catalog = index.catalog();
            tracing::info!(
                policies = catalog.security_resources().count(),
                workloads = catalog.workloads().count(),
                "loaded"
            );
        }
        drop(index);
        if let Some((history, namespaces)) = edited.filter(|(_, namespaces)| !namespaces.is_empty()) {
            history.note_edits(namespaces);
        }
        self.changes.send_modify(|count| *count += 1);
    }

    async fn expire_proxies(self: Arc<Self>) {
        let mut ticks = tokio::time::interval(EXPIRY_INTERVAL);
        loop {
            ticks.tick().await;
            let now = tokio::time::Instant::now();
            self.index.write().expire(Timestamp::now());
            self.journal.mark_expired(now);
        }
    }
}

fn sink_of(control: Weak<Control>) -> Sink {
    Arc::new(move |changes| {
        if let Some(control) = control.upgrade() {
            control.apply(changes);
        }
    })
}
