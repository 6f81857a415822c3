//! Notices that rbacd no longer accepts Envoy's certificate, as after a revocation or a change of trust domain.
//!
//! Envoy then completes one handshake after another, and rbacd closes each connection. While rbacd is down no
//! handshake completes, so an outage does not make the whole fleet renew.

use std::time::Duration;

use tokio::time::Instant;

use super::admin::Admin;

const STATS: &str =
    r"^(cluster\.rbacd-xds\.(ssl\.handshake|upstream_cx_destroy_remote)|control_plane\.connected_state)$";
/// Between two reports, ten seconds apart. Envoy tries again at least every three seconds.
const CLOSED_PER_INTERVAL: u64 = 3;
/// In case a new certificate is not the cure.
const PAUSE: Duration = Duration::from_secs(60);

pub struct RejectionWatch {
    admin: Admin,
    paused_until: Instant,
    last: Option<Counts>,
}

#[derive(Clone, Copy)]
struct Counts {
    handshakes: u64,
    closed_by_rbacd: u64,
    is_connected: bool,
}

impl RejectionWatch {
    pub fn new(admin: Admin) -> Self {
        Self { admin, paused_until: Instant::now(), last: None }
    }

    /// Reads Envoy's statistics, also during a pause.
    pub async fn calls_for_renewal(&mut self) -> bool {
        let counts = self.counts().await;
        let Some((before, now)) = std::mem::replace(&mut self.last, counts).zip(counts) else { return false };
        let is_rejected = Instant::now() >= self.paused_until
            && !now.is_connected
            && now.handshakes >= before.handshakes + CLOSED_PER_INTERVAL
            && now.closed_by_rbacd >= before.closed_by_rbacd + CLOSED_PER_INTERVAL;
        if is_rejected {
            self.paused_until = Instant::now() + PAUSE;
        }
        is_rejected
    }

    async fn counts(&self) -> Option<Counts> {
        let stats = self.admin.stats(STATS).await.ok()?;
        let stat = |ending| stats.iter().find(|(name, _)| name.ends_with(ending)).map(|(_, value)| *value);
        Some(Counts {
            handshakes: stat("handshake")?,
            closed_by_rbacd: stat("destroy_remote")?,
            is_connected: stat("connected_state")? > 0,
        })
    }
}
