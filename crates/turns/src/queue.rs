//! A line for each namespace, and whose turn it is.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::Arc,
};

/// What one namespace has waiting, in the order that its user needs.
pub trait Line: Default {
    fn length(&self) -> usize;
}

impl<T> Line for VecDeque<T> {
    fn length(&self) -> usize {
        self.len()
    }
}

impl<T> Line for BTreeSet<T> {
    fn length(&self) -> usize {
        self.len()
    }
}

impl<K, V> Line for BTreeMap<K, V> {
    fn length(&self) -> usize {
        self.len()
    }
}

/// Round robin. A namespace has one place however long its line is, and none while that is empty.
#[derive(Default)]
pub struct FairQueue<L> {
    order: VecDeque<Arc<str>>,
    lines: HashMap<Arc<str>, L>,
    len: usize,
}

impl<L: Line> FairQueue<L> {
    /// Over all lines.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn line(&self, namespace: &str) -> Option<&L> {
        self.lines.get(namespace)
    }

    /// In the order of their turns.
    pub fn lines(&self) -> impl Iterator<Item = (&Arc<str>, &L)> {
        self.order.iter().map(|namespace| (namespace, &self.lines[namespace]))
    }

    /// The namespace keeps its place, or gets the last.
    pub fn edit<T>(&mut self, namespace: &Arc<str>, edit: impl FnOnce(&mut L) -> T) -> T {
        let line = self.lines.entry(namespace.clone()).or_insert_with(|| {
            self.order.push_back(namespace.clone());
            L::default()
        });
        let before = line.length();
        let result = edit(line);
        self.len = self.len - before + line.length();
        if line.length() == 0 {
            self.lines.remove(namespace);
            if let Some(place) = self.order.iter().rposition(|other| other == namespace) {
                self.order.remove(place);
            }
        }
        result
    }

    /// The first namespace that `is_ready`, which then has the last place. Those before it keep theirs.
    pub fn next_turn(&mut self, is_ready: impl Fn(&str, &L) -> bool) -> Option<Arc<str>> {
        let place = self.lines().position(|(namespace, line)| is_ready(namespace, line))?;
        let namespace = self.order.remove(place)?;
        self.order.push_back(namespace.clone());
        Some(namespace)
    }
}

impl<T> FairQueue<VecDeque<T>> {
    pub fn push(&mut self, namespace: &Arc<str>, item: T) {
        self.edit(namespace, |line| line.push_back(item));
    }

    /// If there are more than `limit` in all, takes the oldest item of the namespace that has most.
    pub fn evict(&mut self, limit: usize) -> Option<T> {
        if self.len <= limit {
            return None;
        }
        let (longest, _) = self.lines.iter().max_by_key(|(_, line)| line.len())?;
        self.edit(&longest.clone(), VecDeque::pop_front)
    }
}

#[cfg(test)]
mod tests {
    use std::iter::from_fn;

    use super::*;

    type Numbers = FairQueue<VecDeque<u32>>;

    fn filled(lines: &[(&str, &[u32])]) -> Numbers {
        let mut queue = Numbers::default();
        for (namespace, numbers) in lines {
            numbers.iter().for_each(|number| queue.push(&Arc::from(*namespace), *number));
        }
        queue
    }

    fn pop(queue: &mut Numbers, resting: &str) -> Option<u32> {
        let namespace = queue.next_turn(|namespace, _| namespace != resting)?;
        queue.edit(&namespace, VecDeque::pop_front)
    }

    #[test]
    fn a_long_line_costs_another_one_turn() {
        let mut queue = filled(&[("busy", &[1, 2, 3, 4]), ("quiet", &[10, 20])]);
        assert_eq!(Vec::from_iter(from_fn(|| pop(&mut queue, ""))), [1, 10, 2, 20, 3, 4]);
        assert!(queue.is_empty() && queue.lines().next().is_none());
    }

    #[test]
    fn one_that_is_not_ready_keeps_its_place() {
        let mut queue = filled(&[("a", &[1]), ("b", &[2, 3])]);
        assert_eq!(["a", "", ""].map(|resting| pop(&mut queue, resting)), [2, 1, 3].map(Some));
    }

    #[test]
    fn a_full_store_evicts_from_the_namespace_that_has_most() {
        let mut queue = filled(&[("quiet", &[10]), ("busy", &[1, 2, 3, 4])]);
        assert_eq!(Vec::from_iter(from_fn(|| queue.evict(3))), [1, 2]);
        assert_eq!(queue.len(), 3);
    }
}
