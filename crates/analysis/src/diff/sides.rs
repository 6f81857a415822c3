//! What one side of a comparison leaves unsaid, and the other tells.

use rbacd_policy::{Catalog, Change, Enrolment, Object, Shared, WorkloadKind};

pub fn completed(catalogs: &[&Catalog]) -> Vec<Catalog> {
    let donor = catalogs.iter().copied().find(|catalog| catalog.workloads().next().is_some());
    let complete = |catalog: &&Catalog| {
        let borrowed = donor.filter(|_| catalog.workloads().next().is_none()).map(|donor| borrowed(catalog, donor));
        catalog.with(borrowed.into_iter().flatten().chain(unlabelled(catalog, catalogs)).map(Change::Put))
    };
    catalogs.iter().map(complete).collect()
}

/// A catalog of policies alone says nothing about workloads, so it takes them and their surroundings from another.
fn borrowed(catalog: &Catalog, donor: &Catalog) -> Vec<Object> {
    donor.objects().filter(|object| object.meta().is_none() && catalog.object(&object.key()).is_none()).collect()
}

/// A manifest without the injection label may get it elsewhere, but not if another version of it holds the label.
fn unlabelled(catalog: &Catalog, all: &[&Catalog]) -> Vec<Object> {
    let is_labelled_in_another =
        |name: &&str| all.iter().any(|other| other.enrolment(name).is_some_and(|it| it.is_in_mesh()));
    let enrolments = catalog.namespaces().filter(is_labelled_in_another).filter_map(|name| catalog.enrolment(name));
    let bare = enrolments.filter(|enrolment| !enrolment.is_in_mesh());
    bare.map(|bare| Object::Namespace(Shared::new(Enrolment { is_live: true, ..(**bare).clone() }))).collect()
}

/// A cluster shows every workload that has a Pod, and no other. Files may hold an exported Pod among their manifests.
pub fn is_cluster(catalog: &Catalog) -> bool {
    let mut pods = catalog.workloads().filter(|workload| workload.kind != WorkloadKind::Entry).peekable();
    pods.peek().is_some() && pods.all(|pod| pod.is_live())
}
