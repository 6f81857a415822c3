use std::time::{SystemTime, UNIX_EPOCH};

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use strum::VariantArray;

use crate::Reason;
use crate::ca::Ca;

type Label = [(&'static str, &'static str); 1];

/// Apart from the CA, so that a replica can report that it has none.
#[derive(Clone)]
pub struct CaMetrics {
    issued: Counter,
    refusals: Family<Label, Counter>,
    expiry: Family<Label, Gauge>,
    secret_usable: Gauge,
}

impl Default for CaMetrics {
    fn default() -> Self {
        let (issued, refusals, expiry, secret_usable) = Default::default();
        let metrics = Self { issued, refusals, expiry, secret_usable };
        // A series that starts at 1 hides its first refusal from `increase()`.
        for reason in Reason::VARIANTS {
            drop(metrics.refusals.get_or_create(&[("reason", reason.label())]));
        }
        metrics
    }
}

impl CaMetrics {
    /// The registry is expected to add the prefix `rbacd`.
    pub fn register(&self, registry: &mut Registry) {
        registry.register("certificates_issued", "Workload certificates signed", self.issued.clone());
        registry.register("identity_refusals", "Callers refused a certificate or a stream", self.refusals.clone());
        registry.register("certificate_expiry_timestamp_seconds", "When a certificate expires", self.expiry.clone());
        registry.register("ca_secret_usable", "Whether the CA's Secret can be used", self.secret_usable.clone());
    }

    pub(crate) fn issued(&self) {
        self.issued.inc();
    }

    pub(crate) fn refused(&self, reason: Reason) {
        self.refusals.get_or_create(&[("reason", reason.label())]).inc();
    }

    pub(crate) fn using(&self, ca: &Ca) {
        self.secret_usable.set((!ca.is_revoked).into());
        self.expires("root", ca.root_expiry);
        self.expires("issuer", ca.expiry);
        match ca.bundle.lists_expiry() {
            Some(expiry) => self.expires("crl", expiry),
            None => _ = self.expiry.remove(&[("certificate", "crl")]),
        }
    }

    pub fn secret_is_unusable(&self) {
        self.secret_usable.set(0);
    }

    pub(crate) fn expires(&self, certificate: &'static str, time: SystemTime) {
        let seconds = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        self.expiry.get_or_create(&[("certificate", certificate)]).set(seconds.cast_signed());
    }
}
