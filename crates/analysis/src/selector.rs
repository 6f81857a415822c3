//! Selectors that almost fit a workload.

use rbacd_policy::{Catalog, Labels, Workload, nearest};

/// The one label of a selector that a workload lacks.
pub(crate) struct MissedLabel<'a> {
    pub key: &'a str,
    pub value: &'a str,
    /// The workload's label of that key, or else one of that value.
    pub instead: Option<(&'a str, &'a str)>,
    /// How many other labels of the selector fit.
    pub shared: usize,
}

impl<'a> MissedLabel<'a> {
    pub fn of(selector: &'a Labels, workload: &'a Workload) -> Option<Self> {
        let mut missed = selector.iter().filter(|(key, value)| workload.labels.get(*key) != Some(value));
        let (key, value) = missed.next().filter(|_| missed.next().is_none())?;
        let renamed = || workload.labels.iter().find(|(other, same)| *same == value && !selector.contains_key(*other));
        let instead = workload.labels.get_key_value(key).or_else(renamed);
        let instead = instead.map(|(key, value)| (key.as_str(), value.as_str()));
        Some(Self { key, value, instead, shared: selector.len() - 1 })
    }

    /// The value is misspelt, or is the workload's under another key.
    pub fn is_slip(&self) -> bool {
        self.instead.is_some_and(|(_, value)| nearest(self.value, [value]).is_some())
    }

    /// The edits that would mend the value.
    pub fn distance(&self) -> usize {
        self.instead.map_or(usize::MAX, |(_, value)| strsim::osa_distance(self.value, value))
    }

    /// `app=books`, or `no label app`.
    pub fn found(&self) -> String {
        self.instead.map_or_else(|| format!("no label {}", self.key), |(key, value)| format!("{key}={value}"))
    }
}

/// Why an answer about a manifest may not hold for its Pods.
pub(crate) fn doubt_about_injection(catalog: &Catalog, workload: &Workload) -> Option<String> {
    let (resource, label) = catalog.selector_awaiting_injection(workload)?;
    Some(format!("{resource} applies once injection labels its Pods {label}; write that label in the manifest"))
}
