//! Shares the time for deciding open streams between namespaces. No report is dropped, so none can hide another.

use rbacd_turns::FairPermits;
use tonic::Status;

use crate::background::{half_the_cores, in_turn};

pub(super) struct Turns(FairPermits);

impl Default for Turns {
    fn default() -> Self {
        Self(FairPermits::new(half_the_cores(), 1).at_most(1))
    }
}

impl Turns {
    pub async fn take<T: Send + 'static>(
        &self,
        namespace: &str,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Status> {
        in_turn(self.0.acquire(namespace).await, work).await.map_err(|error| Status::internal(error.1))
    }
}
