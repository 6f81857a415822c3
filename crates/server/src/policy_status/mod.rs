//! The `Accepted` and `Enforced` conditions, which the leader writes for the whole fleet.
//!
//! ```text
//! edits, ACKs ─ journal ─────────────────┐
//! edits, ACKs ─ journal ─ feed (by HTTP) ┴─ ledger ─ conditions ─ schedule ─ Kubernetes
//! ```

mod conditions;
mod feed;
mod journal;
mod schedule;
mod writer;

pub(crate) use feed::{FEED_ROUTE, post_feed};
pub(crate) use journal::{Journal, Marks};
pub use writer::write_policy_status;

/// Bounds how long the index stays locked, and a worker taken.
const WORKLOADS_AT_ONCE: usize = 100;
