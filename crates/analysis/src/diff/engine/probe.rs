//! One class of each field, and which terms hold there.

use std::{collections::HashMap, rc::Rc};

use super::{
    classes::{Class, Classes},
    field::Field,
    formula::{Formulas, Term, WIDE},
    triggers::Triggers,
};

/// How far into a term its distance is measured.
const MAX_DEPTH: usize = 7;

pub struct Probe {
    pub formulas: Formulas,
    /// In the order of their fields.
    pub dimensions: Vec<Classes>,
    /// By node, for tests.
    dimension_of: Vec<Option<usize>>,
    values: Vec<Class>,
    /// The dimensions that do not have their default.
    moved: Vec<usize>,
    /// Counts the moves.
    epoch: u64,
    /// By node: when it was last evaluated, and whether it held.
    memo: Vec<(u64, bool)>,
    /// For each wide node, of its negated parts.
    indexes: HashMap<usize, Rc<Triggers>>,
    /// Nodes visited and not yet paid for.
    pub work: usize,
}

impl Probe {
    pub fn new(formulas: Formulas, dimensions: Vec<Classes>) -> Self {
        let mut dimension_of = vec![None; formulas.list.len()];
        for (test, field, _) in formulas.tests() {
            dimension_of[test.node()] = dimensions.binary_search_by(|classes| classes.field.cmp(field)).ok();
        }
        let (values, indexes) = (vec![0; dimensions.len()], HashMap::new());
        Self { formulas, dimensions, dimension_of, values, moved: vec![], epoch: 1, memo: vec![], indexes, work: 0 }
    }

    /// `None` if no formula tests the field.
    pub fn dimension(&self, field: &Field) -> Option<usize> {
        self.dimensions.binary_search_by(|classes| classes.field.cmp(field)).ok()
    }

    /// `None` unless `term` is a test or the negation of one.
    pub fn dimension_of(&self, term: Term) -> Option<usize> {
        self.dimension_of.get(term.node()).copied().flatten()
    }

    pub fn value(&self, dimension: usize) -> Class {
        self.values[dimension]
    }

    pub fn moved(&self) -> &[usize] {
        &self.moved
    }

    pub fn set(&mut self, dimension: usize, class: Class) {
        match std::mem::replace(&mut self.values[dimension], class) {
            old if old == class => return,
            0 => self.moved.push(dimension),
            _ if class == 0 => self.moved.retain(|other| *other != dimension),
            _ => {}
        }
        self.epoch += 1;
    }

    pub fn reset(&mut self) {
        self.moved.drain(..).for_each(|dimension| self.values[dimension] = 0);
        self.epoch += 1;
    }

    pub fn meets(&self, dimension: usize, demand: Term) -> bool {
        self.dimensions[dimension].meets(self.values[dimension], demand)
    }

    pub fn holds(&mut self, term: Term) -> bool {
        self.work += 1;
        if let Some(dimension) = self.dimension_of(term) {
            return self.meets(dimension, term);
        }
        let node = term.node();
        if node >= self.memo.len() {
            self.memo.resize(self.formulas.list.len(), (0, false));
        }
        if self.memo[node].0 != self.epoch {
            self.memo[node] = (self.epoch, self.failing_part(term).is_none());
        }
        self.memo[node].1 == term.is_positive()
    }

    /// A part of the node that does not hold.
    pub fn failing_part(&mut self, term: Term) -> Option<Term> {
        let parts = self.formulas.parts(term)?.clone();
        if parts.len() <= WIDE {
            return parts.iter().copied().find(|part| !self.holds(*part));
        }
        let index = self.indexes.get(&term.node()).cloned().unwrap_or_else(|| {
            let index = Rc::new(self.index(&Vec::from_iter(parts.iter().map(|part| !*part))));
            self.indexes.insert(term.node(), index.clone());
            index
        });
        self.find(&index, |probe, position| !probe.holds(parts[position])).map(|position| parts[position])
    }

    pub fn index(&mut self, terms: &[Term]) -> Triggers {
        self.work += 128 * terms.len();
        let by_default = |test| self.dimension_of(test).filter(|it| self.dimensions[*it].meets(0, test));
        Triggers::new(&self.formulas, terms, None, by_default)
    }

    /// Offers `is_wanted` the position of every term of `index` that holds, and of some others.
    pub fn find(&mut self, index: &Triggers, mut is_wanted: impl FnMut(&mut Self, usize) -> bool) -> Option<usize> {
        if let Some(found) = index.always.iter().copied().find(|position| is_wanted(self, *position)) {
            return Some(found);
        }
        let unmoved = index.by_default.iter().filter(|dimension| self.values[**dimension] == 0);
        for dimension in Vec::from_iter(unmoved.chain(&self.moved).copied()) {
            let passed = self.dimensions[dimension].signature(self.values[dimension]).clone();
            self.work += 2 * passed.len();
            let mut positions = passed.iter().filter_map(|test| index.by_test.get(test)).flatten().copied();
            if let Some(found) = positions.find(|position| is_wanted(self, *position)) {
                return Some(found);
            }
        }
        None
    }

    /// Roughly how much plainness it costs to make `term` hold here.
    pub fn distance(&mut self, term: Term) -> u64 {
        self.weigh(term, MAX_DEPTH, &|probe, dimension, demand| !probe.meets(dimension, demand))
    }

    /// The same from the defaults, for whichever caller and port.
    pub fn plainness(&mut self, term: Term) -> u64 {
        self.weigh(term, MAX_DEPTH + 2, &|probe, dimension, demand| {
            let classes = &probe.dimensions[dimension];
            classes.field > Field::Identity && !classes.meets(0, demand)
        })
    }

    fn weigh(&mut self, term: Term, depth: usize, counts: &dyn Fn(&Self, usize, Term) -> bool) -> u64 {
        self.work += 1;
        if let Some(dimension) = self.dimension_of(term) {
            return if counts(self, dimension, term) { self.dimensions[dimension].field.weight() } else { 0 };
        }
        let Some(parts) = self.formulas.parts(term).filter(|_| depth > 0).cloned() else { return 0 };
        let sample = parts.iter().take(WIDE);
        let weights = sample.map(|part| self.weigh(part.negated_unless(term.is_positive()), depth - 1, counts));
        if term.is_positive() { weights.sum() } else { weights.min().unwrap_or_default() }
    }

    /// What `term` asks of the other fields, once those that `is_fixed` have their present class.
    pub fn given(&mut self, term: Term, is_fixed: &dyn Fn(usize) -> bool) -> Term {
        self.substitute(term, is_fixed, &mut vec![None; self.formulas.list.len()])
    }

    fn substitute(&mut self, term: Term, is_fixed: &dyn Fn(usize) -> bool, done: &mut [Option<Term>]) -> Term {
        self.work += 2;
        if let Some(dimension) = self.dimension_of(term) {
            return if is_fixed(dimension) { Term::TRUE.negated_unless(self.meets(dimension, term)) } else { term };
        }
        let result = done[term.node()].unwrap_or_else(|| {
            let mut left = Vec::new();
            for part in self.formulas.parts(term).cloned().unwrap_or_default().iter() {
                match self.substitute(*part, is_fixed, done) {
                    Term::FALSE => return Term::FALSE,
                    Term::TRUE => {}
                    part => left.push(part),
                }
            }
            if left.is_empty() { Term::TRUE } else { self.formulas.all(left) }
        });
        done[term.node()] = Some(result);
        result.negated_unless(term.is_positive())
    }
}
