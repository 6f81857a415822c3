//! Finds the selectors that a workload fits, without trying them all.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
};

use crate::{Labels, Workload};

pub(crate) struct SelectorIndex<'a, T> {
    entries: Vec<(&'a Labels, &'a T)>,
    /// Each selector is under the label that the fewest others have. The empty one is under `None`.
    by_label: HashMap<Option<(&'a String, &'a String)>, Vec<usize>>,
}

impl<'a, T> SelectorIndex<'a, T> {
    pub fn new(by_selector: &'a BTreeMap<Cow<'_, Labels>, T>) -> Self {
        let entries = Vec::from_iter(by_selector.iter().map(|(selector, entry)| (&**selector, entry)));
        let mut counts: HashMap<_, usize> = HashMap::new();
        entries.iter().flat_map(|(selector, _)| *selector).for_each(|label| *counts.entry(label).or_default() += 1);
        let mut by_label: HashMap<_, Vec<usize>> = HashMap::new();
        for (number, (selector, _)) in entries.iter().enumerate() {
            by_label.entry(selector.iter().min_by_key(|label| counts[label])).or_default().push(number);
        }
        Self { entries, by_label }
    }

    /// With a number for each selector. Workloads that fit the same selectors get them in the same order.
    pub fn selecting(&self, workload: &'a Workload) -> impl Iterator<Item = (usize, &'a T)> {
        let labels = workload.labels.iter().map(Some).chain([None]);
        let candidates = labels.filter_map(|label| self.by_label.get(&label)).flatten();
        let fitting = candidates.filter(|number| workload.has_labels(self.entries[**number].0));
        fitting.map(|number| (*number, self.entries[*number].1))
    }
}
