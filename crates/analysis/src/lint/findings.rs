use std::{collections::HashSet, fmt::Display};

use rbacd_policy::{Code, Diagnostic, Key, Meta, Position, nearest};

const MAX_LISTED: usize = 6;

/// The lints of one resource. A mistake is told once, for the first value or workload that shows it.
pub(super) struct Findings<'a> {
    pub key: Key,
    pub meta: &'a Meta,
    told: HashSet<(Code, Told)>,
    pub found: Vec<Diagnostic>,
}

/// Resources from a cluster have no positions, so there the remedy tells mistakes apart.
#[derive(PartialEq, Eq, Hash)]
enum Told {
    At(Position),
    Saying(String),
}

/// More would only bury the first.
const MAX_FINDINGS: usize = 100;

impl<'a> Findings<'a> {
    pub fn new(key: Key, meta: &'a Meta) -> Self {
        Self { key, meta, told: HashSet::new(), found: Vec::new() }
    }

    pub fn warn(&mut self, at: Option<Position>, code: Code, message: impl Into<String>, remedy: impl Into<String>) {
        let remedy = remedy.into();
        let told = at.map_or_else(|| Told::Saying(remedy.clone()), Told::At);
        let warning = Diagnostic::warning(code, message, remedy);
        if self.found.len() < MAX_FINDINGS && super::is_heard(self.meta, &warning) && self.told.insert((code, told)) {
            self.found.push(warning.at(at.or(self.meta.position)).in_file(self.meta.file.clone()).about(&self.key));
        }
    }

    pub fn has(&self, code: Code) -> bool {
        self.found.iter().any(|found| found.code == code)
    }
}

/// The namespace that `name` may be a misspelling of. `shop-dev` is none of `shop`.
pub(super) fn similar_namespace<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let extends = |long: &str, short: &str| long.strip_prefix(short).is_some_and(|rest| rest.starts_with('-'));
    nearest(name, known.filter(|other| *other != name && !extends(name, other) && !extends(other, name)))
}

/// `a, b and c`.
pub(super) fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.len() > MAX_LISTED + 1 {
        let more = items.split_off(MAX_LISTED).len();
        items.push(format!("{more} more"));
    }
    match items.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => items.concat(),
    }
}
