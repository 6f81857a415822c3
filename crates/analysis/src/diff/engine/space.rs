//! All requests, told apart just as finely as some formulas need.

use std::collections::{BTreeMap, HashMap};

use rbacd_policy::{PathNormalization, Request};

use super::{
    Budget, Decided, Undecided,
    automaton::Automaton,
    classes::Classes,
    diagram::{Diagrams, Set, Variable},
    example::Point,
    field::{Field, Fit, Place, Sample, Token},
    formula::{Formula, Formulas, Term},
    glob::{Glob, Piece},
    language::Language,
};

/// Operations on diagrams recurse once for each variable.
const MAX_VARIABLES: usize = 4_000;
/// How many points may fail to be real before the search for an example ends.
const MAX_TRIES: usize = 48;

#[derive(derive_more::Deref, derive_more::DerefMut)]
pub struct Space {
    #[deref]
    #[deref_mut]
    diagrams: Diagrams,
    normalization: PathNormalization,
    dimensions: BTreeMap<Field, Dimension>,
    /// Numbered after the dimensions' variables in order of first use, which keeps those of one rule together.
    flags: HashMap<Flag, Variable>,
    first_flag: Variable,
    sets: Vec<Set>,
    possible: Set,
}

/// The variables from `first` on spell the class of a field. A field that repeats has flags instead.
struct Dimension {
    classes: Classes,
    first: Variable,
    bits: u32,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Flag {
    /// One of the field's values is in this class.
    Has(Field, usize),
    /// An unusual identity passes this test. Such an identity can be in any number of namespaces at once, so its
    /// classes are too many to list, and combinations are checked only when an example needs them.
    UnusualPasses(usize),
}

impl Space {
    pub fn new(mut formulas: Formulas, normalization: PathNormalization, mut budget: Budget) -> Decided<Self> {
        formulas.link_fields();
        let mut tests: BTreeMap<&Field, Vec<Fit>> = BTreeMap::new();
        let mut test_numbers = HashMap::new();
        for (term, field, fit) in formulas.tests() {
            let of_field = tests.entry(field).or_default();
            test_numbers.insert(term, of_field.len());
            of_field.push(fit.clone());
        }
        let (mut dimensions, mut first) = (BTreeMap::new(), 0);
        for (field, tests) in tests {
            let classes = Classes::new(field, tests, normalization, &mut budget)?;
            let bits = if field.repeats() { 0 } else { classes.samples.len().next_power_of_two().ilog2() };
            dimensions.insert(field.clone(), Dimension { classes, first, bits });
            first += bits;
        }
        let (diagrams, flags, sets) = (Diagrams::new(budget), HashMap::new(), Vec::new());
        let mut space =
            Self { diagrams, normalization, dimensions, flags, first_flag: first, sets, possible: Set::ALL };
        for (index, formula) in formulas.list.iter().enumerate() {
            let set = match formula {
                Formula::Test(field, _) => space.passing(field, test_numbers[&Term(index)])?,
                Formula::PlainGet => space.plain_get()?,
                Formula::Not(term) => space.diagrams.minus(Set::ALL, space.sets[term.0])?,
                Formula::All(terms) => space.diagrams.intersection(&space.sets_of(terms))?,
                Formula::Any(terms) => space.diagrams.union(&space.sets_of(terms))?,
            };
            space.sets.push(set);
        }
        let mut facts = space.sets_of(&formulas.facts);
        for (_, dimension) in space.dimensions.iter().filter(|(field, _)| !field.repeats()) {
            let used = Vec::from_iter(0..dimension.classes.samples.len());
            facts.push(space.diagrams.codes(dimension.first, dimension.bits, &used));
        }
        space.possible = space.diagrams.intersection(&facts)?;
        Ok(space)
    }

    pub fn set(&self, term: Term) -> Set {
        self.sets[term.0]
    }

    fn sets_of(&self, terms: &[Term]) -> Vec<Set> {
        terms.iter().map(|term| self.set(*term)).collect()
    }

    fn flag(&mut self, flag: Flag) -> Decided<Set> {
        let next = self.first_flag + self.flags.len() as Variable;
        if next as usize > MAX_VARIABLES {
            return Err(Undecided(format!(
                "its policies name more than {MAX_VARIABLES} claim, header and identity patterns"
            )));
        }
        let variable = *self.flags.entry(flag).or_insert(next);
        Ok(self.diagrams.cube(&[(variable, true)]))
    }

    fn in_classes(&mut self, field: &Field, classes: &[usize]) -> Decided<Set> {
        if !field.repeats() {
            let Dimension { first, bits, .. } = self.dimensions[field];
            return Ok(self.diagrams.codes(first, bits, classes));
        }
        let flags = classes.iter().map(|class| self.flag(Flag::Has(field.clone(), *class)));
        let flags = flags.collect::<Decided<Vec<Set>>>()?;
        self.union(&flags)
    }

    fn passing(&mut self, field: &Field, test: usize) -> Decided<Set> {
        let usual = self.in_classes(field, &self.dimensions[field].classes.passing[test].clone())?;
        if *field != Field::Identity {
            return Ok(usual);
        }
        let classes = &self.dimensions[field].classes;
        let passes = match classes.globs(test) {
            [glob] if *glob == Glob::anything() => Set::ALL,
            [Glob(pieces)] if matches!(&pieces[..], [Piece::Text(text)] if classes.covers(text)) => Set::EMPTY,
            _ => self.flag(Flag::UnusualPasses(test))?,
        };
        let unusual = self.having(field, &Sample::Unusual)?;
        let unusual = self.and(unusual, passes)?;
        self.or(usual, unusual)
    }

    fn plain_get(&mut self) -> Decided<Set> {
        let mut plain = Set::ALL;
        for field in Vec::from_iter(self.dimensions.keys().filter(|field| field.is_sent_over_http()).cloned()) {
            let others = self.in_classes(&field, &Vec::from_iter(1..self.samples(&field).len()))?;
            plain = self.minus(plain, others)?;
        }
        Ok(plain)
    }

    /// One value of each class. Empty if no formula tests the field.
    pub fn samples(&self, field: &Field) -> &[Sample] {
        self.dimensions.get(field).map_or(&[], |dimension| &dimension.classes.samples)
    }

    /// The requests in which `field` is as good as `value`.
    pub fn having(&mut self, field: &Field, value: &Sample) -> Decided<Set> {
        let Some(dimension) = self.dimensions.get(field) else { return Ok(Set::ALL) };
        self.in_classes(field, &[dimension.classes.class_of(value)?])
    }

    /// `having` for many identities. `None` for one that is not of the usual form.
    pub fn having_identities(&mut self, identities: &[&str]) -> Vec<Option<Set>> {
        let Dimension { classes, first, bits } = &self.dimensions[&Field::Identity];
        let mut sets = HashMap::new();
        let mut set_of = |class| *sets.entry(class).or_insert_with(|| self.diagrams.codes(*first, *bits, &[class]));
        classes.classes_of(identities).into_iter().map(|class| class.map(&mut set_of)).collect()
    }

    /// Whether some test is meant for identities that are not of the usual form.
    pub(super) fn names_unusual_identities(&self) -> bool {
        self.dimensions[&Field::Identity].classes.passing.iter().any(Vec::is_empty)
    }

    /// `set` without the points that are known to be no requests.
    pub fn possible(&mut self, set: Set) -> Decided<Set> {
        self.diagrams.and(set, self.possible)
    }

    /// `true` is a proof.
    pub fn is_empty(&mut self, set: Set) -> Decided<bool> {
        Ok(self.point(set)?.is_none())
    }

    /// The plainest request in `set` that `confirm` turns into a result. `None` proves that the set is empty.
    pub fn example<T>(&mut self, mut set: Set, mut confirm: impl FnMut(Request) -> Option<T>) -> Decided<Option<T>> {
        let elsewhere = self.with_token_elsewhere()?;
        let unsendable = self.and(set, elsewhere)?;
        set = self.minus(set, elsewhere)?;
        let mut doubt = None;
        for _ in 0..MAX_TRIES {
            let Some((point, tried)) = self.point(set)? else { break };
            match point.request(self.normalization).map(&mut confirm) {
                Ok(Some(result)) => return Ok(Some(result)),
                Ok(None) => doubt = doubt.or(Some(point.doubt())),
                Err(reason) => doubt = doubt.or(Some(reason)),
            }
            set = self.minus(set, tried)?;
        }
        if doubt.is_none() && !self.is_empty(unsendable)? {
            let reason = "the answer depends on a token outside `Authorization: Bearer`, which no example can carry";
            return Err(Undecided(reason.to_owned()));
        }
        doubt.map_or(Ok(None), Err)
    }

    /// The evaluator knows only one place for a well-signed token.
    fn with_token_elsewhere(&mut self) -> Decided<Set> {
        let fields =
            self.dimensions.keys().filter(|field| matches!(field, Field::Token(place) if *place != Place::bearer()));
        let mut elsewhere = Set::EMPTY;
        for field in Vec::from_iter(fields.cloned()) {
            let here = self.having(&field, &Sample::Number(Token::WellSigned as u16))?;
            elsewhere = self.or(elsewhere, here)?;
        }
        Ok(elsewhere)
    }

    /// The plainest point, and the points that differ from it only in what `set` does not care about.
    fn point(&mut self, set: Set) -> Decided<Option<(Point, Set)>> {
        loop {
            let possible = self.possible(set)?;
            let Some(literals) = self.first(possible) else { return Ok(None) };
            let values: HashMap<Variable, bool> = literals.iter().copied().collect();
            let is_set = |variable: Variable| values.get(&variable) == Some(&true);
            let mut point = Point::default();
            for (field, Dimension { classes, first, bits }) in &self.dimensions {
                let class = (*first..first + bits).fold(0, |class, variable| class * 2 + usize::from(is_set(variable)));
                point.add(field, &classes.samples[class]);
            }
            let mut flags: Vec<_> = self.flags.iter().filter(|(_, variable)| values.contains_key(variable)).collect();
            flags.sort_by_key(|(_, variable)| **variable);
            let mut wanted = Vec::new();
            for (flag, variable) in flags {
                match flag {
                    Flag::Has(field, class) if is_set(*variable) => point.add(field, &self.samples(field)[*class]),
                    Flag::Has(..) => {}
                    Flag::UnusualPasses(test) => wanted.push((*test, *variable, is_set(*variable))),
                }
            }
            if point.has(&Field::Identity, Sample::Unusual) {
                let Some(identity) = self.unusual_identity(&wanted)? else { continue };
                point.name_identity(identity);
            }
            return Ok(Some((point, self.cube(&literals))));
        }
    }

    /// Finds one that passes and fails the tests as `wanted`, or else rules that combination out. Tests to be failed
    /// are heeded only once a candidate passes them, so the search stays small and what it rules out is general.
    fn unusual_identity(&mut self, wanted: &[(usize, Variable, bool)]) -> Decided<Option<String>> {
        let (language, classes) = (Language::of_unusual_identities(), &self.dimensions[&Field::Identity].classes);
        let automaton = |tests: &[(usize, Variable, bool)]| {
            Automaton::new(&language, &Vec::from_iter(tests.iter().map(|(test, ..)| classes.globs(*test))))
        };
        let (mut heeded, to_fail): (Vec<_>, Vec<_>) = wanted.iter().partition(|(.., passes)| *passes);
        self.diagrams.budget.spend(1 + 8 * wanted.len())?;
        let (signature, check) = (Vec::from_iter(0..heeded.len()), automaton(&to_fail));
        loop {
            let found = automaton(&heeded).explore(&mut self.diagrams.budget)?;
            let Some((_, candidate)) = found.into_iter().find(|(found, _)| *found == signature) else { break };
            match check.signature(&candidate).unwrap_or_default().first() {
                Some(passed) => heeded.push(to_fail[*passed]),
                None => return Ok(Some(candidate)),
            }
        }
        let combination = self.cube(&Vec::from_iter(heeded.iter().map(|(_, variable, passes)| (*variable, *passes))));
        let unusual = self.having(&Field::Identity, &Sample::Unusual)?;
        let impossible = self.and(unusual, combination)?;
        self.possible = self.diagrams.minus(self.possible, impossible)?;
        Ok(None)
    }
}
