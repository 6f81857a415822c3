use prometheus_client::metrics::{counter::Counter, family::Family};

use crate::Metrics;

/// What became of one webhook's requests.
#[derive(Clone)]
pub(super) struct Outcomes {
    pub allowed: Counter,
    pub denied: Counter,
    pub too_large: Counter,
    pub malformed: Counter,
}

impl Outcomes {
    pub fn register<const N: usize>(metrics: &Metrics, webhooks: [&'static str; N]) -> [Self; N] {
        let family = Family::<[(&str, &str); 2], Counter>::default();
        metrics.registry().register("webhook_requests", "Calls of the admission webhooks", family.clone());
        webhooks.map(|webhook| {
            let counter = |outcome| family.get_or_create(&[("webhook", webhook), ("outcome", outcome)]).clone();
            let [allowed, denied, too_large, malformed] = ["allowed", "denied", "too_large", "malformed"].map(counter);
            Self { allowed, denied, too_large, malformed }
        })
    }
}
