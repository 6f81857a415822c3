//! Turns a workload's policies into Envoy filters, listeners, clusters and bootstraps. Equal input gives equal bytes.
//!
//! ```text
//! Profile ─ Stages (Istio's shape) ─ Stages (for some ports) ─ filters ─ one HTTP resource, or five TCP ones
//! Profile + Role ─ Layout ─ listeners, clusters and secrets, which hold no policy and name those resources
//! ```

mod bootstrap;
mod chain;
mod cluster;
mod drain;
mod filter;
mod http_epoch;
mod json;
mod layout;
mod listener;
mod metadata;
mod names;
mod node;
mod outbound;
mod proto;
mod resource_types;
mod rules;
mod salt;
mod stream_notes;
mod tcp_chain;
mod tls;
mod xds_tls;

pub use bootstrap::{Bootstrap, XdsProtocol};
pub use chain::{AllowFilters, http_resource, refusing_resource, render};
pub use drain::drained_ports;
pub use filter::gate::GateFindings;
pub use http_epoch::renamed_filter;
pub use json::RenderError;
pub use layout::{Epochs, Layout};
pub use listener::{
    AGE_TAG, REPORT_INTERVAL, STREAM_LOG, checkpoint::REFUSAL as CHECKPOINT_REFUSAL, inspector_resource,
};
pub use names::{FilterName, Ports, TcpSlot};
pub use node::{Exposure, HostPort, NodeDescription, Role};
pub use outbound::{
    AuthorizerEndpoint, Destination, DestinationName, Endpoint, authorizer_cluster, authorizer_endpoints,
};
pub use proto::Encoded;
pub use resource_types::{CLUSTER, FILTER, LISTENER, RESOURCE_TYPES, SECRET};
pub use rules::bearing_on;
pub use salt::{salted_filter, salted_secret};
pub use stream_notes::{NOTE_OF_ABSENCE, NOTE_OF_HEADER, NOTE_OF_TOKENS, NOTES};
pub use tcp_chain::TcpChain;
pub use tls::Revocations;
pub use xds_tls::XdsTls;

/// The oldest Envoy with the `filter_chain` HTTP filter.
pub const MINIMUM_ENVOY: (u32, u32) = (1, 39);
