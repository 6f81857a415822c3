//! What the gRPC services work with.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::{Fleet, Metrics};

pub struct Grpc {
    pub fleet: Arc<Fleet>,
    pub metrics: Arc<Metrics>,
    pub streams: Arc<Streams>,
    pub stop: CancellationToken,
}

/// The open ADS streams, oldest first, each with the means to end it.
#[derive(Default)]
pub struct Streams {
    open: Mutex<BTreeMap<u64, CancellationToken>>,
    opened: AtomicU64,
}

impl Streams {
    pub(crate) fn add(&self, end: CancellationToken) -> u64 {
        let number = self.opened.fetch_add(1, Ordering::Relaxed);
        self.open.lock().insert(number, end);
        number
    }

    pub(crate) fn remove(&self, number: u64) {
        self.open.lock().remove(&number);
    }

    pub fn count(&self) -> usize {
        self.open.lock().len()
    }

    pub fn end_oldest(&self, count: usize) {
        let mut open = self.open.lock();
        std::iter::from_fn(|| open.pop_first()).take(count).for_each(|(_, end)| end.cancel());
    }
}
