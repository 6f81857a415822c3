//! What proxies report of their decisions, kept in bounded memory, and what follows from it.
//!
//! ```text
//! Sighting ─ Store (one for each replica) ─┬─ Evidence (merged) ─ decisions, impact, suggest
//!              └─ Record (outlasts it) ────┘
//! ```

mod cause;
mod decisions;
mod evidence;
mod filter;
mod held;
mod impact;
mod istio;
mod labels;
mod replay;
mod retrace;
mod sighting;
mod store;
mod suggest;

pub use cause::{Cause, UnknownCause};
pub use decisions::{Decided, decisions, decisions_by};
pub use evidence::{Coverage, Cursor, Evidence, Loss, LossCause, Selection, Tally};
pub use filter::{Filter, Grouping};
pub use held::Held;
pub use impact::{Changed, Enough, Impact, Judged, Shortfall, Traffic, Tried, impact};
pub use istio::{Admission, IstioEntry, IstioReport, admissions, has_istios_sidecar, tcp_ports};
pub use labels::application_labels;
pub use retrace::{Hanging, Retraced, retrace};
pub use sighting::{Call, CallOutcome, DryRunAllow, Kind, Origin, Report, Sighting, UnknownOutcome, Verdict};
pub use store::{End, Record, RecordError, Store};
pub use suggest::{Suggestion, suggest};
