//! Has Envoy report its counters to rbacd.
//!
//! On its own timer, Envoy would take the counts since its last report with it when it ends. So it has none, and
//! reports whenever its statistics are read.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::admin::Admin;

/// By then Envoy's admin interface is usually up.
const FIRST_REPORT: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(10);
const LAST_REPORT_TIMEOUT: Duration = Duration::from_secs(3);

/// What the bootstrap and rbacd expect of reports.
#[derive(Clone, Copy)]
pub struct Reporting {
    pub interval: Duration,
    /// Carries them, and the ADS stream.
    pub cluster: &'static str,
}

impl Reporting {
    /// `read_stats` is to read any of Envoy's statistics, once.
    pub(super) async fn keep_up(self, mut read_stats: impl AsyncFnMut()) -> ! {
        sleep(FIRST_REPORT).await;
        loop {
            read_stats().await;
            sleep(self.interval).await;
        }
    }

    /// Returns once rbacd has answered the last report, or cannot be expected to.
    pub(super) async fn finish(self, admin: &Admin) {
        let delivered = async {
            // A flush runs in the background. It has ended once Envoy no longer skips the next.
            let mut skipped = admin.flush().await?;
            loop {
                let before = skipped;
                skipped = admin.flush().await?;
                if skipped == before {
                    break;
                }
                sleep(POLL).await;
            }
            // The ADS stream stays.
            while admin.open_requests(self.cluster).await? > 1 {
                sleep(POLL).await;
            }
            reqwest::Result::Ok(())
        };
        match timeout(LAST_REPORT_TIMEOUT, delivered).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => tracing::warn!("cannot have Envoy report its last counts: {error}"),
            Err(_) => tracing::warn!("rbacd has not taken Envoy's last counts within {LAST_REPORT_TIMEOUT:?}"),
        }
    }
}
