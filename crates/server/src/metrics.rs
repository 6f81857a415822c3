use parking_lot::{Mutex, MutexGuard};
use prometheus_client::{
    encoding::text::{encode, encode_registry},
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use rbacd_policy::Gap;
use rbacd_sources::{KeyFetcher, KeyState, SourceState};
use rbacd_status::{ProxyState, unprotected_workloads};
use rbacd_xds::ResourceType;
use strum::VariantArray;
use tonic::Status;

use crate::{Fleet, departures::Departures};

type Label = [(&'static str, &'static str); 1];

/// The limits that refuse a caller. The CA and the webhooks count their own.
#[derive(Clone, Copy, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub(crate) enum Limit {
    AdsRequestSize,
    AccessLogSize,
    HttpRequestSize,
    Subscriptions,
    StreamsPerIdentity,
    Connections,
    BytesInFlight,
    Deadline,
    OpenFiles,
    TokenReviews,
}

pub struct Metrics {
    registry: Mutex<Registry>,
    pub(crate) pushes: Family<Label, Counter>,
    pub(crate) nacks: Family<Label, Counter>,
    refusals: Family<Label, Counter>,
    pub(crate) change_to_ack: Histogram,
    pub(crate) reports: Counter,
    pub(crate) departures: Departures,
}

impl Metrics {
    pub fn new(types: &[&'static ResourceType]) -> Self {
        let (pushes, nacks, refusals, reports, departures) = Default::default();
        let change_to_ack = Histogram::new(exponential_buckets(0.001, 2.0, 16));
        let registry = Mutex::new(Registry::with_prefix("rbacd"));
        let metrics = Self { registry, pushes, nacks, refusals, change_to_ack, reports, departures };
        let mut registry = metrics.registry();
        registry.register("pushes", "Responses sent that name a resource", metrics.pushes.clone());
        registry.register("nacks", "Responses that a proxy rejected", metrics.nacks.clone());
        let help = "Requests and streams refused for passing a limit";
        registry.register("limit_refusals", help, metrics.refusals.clone());
        let help = "From a change to a proxy's last acknowledgement of it";
        registry.register("change_to_ack_seconds", help, metrics.change_to_ack.clone());
        registry.register("decision_reports", "Access log entries that proxies sent", metrics.reports.clone());
        drop(registry);
        // A series that appears only with its first event hides that event from `increase()`.
        for kind in types {
            metrics.pushes.get_or_create(&[("type", kind.service)]).inc_by(0);
            metrics.nacks.get_or_create(&[("type", kind.service)]).inc_by(0);
        }
        for limit in Limit::VARIANTS {
            metrics.refusals(*limit);
        }
        metrics
    }

    pub(crate) fn refusals(&self, limit: Limit) -> Counter {
        self.refusals.get_or_create(&[("limit", limit.into())]).clone()
    }

    pub(crate) fn refuse(&self, limit: Limit, reason: impl ToString) -> Status {
        self.refusals(limit).inc();
        Status::resource_exhausted(reason.to_string())
    }

    /// For the metrics of another part. Their names get the prefix `rbacd_`.
    pub fn registry(&self) -> MutexGuard<'_, Registry> {
        self.registry.lock()
    }

    /// `lost` is the number of disconnected proxies that have neither moved nor ended with their workloads.
    pub(crate) fn text(&self, fleet: &Fleet, keys: &KeyFetcher, lost: usize) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        encode_registry(&mut text, &present_state(fleet, keys, lost))?;
        encode(&mut text, &self.registry()).map(|()| text)
    }
}

fn by_gap(fleet: &Fleet) -> Family<[(&'static str, String); 1], Gauge> {
    let (unprotected, family) =
        (unprotected_workloads(&fleet.catalog_with_listed_streams()), Family::<_, Gauge>::default());
    for gap in Gap::VARIANTS {
        let count = unprotected.iter().filter(|workload| workload.gap == *gap).count();
        family.get_or_create(&[("gap", gap.to_string())]).set(count as i64);
    }
    family
}

fn present_state(fleet: &Fleet, keys: &KeyFetcher, lost: usize) -> Registry {
    let (proxies, by_state) = (fleet.index.read().proxies(None), Family::<Label, Gauge>::default());
    let states: Vec<ProxyState> = proxies.iter().map(|proxy| proxy.state()).collect();
    for state in ProxyState::ALL {
        by_state.get_or_create(&[("state", state.into())]).set(states.iter().filter(|it| **it == state).count() as i64);
    }
    by_state.get_or_create(&[("state", ProxyState::Disconnected.into())]).set(lost as i64);
    let healthy = usize::from(fleet.source.health().state == SourceState::Healthy);
    let invalid = fleet.index.catalog().security_resources().filter(|(_, meta)| !meta.is_valid()).count();
    let failing = keys.health().iter().filter(|it| matches!(it.state, KeyState::Stale | KeyState::Unavailable)).count();
    let dropped = ConstCounter::new(fleet.evidence.lock().dropped());

    let (mut registry, gauge) = (Registry::with_prefix("rbacd"), |count: usize| ConstGauge::new(count as i64));
    registry.register("proxies", "Proxies of this replica", by_state);
    registry.register("unprotected_workloads", "Workloads that a policy selects and no proxy guards", by_gap(fleet));
    registry.register("source_healthy", "1 while the source is loaded, valid and reachable", gauge(healthy));
    registry.register("invalid_policies", "Stored security resources that have errors", gauge(invalid));
    registry.register("failing_key_sets", "JWT key sets whose last fetch failed", gauge(failing));
    registry.register("dropped_decisions", "Reported decisions that were not kept", dropped);
    registry.register("decisions", "Requests and connections that proxies decided", fleet.counts.decisions.family());
    registry
}
