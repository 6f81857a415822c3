//! ztunnel as a data plane of the index.
//!
//! ```text
//! Pods, Services ─ Directory (one log for all nodes) ──────┐
//! ambient Pod ─ Plan (shared, encoded on first use) ─ Wards ┴─ NodeTarget ─ ZtunnelDelivery
//! ```
//!
//! Every ztunnel gets all addresses, and only the policies of its own node's Pods. A stream keeps a place in the
//! directory's log and a little for each of those Pods, and nothing for any other.

mod addresses;
mod delivery;
mod directory;
mod mesh;
mod node;
mod plan;
mod plane;
mod resources;
mod rules;

/// The messages that ztunnel is sent.
pub mod pb {
    #![allow(clippy::all)]
    include!(concat!(env!("OUT_DIR"), "/rbacd.ztunnel.rs"));
}

pub use plane::ZtunnelPlane;
pub use resources::{ADDRESS, AUTHORIZATION};
