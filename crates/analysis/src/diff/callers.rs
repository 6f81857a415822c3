//! The known workloads as callers.

use std::{
    collections::{HashMap, hash_map::Entry},
    mem::discriminant,
    net::IpAddr,
    rc::Rc,
};

use rbacd_policy::{Catalog, Hop, MtlsMode, Name, Profile, Verdicts, Workload};

use super::{
    KnownCallers,
    engine::{Decided, IdentityClass, Origin, Space, Term, Undecided},
    newcomers::newcomers,
};

/// How one workload's calls arrive, before and after.
#[derive(Clone)]
pub struct Arrival<'a> {
    pub name: &'a Name,
    pub principals: [Option<String>; 2],
    /// `None` may be any.
    pub addresses: Option<[IpAddr; 2]>,
}

/// All that an arrival depends on at one side of a port: who enforces, whether it takes mTLS and tunnels, and whether
/// callers are sent to a waypoint. `None` has no proxy.
type Reception = Option<(Verdicts, Hop, [bool; 2], bool)>;

fn reception(profile: &Profile, port: u16) -> Reception {
    let takes_mtls = profile.mtls_mode(Some(port)) != MtlsMode::Disable;
    (!profile.unguarded.contains(port)).then_some((
        profile.verdicts,
        profile.hop,
        [takes_mtls, profile.takes_tunnels],
        profile.passage.is_some(),
    ))
}

pub struct Callers<'a> {
    catalogs: [&'a Catalog; 2],
    /// One that is new counts as unchanged.
    workloads: Vec<[&'a Workload; 2]>,
    /// The new ones that take on an account which the old policies name, each also as it would be without.
    newcomers: Vec<(Workload, &'a Workload)>,
    arrivals: HashMap<[Reception; 2], Vec<Arrival<'a>>>,
}

impl<'a> Callers<'a> {
    pub fn new(old: &'a Catalog, new: &'a Catalog) -> Self {
        let running = new.workloads().filter(|workload| !workload.marks.has_finished);
        let running = running.filter(|workload| new.workload(&workload.name) == Some(workload));
        let workloads = Vec::from_iter(running.map(|is| [&**old.workload(&is.name).unwrap_or(is), &**is]));
        let newcomers = newcomers(old, new, workloads.iter().map(|[_, is]| *is));
        Self { catalogs: [old, new], workloads, newcomers, arrivals: HashMap::new() }
    }

    /// Whether any may now arrive otherwise at a port that is itself unchanged.
    pub fn any_changes(&self) -> bool {
        let [old, new] = self.catalogs;
        let mut staying = self.workloads.iter().filter(|[was, _]| old.workload(&was.name).is_some());
        !self.newcomers.is_empty()
            || staying.any(|[was, is]| {
                was.service_account != is.service_account
                    || discriminant(&old.enforcer(was)) != discriminant(&new.enforcer(is))
                    || old.honours_waypoints(was) != new.honours_waypoints(is)
                    || old.ambient_verdicts() != new.ambient_verdicts()
                    || addresses(was, is).is_some_and(|[was, is]| was != is)
            })
    }

    fn arrivals(&mut self, profiles: [&Profile; 2], port: u16) -> &[Arrival<'a>] {
        let receptions = profiles.map(|profile| reception(profile, port));
        let arrival = |was: &Workload, is: &'a Workload| {
            let catalog_before = self.catalogs[usize::from(self.catalogs[0].workload(&is.name).is_none())];
            let before = catalog_before.principal_of(was, profiles[0], port);
            let after = self.catalogs[1].principal_of(is, profiles[1], port);
            // Where no proxy looks, a caller may as well keep the identity that it has on the other side.
            let principals = match receptions {
                [None, _] => [after.clone(), after],
                [_, None] => [before.clone(), before],
                _ => [before, after],
            };
            Arrival { name: &is.name, principals, addresses: addresses(was, is) }
        };
        self.arrivals.entry(receptions).or_insert_with(|| {
            let newcomers = self.newcomers.iter().map(|(was, is)| arrival(was, is));
            self.workloads.iter().map(|[was, is]| arrival(was, is)).chain(newcomers).collect()
        })
    }
}

fn addresses(was: &Workload, is: &Workload) -> Option<[IpAddr; 2]> {
    Some([*was.addresses.first()?, *is.addresses.first()?])
}

/// Callers that one workload's policies do not tell apart.
pub struct Cohort<'a> {
    /// Before and after.
    pub origins: [Origin; 2],
    pub first: Arrival<'a>,
    pub names: Vec<&'a Name>,
}

/// The callers of one workload, within one model.
pub struct Cohorts<'s, 'a> {
    callers: &'s mut Callers<'a>,
    profiles: [&'s Profile; 2],
    known: HashMap<[Reception; 2], Rc<Vec<Cohort<'a>>>>,
}

impl<'s, 'a> Cohorts<'s, 'a> {
    pub fn new(callers: &'s mut Callers<'a>, profiles: [&'s Profile; 2]) -> Self {
        Self { callers, profiles, known: HashMap::new() }
    }

    pub fn on(&mut self, space: &mut Space, port: u16) -> Decided<Rc<Vec<Cohort<'a>>>> {
        match self.known.entry(self.profiles.map(|profile| reception(profile, port))) {
            Entry::Occupied(known) => Ok(known.get().clone()),
            Entry::Vacant(place) => {
                let cohorts = group(space, self.callers.arrivals(self.profiles, port))?;
                Ok(place.insert(Rc::new(cohorts)).clone())
            }
        }
    }

    /// Those that can send some of `requests`, both before and after, and for which `class` stands.
    pub fn sending(
        &mut self,
        space: &mut Space,
        port: u16,
        requests: Term,
        class: Option<&IdentityClass>,
    ) -> Decided<KnownCallers> {
        let mut names = Vec::new();
        for cohort in self.on(space, port)?.iter().filter(|cohort| cohort.origins[0] == cohort.origins[1]) {
            let origin = cohort.origins[0];
            if class.is_none_or(|class| space.stands_for(class, origin)) && space.has_any(requests, origin)? {
                names.extend(&cohort.names);
            }
        }
        Ok(KnownCallers::new(names))
    }
}

fn group<'a>(space: &mut Space, arrivals: &[Arrival<'a>]) -> Decided<Vec<Cohort<'a>>> {
    let principals = Vec::from_iter(arrivals.iter().flat_map(|it| it.principals.iter().flatten()).map(String::as_str));
    let mut identities = space.origins(&principals).into_iter();
    let (mut cohorts, mut places) = (Vec::new(), HashMap::new());
    for arrival in arrivals {
        let mut origins = [Origin::PLAINTEXT; 2];
        for (side, origin) in origins.iter_mut().enumerate() {
            if arrival.principals[side].is_some() {
                let invalid = || Undecided(format!("the ServiceAccount of {} is not a valid name", arrival.name));
                *origin = identities.next().flatten().ok_or_else(invalid)?;
            }
            *origin = space.at_address(*origin, arrival.addresses.map(|addresses| addresses[side]));
        }
        let place = *places.entry(origins).or_insert_with(|| {
            cohorts.push(Cohort { origins, first: arrival.clone(), names: Vec::new() });
            cohorts.len() - 1
        });
        cohorts[place].names.push(arrival.name);
    }
    Ok(cohorts)
}
