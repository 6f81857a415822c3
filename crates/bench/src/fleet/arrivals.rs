//! When a policy has reached the last of its sidecars.

use std::{
    collections::{HashMap, HashSet},
    time::Instant,
};

use anyhow::{Result, bail};
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::timeout};

use super::{PATIENCE, marker::Marker};

#[derive(Default)]
pub struct Arrivals(Mutex<HashMap<Marker, Awaited>>);

struct Awaited {
    pod_ids: HashSet<usize>,
    done: oneshot::Sender<Instant>,
}

impl Arrivals {
    /// Starts to listen at once. The result gives the time of the last arrival, however late it is awaited.
    pub fn expect(&self, marker: Marker, pod_ids: HashSet<usize>) -> impl Future<Output = Result<Instant>> {
        let (done, arrived) = oneshot::channel();
        self.0.lock().insert(marker, Awaited { pod_ids, done });
        async move {
            let Ok(Ok(time)) = timeout(PATIENCE, arrived).await else {
                let missing = self.0.lock().get(&marker).map_or(0, |awaited| awaited.pod_ids.len());
                bail!("{missing} proxies lack the rule with {marker} after {PATIENCE:?}");
            };
            Ok(time)
        }
    }

    pub fn record(&self, markers: &[Marker], pod_id: usize) {
        let mut all = self.0.lock();
        for marker in markers {
            let Some(awaited) = all.get_mut(marker) else { continue };
            awaited.pod_ids.remove(&pod_id);
            if awaited.pod_ids.is_empty()
                && let Some(awaited) = all.remove(marker)
            {
                _ = awaited.done.send(Instant::now());
            }
        }
    }
}
