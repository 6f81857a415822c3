//! What the gRPC services work with.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{Fleet, Metrics};

pub struct Grpc {
    pub fleet: Arc<Fleet>,
    pub metrics: Arc<Metrics>,
    pub streams: Arc<Streams>,
    pub stop: CancellationToken,
}

/// The open ADS streams by their proxies' serial numbers, and so oldest first, each with the means to end it.
#[derive(Default)]
pub struct Streams {
    pub(crate) open: Mutex<BTreeMap<u64, CancellationToken>>,
}

impl Streams {
    pub fn count(&self) -> usize {
        self.open.lock().len()
    }

    pub fn end_oldest(&self, count: usize) {
        let mut open = self.open.lock();
        std::iter::from_fn(|| open.pop_first()).take(count).for_each(|(_, end)| end.cancel());
    }
}
