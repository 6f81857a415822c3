use std::time::{SystemTime, UNIX_EPOCH};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::Reason;
use crate::ca::Ca;

type Label = [(&'static str, &'static str); 1];

#[derive(Clone, Default)]
pub struct Metrics {
    issued: Counter,
    refusals: Family<Label, Counter>,
    expiry: Family<Label, Gauge>,
    secret_usable: Gauge,
}

impl Metrics {
    pub fn new() -> Self {
        let metrics = Self::default();
        // A series that starts at 1 hides its first refusal from `increase()`.
        for reason in Reason::ALL {
            drop(metrics.refusals.get_or_create(&[("reason", reason.label())]));
        }
        metrics
    }

    pub fn register(&self, registry: &mut Registry) {
        registry.register("certificates_issued", "Workload certificates signed", self.issued.clone());
        registry.register("identity_refusals", "Callers refused a certificate or a stream", self.refusals.clone());
        registry.register("certificate_expiry_timestamp_seconds", "When a certificate expires", self.expiry.clone());
        registry.register("ca_secret_usable", "Whether the CA's Secret can be used", self.secret_usable.clone());
    }

    pub fn issued(&self) {
        self.issued.inc();
    }

    pub fn refused(&self, reason: Reason) {
        self.refusals.get_or_create(&[("reason", reason.label())]).inc();
    }

    pub fn using(&self, ca: &Ca) {
        self.secret_usable.set(1);
        self.expires("root", ca.root_expiry);
        self.expires("issuer", ca.expiry);
    }

    pub fn secret_is_unusable(&self) {
        self.secret_usable.set(0);
    }

    pub fn expires(&self, certificate: &'static str, time: SystemTime) {
        let seconds = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        self.expiry.get_or_create(&[("certificate", certificate)]).set(seconds.cast_signed());
    }
}
