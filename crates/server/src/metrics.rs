use parking_lot::{Mutex, MutexGuard};
use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};
use rbacd_sources::{KeyFetcher, KeyState, SourceState};
use rbacd_status::ProxyState;
use rbacd_xds::ResourceType;
use tonic::Status;

use crate::Fleet;

type Label = [(&'static str, &'static str); 1];

/// The limits that refuse a caller. The CA and the webhooks count their own.
#[derive(Clone, Copy)]
pub(crate) enum Limit {
    AdsRequestSize,
    AccessLogSize,
    HttpRequestSize,
    Subscriptions,
    StreamsPerIdentity,
}

impl Limit {
    const ALL: [Self; 5] = [
        Self::AdsRequestSize,
        Self::AccessLogSize,
        Self::HttpRequestSize,
        Self::Subscriptions,
        Self::StreamsPerIdentity,
    ];

    fn word(self) -> &'static str {
        match self {
            Self::AdsRequestSize => "ads_request_size",
            Self::AccessLogSize => "access_log_size",
            Self::HttpRequestSize => "http_request_size",
            Self::Subscriptions => "subscriptions",
            Self::StreamsPerIdentity => "streams_per_identity",
        }
    }
}

pub struct Metrics {
    registry: Mutex<Registry>,
    pushes: Family<Label, Counter>,
    rejections: Family<Label, Counter>,
    refusals: Family<Label, Counter>,
    pub change_to_ack: Histogram,
    pub reports: Counter,
    dropped_reports: Counter,
    proxies: Family<Label, Gauge>,
    source_healthy: Gauge,
    invalid_policies: Gauge,
    failing_key_sets: Gauge,
}

impl Metrics {
    pub fn new(types: &[&'static ResourceType]) -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("rbacd");
        let r = &mut registry;
        let latencies = Histogram::new(exponential_buckets(0.001, 2.0, 16));
        let metrics = Self {
            pushes: add(r, "pushes", "Responses sent that name a resource", Family::default()),
            rejections: add(r, "nacks", "Responses that a proxy rejected", Family::default()),
            refusals: add(r, "limit_refusals", "Requests and streams refused for passing a limit", Family::default()),
            change_to_ack: add(
                r,
                "change_to_ack_seconds",
                "From a change to a proxy's last acknowledgement of it",
                latencies,
            ),
            reports: add(r, "decision_reports", "Access log entries that proxies sent", Counter::default()),
            dropped_reports: add(r, "dropped_decisions", "Reported decisions that were not kept", Counter::default()),
            proxies: add(r, "proxies", "Proxies of this replica", Family::default()),
            source_healthy: add(
                r,
                "source_healthy",
                "1 while the source is loaded, valid and reachable",
                Gauge::default(),
            ),
            invalid_policies: add(
                r,
                "invalid_policies",
                "Stored security resources that have errors",
                Gauge::default(),
            ),
            failing_key_sets: add(r, "failing_key_sets", "JWT key sets whose last fetch failed", Gauge::default()),
            registry: Mutex::new(registry),
        };
        // A series that appears only with its first event hides that event from `increase()`.
        for kind in types {
            metrics.pushes.get_or_create(&of_type(kind)).inc_by(0);
            metrics.rejections.get_or_create(&of_type(kind)).inc_by(0);
        }
        for limit in Limit::ALL {
            metrics.refusals(limit);
        }
        metrics
    }

    pub(crate) fn refusals(&self, limit: Limit) -> Counter {
        self.refusals.get_or_create(&[("limit", limit.word())]).clone()
    }

    pub(crate) fn refuse(&self, limit: Limit, reason: impl ToString) -> Status {
        self.refusals(limit).inc();
        Status::resource_exhausted(reason.to_string())
    }

    pub(crate) fn count_push(&self, kind: &'static ResourceType) {
        self.pushes.get_or_create(&of_type(kind)).inc();
    }

    pub(crate) fn count_rejection(&self, kind: &'static ResourceType) {
        self.rejections.get_or_create(&of_type(kind)).inc();
    }
}

fn of_type(kind: &'static ResourceType) -> Label {
    [("type", kind.service)]
}

impl Metrics {
    /// For the metrics of another part. Their names get the prefix `rbacd_`.
    pub fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock()
    }

    pub(crate) fn text(&self, fleet: &Fleet, keys: &KeyFetcher) -> Result<String, std::fmt::Error> {
        let proxies = fleet.index.read().proxies(None);
        let invalid = fleet.index.catalog().security_resources().filter(|(_, meta)| !meta.is_valid()).count();
        let states: Vec<ProxyState> = proxies.iter().map(|proxy| proxy.state()).collect();
        for state in ProxyState::ALL {
            let count = states.iter().filter(|each| **each == state).count();
            self.proxies.get_or_create(&[("state", state.word())]).set(count as i64);
        }
        let is_healthy = fleet.source.health().state == SourceState::Healthy;
        self.source_healthy.set(is_healthy.into());
        self.invalid_policies.set(invalid as i64);
        let failing =
            keys.health().into_iter().filter(|keys| matches!(keys.state, KeyState::Stale | KeyState::Unavailable));
        self.failing_key_sets.set(failing.count() as i64);
        let evidence = fleet.evidence.lock();
        self.dropped_reports.inc_by(evidence.dropped() - self.dropped_reports.get());
        drop(evidence);
        let mut text = String::new();
        encode(&mut text, &self.registry.lock()).map(|()| text)
    }
}
