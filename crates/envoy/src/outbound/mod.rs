//! The calls that a proxy makes: to an [`authorizer`], and for a sidecar's application.
//!
//! A sidecar holds just the destinations that it calls.
//!
//! ```text
//! outside the cluster's ranges ─ PassthroughCluster
//! known to be HTTP ─ a connection manager ─ "outbound|IP:PORT|http"
//! any other ─ "outbound|IP:PORT", fetched on demand ─ the endpoints, over mTLS where they are meshed
//!                                                   ├ if it is HTTP: an internal listener ─ "outbound|IP:PORT|http"
//!                                                   └ if it is sniffed: the sniffer ─ "outbound|IP:PORT|sniffed"
//! ```
//!
//! Envoy picks a connection's filter chain before it can ask anything. So the connections that are opened before the
//! answer has come reach HTTP by an internal listener, and later ones without that hop.
//!
//! The far side tells HTTP from TCP by ALPN, so for a sniffed port this side has to look first. It does so only
//! then, because looking stalls a protocol whose server speaks first.

mod authorizer;
mod destination;
mod http;
mod listener;
mod members;
mod name;
mod relay;
mod sniffer;
pub mod tunnel;

pub use authorizer::{authorizer_cluster, authorizer_cluster_name, authorizer_endpoints};
pub use destination::{Destination, next_stage};
pub use listener::{Route, Routes, caller_listeners, listeners};
pub use members::{Endpoint, to_members};
pub use name::{DestinationName, Stage};
pub use sniffer::cluster as sniffer_cluster;

pub const PASSTHROUGH: &str = "PassthroughCluster";
