//! Made-up workloads for policies that come without any.

use std::collections::{BTreeMap, BTreeSet};

use rbacd_policy::{Attachment, Catalog, Kind, Labels, Name, Service, Shared, Workload, well_known::GATEWAY_NAME};

use super::{Unknown, meaning::edited};

/// In the name of a stand-in: any other namespace, or no labels.
const ANY: &str = "*";
/// Selectors on different labels combine in exponentially many ways.
const MAX_COMBINATIONS: usize = 256;

/// The selectors that reach one namespace, and whether the catalogs differ in what each brings.
type Selectors = BTreeMap<Labels, bool>;

/// One for each selector, and one for each way in which a workload can match an edited selector and others.
/// The doubts name the namespaces in which they do not stand for every possible workload.
pub fn stand_ins(catalogs: &[&Catalog]) -> (Vec<Shared<Workload>>, Vec<Unknown>) {
    let (mut workloads, mut doubts) = (Vec::new(), Vec::new());
    for (namespace, selectors) in selectors(catalogs) {
        let combined = combinations(&selectors).unwrap_or_else(|| {
            let reason = format!(
                "a workload could match its selectors in over {MAX_COMBINATIONS} ways; add the workloads' manifests"
            );
            doubts.push(Unknown { workload: Name::new(namespace, ANY), reason });
            BTreeSet::new()
        });
        let label_sets: BTreeSet<Labels> = selectors.into_keys().chain(combined).collect();
        workloads.extend(label_sets.into_iter().map(|labels| stand_in(namespace, labels)));
    }
    (workloads, doubts)
}

fn stand_in(namespace: &str, labels: Labels) -> Shared<Workload> {
    let pairs: Vec<String> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let name = if pairs.is_empty() { ANY.to_owned() } else { pairs.join(",") };
    Shared::new(Workload::described(Name::new(namespace, &name), labels))
}

fn selectors<'a>(catalogs: &[&'a Catalog]) -> BTreeMap<&'a str, Selectors> {
    let edited: BTreeSet<(Kind, &Name)> = catalogs.windows(2).flat_map(|pair| edited(pair[0], pair[1])).collect();
    let is_mesh_edited = catalogs.windows(2).any(|pair| **pair[0].mesh() != **pair[1].mesh());
    let everywhere: BTreeSet<&str> = catalogs.iter().flat_map(|catalog| catalog.namespaces()).chain([ANY]).collect();
    let mut all: BTreeMap<&str, Selectors> = BTreeMap::new();
    let mut add = |namespace, labels: &Labels, is_edited: bool| {
        let selectors = all.entry(namespace).or_insert_with(|| [(Labels::new(), is_mesh_edited)].into());
        *selectors.entry(labels.clone()).or_default() |= is_edited;
    };
    if is_mesh_edited {
        add(ANY, &Labels::new(), true);
    }
    for catalog in catalogs {
        let root = catalog.mesh().root_namespace.as_str();
        let attached = (catalog.policies().map(|it| (Kind::AuthorizationPolicy, &it.meta, &it.attachment)))
            .chain(catalog.peer_authentications().map(|it| (Kind::PeerAuthentication, &it.meta, &it.attachment)))
            .chain(catalog.request_authentications().map(|it| (Kind::RequestAuthentication, &it.meta, &it.attachment)));
        for (kind, meta, attachment) in attached {
            let own = &*meta.name.namespace;
            let reached = match own == root && attachment.targets.is_empty() {
                true => everywhere.iter().copied().collect(),
                false => vec![own],
            };
            for labels in label_sets(attachment) {
                reached.iter().for_each(|namespace| add(namespace, &labels, edited.contains(&(kind, &meta.name))));
            }
        }
        for service in services(catalog) {
            let is_edited =
                catalogs.iter().any(|other| other.service(&service.name).is_none_or(|it| **it != **service));
            add(&service.name.namespace, &service.selector, is_edited);
        }
    }
    all
}

pub fn services(catalog: &Catalog) -> impl Iterator<Item = &Shared<Service>> {
    catalog.namespaces().flat_map(|namespace| catalog.services_in(namespace))
}

fn label_sets(attachment: &Attachment) -> Vec<Labels> {
    if attachment.targets.is_empty() {
        return vec![attachment.selector.clone()];
    }
    let gateways = attachment.targets.iter().filter(|target| target.is_gateway());
    gateways.map(|target| Labels::from([(GATEWAY_NAME.to_owned(), target.name.clone())])).collect()
}

/// The unions of an edited selector with any others that do not contradict it. `None` if they are too many.
fn combinations(selectors: &Selectors) -> Option<BTreeSet<Labels>> {
    let mut pending: Vec<Labels> = selectors.iter().filter(|(_, edited)| **edited).map(|(it, _)| it.clone()).collect();
    let mut found: BTreeSet<Labels> = pending.iter().cloned().collect();
    while let Some(labels) = pending.pop() {
        let agrees = |other: &&Labels| other.iter().all(|(key, value)| labels.get(key).is_none_or(|own| own == value));
        for other in selectors.keys().filter(agrees) {
            let union: Labels = labels.clone().into_iter().chain(other.clone()).collect();
            if found.insert(union.clone()) {
                pending.push(union);
            }
        }
        if found.len() > selectors.len() + MAX_COMBINATIONS {
            return None;
        }
    }
    Some(found)
}
