//! All requests, and the questions that can be asked of a set of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use rbacd_policy::{MeshConfig, PathNormalization, Request};

use super::{
    Budget, Decided, Undecided,
    classes::{Class, Classes},
    example::Point,
    field::{Field, Fit, Place, Token},
    formula::{Formulas, Term},
    language::{Language, usual_identity},
    probe::Probe,
    solver::Solver,
    triggers::Triggers,
};

const FIRST_SPARE_PORT: u16 = 8080;
/// How many points may fail to be real before the search for an example ends.
const MAX_TRIES: usize = 48;
/// For the memory that a node takes.
const STEPS_PER_NODE: usize = 4;

pub struct Space {
    pub(super) solver: Solver,
    normalization: PathNormalization,
    possible: Term,
    /// A well-signed token is where the evaluator cannot put one.
    token_elsewhere: Term,
    /// The values of each field of numbers.
    numbers: BTreeMap<Field, Vec<u16>>,
    /// The caller is `DOMAIN/ns/NAMESPACE/sa/ACCOUNT`.
    pub(super) usual: Term,
    pub(super) identity: usize,
    source: Option<usize>,
    /// The classes that `named_identities` has listed.
    pub(super) named: BTreeSet<Class>,
}

/// The classes of a caller's identity and address. What is left out may be anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    pub(super) identity: Option<Class>,
    source: Option<Class>,
}

impl Origin {
    pub const ANY: Self = Self { identity: None, source: None };
    pub const PLAINTEXT: Self = Self::of(0);

    pub(super) const fn of(identity: Class) -> Self {
        Self { identity: Some(identity), source: None }
    }
}

impl Space {
    pub fn new(
        mut formulas: Formulas,
        mesh: &MeshConfig,
        normalization: PathNormalization,
        mut budget: Budget,
    ) -> Decided<Self> {
        formulas.link_fields();
        let usual = formulas.texts(Field::Identity, [usual_identity()]);
        let (numbers, mut elsewhere) = (numbers_in_use(&formulas), Vec::new());
        for (field, values) in &numbers {
            let tests = Vec::from_iter(values.iter().map(|number| formulas.numbers(field.clone(), [*number])));
            if matches!(field, Field::Token(place) if *place != Place::bearer()) {
                elsewhere.push(tests[Token::WellSigned as usize]);
            }
        }
        budget.spend(STEPS_PER_NODE * formulas.list.len())?;

        let mut tests: BTreeMap<&Field, Vec<(Term, &Fit)>> = BTreeMap::new();
        formulas.tests().for_each(|(test, field, fit)| tests.entry(field).or_default().push((test, fit)));
        let (mut dimensions, mut plain_get) = (Vec::new(), Vec::new());
        for (field, tests) in tests {
            let classes = match tests[0].1 {
                Fit::Numbers(_) => Classes::of_numbers(field, &tests, &numbers[field]),
                Fit::Range(_) => Classes::of_addresses(field, &tests),
                Fit::Texts(_) => {
                    let globs = Vec::from_iter(tests.iter().map(|(test, _)| (*test, formulas.globs(*test))));
                    Classes::of_texts(field, &globs, Language::of(field, normalization, &mesh.trust_domain))
                }
            };
            if field.is_sent_over_http() {
                plain_get.extend(tests.iter().map(|(test, _)| test.negated_unless(classes.meets(0, *test))));
            }
            dimensions.push(classes);
        }
        let plain_get = formulas.all(plain_get);
        let needless = formulas.all([formulas.only_plain_get, !plain_get]);
        formulas.rule_out(needless);
        let facts = std::mem::take(&mut formulas.facts);
        let (possible, token_elsewhere) = (formulas.all(facts), formulas.any(elsewhere));

        let probe = Probe::new(formulas, dimensions);
        let (identity, source) = (probe.dimension_of(usual).unwrap_or_default(), probe.dimension(&Field::SourceIp));
        let solver = Solver::new(probe, Some(usual), budget);
        Ok(Self {
            solver,
            normalization,
            possible,
            token_elsewhere,
            numbers,
            usual,
            identity,
            source,
            named: BTreeSet::new(),
        })
    }

    pub fn budget(&mut self) -> &mut Budget {
        &mut self.solver.budget
    }

    pub fn all(&mut self, sets: impl IntoIterator<Item = Term>) -> Term {
        self.solver.probe.formulas.all(sets)
    }

    pub fn any(&mut self, sets: impl IntoIterator<Item = Term>) -> Term {
        self.solver.probe.formulas.any(sets)
    }

    /// The values of a field of numbers. Empty if no formula tests it.
    pub fn numbers(&self, field: &Field) -> &[u16] {
        self.numbers.get(field).map_or(&[], Vec::as_slice)
    }

    /// The requests in which `field` is one of its `numbers`.
    pub fn having(&mut self, field: Field, number: u16) -> Decided<Term> {
        if !self.numbers(&field).contains(&number) {
            return Err(Undecided(format!("no request has the value {number}")));
        }
        Ok(self.solver.probe.formulas.numbers(field, [number]))
    }

    /// `None` for an identity that is not of the usual form.
    pub fn origins(&mut self, identities: &[&str]) -> Vec<Option<Origin>> {
        let classes = &mut self.solver.probe.dimensions[self.identity];
        let found = classes.of_many_texts(identities).into_iter();
        found.map(|class| class.filter(|class| classes.meets(*class, self.usual)).map(Origin::of)).collect()
    }

    pub fn at_address(&mut self, origin: Origin, address: Option<IpAddr>) -> Origin {
        let dimensions = &mut self.solver.probe.dimensions;
        Origin { source: self.source.zip(address).map(|(it, address)| dimensions[it].of_address(address)), ..origin }
    }

    fn pins(&self, origin: Origin) -> Vec<(usize, Class)> {
        Some(self.identity).zip(origin.identity).into_iter().chain(self.source.zip(origin.source)).collect()
    }

    /// What `set` asks of a request that comes from `origin`.
    pub fn given(&mut self, set: Term, origin: Origin) -> Decided<Term> {
        let pins = self.pins(origin);
        self.solver.start(&pins);
        let rest = self.solver.probe.given(set, &|dimension| pins.iter().any(|(pinned, _)| *pinned == dimension));
        self.solver.pay(1).map(|()| rest)
    }

    /// Whether `origin` can send one of `set`. `false` is a proof.
    pub fn has_any(&mut self, set: Term, origin: Origin) -> Decided<bool> {
        self.solver.solve(&[set, self.possible], &self.pins(origin))
    }

    /// `true` is a proof.
    pub fn is_empty(&mut self, set: Term) -> Decided<bool> {
        Ok(!self.has_any(set, Origin::ANY)?)
    }

    pub fn index(&mut self, sets: &[Term]) -> Triggers {
        self.solver.probe.index(sets)
    }

    /// The positions of up to `most` indexed sets that hold the point which the last question found. `set_at` gives
    /// those that count.
    pub fn holding(
        &mut self,
        index: &Triggers,
        most: usize,
        set_at: impl Fn(usize) -> Option<Term>,
    ) -> BTreeSet<usize> {
        let mut found = BTreeSet::new();
        self.solver.probe.find(index, |probe, position| {
            probe.work += 1;
            found.extend(set_at(position).is_some_and(|set| probe.holds(set)).then_some(position));
            found.len() == most
        });
        found
    }

    /// A plain request in `set` that `confirm` turns into a result. `None` proves that `origin` can send none.
    pub fn example<T>(
        &mut self,
        set: Term,
        origin: Origin,
        mut confirm: impl FnMut(Request) -> Option<T>,
    ) -> Decided<Option<T>> {
        let (mut goals, pins) = (vec![set, self.possible, !self.token_elsewhere], self.pins(origin));
        let mut doubt = None;
        for _ in 0..MAX_TRIES {
            if !self.solver.solve(&goals, &pins)? {
                break;
            }
            self.solver.simplify(&goals);
            let point = self.point();
            match point.request(self.normalization).map(&mut confirm) {
                Ok(Some(result)) => return Ok(Some(result)),
                Ok(None) => doubt = doubt.or(Some(point.doubt())),
                Err(reason) => doubt = doubt.or(Some(reason)),
            }
            goals.push(!self.alike());
        }
        if doubt.is_none() && self.token_elsewhere != Term::FALSE && self.has_any(set, origin)? {
            let reason = "the answer depends on a token outside `Authorization: Bearer`, which no example can carry";
            return Err(Undecided(reason.to_owned()));
        }
        doubt.map_or(Ok(None), Err)
    }

    fn point(&self) -> Point {
        let (probe, mut point) = (&self.solver.probe, Point::default());
        for (dimension, classes) in probe.dimensions.iter().enumerate() {
            classes.samples(probe.value(dimension)).iter().for_each(|sample| point.add(&classes.field, sample));
        }
        point
    }

    /// The points that differ from the last solution only in what its search did not care about.
    fn alike(&mut self) -> Term {
        let demanded = Vec::from_iter(self.solver.demanded());
        let probe = &mut self.solver.probe;
        let mut tests = Vec::from_iter(demanded.into_iter().map(|test| test.negated_unless(probe.holds(test))));
        for dimension in probe.moved() {
            tests.extend_from_slice(probe.dimensions[*dimension].signature(probe.value(*dimension)));
        }
        self.all(tests)
    }
}

/// Every port that a test names is a class of its own, and the last one stands for all others.
fn numbers_in_use(formulas: &Formulas) -> BTreeMap<Field, Vec<u16>> {
    let mut named: BTreeMap<&Field, BTreeSet<u16>> = BTreeMap::new();
    for (_, field, fit) in formulas.tests().filter(|(.., fit)| matches!(fit, Fit::Numbers(_))) {
        named.entry(field).or_default().extend(fit.numbers().iter().filter(|number| **number != 0));
    }
    let values = |field: &Field, named: BTreeSet<u16>| match field {
        Field::Port => {
            let spare = (FIRST_SPARE_PORT..=u16::MAX).chain(1..FIRST_SPARE_PORT).find(|port| !named.contains(port));
            named.into_iter().chain(spare).collect()
        }
        Field::Form => vec![0, 1, 2, 3],
        _ => vec![0, 1, 2],
    };
    named.into_iter().map(|(field, named)| (field.clone(), values(field, named))).collect()
}
