//! `GET /ready`.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use tokio::sync::watch;

use super::admin::Admin;

/// Each of these is above zero once Envoy holds something usable of its kind. Envoy's own `/ready` does not tell: a
/// rejected first filter ends warming too. Nor does a filter's `config_reload`, which a rejection also raises.
const PROOFS_OF_CONFIGURATION: &str = concat!(
    r"^(listener_manager\.(total_listeners_active|lds\.update_success)",
    r"|cluster_manager\.cds\.update_success",
    r"|extension_config_discovery\..*\.update_success",
    r"|sds\..*\.update_success)$",
);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Enrolling,
    Configuring,
    /// From here on Envoy keeps its last good configuration, whatever it rejects.
    Enforcing,
    Stopping,
}

pub struct Readiness {
    admin: Admin,
    phase: watch::Sender<Phase>,
}

pub fn routes(readiness: Arc<Readiness>) -> Router {
    let ready = async |State(readiness): State<Arc<Readiness>>| match readiness.check().await {
        Ok(()) => (StatusCode::OK, "ready\n".to_owned()),
        Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {reason}\n")),
    };
    Router::new().route("/ready", get(ready)).with_state(readiness)
}

impl Readiness {
    pub fn new(admin: Admin) -> Self {
        Self { admin, phase: watch::Sender::new(Phase::Enrolling) }
    }

    pub fn envoy_started(&self) {
        self.advance(Phase::Configuring);
    }

    pub fn stopping(&self) {
        self.advance(Phase::Stopping);
    }

    fn advance(&self, phase: Phase) {
        self.phase.send_modify(|current| *current = phase.max(*current));
    }

    async fn check(&self) -> Result<(), String> {
        let phase = *self.phase.borrow();
        match phase {
            Phase::Enrolling => return Err("there is no certificate yet".to_owned()),
            Phase::Stopping => return Err("draining".to_owned()),
            Phase::Configuring | Phase::Enforcing => {}
        }
        let silent = |_| "Envoy does not answer".to_owned();
        let state = self.admin.state().await.map_err(silent)?;
        if state != "LIVE" {
            return Err(format!("Envoy is {state}"));
        }
        if phase == Phase::Configuring {
            check_configured(&self.admin.stats(PROOFS_OF_CONFIGURATION).await.map_err(silent)?)?;
            self.advance(Phase::Enforcing);
        }
        Ok(())
    }
}

fn check_configured(proofs: &[(String, u64)]) -> Result<(), String> {
    match proofs.iter().find(|(_, count)| *count == 0) {
        Some((name, _)) => Err(format!("Envoy lacks part of its configuration ({name} is 0)")),
        None if proofs.is_empty() => Err("Envoy reports no statistics".to_owned()),
        None => Ok(()),
    }
}
