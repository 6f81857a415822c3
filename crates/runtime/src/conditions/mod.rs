//! The `Accepted` and `Enforced` conditions, which the leader writes for the whole fleet.
//!
//! ```text
//! edits, ACKs ─ journal ─────────────────┐
//! edits, ACKs ─ journal ─ feed (by HTTP) ┴─ agenda ─ ledger ─ facts ─ schedule ─ Kubernetes
//! ```

mod agenda;
mod facts;
mod feed;
mod followers;
mod schedule;
mod writer;

pub use writer::write;
