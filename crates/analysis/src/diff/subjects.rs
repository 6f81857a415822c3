//! The workloads on which several catalogs are compared.

use std::collections::BTreeSet;

use rbacd_policy::{Catalog, Enforcer, Key, Name, Object, PortSet, Profile, Shared, Workload};

use super::edits::Edits;

/// The lists follow the order of the catalogs.
#[derive(Clone)]
pub struct Subject {
    pub name: Name,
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
        let side = |(catalog, workload): (&Catalog, &Option<Shared<Workload>>)| match workload {
            Some(workload) => (catalog.effective_profile(workload), catalog.enforcer(workload)),
            None => (profile_of_absent(catalog, holder, held), holder.enforcer(held)),
        };
        let (profiles, enforcers) = catalogs.iter().zip(&workloads).map(side).unzip();
        Some(Self { name: held.name.clone(), profiles, enforcers, workloads, is_known: true, is_guess: false })
    }

    /// The edited objects that bear on it.
    pub fn causes<'a>(&self, edits: &'a Edits) -> BTreeSet<&'a Key> {
        let resources = self.profiles.iter().flat_map(Profile::resources);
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
    let Profile { ports, gateway, verdicts, unguarded, .. } = holder.effective_profile(workload);
    let escapes = [catalog, holder].iter().any(|catalog| catalog.unprotected_by_any(workload).is_some());
    let unguarded = if escapes { PortSet::default() } else { unguarded };
    Profile { ports, gateway, verdicts, unguarded, ..catalog.effective_profile(workload) }
}
