//! Who gives way when the store is full: the largest namespace, in it the commonest kind of row, and then the workload
//! with most of those.

use std::{collections::BTreeMap, sync::Arc};

use rbacd_policy::Name;
use strum::VariantArray;

use super::{Store, ledger::Ledger};
use crate::Kind;

/// Divides `total` so that nobody gets more than it asks for, and the others get alike. Later ones get what is left over.
pub(super) fn fair_shares(demands: &[usize], mut total: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..demands.len());
    order.sort_by_key(|at| demands[*at]);
    let mut shares = vec![0; demands.len()];
    for (served, at) in order.into_iter().enumerate() {
        shares[at] = demands[at].min(total / (demands.len() - served));
        total -= shares[at];
    }
    shares
}

pub(super) fn rows_of(ledgers: &[(&Name, &mut Ledger)]) -> usize {
    ledgers.iter().map(|(_, ledger)| ledger.len()).sum()
}

/// Cuts one namespace down to `rows`, but no workload below `least` of a kind. Returns how many requests were dropped.
pub(super) fn shrink(ledgers: &mut [(&Name, &mut Ledger)], rows: usize, least: usize) -> u64 {
    let sizes = |kind: &Kind| Vec::from_iter(ledgers.iter().map(|(_, ledger)| ledger.len_of(*kind)));
    let sizes = Vec::from_iter(Kind::VARIANTS.iter().map(sizes));
    let of_kinds = fair_shares(&Vec::from_iter(sizes.iter().map(|sizes| sizes.iter().sum())), rows);
    let mut dropped = 0;
    for ((kind, sizes), share) in Kind::VARIANTS.iter().zip(sizes).zip(of_kinds) {
        for ((_, ledger), quota) in ledgers.iter_mut().zip(fair_shares(&sizes, share)) {
            dropped += ledger.shrink(*kind, quota.max(least));
        }
    }
    dropped
}

impl Store {
    /// In each, those that are missed least come first: the quietest of those that no dry run rests on.
    pub(super) fn by_namespace(&mut self) -> Vec<Vec<(&Name, &mut Ledger)>> {
        let mut namespaces = BTreeMap::<&Arc<str>, Vec<_>>::new();
        for (name, ledger) in &mut self.ledgers {
            namespaces.entry(&name.namespace).or_default().push((name, ledger));
        }
        for ledgers in namespaces.values_mut() {
            ledgers.sort_by_key(|(name, ledger)| (ledger.bears_on_dry_runs(), ledger.last_heard, *name));
        }
        namespaces.into_values().collect()
    }

    pub(super) fn keep_rows(&mut self, rows: usize) {
        let mut namespaces = self.by_namespace();
        let shares = fair_shares(&Vec::from_iter(namespaces.iter().map(|ledgers| rows_of(ledgers))), rows);
        let dropped: u64 = namespaces.iter_mut().zip(shares).map(|(ledgers, share)| shrink(ledgers, share, 0)).sum();
        self.all_dropped += dropped;
        self.rows = self.ledgers.values().map(Ledger::len).sum();
    }

    pub(super) fn keep_workloads(&mut self, workloads: usize) {
        let namespaces = self.by_namespace();
        let shares = fair_shares(&Vec::from_iter(namespaces.iter().map(Vec::len)), workloads);
        let surplus = namespaces.iter().zip(shares).flat_map(|(ledgers, share)| &ledgers[..ledgers.len() - share]);
        let names = Vec::from_iter(surplus.map(|(name, _)| (*name).clone()));
        self.forget(&names);
    }

    pub(super) fn forget(&mut self, names: &[Name]) {
        for (name, mut ledger) in names.iter().filter_map(|name| self.ledgers.remove_entry(name)) {
            self.all_dropped += Kind::VARIANTS.iter().map(|kind| ledger.shrink(*kind, 0)).sum::<u64>();
            if !ledger.dropped.is_empty() {
                self.lost.entry(name.namespace).or_default().merge(ledger.dropped);
            }
        }
        self.rows = self.ledgers.values().map(Ledger::len).sum();
    }
}
