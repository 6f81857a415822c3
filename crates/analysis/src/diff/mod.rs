//! Questions about all requests at once: what a change does, who can reach a port, and which rules do nothing.
//!
//! Each answer is a proof, or a request that `rbacd_policy::evaluate` has confirmed, or "unknown".

mod access;
mod caller_changes;
mod callers;
mod changes;
mod comparison;
mod detours;
mod edits;
mod engine;
mod idle_rules;
mod meaning;
mod newcomers;
mod notices;
mod opening;
mod owners;
mod render;
mod report;
mod sides;
mod sieve;
mod stand_ins;
mod subjects;
mod summary;
mod unguarded;
mod unmodelled;
mod variants;

pub(crate) use access::who_can_beyond;
pub use access::{Access, Caller, Query, who_can};
pub use comparison::{DrainedPorts, compare};
pub(crate) use idle_rules::{IdleRules, idle_rules};
pub use opening::{Opening, find_closing, find_opening};
pub use render::{markdown, text};
pub use report::{Change, Diff, Effect, Example, KnownCallers, Notice, Outcome, Unknown};
pub use summary::explain_flags;
pub use unguarded::Unguarded;
pub use unmodelled::blind_spots;

/// The steps that the question about one workload may take: some seconds, and 300 MB.
pub const DEFAULT_BUDGET: u64 = 20_000_000;
