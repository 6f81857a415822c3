//! The calls that go through a waypoint on some side, as subjects of their own.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rbacd_policy::{
    Binding, Catalog, Destination, Gateway, GatewayApi, Kind, Labels, Name, Object, Profile, Service, Shared, Via,
    WaypointLabel, Workload, read_document,
};
use serde_json::{Value, json};

use super::{stand_ins::ANY, subjects::Subject};

type Ports = Option<BTreeMap<u16, u16>>;

/// One for each way to each of `subjects` that has a waypoint on some side, and one for each waypoint's Service that
/// has no known workload. `subjects` become the direct calls.
pub fn detours(subjects: &mut [Subject], catalogs: &[Catalog]) -> Vec<Subject> {
    let (mut found, mut straight) = (Vec::new(), HashMap::new());
    for subject in subjects {
        let Some(held) = subject.workloads.iter().flatten().next() else { continue };
        let workloads = Vec::from_iter(subject.workloads.iter().map(|it| &**it.as_ref().unwrap_or(held)));
        let sides = || catalogs.iter().zip(workloads.iter().copied());
        let vias = sides().flat_map(|(catalog, workload)| catalog.detours(workload)).map(|(front, _)| front.via());
        let vias = BTreeSet::from_iter(vias);
        for via in &vias {
            let fronts = Vec::from_iter(sides().map(|(catalog, workload)| {
                catalog.fronts_of(workload).into_iter().find(|(front, _)| front.via() == *via)
            }));
            // Nobody dials a Service that is gone. One that is new is compared with what its callers could do before.
            if fronts[1..].iter().any(Option::is_none) {
                continue;
            }
            let mut profiles = Vec::new();
            for (side, (catalog, workload)) in sides().enumerate() {
                let Some((front, binding)) = fronts[side].as_ref().or(fronts[1].as_ref()) else { continue };
                profiles.push(if fronts[side].is_some() && catalog.is_detour(binding) {
                    catalog.detour_profile(workload, *front, binding)
                } else {
                    // Replicas must share it, or each would be searched anew.
                    let key: (Profile, Ports) = (subject.profiles[side].clone(), front.ports_to(workload));
                    let make = |(direct, ports): &(Profile, Ports)| direct.without_detour(ports.clone());
                    straight.entry(key).or_insert_with_key(make).clone()
                });
            }
            found.push(Subject { via: Some(via.clone()), profiles, ..subject.clone() });
        }
        subject.via = (!vias.is_empty()).then_some(Via::Direct);
    }
    let known = found.iter().filter(|it| it.is_known).filter_map(|it| Some((&*it.name.namespace, it.via.clone()?)));
    let alone = waypoints_alone(catalogs, &known.collect());
    found.extend(alone);
    found
}

/// What the waypoint decides, where the workloads behind it are not known, or nothing shows that there is one.
fn waypoints_alone(catalogs: &[Catalog], known: &BTreeSet<(&str, Via)>) -> Vec<Subject> {
    let is_live = catalogs.iter().any(|catalog| catalog.workloads().any(|workload| workload.is_live()));
    let (mut subjects, targets) = (Vec::new(), Targets::of(catalogs));
    for object in fronts(catalogs, &targets) {
        let key = object.key();
        let versions = Vec::from_iter(catalogs.iter().map(|it| it.object(&key).unwrap_or_else(|| object.clone())));
        let sides = Vec::from_iter(catalogs.iter().zip(versions.iter().filter_map(destination)));
        let Some(via) = sides.first().map(|(_, front)| front.via()) else { continue };
        let name = |what: &str| Name::new(&key.name.namespace, &format!("{via} [{what}]"));
        let bindings = Vec::from_iter(sides.iter().map(|(catalog, front)| catalog.binding(*front)));
        if bindings.iter().any(|binding| binding.gateway().is_some()) {
            if !known.contains(&(&*key.name.namespace, via.clone())) {
                let profiles = sides.iter().zip(&bindings).map(|((catalog, front), it)| catalog.first_hop(*front, it));
                subjects.extend(guess(catalogs, name("at its waypoint"), profiles.collect()));
            }
            continue;
        }
        // Files may leave out the Gateway, or the label that names it.
        let missing = |binding: &Binding| if let Binding::Missing(name) = binding { Some(name.clone()) } else { None };
        let named = BTreeSet::from_iter(bindings.iter().filter_map(missing));
        let is_targeted = !opts_out(&object) && targets.fronts.contains(&(key.kind, key.name.clone()));
        let gateways = match named.is_empty() {
            _ if is_live => continue,
            true if is_targeted => targets.gateways_in(&key.name.namespace),
            _ => named.clone(),
        };
        for gateway in gateways.into_iter().filter_map(made_up_waypoint) {
            let profile = |((catalog, front), binding): (&(&Catalog, Destination<'_>), &Binding)| {
                let mut profile = catalog.waypoint_profile(&gateway, *front);
                if !named.is_empty() && missing(binding).as_ref() != Some(&gateway.name) {
                    let ports = profile.ports;
                    profile = Profile { passage: None, ports, ..catalog.first_hop(*front, &Binding::None) };
                }
                profile
            };
            let what = format!("at the waypoint {}", gateway.name.name);
            subjects.extend(guess(catalogs, name(&what), sides.iter().zip(&bindings).map(profile).collect()));
        }
    }
    subjects
}

fn guess(catalogs: &[Catalog], name: Name, profiles: Vec<Profile>) -> Option<Subject> {
    let workload = Shared::new(Workload::described(name, Labels::new()));
    let subject = Subject::new(catalogs, vec![Some(workload); catalogs.len()])?;
    Some(Subject { profiles, is_known: false, is_guess: true, ..subject })
}

/// What the security resources of any side target.
#[derive(Default)]
struct Targets {
    fronts: BTreeSet<(Kind, Name)>,
    /// Those that are or may be waypoints, by namespace.
    gateways: BTreeMap<String, BTreeSet<Name>>,
}

impl Targets {
    fn of(catalogs: &[Catalog]) -> Self {
        let mut targets = Self::default();
        for catalog in catalogs {
            let resources = (catalog.policies().map(|it| (&it.meta, &it.attachment)))
                .chain(catalog.request_authentications().map(|it| (&it.meta, &it.attachment)));
            for (meta, attachment) in resources {
                let namespace = &*meta.name.namespace;
                for target in &attachment.targets {
                    let name = Name::new(namespace, &target.name);
                    match target.kind.as_str() {
                        "Service" => _ = targets.fronts.insert((Kind::Service, name)),
                        "ServiceEntry" => _ = targets.fronts.insert((Kind::ServiceEntry, name)),
                        "GatewayClass" => _ = targets.fronts.insert((Kind::Service, Name::new(ANY, ANY))),
                        _ if catalog.gateway(GatewayApi::Kubernetes, &name).is_none_or(|it| it.waypoint.is_some()) => {
                            targets.gateways.entry(namespace.to_owned()).or_default().insert(name);
                        }
                        _ => {}
                    }
                }
            }
        }
        targets
    }

    /// One without policies of its own, and each that has some.
    fn gateways_in(&self, namespace: &str) -> BTreeSet<Name> {
        self.gateways.get(namespace).into_iter().flatten().cloned().chain([Name::new(namespace, ANY)]).collect()
    }
}

/// The Services and ServiceEntries of the last side, and made-up ones for the targets that it lacks.
fn fronts(catalogs: &[Catalog], targets: &Targets) -> Vec<Object> {
    let is_front = |object: &Object| matches!(object, Object::Service(_) | Object::ServiceEntry(_));
    let held = catalogs.last().into_iter().flat_map(Catalog::objects).filter(is_front);
    let mut fronts = BTreeMap::from_iter(held.map(|object| ((object.key().kind, object.key().name), object)));
    for (kind, name) in &targets.fronts {
        if let Some(front) = made_up_front(*kind, name).filter(|_| !fronts.contains_key(&(*kind, name.clone()))) {
            fronts.insert((*kind, name.clone()), front);
        }
    }
    fronts.into_values().collect()
}

fn destination(object: &Object) -> Option<Destination<'_>> {
    match object {
        Object::Service(service) => Some(Destination::Service(service)),
        Object::ServiceEntry(entry) => Some(Destination::Entry(entry)),
        _ => None,
    }
}

fn opts_out(front: &Object) -> bool {
    match front {
        Object::Service(service) => service.waypoint == WaypointLabel::None,
        Object::ServiceEntry(entry) => entry.waypoint == WaypointLabel::None,
        _ => false,
    }
}

fn made_up(api_version: &str, kind: &str) -> Option<Object> {
    let document: Value = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "any"}});
    read_document(&document.into(), None).objects.pop().map(|(object, _)| object)
}

/// It has no ports, so all are sniffed.
fn made_up_front(kind: Kind, name: &Name) -> Option<Object> {
    let api_version = if kind == Kind::Service { "v1" } else { "networking.istio.io/v1" };
    Some(match made_up(api_version, &kind.to_string())? {
        Object::Service(service) => Object::Service(Shared::new(Service { name: name.clone(), ..(*service).clone() })),
        Object::ServiceEntry(entry) => {
            let mut named = (*entry).clone();
            named.name = name.clone();
            Object::ServiceEntry(Shared::new(named))
        }
        other => other,
    })
}

fn made_up_waypoint(name: Name) -> Option<Gateway> {
    let Object::Gateway(gateway) = made_up("gateway.networking.k8s.io/v1", "Gateway")? else { return None };
    Some(Gateway { name, ..(*gateway).clone() })
}
