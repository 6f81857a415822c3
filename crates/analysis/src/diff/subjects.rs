//! The workloads on which several catalogs are compared.

use std::{borrow::Cow, collections::BTreeSet};

use rbacd_policy::{Attachment, Catalog, Change, Labels, Name, Object, Profile, Service, Shared, Workload};

const GATEWAY_LABEL: &str = "gateway.networking.k8s.io/gateway-name";
/// In the name of a derived workload: any other namespace, or no labels.
const ANY: &str = "*";

pub struct Subjects {
    pub list: Vec<Subject>,
    /// No catalog has a workload, so these were made up from selectors.
    pub are_derived: bool,
}

/// Both lists follow the order of the catalogs.
pub struct Subject {
    pub name: Name,
    /// Where the workload does not exist, the profile that it would have.
    pub profiles: Vec<Profile>,
    pub exists: Vec<bool>,
}

impl Subjects {
    pub fn of(catalogs: &[&Catalog]) -> Self {
        let donor = catalogs.iter().find(|catalog| catalog.workloads().next().is_some());
        let workloads = donor.map_or_else(|| derive(catalogs), |donor| donor.workloads().cloned().collect());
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
            let exists = catalogs.iter().map(|catalog| catalog.workload(name).is_some()).collect();
            Some(Subject { name: name.clone(), profiles: catalogs.iter().map(profile).collect::<Option<_>>()?, exists })
        };
        Self { list: names.into_iter().filter_map(subject).collect(), are_derived: donor.is_none() }
    }
}

fn services(catalog: &Catalog) -> impl Iterator<Item = &Shared<Service>> {
    catalog.namespaces().flat_map(|namespace| catalog.services_in(namespace))
}

/// A catalog of policies alone says nothing about workloads, so it takes them and their Services from another.
fn populated<'a>(catalog: &'a Catalog, workloads: &[Shared<Workload>], donor: Option<&Catalog>) -> Cow<'a, Catalog> {
    if catalog.workloads().next().is_some() {
        return Cow::Borrowed(catalog);
    }
    let borrowed = donor.into_iter().flat_map(services).filter(|service| catalog.service(&service.name).is_none());
    let mut populated = catalog.clone();
    for object in workloads.iter().cloned().map(Object::Workload).chain(borrowed.cloned().map(Object::Service)) {
        populated.apply(Change::Put(object));
    }
    Cow::Owned(populated)
}

/// For each namespace, a workload without labels and one for each selector that reaches it.
fn derive(catalogs: &[&Catalog]) -> Vec<Shared<Workload>> {
    let mut selectors: BTreeSet<(&str, Labels)> = BTreeSet::new();
    for catalog in catalogs {
        let root = catalog.mesh().root_namespace.as_str();
        let attached = (catalog.policies().map(|policy| (&policy.meta, &policy.attachment)))
            .chain(catalog.peer_authentications().map(|policy| (&policy.meta, &policy.attachment)))
            .chain(catalog.request_authentications().map(|policy| (&policy.meta, &policy.attachment)));
        for (meta, attachment) in attached {
            let namespace = &*meta.name.namespace;
            let is_mesh_wide = namespace == root && attachment.targets.is_empty();
            let namespaces: Vec<&str> = match is_mesh_wide {
                true => catalogs
                    .iter()
                    .flat_map(|catalog| catalog.namespaces())
                    .filter(|it| *it != root)
                    .chain([ANY])
                    .collect(),
                false => vec![namespace],
            };
            for labels in label_sets(attachment).into_iter().chain([Labels::new()]) {
                selectors.extend(namespaces.iter().map(|namespace| (*namespace, labels.clone())));
            }
        }
        selectors.extend(services(catalog).map(|service| (&*service.name.namespace, service.selector.clone())));
    }
    let workload = |(namespace, labels): (&str, Labels)| {
        let pairs: Vec<String> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        let name = if pairs.is_empty() { ANY.to_owned() } else { pairs.join(",") };
        Shared::new(Workload::described(Name::new(namespace, &name), labels))
    };
    selectors.into_iter().map(workload).collect()
}

fn label_sets(attachment: &Attachment) -> Vec<Labels> {
    if attachment.targets.is_empty() {
        return vec![attachment.selector.clone()];
    }
    let gateways = attachment.targets.iter().filter(|target| target.is_gateway());
    gateways.map(|target| Labels::from([(GATEWAY_LABEL.to_owned(), target.name.clone())])).collect()
}
