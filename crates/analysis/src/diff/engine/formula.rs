//! Boolean formulas over tests of fields. Equal parts are stored once, so two policy sets share what they have in common.

use std::collections::HashMap;

use super::{
    field::{Field, Fit, Form},
    glob::Glob,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term(pub(super) usize);

impl Term {
    pub const TRUE: Self = Self(0);
    pub const FALSE: Self = Self(1);
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Formula {
    Test(Field, Fit),
    /// Every HTTP field has its default.
    PlainGet,
    Not(Term),
    All(Vec<Term>),
    Any(Vec<Term>),
}

pub struct Formulas {
    /// Each after its parts.
    pub(super) list: Vec<Formula>,
    known: HashMap<Formula, Term>,
    /// What holds for every request.
    pub(super) facts: Vec<Term>,
}

impl Formulas {
    pub fn new() -> Self {
        let list = vec![Formula::All(Vec::new()), Formula::Any(Vec::new())];
        Self { known: list.iter().cloned().zip([Term::TRUE, Term::FALSE]).collect(), list, facts: Vec::new() }
    }

    pub(super) fn add(&mut self, formula: Formula) -> Term {
        *self.known.entry(formula).or_insert_with_key(|formula| {
            self.list.push(formula.clone());
            Term(self.list.len() - 1)
        })
    }

    pub(super) fn texts(&mut self, field: Field, globs: impl IntoIterator<Item = Glob>) -> Term {
        self.add(Formula::Test(field, Fit::Texts(globs.into_iter().collect())))
    }

    pub fn equals(&mut self, field: Field, text: &str) -> Term {
        self.texts(field, [Glob::exact(text)])
    }

    pub fn numbers(&mut self, field: Field, numbers: impl IntoIterator<Item = u16>) -> Term {
        self.add(Formula::Test(field, Fit::Numbers(numbers.into_iter().collect())))
    }

    pub fn form(&mut self, form: Form) -> Term {
        self.numbers(Field::Form, [form as u16])
    }

    pub(super) fn present(&mut self, field: Field) -> Term {
        self.texts(field, [Glob::anything()])
    }

    pub fn not(&mut self, term: Term) -> Term {
        match term {
            Term::TRUE => Term::FALSE,
            Term::FALSE => Term::TRUE,
            _ => self.add(Formula::Not(term)),
        }
    }

    pub fn all(&mut self, terms: impl IntoIterator<Item = Term>) -> Term {
        self.join(terms, Formula::All, Term::TRUE, Term::FALSE)
    }

    pub fn any(&mut self, terms: impl IntoIterator<Item = Term>) -> Term {
        self.join(terms, Formula::Any, Term::FALSE, Term::TRUE)
    }

    fn join(
        &mut self,
        terms: impl IntoIterator<Item = Term>,
        make: fn(Vec<Term>) -> Formula,
        neutral: Term,
        decisive: Term,
    ) -> Term {
        let mut terms: Vec<Term> = terms.into_iter().filter(|term| *term != neutral).collect();
        terms.sort_unstable();
        terms.dedup();
        match terms[..] {
            [one] => one,
            [first, ..] if first == decisive => decisive,
            _ => self.add(make(terms)),
        }
    }

    pub fn minus(&mut self, term: Term, excluded: Term) -> Term {
        let outside = self.not(excluded);
        self.all([term, outside])
    }

    pub(super) fn choose(&mut self, condition: Term, then: Term, otherwise: Term) -> Term {
        let halves = [self.all([condition, then]), self.minus(otherwise, condition)];
        self.any(halves)
    }

    /// States that no request satisfies `term`.
    pub(super) fn rule_out(&mut self, term: Term) {
        let fact = self.not(term);
        self.facts.push(fact);
    }

    pub(super) fn tests(&self) -> impl Iterator<Item = (Term, &Field, &Fit)> {
        self.list.iter().enumerate().filter_map(|(index, formula)| match formula {
            Formula::Test(field, fit) => Some((Term(index), field, fit)),
            _ => None,
        })
    }
}
