//! What proxies report of their decisions, kept in bounded memory, and what follows from it.
//!
//! ```text
//! Sighting ─ Store (one for each replica) ─ Evidence (merged) ─ decisions, impact, suggest
//! ```

mod decisions;
mod evidence;
mod impact;
mod sighting;
mod store;
mod suggest;

pub use decisions::{Decided, decisions};
pub use evidence::{Coverage, Cursor, Evidence, Selection, Tally};
pub use impact::{Changed, Impact, impact};
pub use sighting::{Call, CallOutcome, DryRunAllow, PolicySet, Sighting, UnknownOutcome, Verdict};
pub use store::Store;
pub use suggest::{Suggestion, application_labels, suggest};
