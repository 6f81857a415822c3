//! How often one caller may ask for a certificate.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::{Reason, Refusal, TokenHolder};

const WINDOW: Duration = Duration::from_secs(60);
/// An agent that fails again and again asks about ten times a minute. The rest is for VMs that share an account.
const REQUESTS_PER_WINDOW: u32 = 300;

/// It counts only callers whose token was accepted, so nobody can use up another's share or fill the table.
pub struct Quota {
    opened: Instant,
    used: HashMap<TokenHolder, u32>,
}

impl Quota {
    pub fn new(now: Instant) -> Self {
        Self { opened: now, used: HashMap::new() }
    }

    pub fn charge(&mut self, holder: &TokenHolder, now: Instant) -> Result<(), Refusal> {
        if now.duration_since(self.opened) >= WINDOW {
            *self = Self::new(now);
        }
        let used = self.used.entry(holder.clone()).or_default();
        if *used >= REQUESTS_PER_WINDOW {
            let id = &holder.id;
            let message =
                format!("{id} asked for over {REQUESTS_PER_WINDOW} certificates in a minute; try again later");
            return Err(Refusal::new(Reason::TooManyRequests, message));
        }
        *used += 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SpiffeId;

    #[test]
    fn each_pod_and_account_has_its_own_share_each_minute() {
        let holder = |account, pod: Option<&str>| TokenHolder {
            id: SpiffeId::new("cluster.local", "shop", account).unwrap(),
            pod_uid: pod.map(str::to_owned),
        };
        let holders = [holder("a", Some("1")), holder("a", Some("2")), holder("a", None), holder("b", None)];
        let start = Instant::now();
        let mut quota = Quota::new(start);
        for now in [start, start + WINDOW] {
            for holder in &holders {
                assert_eq!((0..400).filter(|_| quota.charge(holder, now).is_ok()).count(), 300);
                assert!(quota.charge(holder, now + WINDOW / 2).is_err());
            }
        }
    }
}
