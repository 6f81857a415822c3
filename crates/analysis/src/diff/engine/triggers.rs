//! An index of many terms, which finds those that may hold for a request without looking at the others.

use std::collections::{BTreeSet, HashMap};

use super::{
    field::Field,
    formula::{Formulas, Term},
};

/// Enough for any rule's own conditions.
const MAX_DEPTH: usize = 10;
/// A longer list is looked into only if it is one of tests.
const MAX_PARTS: usize = 64;

/// Each term is filed under rare tests, of which a request must pass one for the term to hold.
pub struct Triggers {
    /// Positions among the terms, ascending.
    pub(super) by_test: HashMap<Term, Vec<usize>>,
    /// Those that need no test to be passed.
    pub(super) always: Vec<usize>,
    /// The dimensions whose default passes one of the tests.
    pub(super) by_default: BTreeSet<usize>,
}

impl Triggers {
    /// With `only`, no other field's tests are used. `passed_by_default` gives the dimension of such a test.
    pub(super) fn new(
        formulas: &Formulas,
        terms: &[Term],
        only: Option<&Field>,
        passed_by_default: impl Fn(Term) -> Option<usize>,
    ) -> Self {
        let mut census = Census { formulas, only, uses: HashMap::new() };
        terms.iter().for_each(|term| census.count(*term, MAX_DEPTH));
        let (mut by_test, mut always) = (HashMap::<Term, Vec<usize>>::new(), Vec::new());
        for (position, term) in terms.iter().enumerate() {
            match census.rarest(*term, MAX_DEPTH) {
                Some((_, tests)) => {
                    BTreeSet::from_iter(tests).into_iter().for_each(|it| by_test.entry(it).or_default().push(position));
                }
                None => always.push(position),
            }
        }
        Self { by_default: by_test.keys().copied().filter_map(passed_by_default).collect(), by_test, always }
    }
}

struct Census<'a> {
    formulas: &'a Formulas,
    only: Option<&'a Field>,
    uses: HashMap<Term, usize>,
}

impl<'a> Census<'a> {
    /// With the negation of `term` carried into them.
    fn parts(&self, term: Term, depth: usize) -> Option<impl Iterator<Item = Term> + use<'a>> {
        let parts = self.formulas.parts(term).filter(|_| depth > 0)?;
        let is_simple = parts.len() <= MAX_PARTS || parts.iter().all(|part| self.formulas.test(*part).is_some());
        is_simple.then(|| parts.iter().map(move |part| part.negated_unless(term.is_positive())))
    }

    fn count(&mut self, term: Term, depth: usize) {
        match self.parts(term, depth) {
            Some(parts) => parts.for_each(|part| self.count(part, depth - 1)),
            None => *self.uses.entry(term).or_default() += 1,
        }
    }

    /// Tests of which one is passed wherever `term` holds, and how many terms share them.
    fn rarest(&self, term: Term, depth: usize) -> Option<(usize, Vec<Term>)> {
        // A DENY rule's HTTP fields also hold on TCP. That is common to all, and must not count against a rare path.
        let is_form = |term| matches!(self.formulas.test(term), Some((Field::Form, _)));
        if let Some((field, _)) = self.formulas.test(term) {
            let is_usable = term.is_positive() && self.only.is_none_or(|only| only == field);
            return is_usable.then(|| (if is_form(term) { 0 } else { self.uses[&term] }, vec![term]));
        }
        let parts = self.parts(term, depth)?;
        if term.is_positive() {
            return parts.filter_map(|part| self.rarest(part, depth - 1)).min_by_key(|(uses, _)| *uses);
        }
        let (mut uses, mut tests, mut is_tcp) = (0, Vec::new(), false);
        for part in parts {
            let (more_uses, more_tests) = self.rarest(part, depth - 1)?;
            uses += more_uses;
            tests.extend(more_tests);
            is_tcp |= is_form(part);
        }
        Some((if is_tcp { 0 } else { uses }, tests))
    }
}
