//! The workloads on which several catalogs are compared.

use std::{borrow::Cow, collections::BTreeSet};

use rbacd_policy::{Catalog, Change, Name, Object, Profile, Shared, Workload};

use super::{
    Unknown,
    stand_ins::{services, stand_ins},
};

pub struct Subjects {
    pub list: Vec<Subject>,
    /// No catalog has a workload, so these were made up from selectors.
    pub are_derived: bool,
    /// Where made-up workloads do not stand for all possible ones.
    pub doubts: Vec<Unknown>,
}

/// The lists follow the order of the catalogs.
pub struct Subject {
    pub name: Name,
    /// Where the workload does not exist, the profile that it would have.
    pub profiles: Vec<Profile>,
    pub workloads: Vec<Option<Shared<Workload>>>,
}

impl Subjects {
    pub fn of(catalogs: &[&Catalog]) -> Self {
        let donor = catalogs.iter().find(|catalog| catalog.workloads().next().is_some());
        let (workloads, doubts) = match donor {
            Some(donor) => (Vec::from_iter(donor.workloads().cloned()), Vec::new()),
            None => stand_ins(catalogs),
        };
        let catalogs: Vec<Cow<'_, Catalog>> =
            catalogs.iter().map(|catalog| populated(catalog, &workloads, donor.copied())).collect();
        let names: BTreeSet<&Name> =
            catalogs.iter().flat_map(|catalog| catalog.workloads()).map(|workload| &workload.name).collect();
        let subject = |name: &Name| {
            let known = catalogs.iter().find(|catalog| catalog.workload(name).is_some())?;
            let profile = |catalog: &Cow<'_, Catalog>| match catalog.workload(name) {
                Some(workload) => Some(catalog.profile(workload)),
                // Its Services come and go with it.
                None => {
                    known.workload(name).map(|it| Profile { ports: known.profile(it).ports, ..catalog.profile(it) })
                }
            };
            let workloads = catalogs.iter().map(|catalog| catalog.workload(name).cloned()).collect();
            let profiles = catalogs.iter().map(profile).collect::<Option<_>>()?;
            Some(Subject { name: name.clone(), profiles, workloads })
        };
        Self { list: names.into_iter().filter_map(subject).collect(), are_derived: donor.is_none(), doubts }
    }
}

/// A catalog of policies alone says nothing about workloads, so it takes them and their Services from another.
fn populated<'a>(catalog: &'a Catalog, workloads: &[Shared<Workload>], donor: Option<&Catalog>) -> Cow<'a, Catalog> {
    if catalog.workloads().next().is_some() {
        return Cow::Borrowed(catalog);
    }
    let borrowed = donor.into_iter().flat_map(services).filter(|service| catalog.service(&service.name).is_none());
    let entries = donor.into_iter().flat_map(Catalog::service_entries);
    let entries = entries.filter(|entry| catalog.service_entry(&entry.name).is_none());
    let objects = (workloads.iter().cloned().map(Object::Workload))
        .chain(borrowed.cloned().map(Object::Service))
        .chain(entries.cloned().map(Object::ServiceEntry));
    Cow::Owned(catalog.with(objects.map(Change::Put)))
}
