//! A semaphore that no namespace can exhaust.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::FairQueue;

pub struct FairPermits(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    shared: usize,
    reserved: usize,
    each: usize,
    in_use: usize,
    held: HashMap<Arc<str>, usize>,
    /// By ticket.
    waiting: FairQueue<BTreeMap<u64, oneshot::Sender<()>>>,
    last_ticket: u64,
}

/// Dropping it gives it back.
pub struct Permit {
    state: Arc<Mutex<State>>,
    namespace: Arc<str>,
    ticket: u64,
}

impl FairPermits {
    /// While `shared` permits are in use, `reserved` more go only to namespaces that hold none. So work that hangs
    /// keeps a newcomer waiting only if more than `reserved` namespaces have some.
    pub fn new(shared: usize, reserved: usize) -> Self {
        Self(Arc::new(Mutex::new(State { shared, reserved, each: usize::MAX, ..State::default() })))
    }

    /// For one namespace, even if nobody else wants any.
    pub fn at_most(self, each: usize) -> Self {
        self.0.lock().each = each;
        self
    }

    /// Those who wait are served in turn. Dropping the future leaves the line.
    pub async fn acquire(&self, namespace: &str) -> Permit {
        let (namespace, (grant, granted)) = (Arc::from(namespace), oneshot::channel());
        let ticket = self.0.lock().join(&namespace, grant);
        let permit = Permit { state: self.0.clone(), namespace, ticket };
        // The sender stays in its line until it is used or `permit` is dropped.
        let _ = granted.await;
        permit
    }
}

impl State {
    fn join(&mut self, namespace: &Arc<str>, grant: oneshot::Sender<()>) -> u64 {
        self.last_ticket += 1;
        self.waiting.edit(namespace, |line| line.insert(self.last_ticket, grant));
        self.grant();
        self.last_ticket
    }

    fn grant(&mut self) {
        while self.in_use < self.shared + self.reserved {
            let may_take = |held: &usize| *held < self.each && self.in_use < self.shared;
            let Some(namespace) = self.waiting.next_turn(|it, _| self.held.get(it).is_none_or(may_take)) else {
                return;
            };
            if let Some((_, grant)) = self.waiting.edit(&namespace, BTreeMap::pop_first) {
                self.in_use += 1;
                *self.held.entry(namespace).or_default() += 1;
                let _ = grant.send(());
            }
        }
    }

    fn release(&mut self, namespace: &str) {
        self.in_use -= 1;
        match self.held.get_mut(namespace) {
            Some(held) if *held > 1 => *held -= 1,
            _ => _ = self.held.remove(namespace),
        }
        self.grant();
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        let was_waiting = state.waiting.edit(&self.namespace, |line| line.remove(&self.ticket)).is_some();
        if !was_waiting {
            state.release(&self.namespace);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter::from_fn;

    use futures::{FutureExt, StreamExt, stream::FuturesUnordered};

    use super::*;

    fn all_for(permits: &FairPermits, namespace: &str) -> Vec<Permit> {
        from_fn(|| permits.acquire(namespace).now_or_never()).collect()
    }

    #[test]
    fn work_that_hangs_leaves_a_permit_for_each_newcomer_up_to_the_bound() {
        let permits = FairPermits::new(4, 2).at_most(3);
        let held = ["a", "b", "c", "d", "e"].map(|namespace| all_for(&permits, namespace));
        assert_eq!(held.each_ref().map(Vec::len), [3, 1, 1, 1, 0]);
        drop(held);
        let state = permits.0.lock();
        assert!(state.in_use == 0 && state.held.is_empty() && state.waiting.is_empty());
    }

    #[tokio::test]
    async fn those_who_wait_are_served_in_turn() {
        let permits = FairPermits::new(1, 0);
        let first = permits.acquire("busy").await;
        let mut waiting = FuturesUnordered::from_iter(["busy", "busy", "busy", "quiet"].map(|it| permits.acquire(it)));
        assert!(waiting.next().now_or_never().is_none());
        drop(first);
        let order: Vec<String> = waiting.map(|permit| permit.namespace.to_string()).collect().await;
        assert_eq!(order, ["busy", "quiet", "busy", "busy"]);
    }

    #[test]
    fn a_permit_that_is_granted_and_never_taken_comes_back() {
        let permits = FairPermits::new(1, 0);
        let (first, mut second) = (all_for(&permits, "a"), Box::pin(permits.acquire("b")));
        assert!(second.as_mut().now_or_never().is_none());
        drop(first);
        drop(second);
        assert_eq!(all_for(&permits, "c").len(), 1);
    }
}
