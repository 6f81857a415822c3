//! The values of one field, in classes that no test tells apart. A class of texts is made only once it is needed,
//! because prefixes, suffixes and templates combine in too many ways to list.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    rc::Rc,
};

use ipnet::{IpAdd, IpNet};

use super::{
    Budget, Decided,
    automaton::{Automaton, Signature},
    field::{Field, Fit, Sample},
    formula::{Formulas, Term},
    glob::Glob,
    language::Language,
};

/// Zero is the field's default.
pub type Class = usize;

/// A class that meets some demands, or those of them that cannot be met together.
pub type Outcome = Result<Class, Vec<Term>>;

pub struct Classes {
    pub field: Field,
    /// The values that stand for each class: none if the field is absent, and several if it repeats.
    samples: Vec<Vec<Sample>>,
    signatures: Vec<Rc<[Term]>>,
    by_signature: HashMap<Rc<[Term]>, Class>,
    /// So many of the first classes are worth trying for any demands. Of numbers and addresses, that is all there are.
    favourites: usize,
    /// Classes that pass each test, and whether there are no others.
    members: HashMap<Term, (Rc<[Class]>, bool)>,
    ranges: HashMap<IpNet, Term>,
    texts: Option<Texts>,
}

struct Texts {
    language: Language,
    automaton: Automaton,
    searched: HashMap<Vec<Term>, Option<Class>>,
}

impl Classes {
    fn empty(field: &Field) -> Self {
        let mut classes = Self {
            field: field.clone(),
            samples: Vec::new(),
            signatures: Vec::new(),
            by_signature: HashMap::new(),
            favourites: 0,
            members: HashMap::new(),
            ranges: HashMap::new(),
            texts: None,
        };
        if field.can_be_absent() {
            classes.intern(Vec::new(), Vec::new);
        }
        classes
    }

    /// Each of `numbers` has a test of its own.
    pub fn of_numbers(field: &Field, tests: &[(Term, &Fit)], numbers: &[u16]) -> Self {
        let mut signatures: HashMap<u16, Signature> = HashMap::new();
        for (test, fit) in tests {
            for number in BTreeSet::from_iter(fit.numbers()) {
                signatures.entry(*number).or_default().push(*test);
            }
        }
        let mut classes = Self::empty(field);
        for number in numbers {
            classes.intern(signatures.remove(number).unwrap_or_default(), || vec![Sample::Number(*number)]);
        }
        classes.listed(tests)
    }

    /// Each class has a stretch that starts at zero, at the start of a range, or just past the end of one.
    pub fn of_addresses(field: &Field, tests: &[(Term, &Fit)]) -> Self {
        let next = |address| match address {
            IpAddr::V4(address) => IpAddr::V4(address.saturating_add(1)),
            IpAddr::V6(address) => IpAddr::V6(address.saturating_add(1)),
        };
        let ranges = Vec::from_iter(tests.iter().filter_map(|(test, fit)| Some((fit.range()?, *test))));
        let mut classes = Self { ranges: ranges.iter().copied().collect(), ..Self::empty(field) };
        let mut plain: Vec<IpAddr> = [[127, 0, 0, 1], [127, 0, 0, 2], [192, 0, 2, 1]].map(IpAddr::from).into();
        plain.extend(ranges.iter().map(|(range, _)| next(range.network())).filter(IpAddr::is_loopback));
        let bounds = ranges.iter().flat_map(|(it, _)| [next(it.network()), it.network(), next(it.broadcast())]);
        let rest = [Ipv6Addr::LOCALHOST.into(), Ipv4Addr::UNSPECIFIED.into(), IpAddr::V6(Ipv6Addr::UNSPECIFIED)];
        let lengths = BTreeSet::from_iter(ranges.iter().map(|(range, _)| range.prefix_len()));
        let signed = |address| (classes.signature_of_address(address, lengths.iter().copied()), address);
        let mut candidates = Vec::from_iter(plain.iter().copied().chain(bounds).chain(rest).map(signed));
        // An address in few ranges meets few rules, so a search need not step through a range's subnets.
        candidates[plain.len()..].sort_by_key(|(signature, _)| signature.len());
        for (signature, address) in candidates {
            classes.intern(signature, || vec![Sample::Address(address)]);
        }
        classes.listed(tests)
    }

    pub fn of_texts(field: &Field, tests: &[(Term, &[Glob])], language: Language) -> Self {
        let favourites = language.favourites.clone();
        let texts = Texts { automaton: Automaton::new(&language, tests), language, searched: HashMap::new() };
        let mut classes = Self { texts: Some(texts), ..Self::empty(field) };
        for text in favourites {
            classes.of_text(text.as_bytes());
        }
        Self { favourites: classes.samples.len(), ..classes }
    }

    fn listed(self, tests: &[(Term, &Fit)]) -> Self {
        let mut passing = BTreeMap::from_iter(tests.iter().map(|(test, _)| (*test, Vec::new())));
        for (class, signature) in self.signatures.iter().enumerate() {
            signature.iter().for_each(|test| passing.entry(*test).or_default().push(class));
        }
        let members = passing.into_iter().map(|(test, classes)| (test, (classes.into(), true))).collect();
        Self { favourites: self.samples.len(), members, ..self }
    }

    fn intern(&mut self, signature: Signature, samples: impl FnOnce() -> Vec<Sample>) -> Class {
        if let Some(known) = self.by_signature.get(&signature[..]) {
            return *known;
        }
        let signature: Rc<[Term]> = signature.into();
        self.by_signature.insert(signature.clone(), self.samples.len());
        self.signatures.push(signature);
        self.samples.push(samples());
        self.samples.len() - 1
    }

    fn signature_of_address(&self, address: IpAddr, lengths: impl Iterator<Item = u8>) -> Signature {
        let test = |length| self.ranges.get(&IpNet::new(address, length).ok()?.trunc()).copied();
        let mut signature = Vec::from_iter(lengths.filter_map(test));
        signature.sort_unstable();
        signature
    }

    pub fn of_address(&mut self, address: IpAddr) -> Class {
        self.intern(self.signature_of_address(address, 0..=128), || vec![Sample::Address(address)])
    }

    /// `None` for a text that the field cannot hold.
    pub fn of_text(&mut self, text: &[u8]) -> Option<Class> {
        let signature = self.texts.as_ref()?.automaton.signature(text)?;
        Some(self.intern(signature, || vec![Sample::Text(String::from_utf8_lossy(text).into_owned())]))
    }

    pub fn of_many_texts(&mut self, texts: &[&str]) -> Vec<Option<Class>> {
        let signatures = Vec::from_iter(self.texts.iter().flat_map(|it| it.automaton.signatures(texts)));
        let class = |(signature, text): (Option<Signature>, &&str)| {
            Some(self.intern(signature?, || vec![Sample::Text((*text).to_owned())]))
        };
        signatures.into_iter().zip(texts).map(class).collect()
    }

    pub fn samples(&self, class: Class) -> &[Sample] {
        &self.samples[class]
    }

    /// The tests that it passes, ascending.
    pub fn signature(&self, class: Class) -> &Rc<[Term]> {
        &self.signatures[class]
    }

    /// A demand is a test, or its negation.
    pub fn meets(&self, class: Class, demand: Term) -> bool {
        self.signatures[class].binary_search(&Term::of(demand.node())).is_ok() == demand.is_positive()
    }

    /// The plainest class that meets all `demands`.
    pub fn meeting(&mut self, formulas: &Formulas, demands: &[Term], budget: &mut Budget) -> Decided<Outcome> {
        let (wanted, unwanted): (Vec<Term>, Vec<Term>) = demands.iter().partition(|demand| demand.is_positive());
        if !self.field.repeats() || wanted.len() < 2 {
            return self.one_meeting(formulas, &[wanted, unwanted].concat(), budget);
        }
        let (mut signature, mut samples) = (BTreeSet::new(), Vec::new());
        for test in wanted {
            if signature.contains(&test) {
                continue;
            }
            match self.one_meeting(formulas, &[&[test], &unwanted[..]].concat(), budget)? {
                Ok(class) => {
                    signature.extend(self.signatures[class].iter().copied());
                    samples.extend_from_slice(&self.samples[class]);
                }
                conflict => return Ok(conflict),
            }
        }
        budget.spend(signature.len() + 8 * samples.len())?;
        Ok(Ok(self.intern(signature.into_iter().collect(), || samples)))
    }

    /// The tests to pass come first in `demands`.
    fn one_meeting(&mut self, formulas: &Formulas, demands: &[Term], budget: &mut Budget) -> Decided<Outcome> {
        let wanted = &demands[..demands.partition_point(|demand| demand.is_positive())];
        if self.texts.is_none() {
            let members = wanted.iter().map(|test| (*test, &self.members[test].0));
            return match members.min_by_key(|(_, members)| members.len()) {
                Some((test, members)) => self.first_of(members.iter().copied(), Some(test), demands, budget),
                None => self.first_of(0..self.favourites, None, demands, budget),
            };
        }
        if let Ok(class) = self.first_of(0..self.favourites, None, demands, budget)? {
            return Ok(Ok(class));
        }
        for test in wanted {
            let (members, are_all) = self.members(formulas, *test);
            let outcome = self.first_of(members.iter().copied(), Some(*test), demands, budget)?;
            if outcome.is_ok() || are_all {
                return Ok(outcome);
            }
        }
        // A demand is heeded only once a candidate fails it, so the search stays small and a conflict is general.
        let (mut heeded, mut class) = (Vec::new(), 0);
        while let Some(unmet) = demands.iter().find(|demand| !self.meets(class, **demand)) {
            budget.spend(1 + demands.len() / 8)?;
            heeded.insert(heeded.partition_point(|other| other < unmet), *unmet);
            match self.search(formulas, &heeded, budget)? {
                Some(found) => class = found,
                None => return Ok(Err(heeded)),
            }
        }
        Ok(Ok(class))
    }

    /// The conflict holds only if `classes` are all that pass `test`.
    fn first_of(
        &self,
        classes: impl Iterator<Item = Class>,
        test: Option<Term>,
        demands: &[Term],
        budget: &mut Budget,
    ) -> Decided<Outcome> {
        let mut conflict = Vec::from_iter(test);
        for class in classes {
            let unmet = demands.iter().position(|demand| !self.meets(class, *demand));
            budget.spend(usize::from(conflict.len().is_multiple_of(8)) + unmet.unwrap_or(demands.len()) / 16)?;
            match unmet {
                Some(unmet) => conflict.push(demands[unmet]),
                None => return Ok(Ok(class)),
            }
        }
        conflict.sort_unstable();
        conflict.dedup();
        Ok(Err(conflict))
    }

    fn members(&mut self, formulas: &Formulas, test: Term) -> (Rc<[Class]>, bool) {
        if let Some(known) = self.members.get(&test) {
            return known.clone();
        }
        let globs = formulas.globs(test);
        let guesses = self.texts.iter().flat_map(|it| globs.iter().flat_map(|glob| it.language.guesses(glob)));
        let classes = Vec::from_iter(guesses).iter().filter_map(|text| self.of_text(text.as_bytes())).collect();
        self.members.entry(test).or_insert((classes, globs.iter().all(Glob::is_exact))).clone()
    }

    fn search(&mut self, formulas: &Formulas, demands: &[Term], budget: &mut Budget) -> Decided<Option<Class>> {
        let Some(texts) = &self.texts else { return Ok(None) };
        if let Some(known) = texts.searched.get(demands) {
            return Ok(*known);
        }
        let tests = Vec::from_iter(demands.iter().map(|demand| (*demand, formulas.globs(*demand))));
        let found = Automaton::shortest(&texts.language, &tests, budget)?.and_then(|text| self.of_text(&text));
        if let Some(texts) = &mut self.texts {
            texts.searched.insert(demands.to_vec(), found);
        }
        Ok(found)
    }
}
