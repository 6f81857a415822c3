//! Tells HTTP from TCP on a port that no Service declares.
//!
//! Envoy drops a connection unread if its end reaches a listener filter together with its first bytes. So the pacer
//! stands in front. With buffers of one byte it stops reading until each piece has been passed on, and the sniffer
//! has decided before the end follows.

use std::time::Duration;

use envoy_types::pb::envoy::config::{
    cluster::v3::Cluster,
    listener::v3::{FilterChain, FilterChainMatch, Listener},
};

use super::{
    name::Stage,
    relay::{HANDED_OVER, on_demand},
};
use crate::{
    cluster::hand_over,
    listener::{
        PLAINTEXT_HTTP, http_inspector,
        parts::{chain, internal_listener},
    },
    proto::{duration, filter_state, number},
    tls::HTTP_ALPN,
};

/// Where a connection to be sniffed goes first.
pub const PACER: &str = "outboundPacer";
const SNIFFER: &str = "outboundSniffer";

/// A caller that is silent for `timeout` counts as TCP. Zero waits without end.
pub fn listeners(timeout: Duration) -> [Listener; 2] {
    let cluster = Stage::Sniffed.name(HANDED_OVER);
    // The far side's codec tells the HTTP versions apart by itself.
    let as_http = filter_state("envoy.network.application_protocols", HTTP_ALPN[0]);
    let is_http =
        FilterChainMatch { application_protocols: PLAINTEXT_HTTP.map(str::to_owned).into(), ..Default::default() };
    let chains = vec![
        FilterChain { filter_chain_match: Some(is_http), ..chain("http", on_demand(vec![as_http], &cluster)) },
        chain("tcp", on_demand(Vec::new(), &cluster)),
    ];
    let sniffer = Listener {
        listener_filters: vec![http_inspector()],
        listener_filters_timeout: duration(timeout),
        continue_on_listener_filters_timeout: true,
        ..internal_listener(SNIFFER, chains)
    };
    // Its cluster comes in one response with the first destination, and Envoy may add that one first.
    let pace = chain("pace", on_demand(Vec::new(), SNIFFER));
    let pacer = Listener { per_connection_buffer_limit_bytes: number(1_u32), ..internal_listener(PACER, vec![pace]) };
    [pacer, sniffer]
}

/// From the pacer to the sniffer.
pub fn cluster() -> Cluster {
    Cluster { per_connection_buffer_limit_bytes: number(1_u32), ..hand_over(SNIFFER, SNIFFER) }
}
