//! Shares the time for deciding open streams between namespaces. No report is dropped, so none can hide another.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    thread::available_parallelism,
};

use parking_lot::Mutex;
use tokio::sync::{Mutex as Queue, Semaphore};
use tonic::Status;

use crate::background::off_thread;

pub(super) struct Turns {
    namespaces: Mutex<HashMap<Arc<str>, Weak<Queue<()>>>>,
    cores: Semaphore,
}

impl Default for Turns {
    fn default() -> Self {
        let cores = available_parallelism().map_or(1, |cores| cores.get().div_ceil(2));
        Self { namespaces: Mutex::default(), cores: Semaphore::new(cores) }
    }
}

impl Turns {
    /// A namespace has one place in the queue for the cores, however many proxies it has.
    pub async fn take<T: Send + 'static>(
        &self,
        namespace: &Arc<str>,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Status> {
        let queue = self.queue(namespace);
        let _place = queue.lock().await;
        let _core = self.cores.acquire().await;
        off_thread(work).await.map_err(|error| Status::internal(error.1))
    }

    fn queue(&self, namespace: &Arc<str>) -> Arc<Queue<()>> {
        let mut namespaces = self.namespaces.lock();
        namespaces.get(namespace).and_then(Weak::upgrade).unwrap_or_else(|| {
            namespaces.retain(|_, queue| queue.strong_count() > 0);
            let queue = Arc::default();
            namespaces.insert(namespace.clone(), Arc::downgrade(&queue));
            queue
        })
    }
}
