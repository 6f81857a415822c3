//! Ends some streams after a replica has joined, so that their proxies may reconnect to it.

use std::sync::Arc;

use rbacd_kube::{Member, RENEWAL_INTERVAL};
use rbacd_server::Grpc;

pub async fn run(grpc: Arc<Grpc>) {
    let mut balance = Balance::default();
    loop {
        tokio::time::sleep(RENEWAL_INTERVAL).await;
        // Only behind a Service can a proxy end up anywhere else.
        let others = grpc.fleet.replicas.serving().into_iter().filter(|other| other.advertised).collect();
        let count = balance.plan(grpc.streams.count(), others);
        if count > 0 {
            tracing::info!(streams = count, "ending streams, so that other replicas get their share");
            grpc.streams.end_oldest(count);
        }
    }
}

#[derive(Default)]
struct Balance {
    known: Vec<Member>,
    /// Proxies that are pointed at this very replica come back each time, so the attempt has to end.
    budget: usize,
}

impl Balance {
    fn plan(&mut self, own: usize, others: Vec<Member>) -> usize {
        if others.iter().any(|other| !self.known.iter().any(|known| known.is_same(other))) {
            self.budget = 2 * own;
        }
        let total = others.iter().fold(own, |total, other| total.saturating_add(other.streams));
        let fair = total.div_ceil(others.len() + 1);
        self.known = others;
        let excess = own.saturating_sub(fair.saturating_add(fair / 10 + 1));
        let count = excess.min(own.div_ceil(20)).min(self.budget);
        self.budget -= count;
        count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn other(streams: usize) -> Vec<Member> {
        vec![Member { streams, ..Member::default() }]
    }

    #[test]
    fn a_new_replica_gets_its_share_gradually() {
        let (mut balance, mut own) = (Balance::default(), 10_000);
        for _ in 0..40 {
            let ended = balance.plan(own, other(10_000 - own));
            assert!(ended <= 500);
            own -= ended.div_ceil(2);
        }
        assert_eq!(own, 5_501);
    }

    #[test]
    fn proxies_that_keep_coming_back_are_left_alone_in_the_end() {
        let mut balance = Balance::default();
        assert_eq!((0..1_000).map(|_| balance.plan(100, other(0))).sum::<usize>(), 200);
    }
}
