//! Tables of requests with the verdicts that their author expects.

mod read;
mod run;

use std::sync::Arc;

use rbacd_policy::{Decision, Position};
pub use read::read_tables;
pub use run::{TestReport, TestResult, run_tables};

use crate::Question;

/// One `PolicyTest` document.
#[derive(Clone, Debug)]
pub struct Table {
    file: Arc<str>,
    tests: Vec<Test>,
}

#[derive(Clone, Debug)]
struct Test {
    name: String,
    question: Question,
    expect: Decision,
    position: Option<Position>,
}
