//! Takes word of refused streams to the replica that has their proxy's ADS stream.

use std::{net::IpAddr, sync::Arc};

use axum::{Json, extract::State, http::Method};
use jiff::Timestamp;
use rbacd_index::{Proxy, RefusedStream};
use rbacd_policy::Name;
use serde::{Deserialize, Serialize};

use super::{ApiError, Viewer, off_thread};
use crate::Control;

pub(super) const PART_ROUTE: &str = "/internal/v1/refused-streams";

/// The proxy that sent a report.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Sender {
    pub workload: Name,
    pub id: String,
    pub host: Option<IpAddr>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Refusals {
    sender: Sender,
    streams: Vec<RefusedStream>,
}

impl Sender {
    /// Envoys on several hosts can share an id, so the address counts. But a load balancer can give each of one
    /// Envoy's connections another.
    fn at_any_address(&self) -> Self {
        Self { host: None, ..self.clone() }
    }

    fn own_proxies(&self, control: &Control) -> Vec<Arc<Proxy>> {
        let mut proxies = control.index.read().proxies_of(&self.workload);
        proxies.retain(|proxy| proxy.is_connected_as(&self.id, self.host));
        proxies
    }
}

/// False if the sender is not connected here, and there is no replica to ask.
pub(crate) fn may_reach(control: &Control, sender: &Sender) -> bool {
    control.replicas.serving().iter().any(|other| control.replicas.request(other, Method::POST, PART_ROUTE).is_ok())
        || !sender.at_any_address().own_proxies(control).is_empty()
}

/// False if no replica that answers has the sender.
pub(crate) async fn end_streams(control: &Arc<Control>, sender: &Sender, streams: Vec<RefusedStream>) -> bool {
    for sender in [sender.clone(), sender.at_any_address()] {
        let refusals = Refusals { sender, streams: streams.clone() };
        if end_own(control, refusals.clone()).await.unwrap_or_default() {
            return true;
        }
        let others = control.replicas.ask::<bool>(Method::POST, PART_ROUTE, |ask| ask.json(&refusals)).await;
        if others.answers.iter().any(|(_, has_sender)| *has_sender) {
            return true;
        }
    }
    false
}

pub(super) async fn post_part(
    State(control): State<Arc<Control>>,
    viewer: Viewer,
    Json(refusals): Json<Refusals>,
) -> Result<Json<bool>, ApiError> {
    viewer.require_replica()?;
    end_own(&control, refusals).await.map(Json)
}

/// Whether this replica has the sender.
async fn end_own(control: &Control, Refusals { sender, streams }: Refusals) -> Result<bool, ApiError> {
    let proxies = sender.own_proxies(control);
    off_thread(move || {
        for proxy in &proxies {
            for stream in streams.iter().filter(|stream| proxy.end_stream(stream, Timestamp::now())) {
                tracing::info!(proxy = proxy.id(), filter = stream.filter, "draining a chain with a refused stream");
            }
        }
        !proxies.is_empty()
    })
    .await
}
