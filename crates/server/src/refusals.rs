//! Takes word of refused streams to the replica that has their proxy's ADS stream.

use std::{net::IpAddr, sync::Arc};

use jiff::Timestamp;
use rbacd_api::{Refusals, Sender, routes::REFUSED_STREAMS};
use rbacd_index::{Proxy, RefusedStream};

use crate::{Fleet, background::off_thread, error::ApiError, replicas::ANSWER_TIMEOUT};

impl Fleet {
    fn connected_as(&self, sender: &Sender, host: Option<IpAddr>) -> Vec<Arc<Proxy>> {
        let mut proxies = self.index.read().proxies_of(&sender.workload);
        proxies.retain(|proxy| proxy.is_connected_as(&sender.id, host));
        proxies
    }

    /// False if the sender is not connected here, and there is no replica to ask.
    pub(crate) fn may_reach(&self, sender: &Sender) -> bool {
        self.replicas.can_ask_any() || !self.connected_as(sender, None).is_empty()
    }

    /// False if no replica that answers has the sender.
    pub(crate) async fn end_streams(&self, sender: &Sender, streams: Vec<RefusedStream>) -> bool {
        // Envoys on several hosts can share an id, so the address counts. But a load balancer can give each of one
        // Envoy's connections another.
        for host in [sender.host, None] {
            let refusals = Refusals { sender: Sender { host, ..sender.clone() }, streams: streams.clone() };
            if self.end_own_streams(refusals.clone()).await.unwrap_or_default()
                || self.replicas.ask_all(&REFUSED_STREAMS, &refusals, ANSWER_TIMEOUT).await.0.contains(&true)
            {
                return true;
            }
        }
        false
    }

    /// Whether this replica has the sender.
    pub(crate) async fn end_own_streams(&self, Refusals { sender, streams }: Refusals) -> Result<bool, ApiError> {
        let proxies = self.connected_as(&sender, sender.host);
        off_thread(move || {
            for proxy in &proxies {
                for stream in streams.iter().filter(|stream| proxy.end_stream(stream, Timestamp::now())) {
                    let (proxy, filter) = (proxy.id(), &stream.filter);
                    tracing::info!(proxy, filter, "draining a chain with a refused stream");
                }
            }
            !proxies.is_empty()
        })
        .await
    }
}
