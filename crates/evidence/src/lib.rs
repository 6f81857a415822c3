//! What proxies report of their decisions, kept in bounded memory, and what follows from it.
//!
//! ```text
//! Sighting ─ Store (one for each replica) ─┬─ Evidence (merged) ─ decisions, impact, suggest
//!              └─ Record (outlasts it) ────┘
//! ```

mod decisions;
mod evidence;
mod held;
mod impact;
mod labels;
mod replay;
mod sighting;
mod store;
mod suggest;

pub use decisions::{Decided, decisions};
pub use evidence::{Coverage, Cursor, Evidence, Loss, LossCause, Selection, Tally};
pub use held::Held;
pub use impact::{Changed, Enough, Impact, Judged, Shortfall, Traffic, Tried, impact};
pub use labels::application_labels;
pub use sighting::{Call, CallOutcome, DryRunAllow, Kind, Sighting, UnknownOutcome, Verdict};
pub use store::{End, Record, RecordError, Store};
pub use suggest::{Suggestion, suggest};
