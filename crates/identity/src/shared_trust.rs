//! Whether rbacd's sidecars and Istio's accept each other's certificates.

use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::sync::watch;

use crate::{Authority, Ca, Published, TrustBundle};

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Distrust {
    #[error("Istio's sidecars would refuse the certificates that rbacd signs")]
    OfRbacd,
    #[error("Istio trusts a root that is not in the CA's Secret, so rbacd's sidecars may refuse Istio's")]
    OfIstio,
}

impl Distrust {
    /// Istio does not publish which of its roots signs, so all must be known.
    fn between(ca: &Ca, istios: &TrustBundle) -> Option<Self> {
        if !ca.is_trusted_by(istios) {
            return Some(Self::OfRbacd);
        }
        (!ca.bundle.has_roots_of(istios)).then_some(Self::OfIstio)
    }
}

impl Authority {
    /// Follows this CA and what Istio publishes. The registry is expected to add the prefix `rbacd`.
    pub fn distrust_with(
        &self,
        mut istios: watch::Receiver<Published>,
        registry: &mut Registry,
    ) -> watch::Receiver<Option<Distrust>> {
        let (mut ca, is_shared): (_, Gauge) = (self.ca.subscribe(), Gauge::default());
        registry.register(
            "istio_trust_shared",
            "Whether rbacd's sidecars and Istio's trust each other",
            is_shared.clone(),
        );
        let judge = move |ca: &Ca, istios: &Published| {
            let distrust = Distrust::between(ca, &istios.bundle);
            is_shared.set(distrust.is_none().into());
            distrust.inspect(|distrust| tracing::error!("{distrust}; no Pod is injected meanwhile"))
        };
        let (sender, distrust) = watch::channel(judge(&ca.borrow_and_update(), &istios.borrow_and_update()));
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(async move {
            loop {
                tokio::select! {
                    Ok(()) = ca.changed() => {}
                    Ok(()) = istios.changed() => {}
                    else => return,
                }
                sender.send_replace(judge(&ca.borrow_and_update(), &istios.borrow_and_update()));
            }
        }));
        distrust
    }
}
