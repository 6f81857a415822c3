//! The calls that a proxy makes: to an [`authorizer`], and for a sidecar's application.
//!
//! A sidecar handles bytes only, and holds just the destinations that it calls.
//!
//! ```text
//! outside the cluster's ranges ─ PassthroughCluster
//! inside ─ "outbound|IP:PORT", fetched on demand ─ the endpoints, over mTLS where they are meshed
//!                                                └ if the port is sniffed: the sniffer ─ "outbound|IP:PORT|sniffed"
//! ```
//!
//! The far side tells HTTP from TCP by ALPN, so for a sniffed port this side has to look first. It does so only
//! then, because looking stalls a protocol whose server speaks first.

mod authorizer;
mod destination;
mod listener;

pub use authorizer::{authorizer_cluster, authorizer_cluster_name, authorizer_endpoints};
pub use destination::{Destination, DestinationName, Endpoint};
pub use listener::listeners;

pub const PASSTHROUGH: &str = "PassthroughCluster";
const SNIFFER: &str = "outboundSniffer";
const NAME_PREFIX: &str = "outbound|";
const SNIFFED_SUFFIX: &str = "|sniffed";
