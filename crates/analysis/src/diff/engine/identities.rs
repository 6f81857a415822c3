//! The callers that policies tell apart by their identity.

use std::collections::BTreeSet;

use super::{
    Decided,
    classes::Class,
    field::{Field, Sample},
    formula::Term,
    space::{Origin, Space},
    triggers::Triggers,
};

/// Identities that no policy tells apart.
#[derive(Clone)]
pub struct IdentityClass {
    pub first: String,
    /// Another member, if the class stems from a wildcard or a namespace.
    pub second: Option<String>,
    pub origin: Origin,
    /// The requests of all identities that fit every value which these fit.
    pub alike: Term,
}

impl IdentityClass {
    pub fn label(&self) -> String {
        if self.second.is_some() { format!("any identity like {}", self.first) } else { self.first.clone() }
    }
}

impl Space {
    fn identity_tests(&self) -> Vec<Term> {
        let tests = self.solver.probe.formulas.tests();
        tests.filter(|(_, field, _)| **field == Field::Identity).map(|(test, ..)| test).collect()
    }

    /// Whether some test is meant for identities that are not of the usual form.
    pub(super) fn names_unusual_identities(&mut self) -> Decided<bool> {
        for test in self.identity_tests() {
            if self.solver.meeting(self.identity, &[test, self.usual])?.is_err() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A class of usual identities for each value that a policy names, in each of `domains`. What fits several
    /// wildcards at once is left to `next_identity`, because there are too many such classes to list.
    pub(super) fn named_identities(&mut self, domains: &[Term]) -> Decided<Vec<IdentityClass>> {
        let mut classes = BTreeSet::new();
        for test in self.identity_tests() {
            for domain in domains {
                if let Ok(class) = self.solver.meeting(self.identity, &[test, *domain, self.usual])? {
                    classes.insert(self.most_general(class, test));
                }
            }
        }
        self.named.clone_from(&classes);
        let mut named = Vec::from_iter(classes.into_iter().map(|class| self.describe(class)));
        named.sort_by(|a, b| (a.first.len(), &a.first).cmp(&(b.first.len(), &b.first)));
        Ok(named)
    }

    /// The class of some usual identity that can send one of `set`.
    pub fn next_identity(&mut self, set: Term) -> Decided<Option<IdentityClass>> {
        let set = self.all([set, self.usual]);
        self.next_identity_of_any_form(set)
    }

    /// All of `set` have an identity.
    pub fn next_identity_of_any_form(&mut self, set: Term) -> Decided<Option<IdentityClass>> {
        Ok(self.has_any(set, Origin::ANY)?.then(|| self.describe(self.solver.probe.value(self.identity))))
    }

    /// It is of the class, or fits more wildcards in a way that has no class of its own among the named ones.
    pub fn stands_for(&self, class: &IdentityClass, origin: Origin) -> bool {
        let is_alike = |own: Class| !self.named.contains(&own) && self.settled(class.alike, own, 1) == Some(true);
        origin.identity == class.origin.identity || origin.identity.is_some_and(is_alike)
    }

    pub(super) fn index_by_identity(&self, sets: &[Term]) -> Triggers {
        Triggers::new(&self.solver.probe.formulas, sets, Some(&Field::Identity), |_| None)
    }

    /// The positions of the indexed sets, but for some that need another identity than that of `origin`.
    pub fn open_to<'a>(&'a self, index: &'a Triggers, origin: Origin) -> impl Iterator<Item = usize> {
        let passed = self.solver.probe.dimensions[self.identity].signature(origin.identity.unwrap_or_default());
        passed.iter().filter_map(|test| index.by_test.get(test)).flatten().chain(&index.always).copied()
    }

    /// Those who can send the very request that the last question found in `set`.
    pub fn senders_of_last(&mut self, set: Term) -> Decided<Term> {
        let identity = self.identity;
        let senders = self.solver.probe.given(set, &|dimension| dimension != identity);
        self.solver.pay(1).map(|()| senders)
    }

    /// What `set` is for this class, if its identity alone shows that at a glance.
    pub fn settled_for(&self, set: Term, class: &IdentityClass) -> Option<bool> {
        self.settled(set, class.origin.identity?, 8)
    }

    fn settled(&self, set: Term, class: Class, depth: usize) -> Option<bool> {
        let probe = &self.solver.probe;
        if let Some(dimension) = probe.dimension_of(set) {
            return (dimension == self.identity).then(|| probe.dimensions[dimension].meets(class, set));
        }
        let mut all_hold = Some(true);
        for part in probe.formulas.parts(set).filter(|_| depth > 0)?.iter() {
            match self.settled(*part, class, depth - 1) {
                Some(false) => return Some(!set.is_positive()),
                Some(true) => {}
                None => all_hold = None,
            }
        }
        all_hold.map(|_| set.is_positive())
    }

    /// Whether the class is among `senders`, which tests nothing but the identity.
    pub fn is_among(&mut self, senders: Term, class: &IdentityClass) -> bool {
        self.solver.probe.set(self.identity, class.origin.identity.unwrap_or_default());
        self.solver.probe.holds(senders)
    }

    fn text_of(&self, class: Class) -> String {
        match self.solver.probe.dimensions[self.identity].samples(class) {
            [Sample::Text(text)] => text.clone(),
            _ => String::new(),
        }
    }

    fn has_one_member(&self, class: Class) -> bool {
        let probe = &self.solver.probe;
        let mut passed = probe.dimensions[self.identity].signature(class).iter();
        passed.any(|test| matches!(probe.formulas.globs(*test), [only] if only.is_exact()))
    }

    /// The `x` that stands for any account may be one that a policy names.
    fn most_general(&mut self, class: Class, test: Term) -> Class {
        if self.solver.probe.formulas.globs(test).iter().all(|glob| glob.is_exact()) {
            return class;
        }
        let longer = self.text_of(class) + "x";
        let classes = &mut self.solver.probe.dimensions[self.identity];
        let other = classes.of_text(longer.as_bytes()).filter(|other| classes.meets(*other, test));
        other.filter(|other| classes.signature(*other).len() < classes.signature(class).len()).unwrap_or(class)
    }

    fn describe(&mut self, class: Class) -> IdentityClass {
        let (first, has_one_member) = (self.text_of(class), self.has_one_member(class));
        let longer = [
            format!("{first}x"),
            first.replacen("/sa/", "/sa/x", 1),
            first.replacen("/sa/", "x/sa/", 1),
            first.replacen("/ns/", "/ns/x", 1),
        ];
        let classes = &mut self.solver.probe.dimensions[self.identity];
        let second = longer.into_iter().find(|it| !has_one_member && classes.of_text(it.as_bytes()) == Some(class));
        let passed = classes.signature(class).clone();
        IdentityClass { first, second, origin: Origin::of(class), alike: self.all(passed.iter().copied()) }
    }
}
