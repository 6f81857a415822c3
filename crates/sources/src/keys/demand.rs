//! Whose turn the work for a key set takes.

use std::future::pending;

use futures::{StreamExt, stream::FuturesUnordered};
use rbacd_policy::KeyDemand;
use rbacd_turns::{FairPermits, Permit};
use tokio::sync::watch;

/// Follows the rules that name one key set.
pub(super) struct Demand(pub watch::Receiver<KeyDemand>);

impl Demand {
    pub fn max_bytes(&self) -> usize {
        self.0.borrow().max_bytes
    }

    /// The first that any of its namespaces gets. Or a busy tenant could hold up another's keys by naming their URL.
    pub async fn turn(&self, permits: &FairPermits) -> Permit {
        let mut demand = self.0.clone();
        loop {
            let (namespaces, mut turns) = (demand.borrow_and_update().namespaces.clone(), FuturesUnordered::new());
            for namespace in namespaces {
                turns.push(async move { permits.acquire(&namespace).await });
            }
            tokio::select! {
                Some(turn) = turns.next() => return turn,
                Ok(()) = demand.changed() => {}
                else => pending::<()>().await,
            }
        }
    }
}
