//! Tells a proxy that has lost rbacd from one that has only left this replica, or ended with its workload.

use std::{collections::HashSet, sync::Arc, time::Duration};

use rbacd_api::{Sender, routes::OWN_SENDERS};
use rbacd_index::Proxy;
use rbacd_status::SIDECAR;
use tokio::{sync::Mutex, time::Instant};

use crate::{Fleet, background::off_thread, error::ApiError};

/// Anyone may ask for metrics, so the other replicas are asked no more often than this.
const PAUSE: Duration = Duration::from_secs(1);
/// Well within the time that a scrape may take.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Departures(Mutex<Moved>);

#[derive(Default)]
struct Moved {
    /// Of the proxies that another replica has had since. It answers for them from then on.
    serials: HashSet<u64>,
    asked: Option<Instant>,
}

impl Departures {
    /// How many of this replica's disconnected proxies may still be running without rbacd.
    pub(crate) async fn lost_proxies(&self, fleet: &Arc<Fleet>) -> Result<usize, ApiError> {
        let (mut moved, own) = (self.0.lock().await, fleet.clone());
        let mut lost = off_thread(move || own.missed_proxies()).await?;
        moved.serials = lost.iter().map(|proxy| proxy.serial()).filter(|it| moved.serials.contains(it)).collect();
        lost.retain(|proxy| !moved.serials.contains(&proxy.serial()));
        if !lost.is_empty() && moved.asked.is_none_or(|time| time.elapsed() >= PAUSE) {
            let senders = Vec::from_iter(lost.iter().filter_map(|proxy| sender(proxy)));
            for answer in fleet.replicas.ask_all(&OWN_SENDERS, &senders, TIMEOUT).await.0 {
                moved
                    .serials
                    .extend(lost.iter().zip(answer).filter(|(_, is_there)| *is_there).map(|(it, _)| it.serial()));
            }
            moved.asked = Some(Instant::now());
        }
        Ok(lost.iter().filter(|proxy| !moved.serials.contains(&proxy.serial())).count())
    }
}

impl Fleet {
    /// For another replica.
    pub(crate) async fn has_senders(self: Arc<Self>, senders: Vec<Sender>) -> Result<Vec<bool>, ApiError> {
        off_thread(move || senders.iter().map(|sender| self.has_sender(sender)).collect()).await
    }

    fn has_sender(&self, sender: &Sender) -> bool {
        self.index
            .read()
            .proxies_of(&sender.workload)
            .iter()
            .any(|proxy| proxy.is_connected_as(&sender.id, sender.host))
    }

    /// Those that are disconnected, whose workloads run, and that have not come back here.
    fn missed_proxies(&self) -> Vec<Arc<Proxy>> {
        let (catalog, mut proxies) = (self.index.catalog(), self.index.read().proxies(None));
        proxies.retain(|proxy| {
            let Some(sender) = proxy.disconnected_at().and(proxy.target()).and_then(|_| sender(proxy)) else {
                return false;
            };
            let is_ending =
                catalog.workload(&sender.workload).is_some_and(|it| it.terminating || it.marks.has_finished);
            !is_ending && !self.has_sender(&sender)
        });
        proxies
    }
}

fn sender(proxy: &Proxy) -> Option<Sender> {
    let description = proxy.description()?;
    // A Pod has one sidecar. One that is made anew under the same name has another address.
    let host = proxy.address().map(|address| address.ip()).filter(|_| description.kind() != SIDECAR);
    Some(Sender { workload: description.workload().clone(), id: proxy.id().to_owned(), host })
}
