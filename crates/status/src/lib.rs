//! Which proxy holds what, and from that, whether a policy is live.
//!
//! ```text
//! ProxyStatus ─ merge ─ Enforcer ─┬─ Rollout (`wait`, `rollback`)
//!                                 └─ Tally (the condition `Enforced`, the page)
//! ```

mod enforcer;
mod fleet;
mod ledger;
mod proxy;
mod rollout;
#[cfg(test)]
mod tests;

pub use enforcer::{Enforcer, Pods, enforcers};
pub use fleet::merge;
pub use ledger::{Ledger, Tally, tallies};
pub use proxy::{Drain, OWN_LISTENERS, PolicyRevision, ProxyState, ProxyStatus, TypeStatus};
pub use rollout::{Deletion, DrainingProxy, Laggard, PolicyRollout, Rollout, Subject};
