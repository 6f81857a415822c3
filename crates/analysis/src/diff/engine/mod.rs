//! Decides questions about all requests at once.
//!
//! ```text
//! Profile ─ verdicts ─ Formulas ─ Solver ─ Point ─ Request ─ evaluate
//! ```
//!
//! A set of requests is a formula over tests of fields, and those tests cut each field's values into finitely many
//! classes. The solver searches for one class of each field at which a formula holds. Nothing is built for all rules
//! together but indexes, so memory is linear in the rules, and a question costs what the rules that bear on it do.
//!
//! Every real request has a point with the same verdicts, so an empty set is a proof. A few fields that the proxy
//! derives from others are treated as independent, so a point need not be real: callers confirm each example with
//! the evaluator, and say "unknown" when they cannot.

mod automaton;
mod classes;
mod conditions;
mod example;
mod field;
mod formula;
mod glob;
mod identities;
mod language;
mod probe;
mod solver;
mod space;
mod tokens;
mod triggers;
mod verdicts;

pub(super) use conditions::View;
pub(super) use field::{Field, Form};
pub(super) use formula::{Formulas, Term};
pub(super) use identities::IdentityClass;
pub(super) use space::{Origin, Space};
pub(super) use triggers::Triggers;
pub(super) use verdicts::Model;

/// Why a question has no answer, as the end of a sentence.
#[derive(Clone, Debug)]
pub(super) struct Undecided(pub String);

pub(super) type Decided<T> = Result<T, Undecided>;

/// The steps that one question may still take. Counting steps, not time, gives every machine the same answer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Budget(pub u64);

impl Budget {
    pub fn spend(&mut self, steps: usize) -> Decided<()> {
        self.0 = self.0.saturating_sub(steps as u64);
        if self.0 == 0 || crate::is_abandoned() {
            Err(Undecided("its policies need more steps than the budget allows".to_owned()))
        } else {
            Ok(())
        }
    }
}
