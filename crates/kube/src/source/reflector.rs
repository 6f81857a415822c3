//! Lists and then watches one resource, without end.
//!
//! Not kube's watcher, which hides the versions that `catch_up` needs and fails a list for one unreadable object.

use std::{convert::Infallible, pin::pin, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use futures::{Stream, StreamExt};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    api::{Api, Event, Fault, WATCH_DURATION},
    item::Version,
    mirror::{Delta, Update},
    resource::Resource,
};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_delay(LONGEST_PAUSE).without_max_times();
/// How long a CRD that was there must stay away. A server that is starting must not make policies vanish.
const CRD_GRACE: Duration = Duration::from_secs(5);
const WATCH_SLACK: Duration = Duration::from_secs(10);

pub(super) struct Reflector {
    pub api: Api,
    pub resource: Resource,
    /// Its place among the mirror's resources.
    pub index: usize,
    pub updates: mpsc::Sender<Update>,
    /// Changes when the server answers again after an outage, which a watch's connection may not have survived.
    pub recoveries: watch::Receiver<()>,
}

impl Reflector {
    pub async fn run(mut self) {
        let mut pauses = BACKOFF.build();
        let (mut was_served, mut missing_since) = (false, None);
        loop {
            let started = Instant::now();
            let Err(fault) = self.list_and_watch(&mut was_served).await;
            if started.elapsed() > LONGEST_PAUSE {
                (pauses, missing_since) = (BACKOFF.build(), None);
            }
            let pause = pauses.next().unwrap_or(LONGEST_PAUSE);
            missing_since = missing_since.or(Some(Instant::now())).filter(|_| fault.is_absence_of(&self.resource));
            // Forgetting the slices for a lost permission would turn their mTLS into plaintext.
            let may_go = !self.resource.is_endpoint_slices();
            let is_gone = missing_since.is_some_and(|since| !was_served || (may_go && since.elapsed() > CRD_GRACE));
            match fault {
                _ if is_gone => {
                    was_served = false;
                    self.send(Delta::NotInstalled).await;
                }
                // Routine, unless it keeps happening.
                Fault::Expired if pause < LONGEST_PAUSE => {}
                fault => self.send(Delta::Failed(fault)).await,
            }
            sleep(pause).await;
        }
    }

    async fn list_and_watch(&mut self, was_served: &mut bool) -> Result<Infallible, Fault> {
        let resource = self.resource.clone();
        let list = self.api.list(&resource).await?;
        *was_served = true;
        let mut version = list.version;
        let mut list = Some(list);
        loop {
            self.recoveries.mark_unchanged();
            let earliest_next = Instant::now() + FIRST_PAUSE;
            let events = self.api.watch(&resource, version).await?;
            // Only now, because a list that cannot be followed must not count as loaded.
            if let Some(list) = list.take() {
                self.send(Delta::Listed(list)).await;
            }
            self.follow(events, &mut version).await?;
            sleep_until(earliest_next).await;
        }
    }

    async fn follow(
        &mut self,
        events: impl Stream<Item = Result<Event, Fault>>,
        version: &mut Version,
    ) -> Result<(), Fault> {
        let mut events = pin!(events);
        let patience = WATCH_DURATION + WATCH_SLACK;
        loop {
            let event = tokio::select! {
                event = timeout(patience, events.next()) => event.map_err(|_| Fault::silence(patience))?,
                Ok(()) = self.recoveries.changed() => None,
            };
            let Some(event) = event.transpose()? else { return Ok(()) };
            *version = event.version();
            self.send(Delta::Event(event)).await;
        }
    }

    async fn send(&self, delta: Delta) {
        // The receiver goes only when the source is stopped, and this task with it.
        let _ = self.updates.send(Update::Resource(self.index, Box::new(delta))).await;
    }
}
