//! Explains, lints and tests policies without a proxy.

mod abandon;
mod applied;
mod callers;
pub mod diff;
pub mod edges;
mod explain;
mod hops;
mod lint;
mod pods;
mod selector;
mod tables;
pub mod text;
mod veil;

pub use abandon::{is_abandoned, while_awaited};
pub use applied::{applied, namespaces_named};
pub use callers::{CallerKind, CallerList, CallerRow, CallersError, list_callers};
pub use explain::{
    BadToken, Explanation, HeaderLines, Mismatch, NearMiss, Question, QuestionError, RequestSummary, Resource,
    RulePlace, Step, StepOutcome, Token, Unguarded, Unselected, Verdict, WaypointHop, explain, nearest_known_rule,
    notes_on_port,
};
pub use lint::{lint, validate, validate_resource, validate_resource_within};
pub use pods::{Explained, Group, explain_all};
pub use tables::{Table, TestReport, TestResult, read_tables, run_tables};
pub use veil::Veil;
