//! Turns a workload's policies into Envoy filters, listeners, clusters and bootstraps. Equal input gives equal bytes.
//! [`EnvoyPlane`] delivers them, and reads Envoy's access logs.
//!
//! ```text
//! Profile ─ Stages (Istio's shape) ─ Stages (for some ports) ─ filters ─ one HTTP resource, or five TCP ones
//! Profile + Role ─ Layout ─ listeners, clusters and secrets, which hold no policy and name those resources
//! ```

mod access_log;
mod bootstrap;
mod cache;
mod causes;
mod chain;
mod cluster;
mod counters;
mod drain;
mod dual_stack;
mod filter;
mod json;
mod layout;
mod layout_resources;
mod limits;
mod listener;
mod metadata;
mod names;
mod node;
mod outbound;
mod plane;
mod proto;
mod resource_types;
mod rules;
mod salt;
mod stream_notes;
mod tcp_chain;
mod tls;
mod xds_tls;

pub use bootstrap::{ADS_CLUSTER, Bootstrap, XdsProtocol};
pub use chain::{http_resource, refusing_resource, render};
pub use counters::FLUSH_INTERVAL;
pub use drain::drained_ports;
pub use json::RenderError;
pub use layout::{Epochs, Layout};
pub use names::{FilterName, Ports, TcpSlot, Via};
pub use node::{Exposure, HostPort, NodeDescription, NodeError, Role};
pub use outbound::{Destination, DestinationName};
pub use plane::EnvoyPlane;
pub use resource_types::{CLUSTER, FILTER, LISTENER, RESOURCE_TYPES, SECRET};
pub use rules::bearing_on;
pub use salt::salted_filter;
pub use tcp_chain::TcpChain;
pub use xds_tls::XdsTls;
