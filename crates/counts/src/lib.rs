//! How often each ALLOW rule admits a request, and which never do.
//!
//! ```text
//! a proxy's Report ─ Ledger (one for each namespace) ─ its stored record, and the other replicas' ─ Usage
//! ```

mod blind;
mod key;
mod ledger;
mod record;
mod report;
mod usage;

pub use blind::{Blind, BlindSpots, Counting};
pub use key::is_counted;
pub use ledger::{Change, Ledger, RuleCount, Window};
pub use record::RecordError;
pub use report::{Hit, Outcome, Report, Use};
pub use usage::{Review, RuleUse, Usage};
