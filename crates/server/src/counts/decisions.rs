//! The metric `rbacd_decisions_total`.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, family::Family};
use rbacd_counts::Outcome;
use rbacd_policy::Name;
use strum::VariantArray;

const MAX_WORKLOADS_PER_NAMESPACE: usize = 250;
const MAX_WORKLOADS: usize = 5_000;
/// Stands for the workloads past a limit. Nothing can be called so.
const OTHERS: &str = "(other)";
/// How long a workload's series outlast its proxies.
const RETENTION: SignedDuration = SignedDuration::from_mins(15);

#[derive(Default)]
pub(crate) struct Decisions(Mutex<Table>);

#[derive(Default)]
struct Table {
    namespaces: BTreeMap<Arc<str>, BTreeMap<Arc<str>, Row>>,
    rows: usize,
}

#[derive(Default)]
struct Row {
    outcomes: [u64; 3],
    last_seen: Timestamp,
}

impl Table {
    fn row(&mut self, owner: &Name, now: Timestamp) -> &mut Row {
        let rows = self.namespaces.entry(owner.namespace.clone()).or_default();
        let has_room = rows.len() < MAX_WORKLOADS_PER_NAMESPACE && self.rows < MAX_WORKLOADS;
        // An owner reference may hold any text, and the encoder escapes none.
        let is_listed = rows.contains_key(&owner.name) || (has_room && owner.to_string().parse::<Name>().is_ok());
        let row = rows.entry(if is_listed { owner.name.clone() } else { OTHERS.into() }).or_insert_with(|| {
            self.rows += 1;
            Row::default()
        });
        row.last_seen = now;
        row
    }
}

impl Decisions {
    pub fn add(&self, owner: &Name, outcomes: [u64; 3], now: Timestamp) {
        let mut table = self.0.lock();
        for (total, more) in table.row(owner, now).outcomes.iter_mut().zip(outcomes) {
            *total = total.saturating_add(more);
        }
    }

    /// `owners` have proxies here. A series that appeared only with its first event would hide that from `increase()`.
    pub fn keep(&self, owners: HashSet<Name>, now: Timestamp) {
        let mut table = self.0.lock();
        owners.iter().for_each(|owner| _ = table.row(owner, now));
        table.namespaces.retain(|_, rows| {
            rows.retain(|_, row| now.duration_since(row.last_seen) < RETENTION);
            !rows.is_empty()
        });
        table.rows = table.namespaces.values().map(BTreeMap::len).sum();
    }

    pub fn family(&self) -> Family<[(&'static str, String); 3], Counter> {
        let (namespaces, family) = (self.copy(), Family::<_, Counter>::default());
        for (namespace, workload, outcomes) in namespaces {
            for (outcome, total) in Outcome::VARIANTS.iter().zip(outcomes) {
                let labels = [("namespace", &*namespace), ("workload", &*workload), ("outcome", outcome.into())];
                family.get_or_create(&labels.map(|(key, value)| (key, value.to_owned()))).inc_by(total);
            }
        }
        family
    }

    fn copy(&self) -> Vec<(Arc<str>, Arc<str>, [u64; 3])> {
        let table = self.0.lock();
        let rows = table.namespaces.iter().flat_map(|(namespace, rows)| rows.iter().map(move |row| (namespace, row)));
        rows.map(|(namespace, (workload, row))| (namespace.clone(), workload.clone(), row.outcomes)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_namespace_has_few_series_and_loses_no_count() {
        let (decisions, start) = (Decisions::default(), Timestamp::UNIX_EPOCH);
        decisions.add(&Name::new("jobs", "x\"} 1\n"), [1, 0, 0], start);
        (0..1_000).for_each(|number| decisions.add(&Name::new("jobs", &format!("job-{number}")), [1, 0, 0], start));
        decisions.add(&Name::new("shop", "orders"), [0, 2, 0], start);
        let rows = decisions.copy();
        assert_eq!(rows.len(), MAX_WORKLOADS_PER_NAMESPACE + 1);
        assert_eq!(rows.iter().map(|(_, _, outcomes)| outcomes[0]).sum::<u64>(), 1_001);
        assert!(rows.iter().all(|(_, workload, _)| !workload.contains('"')));

        decisions.keep([Name::new("shop", "orders")].into(), start + RETENTION);
        assert_eq!(decisions.copy(), [("shop".into(), "orders".into(), [0, 2, 0])]);
    }
}
