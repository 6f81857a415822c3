//! Whose token Kubernetes is asked about next. Anyone who reaches a port can cause a review, so they are bounded.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::time::Duration;

use parking_lot::Mutex;
use rbacd_ports::Shares;

use crate::{Reason, Refusal};

const LONGEST_WAIT: Duration = Duration::from_secs(5);
const MAX_REMEMBERED: usize = 50_000;

/// Each kind of token has permits of its own. The kind decides only where a token waits, never whether it is accepted.
pub struct TokenTurns {
    accepted_before: Shares,
    jwts: Shares,
    /// Mostly junk, but some clusters give their users opaque tokens.
    others: Shares,
    accepted: Mutex<HashSet<u64>>,
    hasher: RandomState,
}

impl Default for TokenTurns {
    fn default() -> Self {
        Self {
            accepted_before: Shares::new(16, 32),
            jwts: Shares::new(16, 48),
            others: Shares::new(2, 8),
            accepted: Mutex::default(),
            hasher: RandomState::new(),
        }
    }
}

impl TokenTurns {
    /// Runs `review` when it is the turn of this token from this address.
    pub async fn review<T: Send + 'static>(
        &self,
        token: &str,
        source: IpAddr,
        review: impl Future<Output = Result<T, Refusal>> + Send + 'static,
    ) -> Result<T, Refusal> {
        if token.is_empty() {
            return Err(Refusal::new(Reason::NoToken, "the request has no bearer token"));
        }
        let hash = self.hasher.hash_one(token);
        let shares = if self.accepted.lock().contains(&hash) {
            &self.accepted_before
        } else if token.starts_with("eyJ") && token.split('.').count() == 3 {
            &self.jwts
        } else {
            &self.others
        };
        let share = tokio::time::timeout(LONGEST_WAIT, shares.take(source, 1)).await;
        let share = share.map_err(|_| Refusal::new(Reason::Overloaded, "too many tokens await review; try again"))?;
        // Kubernetes goes on when a caller hangs up, so hanging up must not free the permit.
        let reviewing = tokio::spawn(async move {
            let _share = share;
            review.await
        });
        let verdict = reviewing.await.map_err(|_| Refusal::new(Reason::Unavailable, "rbacd is stopping"))?;
        let mut accepted = self.accepted.lock();
        match &verdict {
            Ok(_) => {
                if accepted.len() >= MAX_REMEMBERED {
                    accepted.clear();
                }
                accepted.insert(hash);
            }
            Err(Refusal { reason: Reason::Unavailable, .. }) => {}
            Err(_) => _ = accepted.remove(&hash),
        }
        verdict
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn junk_holds_up_only_its_own_kind_from_its_own_address() {
        let (turns, [flooding, other]) = (TokenTurns::default(), [1, 2].map(|it| IpAddr::from([10, 0, 0, it])));
        let accept = async |token: &str, source: IpAddr| turns.review(token, source, ready(Ok(()))).await.unwrap();
        // Each caller hangs up at once.
        let flood = |token: &str| {
            (0..100).for_each(|_| assert!(turns.review::<()>(token, flooding, pending()).now_or_never().is_none()));
        };
        flood("junk");
        accept("eyJ.good.token", flooding).await;
        accept("opaque", other).await;
        flood("eyJ.forged.token");
        accept("eyJ.good.token", flooding).await;
        accept("opaque", flooding).await;
        accept("eyJ.new.token", other).await;

        let expired = ready(Err::<(), _>(Refusal::new(Reason::ExpiredToken, "expired")));
        assert!(turns.review("eyJ.good.token", flooding, expired).await.is_err());
        let again = tokio::time::timeout(Duration::from_millis(50), accept("eyJ.good.token", flooding));
        assert!(again.await.is_err(), "a token that has gone bad waits with the junk");
    }
}
