//! How many reports are read in a second. Each kind has room of its own.

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;
use rbacd_policy::Name;

use crate::Kind;

/// What has been read in the present second.
#[derive(Default)]
pub(super) struct Rates {
    second: i64,
    all: HashMap<Kind, usize>,
    namespaces: HashMap<(Arc<str>, Kind), usize>,
    workloads: HashMap<(Name, Kind), usize>,
}

/// In all, and for one workload.
fn limits(kind: Kind) -> (usize, usize) {
    match kind {
        Kind::Tried | Kind::Other => (50_000, 5_000),
        Kind::Routine | Kind::WouldAllow => (20_000, 1_000),
    }
}

impl Rates {
    pub fn take(&mut self, workload: &Name, kind: Kind, offered: usize, now: Timestamp) -> usize {
        if self.second != now.as_second() {
            *self = Self { second: now.as_second(), ..Self::default() };
        }
        let (limit, own_limit) = limits(kind);
        let all = self.all.entry(kind).or_default();
        let namespace = self.namespaces.entry((workload.namespace.clone(), kind)).or_default();
        let own = self.workloads.entry((workload.clone(), kind)).or_default();
        // A namespace leaves as much room as it takes, so there is some for the next.
        let taken = offered.min(own_limit - *own).min((limit - *all).saturating_sub(*namespace).div_ceil(2));
        for used in [all, namespace, own] {
            *used += taken;
        }
        taken
    }
}
