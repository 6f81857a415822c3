//! Which proxy holds what, and from that, whether a policy is live.
//!
//! ```text
//! ProxyStatus ─ merge ─┬─ Survey ─ Guard ─┬─ Rollout (`wait`, `rollback`)
//!              Catalog ┘                  ├─ Tallies (the page) ─ Ledger (the condition `Enforced`)
//!                                         └─ Coverage (`status`, the page, the metric, `audit`)
//! ```

mod coverage;
mod fleet;
mod guard;
mod ledger;
mod proxy;
mod rollout;
mod survey;
mod tally;
mod targets;
#[cfg(test)]
mod tests;

pub use coverage::{Coverage, MissingProxy, UnprotectedWorkload, describe_unconfirmable, unprotected_workloads};
pub use fleet::merge;
pub use ledger::Ledger;
pub use proxy::{AMBIENT, Drain, OWN_LISTENERS, PolicyRevision, ProxyState, ProxyStatus, SIDECAR, TypeStatus, ZTUNNEL};
pub use rollout::{Deletion, DrainingProxy, Laggard, PolicyRollout, Rollout, Subject};
pub use survey::Survey;
pub use tally::{Tallies, Tally};
pub use targets::unguarded_targets;
