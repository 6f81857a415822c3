//! The known workloads, with one standing for all that no policy can tell from it.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use rbacd_policy::{Catalog, Change, Key, Kind, Name, Value, Workload};

pub struct Callers {
    /// It has only the workloads that stand for others.
    pub(super) catalog: Catalog,
    /// With how many Pods each has.
    pub(super) owners: Vec<(Name, usize)>,
    /// An index into `owners`, and how many of its Pods.
    stood_for: HashMap<Name, Vec<(usize, usize)>>,
    /// The root namespace, if the reader may not read it.
    secret: Option<String>,
}

impl Callers {
    /// They can be asked about `targets` alone, whose policies decide which addresses are alike.
    pub fn new<'a>(catalog: &Catalog, targets: impl IntoIterator<Item = &'a Workload>, may_read_root: bool) -> Self {
        let mut ranges = BTreeSet::new();
        for policy in targets.into_iter().flat_map(|target| catalog.routes(target)).flat_map(|(_, it)| it.policies) {
            let values = policy.rules.iter().flat_map(|rule| rule.conditions()).flat_map(|it| &it.values);
            ranges.extend(values.filter_map(|value| if let Value::Range(range) = value { Some(*range) } else { None }));
        }
        let secret = (!may_read_root).then(|| catalog.mesh().root_namespace.clone());
        let mut callers = Self { catalog: catalog.clone(), owners: Vec::new(), stood_for: HashMap::new(), secret };
        let (mut firsts, mut places) = (HashMap::new(), HashMap::new());
        for workload in catalog.workloads() {
            let owner = *places.entry(workload.owner_name()).or_insert_with_key(|name| {
                callers.owners.push((name.clone(), 0));
                callers.owners.len() - 1
            });
            callers.owners[owner].1 += 1;

            let ranges_of = |address: &IpAddr| Vec::from_iter(ranges.iter().filter(|range| range.contains(address)));
            let within = Vec::from_iter(workload.addresses.iter().map(ranges_of));
            let arrival = (&workload.name.namespace, &workload.service_account, catalog.enforcer(workload), within);
            let first = *firsts.entry(arrival).or_insert(workload);
            if !std::ptr::eq(first, workload) {
                let key = Key { kind: Kind::Workload(workload.kind), name: workload.name.clone() };
                callers.catalog.apply(Change::Remove(key));
            }
            let shares = callers.stood_for.entry(first.name.clone()).or_default();
            match shares.last_mut().filter(|(last, _)| *last == owner) {
                Some((_, pods)) => *pods += 1,
                None => shares.push((owner, 1)),
            }
        }
        callers
    }

    pub(super) fn stood_for_by(&self, workload: &Name) -> &[(usize, usize)] {
        self.stood_for.get(workload).map_or(&[], Vec::as_slice)
    }

    pub(super) fn may_quote(&self, namespace: &str) -> bool {
        self.secret.as_deref() != Some(namespace)
    }
}
