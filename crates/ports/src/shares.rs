//! Permits for costly work that anyone can ask for.

use std::{
    collections::HashMap,
    hash::Hash,
    net::IpAddr,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A semaphore of which one source may hold or queue for only its share, so that sources take turns.
pub struct Shares<K = IpAddr> {
    all: Arc<Semaphore>,
    each: u32,
    sources: Mutex<HashMap<K, Weak<Semaphore>>>,
}

pub struct Share {
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

impl<K: Hash + Eq> Shares<K> {
    pub fn new(each: u32, all: u32) -> Self {
        Self { all: Arc::new(Semaphore::new(all as usize)), each, sources: Mutex::default() }
    }

    /// Work that weighs more than a share takes the whole share.
    pub async fn take(&self, source: K, weight: usize) -> Share {
        let weight = weight.min(self.each as usize) as u32;
        // Neither is ever closed.
        let own = self.share_of(source).acquire_many_owned(weight).await.ok();
        Share { _permits: [own, self.all.clone().acquire_many_owned(weight).await.ok()] }
    }

    fn share_of(&self, source: K) -> Arc<Semaphore> {
        let mut sources = self.sources.lock();
        if let Some(share) = sources.get(&source).and_then(Weak::upgrade) {
            return share;
        }
        if sources.len() == sources.capacity() {
            sources.retain(|_, share| share.strong_count() > 0);
        }
        let share = Arc::new(Semaphore::new(self.each as usize));
        sources.insert(source, Arc::downgrade(&share));
        share
    }
}
