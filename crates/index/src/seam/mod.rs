//! All that the index and the transports know of a data plane.

pub mod delivery;
pub mod node;
pub mod plane;
