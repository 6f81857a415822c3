//! Decides questions about all requests at once.
//!
//! ```text
//! Profile ─ verdicts ─ Formulas ─ Space ─ Set ─ Point ─ Request ─ evaluate
//! ```
//!
//! The tests that formulas make of a field cut its values into finitely many classes, each with a sample. A set of
//! requests is a decision diagram over those classes.
//!
//! Every real request has a point with the same verdicts, so an empty set is a proof. A few fields that the proxy
//! derives from others are treated as independent, so a point need not be real: callers confirm each example with
//! the evaluator, and say "unknown" when they cannot.

mod automaton;
mod classes;
mod conditions;
mod diagram;
mod example;
mod field;
mod formula;
mod glob;
mod language;
mod space;
mod tokens;
mod verdicts;

pub(super) use conditions::View;
pub(super) use diagram::Set;
pub(super) use field::{Field, Form, Sample};
pub(super) use formula::{Formulas, Term};
pub(super) use space::Space;
pub(super) use verdicts::{Branch, IdentityClass, Model};

/// Why a question has no answer, as the end of a sentence.
#[derive(Clone, Debug)]
pub(super) struct Undecided(pub String);

pub(super) type Decided<T> = Result<T, Undecided>;

/// The steps that one question may still take. Counting steps, not time, gives every machine the same answer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Budget(pub u64);

impl Budget {
    fn spend(&mut self, steps: usize) -> Decided<()> {
        self.0 = self.0.saturating_sub(steps as u64);
        if self.0 == 0 || crate::is_abandoned() {
            Err(Undecided("its policies need more steps than the budget allows".to_owned()))
        } else {
            Ok(())
        }
    }
}
