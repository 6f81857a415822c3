//! Explains, lints and tests policies without a proxy.

mod abandon;
pub mod diff;
mod explain;
mod lint;
mod selector;
mod tables;
pub mod text;

pub use abandon::{is_abandoned, while_awaited};
pub use explain::{
    BadToken, Explanation, HeaderLines, Mismatch, NearMiss, Question, QuestionError, RequestSummary, Resource,
    RulePlace, Step, StepOutcome, Token, Unguarded, Unselected, Verdict, explain, find_workload, nearest_known_rule,
    notes_on_port,
};
pub use lint::{lint, validate, validate_resource, validate_resource_within};
pub use tables::{Table, TestReport, TestResult, read_tables, run_tables};
