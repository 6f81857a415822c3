//! What tenants share takes their namespaces in turn, so that a busy one delays only itself.

mod permits;
mod queue;

pub use permits::{FairPermits, Permit};
pub use queue::{FairQueue, Line};
