//! Boolean formulas over tests of fields. Equal parts are stored once, so two policy sets share what they have in common.

use std::{collections::HashMap, ops::Not, rc::Rc};

use ipnet::IpNet;

use super::{
    field::{Field, Fit, Form},
    glob::Glob,
};

/// A node with more parts is wide: it gets an index, and its parts are looked at only when they matter.
pub const WIDE: usize = 12;

/// A set of requests: a node, or its negation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term(u32);

impl Term {
    pub const TRUE: Self = Self(0);
    pub const FALSE: Self = Self(1);

    pub(super) fn of(node: usize) -> Self {
        Self(2 * node as u32)
    }

    pub(super) fn node(self) -> usize {
        self.index() / 2
    }

    /// Below twice the number of nodes.
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }

    pub(super) fn is_positive(self) -> bool {
        self.0.is_multiple_of(2)
    }

    pub(super) fn negated_unless(self, stays: bool) -> Self {
        if stays { self } else { !self }
    }
}

impl Not for Term {
    type Output = Self;

    fn not(self) -> Self {
        Self(self.0 ^ 1)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Formula {
    Test(Rc<(Field, Fit)>),
    /// Ascending.
    All(Rc<[Term]>),
}

pub struct Formulas {
    pub(super) list: Vec<Formula>,
    known: HashMap<Formula, Term>,
    /// By node: whether it is wide, or anything within it is.
    pub(super) has_wide: Vec<bool>,
    /// What holds for every request.
    pub(super) facts: Vec<Term>,
    /// Requests that exist only with the default in every HTTP field.
    pub(super) only_plain_get: Term,
}

impl Formulas {
    pub fn new() -> Self {
        let everything = Formula::All([].into());
        let known = [(everything.clone(), Term::TRUE)].into();
        Self { list: vec![everything], known, has_wide: vec![false], facts: Vec::new(), only_plain_get: Term::FALSE }
    }

    fn add(&mut self, formula: Formula) -> Term {
        *self.known.entry(formula).or_insert_with_key(|formula| {
            let has_wide = |parts: &[Term]| parts.len() > WIDE || parts.iter().any(|part| self.has_wide[part.node()]);
            let has_wide = matches!(formula, Formula::All(parts) if has_wide(parts));
            self.has_wide.push(has_wide);
            self.list.push(formula.clone());
            Term::of(self.list.len() - 1)
        })
    }

    pub(super) fn texts(&mut self, field: Field, globs: impl IntoIterator<Item = Glob>) -> Term {
        self.add(Formula::Test(Rc::new((field, Fit::Texts(globs.into_iter().collect())))))
    }

    pub fn equals(&mut self, field: Field, text: &str) -> Term {
        self.texts(field, [Glob::exact(text)])
    }

    pub fn numbers(&mut self, field: Field, numbers: impl IntoIterator<Item = u16>) -> Term {
        let numbers = Vec::from_iter(numbers);
        let is_empty = numbers.is_empty();
        // Even so, the field is in use.
        let test = self.add(Formula::Test(Rc::new((field, Fit::Numbers(numbers)))));
        if is_empty { Term::FALSE } else { test }
    }

    /// One test for each range, so that no address passes more tests than it has bits.
    pub(super) fn ranges(&mut self, field: &Field, ranges: &[IpNet]) -> Term {
        let test = |range: &IpNet| self.add(Formula::Test(Rc::new((field.clone(), Fit::Range(range.trunc())))));
        let tests = Vec::from_iter(ranges.iter().map(test));
        self.any(tests)
    }

    pub fn form(&mut self, form: Form) -> Term {
        self.numbers(Field::Form, [form as u16])
    }

    pub(super) fn present(&mut self, field: Field) -> Term {
        self.texts(field, [Glob::anything()])
    }

    pub fn all(&mut self, terms: impl IntoIterator<Item = Term>) -> Term {
        let mut terms: Vec<Term> = terms.into_iter().filter(|term| *term != Term::TRUE).collect();
        terms.sort_unstable();
        terms.dedup();
        match terms[..] {
            [one] => one,
            [Term::FALSE, ..] => Term::FALSE,
            _ => self.add(Formula::All(terms.into())),
        }
    }

    pub fn any(&mut self, terms: impl IntoIterator<Item = Term>) -> Term {
        !self.all(terms.into_iter().map(Term::not))
    }

    pub(super) fn choose(&mut self, condition: Term, then: Term, otherwise: Term) -> Term {
        let halves = [self.all([condition, then]), self.all([!condition, otherwise])];
        self.any(halves)
    }

    /// States that no request satisfies `term`.
    pub(super) fn rule_out(&mut self, term: Term) {
        self.facts.push(!term);
    }

    /// `None` for a test. The parts are those of the node, whether or not `term` negates it.
    pub(super) fn parts(&self, term: Term) -> Option<&Rc<[Term]>> {
        if let Formula::All(parts) = &self.list[term.node()] { Some(parts) } else { None }
    }

    pub(super) fn test(&self, term: Term) -> Option<&(Field, Fit)> {
        if let Formula::Test(test) = &self.list[term.node()] { Some(test) } else { None }
    }

    pub(super) fn globs(&self, test: Term) -> &[Glob] {
        if let Some((_, Fit::Texts(globs))) = self.test(test) { globs } else { &[] }
    }

    pub(super) fn tests(&self) -> impl Iterator<Item = (Term, &Field, &Fit)> {
        (0..self.list.len()).map(Term::of).filter_map(|term| self.test(term).map(|(field, fit)| (term, field, fit)))
    }
}
