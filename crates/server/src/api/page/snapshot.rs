//! The whole fleet, read once for all who have the page open.

use std::{collections::HashMap, sync::Arc, time::Duration};

use axum::{
    Json,
    extract::State,
    http::Method,
    response::{IntoResponse, Response},
};
use rbacd_index::{PolicyRevision, ProxyStatus, merge};
use serde::{Deserialize, Serialize};
use tokio::{sync::Mutex, time::Instant};

use crate::{
    Control, Unasked,
    api::{ApiError, Viewer, off_thread},
};

/// Between replicas only.
pub(super) const PART_ROUTE: &str = "/internal/v1/fleet";
const MIN_AGE: Duration = Duration::from_millis(500);
const MAX_AGE: Duration = Duration::from_secs(10);

pub(super) struct Snapshot {
    /// Of their `types`, only those that they reject.
    pub proxies: Vec<ProxyStatus>,
    pub unasked: Vec<Unasked>,
}

/// One replica's proxies, with each set of policies written once.
#[derive(Serialize, Deserialize)]
struct Part {
    sets: Vec<Arc<[PolicyRevision]>>,
    proxies: Vec<(ProxyStatus, Option<usize>)>,
}

/// The last snapshot, and until when it will do.
#[derive(Default)]
pub(super) struct Cache(Mutex<Option<(Instant, Arc<Snapshot>)>>);

impl Cache {
    pub async fn get(&self, control: &Arc<Control>) -> Result<Arc<Snapshot>, ApiError> {
        let mut last = self.0.lock().await;
        if let Some((_, snapshot)) = last.as_ref().filter(|(until, _)| Instant::now() < *until) {
            return Ok(snapshot.clone());
        }
        let (started, reader) = (Instant::now(), control.clone());
        let others = control.replicas.ask::<Part>(Method::POST, PART_ROUTE, |ask| ask).await;
        let snapshot = off_thread(move || {
            let proxies = merge(own_proxies(&reader), others.answers.into_iter().map(|(_, part)| part.unpack()));
            Arc::new(Snapshot { proxies, unasked: others.unasked })
        });
        let snapshot = snapshot.await?;
        // Watching a large fleet takes about a tenth of one core at most.
        *last = Some((Instant::now() + (9 * started.elapsed()).clamp(MIN_AGE, MAX_AGE), snapshot.clone()));
        Ok(snapshot)
    }
}

pub(super) async fn post_part(State(control): State<Arc<Control>>, viewer: Viewer) -> Result<Response, ApiError> {
    viewer.require_replica()?;
    off_thread(move || Json(Part::pack(own_proxies(&control))).into_response()).await
}

fn own_proxies(control: &Control) -> Vec<ProxyStatus> {
    let mut proxies = control.statuses(None);
    proxies.iter_mut().for_each(|proxy| proxy.types.retain(|_, status| status.error.is_some()));
    proxies
}

impl Part {
    fn pack(proxies: Vec<ProxyStatus>) -> Self {
        let (mut sets, mut places) = (Vec::new(), HashMap::new());
        let mut place_of = |set: Arc<[PolicyRevision]>| {
            *places.entry(set.as_ptr()).or_insert_with(|| {
                sets.push(set);
                sets.len() - 1
            })
        };
        let packed = proxies.into_iter().map(|mut proxy| {
            let place = proxy.policies.take().map(&mut place_of);
            (proxy, place)
        });
        Self { proxies: packed.collect(), sets }
    }

    fn unpack(self) -> Vec<ProxyStatus> {
        let set = |place: Option<usize>| self.sets.get(place?).cloned();
        self.proxies.into_iter().map(|(proxy, place)| ProxyStatus { policies: set(place), ..proxy }).collect()
    }
}
