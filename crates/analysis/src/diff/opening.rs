//! Whether a state on the way between two policy sets lets through what both refuse, or the reverse.

use std::collections::HashSet;

use rbacd_policy::{Catalog, Decision, DryRun, Name, PortSet, Profile, Request, evaluate};

use super::{
    Example, Unknown,
    detours::detours,
    edits::Edits,
    engine::{Budget, Decided, Formulas, Model, Origin, Term, Undecided},
    meaning::{outside_influences, same_profile},
    sides::completed,
    stand_ins::stand_ins,
    subjects::Subject,
};
use crate::hops::doubts_about_all;

#[derive(Clone, Debug)]
pub struct Opening {
    pub workload: Name,
    pub request: Example,
}

/// A request that `between` treats more kindly than both `from` and `to` do. `None` proves that there is none to
/// any of their workloads, even once it has a proxy that it now lacks.
pub fn find_opening(between: &Catalog, from: &Catalog, to: &Catalog, budget: u64) -> Result<Option<Opening>, Unknown> {
    find([between, from, to], budget, |level, decision| decision.openness() >= level)
}

/// A request that `between` treats more harshly than both `from` and `to` do. `None` proves that there is none.
pub fn find_closing(between: &Catalog, from: &Catalog, to: &Catalog, budget: u64) -> Result<Option<Opening>, Unknown> {
    find([between, from, to], budget, |level, decision| decision.openness() < level)
}

/// Whether Istio, enforcing both, is shown to let more through after the edit.
pub(super) fn widens_under_istio(before: &Profile, after: &Profile, budget: Budget) -> bool {
    if !before.has_loopholes_in_istio() && !after.has_loopholes_in_istio() {
        return false;
    }
    let (before, after) = (before.under_istio(), after.under_istio());
    let profiles = [&after, &before];
    let gained = Model::new(Formulas::new(), &profiles, budget).and_then(|mut model| {
        let lookalikes = model.lookalikes()?;
        stray_request(model, &profiles, lookalikes, |level, decision| decision.openness() >= level)
    });
    matches!(gained, Ok(Some(_)))
}

/// Whether a decision lies on the unwanted side of a level of openness.
type IsBeyond = fn(u8, Decision) -> bool;

fn find(catalogs: [&Catalog; 3], budget: u64, is_beyond: IsBeyond) -> Result<Option<Opening>, Unknown> {
    let catalogs = completed(&catalogs);
    let (mut subjects, mut doubts) = (Subject::all_known(&catalogs), Vec::new());
    if subjects.is_empty() {
        (subjects, doubts) = stand_ins(&catalogs, &Edits::between(&catalogs));
    }
    for profile in subjects.iter_mut().flat_map(|subject| &mut subject.profiles) {
        profile.unguarded = PortSet::default();
    }
    let through_waypoints = detours(&mut subjects, &catalogs);
    subjects.extend(through_waypoints);
    let (mut seen, mut unknown) = (HashSet::new(), doubts.into_iter().next());
    for subject in subjects.iter().filter(|subject| subject.workloads[0].is_some()) {
        let [between, from, to] = &subject.profiles[..] else { continue };
        if same_profile(between, from) || same_profile(between, to) {
            continue;
        }
        let (workload, profiles) = (subject.name.clone(), [between, from, to]);
        if let Some(reason) = catalogs.iter().zip(profiles).flat_map(|(it, own)| doubts_about_all(it, own)).next() {
            unknown.get_or_insert(Unknown { workload: workload.clone(), reason });
        }
        if !seen.insert(profiles) {
            continue;
        }
        let model = Model::new(Formulas::new(), &profiles, Budget(budget));
        match model.and_then(|model| stray_request(model, &profiles, Term::FALSE, is_beyond)) {
            Ok(Some(request)) => return Ok(Some(Opening { workload, request: Example(request) })),
            Ok(None) => {}
            Err(Undecided(reason)) => unknown = unknown.or(Some(Unknown { workload, reason })),
        }
    }
    unknown.map_or(Ok(None), Err)
}

/// One that the first of `profiles` takes beyond a level, and no other does.
fn stray_request(
    mut model: Model<'_>,
    profiles: &[&Profile],
    left_out: Term,
    is_beyond: IsBeyond,
) -> Decided<Option<Request>> {
    let levels = [Decision::External, Decision::Allow].map(Decision::openness);
    let mut strays = Vec::new();
    for level in levels {
        let as_wanted = |side| {
            let beyond = model.deciding(side, |decision| is_beyond(level, decision));
            if side == 0 { beyond } else { !beyond }
        };
        let sides = Vec::from_iter((0..profiles.len()).map(as_wanted));
        strays.push(model.space.all(sides));
    }
    let strays = model.space.any(strays);
    let strays = model.space.all([strays, !left_out]);
    let found = model.space.example(strays, Origin::ANY, |request| {
        let decisions = Vec::from_iter(profiles.iter().map(|it| evaluate(it, &request, DryRun::Ignore).decision));
        let strays_at =
            |level| is_beyond(level, decisions[0]) && !decisions[1..].iter().any(|it| is_beyond(level, *it));
        levels.into_iter().any(strays_at).then_some(request)
    })?;
    // The model takes one issuer's tokens to be well signed on every side, which holds only while its keys stay.
    let doubt = profiles[1..].iter().flat_map(|end| outside_influences(end, profiles[0])).next();
    match (found, doubt) {
        (None, Some(reason)) => Err(Undecided(reason)),
        (found, _) => Ok(found),
    }
}
