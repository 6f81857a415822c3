//! Every policy holds a word that says whom the policy selects, so that a sidecar can tell a rule that is not its own.

use std::{
    fmt,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
    },
};

use regex::bytes::Regex;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct App {
    pub namespace: usize,
    pub number: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    Root,
    Namespace(usize),
    App(App),
}

impl Scope {
    pub fn selects(self, app: App) -> bool {
        match self {
            Self::Root => true,
            Self::Namespace(namespace) => namespace == app.namespace,
            Self::App(own) => own == app,
        }
    }
}

/// Written with letters and digits only, which no kind of matcher escapes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Marker {
    pub scope: Scope,
    serial: u64,
}

impl Marker {
    pub fn new(scope: Scope) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self { scope, serial: NEXT.fetch_add(1, Ordering::Relaxed) }
    }

    pub fn all_in(bytes: &[u8]) -> Vec<Self> {
        static PATTERN: LazyLock<Regex> =
            LazyLock::new(|| Regex::new("mark([0-9]+)(?:n([0-9]+))?(?:a([0-9]+))?end").expect("a valid regex"));
        let read = |found: regex::bytes::Captures| {
            let number = |group| str::from_utf8(found.get(group)?.as_bytes()).ok()?.parse::<usize>().ok();
            let scope = match (number(2), number(3)) {
                (Some(namespace), Some(number)) => Scope::App(App { namespace, number }),
                (Some(namespace), None) => Scope::Namespace(namespace),
                (None, _) => Scope::Root,
            };
            Some(Self { scope, serial: number(1)? as u64 })
        };
        PATTERN.captures_iter(bytes).filter_map(read).collect()
    }
}

impl fmt::Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let serial = self.serial;
        match self.scope {
            Scope::Root => write!(f, "mark{serial}end"),
            Scope::Namespace(namespace) => write!(f, "mark{serial}n{namespace}end"),
            Scope::App(App { namespace, number }) => write!(f, "mark{serial}n{namespace}a{number}end"),
        }
    }
}
