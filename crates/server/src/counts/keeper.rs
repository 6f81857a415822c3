//! Takes the census and saves the ledgers, off the path of any push.

use std::{sync::Arc, time::Duration};

use rbacd_api::routes::OWN_COUNTS;
use rbacd_counts::Change;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::{CountStore, Counts};
use crate::{Fleet, Grpc, background::off_thread, replicas::ANSWER_TIMEOUT};

/// Less than a disconnected proxy stays listed, so that none comes and goes unseen.
const CENSUS_INTERVAL: Duration = Duration::from_secs(60);
/// The most that a crash loses of the numbers of requests.
const ROUTINE_INTERVAL: Duration = Duration::from_secs(600);
const PAUSE: Duration = Duration::from_millis(250);
const PAUSE_AFTER_FAULT: Duration = Duration::from_secs(10);
const START_TIMEOUT: Duration = Duration::from_secs(30);
const LAST_SAVE_TIMEOUT: Duration = Duration::from_secs(3);
/// Another replica's write can come between a read and a write.
const ATTEMPTS: usize = 3;

/// Starts once the policies are loaded, and saves a last time when the server stops.
pub fn keep_counts(grpc: &Grpc, store: Option<CountStore>) -> impl Future<Output = ()> + use<> {
    let (fleet, stop) = (grpc.fleet.clone(), grpc.stop.clone());
    if let Some(store) = store {
        fleet.counts.shelf.store.get_or_init(|| store);
    }
    async move {
        let start = async {
            fleet.index.until_loaded().await;
            // A save reads its record again, and reports what is wrong with it.
            let _ = timeout(START_TIMEOUT, fleet.counts.refresh(None)).await;
        };
        if stop.run_until_cancelled(start).await.is_none() {
            return;
        }
        fleet.counts.books.lock().is_open = true;
        let work = async {
            run(&fleet, &stop).await;
            fleet.counts.books.lock().is_open = false;
            take_census(&fleet).await;
            // What could make a rule look unused goes first.
            fleet.counts.save_all(Change::News).await;
            fleet.counts.save_all(Change::Routine).await;
        };
        tokio::select! {
            () = work => {}
            () = async { stop.cancelled().await; sleep(LAST_SAVE_TIMEOUT).await } => {}
        }
    }
}

/// A save that has begun is finished, or what it holds would be added twice.
async fn run(fleet: &Arc<Fleet>, stop: &CancellationToken) {
    let counts = &fleet.counts;
    let (mut next_census, mut next_routine) = (Instant::now() + CENSUS_INTERVAL, Instant::now() + ROUTINE_INTERVAL);
    while stop.run_until_cancelled(timeout_at(next_census, counts.has_news.notified())).await.is_some() {
        let (now, mut least) = (Instant::now(), Change::News);
        if now >= next_census {
            ask_who_reports(fleet).await;
            take_census(fleet).await;
            next_census = now + CENSUS_INTERVAL;
        }
        if now >= next_routine {
            (least, next_routine) = (Change::Routine, now + ROUTINE_INTERVAL);
        }
        let pause = if counts.save_all(least).await { PAUSE } else { PAUSE_AFTER_FAULT };
        stop.run_until_cancelled(sleep(pause)).await;
    }
}

/// One of Istio's sidecars reports to any replica.
async fn ask_who_reports(fleet: &Fleet) {
    if fleet.counts.istio.is_listening() {
        let no_namespace = Some(String::new());
        let (others, _) = fleet.replicas.ask_all(&OWN_COUNTS, &no_namespace, ANSWER_TIMEOUT).await;
        fleet.counts.istio.hear(others.into_iter().flat_map(|other| other.heard));
    }
}

async fn take_census(fleet: &Arc<Fleet>) {
    let fleet = fleet.clone();
    let _ = off_thread(move || fleet.take_census()).await;
}

impl Counts {
    /// Saves the namespaces that have changed at least so much. False if the store itself fails.
    async fn save_all(&self, least: Change) -> bool {
        for namespace in self.namespaces(|_, book| book.change >= least) {
            for _ in 0..ATTEMPTS {
                match self.save(&namespace).await {
                    Err(fault) if fault.is_conflict() => {}
                    Err(fault) if fault.is_of_store() => return false,
                    // One namespace's record, too large or unreadable, is tried again with the routine ones.
                    Err(_) => {
                        self.books.lock().by_namespace.entry(namespace.clone()).or_default().change = Change::Routine;
                        break;
                    }
                    Ok(()) => break,
                }
            }
        }
        true
    }
}
