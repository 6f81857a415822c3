//! Made-up workloads, for what an edit may reach beyond those of the input.

use std::collections::{BTreeMap, BTreeSet};

use rbacd_policy::{
    Action, Attachment, Catalog, ContainerPort, Gateway, GatewayApi, Key, Kind, Labels, Name, Object, Shared,
    TargetPort, Workload, selects, well_known::GATEWAY_NAME,
};

use super::{Unknown, edits::Edits, sides::is_cluster, subjects::Subject};

/// In the name of a stand-in: any other namespace, or no labels.
pub const ANY: &str = "*";
/// Selectors on different labels combine in exponentially many ways.
const MAX_COMBINATIONS: usize = 256;

/// What the objects that have one selector say about one namespace.
#[derive(Clone, Copy, Default)]
struct Selector {
    is_edited: bool,
    /// It matches no workload of its side, or is empty.
    is_open: bool,
    /// It has workloads, but its edit may do more to others that it matches.
    is_probed: bool,
    /// A security resource of this namespace has it.
    is_own: bool,
    /// It is listed even if it adds nothing to the answer.
    is_listed: bool,
}

type Selectors = BTreeMap<Labels, Selector>;

/// One for each selector without a workload, and for each way to match an edited selector and such others. The doubts
/// name the namespaces in which they do not stand for every workload that may be missing.
pub fn stand_ins(catalogs: &[Catalog], edits: &Edits) -> (Vec<Subject>, Vec<Unknown>) {
    let (mut made_up, mut doubts) = (Vec::new(), Vec::new());
    for (namespace, selectors) in selectors(catalogs, edits) {
        let combined = combinations(&selectors).unwrap_or_else(|| {
            let reason = format!(
                "a workload could match its selectors in over {MAX_COMBINATIONS} ways; add the workloads' manifests"
            );
            doubts.push(Unknown { workload: Name::new(&namespace, ANY), reason });
            BTreeSet::new()
        });
        let listed: BTreeSet<&Labels> = selectors.iter().filter(|(_, it)| it.is_listed).map(|(it, _)| it).collect();
        for labels in listed.iter().copied().chain(combined.iter().filter(|labels| !listed.contains(labels))) {
            made_up.push((stand_in(catalogs, &namespace, labels, edits), !listed.contains(labels)));
        }
    }
    made_up.sort_by_key(|(workload, _)| workload.labels.len());
    let subjects = made_up.into_iter().filter_map(|(workload, is_guess)| {
        let subject = Subject::new(catalogs, vec![Some(Shared::new(workload)); catalogs.len()])?;
        Some(Subject { is_known: false, is_guess, ..subject })
    });
    (subjects.collect(), doubts)
}

fn stand_in(catalogs: &[Catalog], namespace: &str, labels: &Labels, edits: &Edits) -> Workload {
    let pairs: Vec<String> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let name = if pairs.is_empty() { ANY.to_owned() } else { pairs.join(",") };
    let mut workload = Workload::described(Name::new(namespace, &name), labels.clone());
    let gateway = workload.gateway().map(|gateway| Name::new(namespace, gateway));
    if let Some(waypoint) = catalogs.iter().rev().find_map(|it| it.waypoint(gateway.as_ref()?)?.waypoint.as_ref()) {
        workload.service_account.clone_from(&waypoint.service_account);
    }
    // An edit of a port that is known only by its name would not show at all, so it gets the Service's number.
    for object in &edits.objects {
        let Object::Service(service) = object else { continue };
        for port in service.ports.iter().filter(|_| service.selects(&workload)).collect::<Vec<_>>() {
            if let TargetPort::Named(name) = &port.target {
                workload.ports.push(ContainerPort { name: name.clone(), number: port.port });
            }
        }
    }
    workload
}

fn selectors(catalogs: &[Catalog], edits: &Edits) -> BTreeMap<String, Selectors> {
    let has_workloads = catalogs.iter().any(|catalog| catalog.workloads().next().is_some());
    let may_move_authorizer = edits.keys.iter().any(|key| matches!(key.kind, Kind::Service | Kind::ServiceEntry));
    let everywhere: BTreeSet<&str> = catalogs.iter().flat_map(Catalog::namespaces).chain([ANY]).collect();
    let mut all: BTreeMap<String, Selectors> = BTreeMap::new();
    let are_all_known = catalogs.iter().any(is_cluster);
    let unselected = Selector {
        is_edited: edits.reach_all,
        is_open: true,
        is_probed: false,
        is_own: true,
        is_listed: !has_workloads,
    };
    let mut add = |namespace: &str, labels: &Labels, more: Selector| {
        let selectors = all.entry(namespace.to_owned()).or_insert_with(|| [(Labels::new(), unselected)].into());
        let selector = selectors.entry(labels.clone()).or_default();
        selector.is_edited |= more.is_edited;
        selector.is_open |= more.is_open;
        selector.is_probed |= more.is_probed;
        selector.is_own |= more.is_own;
        selector.is_listed |= more.is_listed;
    };
    if edits.reach_all {
        add(ANY, &Labels::new(), Selector::default());
    }
    for catalog in catalogs {
        for object in catalog.objects() {
            let key = object.key();
            let (own, is_edited) = (&*key.name.namespace, edits.keys.contains(&key));
            let is_custom = matches!(&object, Object::AuthorizationPolicy(policy) if policy.action == Action::Custom);
            let (label_sets, is_mesh_wide) = reach(catalog, &object, is_edited);
            for labels in label_sets {
                let has_match = |side: &Catalog| match is_mesh_wide {
                    true => side.workloads().any(|workload| workload.has_labels(&labels)),
                    false => side.workloads_in(own).any(|workload| workload.has_labels(&labels)),
                };
                let is_missing = !has_match(catalog);
                // A policy that comes or goes with its workloads is taken to be theirs alone.
                let is_probed = is_edited
                    && key.kind.is_security()
                    && !are_all_known
                    && catalogs.iter().all(has_match)
                    && !is_rewritten(catalogs, catalog, edits, &key, &labels);
                let is_gateway = matches!(key.kind, Kind::Gateway(_));
                let selector = Selector {
                    is_edited: is_edited || edits.reach_all || (is_custom && may_move_authorizer),
                    is_open: is_missing,
                    is_probed,
                    is_own: false,
                    is_listed: !has_workloads && !is_gateway,
                };
                // The workloads of a mesh-wide Gateway are more often in another namespace than in its own.
                let is_listed = selector.is_listed || (is_edited && is_missing && !(is_gateway && is_mesh_wide));
                add(own, &labels, Selector { is_own: key.kind.is_security(), is_listed, ..selector });
                for namespace in everywhere.iter().filter(|_| is_mesh_wide) {
                    add(namespace, &labels, selector);
                }
            }
        }
    }
    all
}

/// Whether another side names the same workloads by other labels, and not just by more or fewer: in the same resource,
/// or in one that replaces it.
fn is_rewritten(catalogs: &[Catalog], own: &Catalog, edits: &Edits, key: &Key, selector: &Labels) -> bool {
    let is_apart = |other: &Attachment| !selects(&other.selector, selector) && !selects(selector, &other.selector);
    let versions = Vec::from_iter(catalogs.iter().filter_map(|catalog| catalog.object(key)));
    if versions.len() == catalogs.len() {
        return versions.iter().filter_map(Object::attachment).any(is_apart);
    }
    let selected = Vec::from_iter(own.workloads_in(&key.name.namespace).filter(|it| it.has_labels(selector)));
    let takes_over = |other: &Attachment| is_apart(other) && selected.iter().all(|it| it.has_labels(&other.selector));
    let is_rival = |other: &&Object| other.meta().is_some_and(|meta| meta.name.namespace == key.name.namespace);
    let mut successors = edits.objects.iter().filter(is_rival).filter(|it| it.attachment().is_some_and(takes_over));
    !selected.is_empty() && successors.any(|it| it.key().kind == key.kind && own.object(&it.key()).is_none())
}

/// The selectors of an object, and whether they reach beyond its namespace.
fn reach(catalog: &Catalog, object: &Object, is_edited: bool) -> (Vec<Labels>, bool) {
    let is_in_root = *object.key().name.namespace == *catalog.mesh().root_namespace;
    match (object, object.attachment()) {
        (_, Some(attachment)) => (attached_to(attachment), is_in_root && attachment.targets.is_empty()),
        (Object::Service(service), _) if !service.selector.is_empty() => (vec![service.selector.clone()], false),
        (Object::Namespace(_), _) if is_edited => (vec![Labels::new()], false),
        (Object::Gateway(gateway), _) => (vec![labels_of(gateway)], gateway.api == GatewayApi::Istio),
        _ => (Vec::new(), false),
    }
}

fn attached_to(attachment: &Attachment) -> Vec<Labels> {
    if attachment.targets.is_empty() {
        return vec![attachment.selector.clone()];
    }
    let gateways = attachment.targets.iter().filter(|target| target.is_gateway());
    gateways.map(|target| label(GATEWAY_NAME, &target.name)).collect()
}

fn labels_of(gateway: &Gateway) -> Labels {
    match gateway.api {
        GatewayApi::Kubernetes => label(GATEWAY_NAME, &gateway.name.name),
        GatewayApi::Istio if gateway.selector.is_empty() => label("istio", "ingressgateway"),
        GatewayApi::Istio => gateway.selector.clone(),
    }
}

fn label(key: &str, value: &str) -> Labels {
    Labels::from([(key.to_owned(), value.to_owned())])
}

/// The unions of an edited selector with open ones that do not contradict it. `None` if they are too many.
fn combinations(selectors: &Selectors) -> Option<BTreeSet<Labels>> {
    let mut found = BTreeSet::new();
    for (seed, about) in selectors.iter().filter(|(_, selector)| selector.is_edited) {
        // One that has workloads may have more, if the namespace's own policies show that some of its are missing.
        let may_join = |other: &Selector| other.is_open && (about.is_open || other.is_own);
        let others = Vec::from_iter(selectors.iter().filter(|(_, other)| may_join(other)).map(|(labels, _)| labels));
        let (mut pending, mut seen) = (vec![seed.clone()], BTreeSet::from([seed.clone()]));
        while let Some(labels) = pending.pop() {
            let agrees = |other: &Labels| other.iter().all(|(key, own)| labels.get(key).is_none_or(|it| it == own));
            for other in others.iter().copied().filter(|other| agrees(other)) {
                let union: Labels = labels.clone().into_iter().chain(other.clone()).collect();
                if seen.insert(union.clone()) {
                    pending.push(union);
                }
            }
            if about.is_open || about.is_probed || labels != *seed {
                found.insert(labels);
            }
            if found.len() > selectors.len() + MAX_COMBINATIONS {
                return None;
            }
        }
    }
    Some(found)
}
