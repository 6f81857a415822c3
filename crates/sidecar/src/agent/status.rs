//! `GET /ready`.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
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
const SILENT: &str = "Envoy does not answer";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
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

    pub fn advance(&self, phase: Phase) {
        self.phase.send_modify(|current| *current = phase.max(*current));
    }

    async fn check(&self) -> Result<()> {
        let phase = *self.phase.borrow();
        ensure!(phase != Phase::Enrolling, "there is no certificate yet");
        ensure!(phase != Phase::Stopping, "draining");
        let state = self.admin.state().await.context(SILENT)?;
        ensure!(state == "LIVE", "Envoy is {state}");
        if phase == Phase::Configuring {
            let proofs = self.admin.stats(PROOFS_OF_CONFIGURATION).await.context(SILENT)?;
            ensure!(!proofs.is_empty(), "Envoy reports no statistics");
            if let Some((name, _)) = proofs.iter().find(|(_, count)| *count == 0) {
                bail!("Envoy lacks part of its configuration ({name} is 0)");
            }
            self.advance(Phase::Enforcing);
        }
        Ok(())
    }
}
