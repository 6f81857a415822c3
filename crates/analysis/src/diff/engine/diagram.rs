//! Sets as reduced, ordered binary decision diagrams, built under a budget.

use std::collections::HashMap;

use super::{Budget, Decided};

/// Equal sets are equal values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Set(u32);

impl Set {
    pub const EMPTY: Self = Self(0);
    pub const ALL: Self = Self(1);
}

pub type Variable = u32;

#[derive(Clone, Copy)]
struct Node {
    variable: Variable,
    low: Set,
    high: Set,
}

pub struct Diagrams {
    nodes: Vec<Node>,
    unique: HashMap<u128, Set>,
    chosen: HashMap<u128, Set>,
    pub budget: Budget,
}

fn key(first: u32, second: Set, third: Set) -> u128 {
    u128::from(first) << 64 | u128::from(second.0) << 32 | u128::from(third.0)
}

impl Diagrams {
    pub fn new(budget: Budget) -> Self {
        let leaf = |set| Node { variable: Variable::MAX, low: set, high: set };
        Self { nodes: vec![leaf(Set::EMPTY), leaf(Set::ALL)], unique: HashMap::new(), chosen: HashMap::new(), budget }
    }

    fn node(&mut self, variable: Variable, low: Set, high: Set) -> Set {
        if low == high {
            return low;
        }
        *self.unique.entry(key(variable, low, high)).or_insert_with(|| {
            self.nodes.push(Node { variable, low, high });
            Set(self.nodes.len() as u32 - 1)
        })
    }

    /// `then` within `condition`, and `otherwise` outside it.
    fn choose(&mut self, condition: Set, then: Set, otherwise: Set) -> Decided<Set> {
        match (condition.0, then.0, otherwise.0) {
            (0, _, _) => return Ok(otherwise),
            (1, _, _) => return Ok(then),
            (_, 1, 0) => return Ok(condition),
            (_, a, b) if a == b => return Ok(then),
            (c, a, 0) if c == a => return Ok(condition),
            (c, 1, b) if c == b => return Ok(condition),
            (c, 0, b) if c == b => return Ok(Set::EMPTY),
            _ => {}
        }
        let key = key(condition.0, then, otherwise);
        if let Some(known) = self.chosen.get(&key) {
            return Ok(*known);
        }
        self.budget.spend(1)?;
        let top = |set: Set| self.nodes[set.0 as usize].variable;
        let variable = top(condition).min(top(then)).min(top(otherwise));
        let (c, a, b) = (self.split(condition, variable), self.split(then, variable), self.split(otherwise, variable));
        let (low, high) = (self.choose(c.0, a.0, b.0)?, self.choose(c.1, a.1, b.1)?);
        let set = self.node(variable, low, high);
        self.chosen.insert(key, set);
        Ok(set)
    }

    fn split(&self, set: Set, variable: Variable) -> (Set, Set) {
        let node = self.nodes[set.0 as usize];
        if node.variable == variable { (node.low, node.high) } else { (set, set) }
    }

    pub fn and(&mut self, a: Set, b: Set) -> Decided<Set> {
        self.choose(a, b, Set::EMPTY)
    }

    pub fn or(&mut self, a: Set, b: Set) -> Decided<Set> {
        self.choose(a, Set::ALL, b)
    }

    pub fn minus(&mut self, a: Set, b: Set) -> Decided<Set> {
        self.choose(b, Set::EMPTY, a)
    }

    /// What `set` asks of the other variables, once those of `cube` have its values.
    pub fn given(&mut self, set: Set, cube: Set) -> Decided<Set> {
        if cube == Set::ALL || set == Set::ALL || set == Set::EMPTY {
            return Ok(set);
        }
        self.budget.spend(1)?;
        let variable = self.nodes[set.0 as usize].variable.min(self.nodes[cube.0 as usize].variable);
        let (low, high) = self.split(set, variable);
        match self.split(cube, variable) {
            (Set::EMPTY, rest) => self.given(high, rest),
            (rest, Set::EMPTY) => self.given(low, rest),
            _ => {
                let (low, high) = (self.given(low, cube)?, self.given(high, cube)?);
                Ok(self.node(variable, low, high))
            }
        }
    }

    /// By halves, which keeps the intermediate diagrams small.
    pub fn union(&mut self, sets: &[Set]) -> Decided<Set> {
        match sets {
            [] => Ok(Set::EMPTY),
            [one] => Ok(*one),
            _ => {
                let (left, right) = sets.split_at(sets.len() / 2);
                let (left, right) = (self.union(left)?, self.union(right)?);
                self.or(left, right)
            }
        }
    }

    pub fn intersection(&mut self, sets: &[Set]) -> Decided<Set> {
        sets.iter().rev().try_fold(Set::ALL, |all, set| self.and(*set, all))
    }

    /// Where each variable has the given value.
    pub fn cube(&mut self, literals: &[(Variable, bool)]) -> Set {
        let mut literals = literals.to_vec();
        literals.sort_unstable();
        literals.into_iter().rev().fold(Set::ALL, |rest, (variable, value)| match value {
            true => self.node(variable, Set::EMPTY, rest),
            false => self.node(variable, rest, Set::EMPTY),
        })
    }

    /// Where the `bits` variables from `first` on spell one of `codes`, which ascend.
    pub fn codes(&mut self, first: Variable, bits: u32, codes: &[usize]) -> Set {
        if codes.is_empty() {
            return Set::EMPTY;
        }
        if codes.len() == 1 << bits {
            return Set::ALL;
        }
        let (low, high) = codes.split_at(codes.partition_point(|code| code >> (bits - 1) & 1 == 0));
        let (low, high) = (self.codes(first + 1, bits - 1, low), self.codes(first + 1, bits - 1, high));
        self.node(first, low, high)
    }

    /// The member with the fewest early variables set. Variables that are left out do not matter.
    pub fn first(&self, mut set: Set) -> Option<Vec<(Variable, bool)>> {
        let mut literals = Vec::new();
        while set != Set::ALL {
            if set == Set::EMPTY {
                return None;
            }
            let node = self.nodes[set.0 as usize];
            literals.push((node.variable, node.low == Set::EMPTY));
            set = if node.low == Set::EMPTY { node.high } else { node.low };
        }
        Some(literals)
    }
}
