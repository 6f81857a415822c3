//! Sets of workload ports.

use std::collections::BTreeSet;

use crate::{Attribute, Condition, Rule};

/// The default is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PortSet {
    /// It holds the ports that are not listed.
    pub all_but: bool,
    pub listed: BTreeSet<u16>,
}

impl PortSet {
    pub fn all() -> Self {
        Self { all_but: true, listed: BTreeSet::new() }
    }

    pub fn contains(&self, port: u16) -> bool {
        self.listed.contains(&port) != self.all_but
    }

    pub fn is_empty(&self) -> bool {
        !self.all_but && self.listed.is_empty()
    }

    pub fn add(&mut self, mut other: Self) {
        match (self.all_but, other.all_but) {
            (false, false) => self.listed.extend(other.listed),
            (true, true) => self.listed.retain(|port| other.listed.contains(port)),
            (true, false) => other.listed.iter().for_each(|port| _ = self.listed.remove(port)),
            (false, true) => {
                other.listed.retain(|port| !self.listed.contains(port));
                *self = other;
            }
        }
    }

    pub fn intersect(&mut self, other: Self) {
        self.all_but = !self.all_but;
        self.add(Self { all_but: !other.all_but, ..other });
        self.all_but = !self.all_but;
    }

    /// Adds the ports on which `rule` can match through an operation that `counts`.
    pub fn add_reached_by(&mut self, rule: &Rule, counts: impl Fn(&[Condition]) -> bool) {
        let mut reached = if rule.to.is_empty() && counts(&[]) { Self::all() } else { Self::default() };
        for operation in rule.to.iter().filter(|operation| counts(operation)) {
            reached.add(Self::admitted_by(operation));
        }
        reached.intersect(Self::admitted_by(&rule.when));
        self.add(reached);
    }

    fn admitted_by(conditions: &[Condition]) -> Self {
        let mut admitted = Self::all();
        for condition in conditions.iter().filter(|condition| condition.attribute == Attribute::Port) {
            admitted.intersect(Self { all_but: condition.negated, listed: condition.ports().collect() });
        }
        admitted
    }
}
