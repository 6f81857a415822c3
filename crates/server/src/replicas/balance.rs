//! Ends some streams after a replica has joined, so that their proxies may reconnect to it.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::Member;
use crate::Control;

/// The open ADS streams, oldest first, each with the means to end it.
#[derive(Default)]
pub(crate) struct Streams {
    open: Mutex<BTreeMap<u64, CancellationToken>>,
    opened: AtomicU64,
}

impl Streams {
    pub fn add(&self, end: CancellationToken) -> u64 {
        let number = self.opened.fetch_add(1, Ordering::Relaxed);
        self.open.lock().insert(number, end);
        number
    }

    pub fn remove(&self, number: u64) {
        self.open.lock().remove(&number);
    }

    pub(super) fn count(&self) -> usize {
        self.open.lock().len()
    }

    fn end_oldest(&self, count: usize) {
        let mut open = self.open.lock();
        std::iter::from_fn(|| open.pop_first()).take(count).for_each(|(_, end)| end.cancel());
    }
}

#[derive(Default)]
pub(super) struct Balance {
    known: Vec<Member>,
    /// Proxies that are pointed at this very replica come back each time, so the attempt has to end.
    budget: usize,
}

impl Balance {
    pub fn shed_excess(&mut self, control: &Control) {
        // Only behind a Service can a proxy end up anywhere else.
        let others = control.replicas.serving().into_iter().filter(|other| other.advertised).collect();
        let count = self.plan(control.streams.count(), others);
        if count > 0 {
            tracing::info!(streams = count, "ending streams, so that other replicas get their share");
            control.streams.end_oldest(count);
        }
    }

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
