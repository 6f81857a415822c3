//! The workloads on which several catalogs are compared.

use std::collections::BTreeSet;

use rbacd_policy::{Catalog, Change, Enforcer, Key, Name, Object, PortSet, Profile, Shared, Via, Workload};

use super::edits::Edits;
use crate::hops::relay_of;

/// The lists follow the order of the catalogs.
#[derive(Clone)]
pub struct Subject {
    pub name: Name,
    /// Which of its calls, if it has a waypoint on some side.
    pub via: Option<Via>,
    /// Where the workload does not exist, the profile that it would have.
    pub profiles: Vec<Profile>,
    pub enforcers: Vec<Enforcer>,
    pub workloads: Vec<Option<Shared<Workload>>>,
    /// The input holds the workload.
    pub is_known: bool,
    /// Nothing shows that it exists, so it is listed only if it tells more than the others.
    pub is_guess: bool,
}

impl Subject {
    pub fn all_known(catalogs: &[Catalog]) -> Vec<Self> {
        let names: BTreeSet<&Name> = catalogs.iter().flat_map(Catalog::workloads).map(|it| &it.name).collect();
        let versions = |name| catalogs.iter().map(|catalog| catalog.workload(name).cloned()).collect();
        names.into_iter().filter_map(|name| Self::new(catalogs, versions(name))).collect()
    }

    /// `None` if it exists on no side.
    pub fn new(catalogs: &[Catalog], workloads: Vec<Option<Shared<Workload>>>) -> Option<Self> {
        let (holder, held) = catalogs.iter().zip(&workloads).find_map(|(catalog, it)| Some((catalog, it.as_ref()?)))?;
        // A waypoint's Pods come and go with its Gateway, and are nothing else before or after.
        let waypoint = catalogs.iter().find_map(|catalog| catalog.waypoint_run_by(held));
        let with_waypoint = waypoint.map(|gateway| {
            let lacks = |catalog: &Catalog| catalog.waypoint(&gateway.name).is_none();
            let put = |catalog| lacks(catalog).then(|| Change::Put(Object::Gateway(gateway.clone())));
            Vec::from_iter(catalogs.iter().map(|catalog| catalog.with(put(catalog))))
        });
        let catalogs = with_waypoint.as_deref().unwrap_or(catalogs);
        let side = |(catalog, workload): (&Catalog, &Option<Shared<Workload>>)| match workload {
            Some(workload) => (catalog.effective_profile(workload), catalog.enforcer(workload)),
            None => (profile_of_absent(catalog, holder, held), holder.enforcer(held)),
        };
        let (profiles, enforcers) = catalogs.iter().zip(&workloads).map(side).unzip();
        Some(Self {
            name: held.name.clone(),
            via: None,
            profiles,
            enforcers,
            workloads,
            is_known: true,
            is_guess: false,
        })
    }

    /// It stands for some calls to a workload that has a subject of its own.
    pub fn is_detour(&self) -> bool {
        self.via.as_ref().is_some_and(|via| *via != Via::Direct)
    }

    /// The edited objects that bear on it.
    pub fn causes<'a>(&self, edits: &'a Edits) -> BTreeSet<&'a Key> {
        let behind = self.profiles.iter().filter_map(relay_of).map(|relay| &relay.profile);
        let resources = self.profiles.iter().chain(behind).flat_map(Profile::resources);
        let mut causes = BTreeSet::from_iter(resources.filter_map(|(kind, meta)| edits.get(kind, &meta.name)));
        causes.extend(edits.of_namespace(&self.name.namespace));
        causes.extend(self.edited_routes(edits).filter_map(|object| edits.keys.get(&object.key())));
        causes
    }

    /// The edited Services and Gateways that select it.
    pub fn edited_routes<'a>(&self, edits: &'a Edits) -> impl Iterator<Item = &'a Object> {
        let is_gateway = self.profiles.iter().any(|profile| profile.gateway.is_some());
        edits.objects.iter().filter(move |object| {
            self.workloads.iter().flatten().any(|workload| match object {
                Object::Service(service) => service.selects(workload),
                Object::Gateway(gateway) => is_gateway && gateway.selects(workload),
                _ => false,
            })
        })
    }
}

/// Its Services and Gateways come and go with it. Its gaps do too, unless they let it escape a policy.
fn profile_of_absent(catalog: &Catalog, holder: &Catalog, workload: &Workload) -> Profile {
    let Profile { ports, gateway, verdicts, unguarded, hop, takes_tunnels, .. } = holder.effective_profile(workload);
    let escapes = [catalog, holder].iter().any(|catalog| catalog.unprotected_by_any(workload).is_some());
    let unguarded = if escapes { PortSet::default() } else { unguarded };
    Profile { ports, gateway, verdicts, unguarded, hop, takes_tunnels, ..catalog.effective_profile(workload) }
}
