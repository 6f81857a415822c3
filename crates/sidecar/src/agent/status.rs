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
pub enum Phase {
    Enrolling,
    Configuring,
    /// From here on Envoy keeps its last good configuration, whatever it rejects.
    Enforcing,
    Stopping,
}

#[derive(Debug, thiserror::Error)]
enum NotReady {
    #[error("there is no certificate yet")]
    Enrolling,
    #[error("draining")]
    Stopping,
    #[error("Envoy does not answer")]
    Silent(#[from] reqwest::Error),
    #[error("Envoy is {0}")]
    NotLive(String),
    #[error("Envoy lacks part of its configuration ({0} is 0)")]
    Unconfigured(String),
    #[error("Envoy reports no statistics")]
    NoStatistics,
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

    async fn check(&self) -> Result<(), NotReady> {
        let phase = *self.phase.borrow();
        match phase {
            Phase::Enrolling => return Err(NotReady::Enrolling),
            Phase::Stopping => return Err(NotReady::Stopping),
            Phase::Configuring | Phase::Enforcing => {}
        }
        let state = self.admin.state().await?;
        if state != "LIVE" {
            return Err(NotReady::NotLive(state));
        }
        if phase == Phase::Configuring {
            check_configured(&self.admin.stats(PROOFS_OF_CONFIGURATION).await?)?;
            self.advance(Phase::Enforcing);
        }
        Ok(())
    }
}

fn check_configured(proofs: &[(String, u64)]) -> Result<(), NotReady> {
    match proofs.iter().find(|(_, count)| *count == 0) {
        Some((name, _)) => Err(NotReady::Unconfigured(name.clone())),
        None if proofs.is_empty() => Err(NotReady::NoStatistics),
        None => Ok(()),
    }
}
