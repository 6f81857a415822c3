//! Cuts the values of one field into classes that no test tells apart.

use std::{
    collections::{BTreeSet, HashMap},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::{IpAdd, IpNet};
use rbacd_policy::PathNormalization;

use super::{
    Budget, Decided, Undecided,
    automaton::{Automaton, Signature},
    field::{Field, Fit, Sample},
    glob::Glob,
    language::Language,
};

const FIRST_SPARE_PORT: u16 = 8080;

pub struct Classes {
    /// The plainest first.
    pub samples: Vec<Sample>,
    /// For each test, the classes that pass it, ascending.
    pub passing: Vec<Vec<usize>>,
    by_signature: HashMap<Signature, usize>,
    tests: Vec<Fit>,
    automaton: Option<Automaton>,
}

impl Classes {
    pub fn new(field: &Field, tests: Vec<Fit>, normalization: PathNormalization, budget: &mut Budget) -> Decided<Self> {
        let passing = vec![Vec::new(); tests.len()];
        let mut classes = Self { samples: Vec::new(), passing, by_signature: HashMap::new(), tests, automaton: None };
        if field.can_be_absent() {
            classes.offer(Vec::new(), Sample::Absent);
        }
        match classes.tests.first() {
            Some(Fit::Numbers(_)) => classes.add_numbers(field),
            Some(Fit::Ranges(_)) => classes.add_addresses(budget)?,
            _ => classes.add_texts(field, &Language::of(field, normalization), budget)?,
        }
        if *field == Field::Identity {
            classes.samples.push(Sample::Unusual);
        }
        Ok(classes)
    }

    fn offer(&mut self, signature: Signature, sample: Sample) {
        if !self.by_signature.contains_key(&signature) {
            self.by_signature.insert(signature.clone(), self.samples.len());
            self.push(&signature, sample);
        }
    }

    fn push(&mut self, signature: &[usize], sample: Sample) {
        signature.iter().for_each(|test| self.passing[*test].push(self.samples.len()));
        self.samples.push(sample);
    }

    /// Every port that a test names is a class of its own, and the last class holds all others.
    fn add_numbers(&mut self, field: &Field) {
        let mut signatures: HashMap<u16, Signature> = HashMap::new();
        for (index, test) in self.tests.iter().enumerate() {
            if let Fit::Numbers(numbers) = test {
                BTreeSet::from_iter(numbers)
                    .into_iter()
                    .for_each(|number| signatures.entry(*number).or_default().push(index));
            }
        }
        let numbers: Vec<u16> = match field {
            Field::Port => {
                let named: BTreeSet<u16> = signatures.keys().copied().filter(|port| *port != 0).collect();
                let spare = (FIRST_SPARE_PORT..=u16::MAX).chain(1..FIRST_SPARE_PORT).find(|port| !named.contains(port));
                named.into_iter().chain(spare).collect()
            }
            Field::Form => vec![0, 1, 2, 3],
            _ => vec![0, 1, 2],
        };
        for number in numbers {
            self.push(&signatures.remove(&number).unwrap_or_default(), Sample::Number(number));
        }
    }

    /// Each class has a stretch that starts at zero, at the start of a range, or just past the end of one.
    fn add_addresses(&mut self, budget: &mut Budget) -> Decided<()> {
        let next = |address| match address {
            IpAddr::V4(address) => IpAddr::V4(address.saturating_add(1)),
            IpAddr::V6(address) => IpAddr::V6(address.saturating_add(1)),
        };
        let ranges: Vec<IpNet> = self.tests.iter().flat_map(ranges_of).copied().collect();
        let mut candidates: Vec<IpAddr> = [[127, 0, 0, 1], [127, 0, 0, 2], [192, 0, 2, 1]].map(IpAddr::from).into();
        candidates.extend(ranges.iter().map(|range| next(range.network())).filter(|address| address.is_loopback()));
        candidates
            .extend(ranges.iter().flat_map(|range| [next(range.network()), range.network(), next(range.broadcast())]));
        candidates.extend([
            Ipv6Addr::LOCALHOST.into(),
            Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED),
        ]);
        for address in candidates {
            budget.spend(1 + ranges.len() / 64)?;
            self.offer(self.signature_of_address(address), Sample::Address(address));
        }
        Ok(())
    }

    fn signature_of_address(&self, address: IpAddr) -> Signature {
        let passes = |index: &usize| ranges_of(&self.tests[*index]).iter().any(|range| range.contains(&address));
        (0..self.tests.len()).filter(passes).collect()
    }

    fn add_texts(&mut self, field: &Field, language: &Language, budget: &mut Budget) -> Decided<()> {
        let tests: Vec<&[Glob]> = self.tests.iter().map(globs_of).collect();
        let automaton = Automaton::new(language, &tests);
        // The shortest fit of `*.example.com` starts with a dot, which a client would not send. That of a blocked
        // path is one of its disguises.
        let is_named = matches!(field, Field::Host | Field::Sni | Field::Path);
        let named = tests.iter().copied().flatten().filter(|_| is_named).map(Glob::filled);
        let named = named.filter(|text| !text.contains([';', '%', '\\']));
        let favourites: Vec<String> = language.favourites.iter().cloned().chain(named).collect();
        let favourites = favourites.into_iter().filter_map(|text| Some((automaton.signature(&text)?, text)));
        for (signature, text) in favourites.chain(automaton.explore(budget)?) {
            self.offer(signature, Sample::Text(text));
        }
        self.automaton = Some(automaton);
        Ok(())
    }

    pub fn globs(&self, test: usize) -> &[Glob] {
        globs_of(&self.tests[test])
    }

    /// Whether `text` is a value that the classes cover.
    pub fn covers(&self, text: &str) -> bool {
        self.automaton.as_ref().is_some_and(|automaton| automaton.signature(text).is_some())
    }

    /// `None` for a text that the classes do not cover.
    pub fn classes_of(&self, texts: &[&str]) -> Vec<Option<usize>> {
        let signatures = self.automaton.iter().flat_map(|automaton| automaton.signatures(texts));
        signatures.map(|signature| self.by_signature.get(&signature?).copied()).collect()
    }

    pub fn class_of(&self, value: &Sample) -> Decided<usize> {
        let signature = match value {
            Sample::Text(text) => self.automaton.as_ref().and_then(|automaton| automaton.signature(text)),
            Sample::Address(address) => Some(self.signature_of_address(*address)),
            _ => None,
        };
        let class = signature.and_then(|signature| self.by_signature.get(&signature).copied());
        (class.or_else(|| self.samples.iter().position(|sample| sample == value)))
            .ok_or_else(|| Undecided(format!("no request has the value {value:?}")))
    }
}

fn ranges_of(test: &Fit) -> &[IpNet] {
    if let Fit::Ranges(ranges) = test { ranges } else { &[] }
}

fn globs_of(test: &Fit) -> &[Glob] {
    if let Fit::Texts(globs) = test { globs } else { &[] }
}
