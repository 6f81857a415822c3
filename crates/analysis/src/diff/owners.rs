//! Pods under the name of their Deployment or other owner.

use std::collections::{BTreeSet, HashMap};

use rbacd_policy::{Catalog, Name};

#[derive(Clone, Debug, Default)]
pub struct Owners {
    of_pod: HashMap<Name, Name>,
    sizes: HashMap<Name, usize>,
}

impl Owners {
    pub(super) fn of(catalog: &Catalog) -> Self {
        let mut owners = Self::default();
        for pod in catalog.workloads().filter(|workload| workload.owner_name() != workload.name) {
            *owners.sizes.entry(pod.owner_name()).or_default() += 1;
            owners.of_pod.insert(pod.name.clone(), pod.owner_name());
        }
        owners
    }

    /// An owner stands in for its Pods only if all of them are among `names`.
    pub(super) fn group<'a>(&'a self, names: impl IntoIterator<Item = &'a Name>) -> Vec<&'a Name> {
        let (names, mut listed) = (BTreeSet::from_iter(names), HashMap::<&Name, usize>::new());
        names.iter().filter_map(|name| self.of_pod.get(*name)).for_each(|owner| *listed.entry(owner).or_default() += 1);
        let whole_owner = |name: &Name| self.of_pod.get(name).filter(|it| listed.get(it) == self.sizes.get(*it));
        Vec::from_iter(BTreeSet::from_iter(names.into_iter().map(|name| whole_owner(name).unwrap_or(name))))
    }
}
