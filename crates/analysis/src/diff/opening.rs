//! Whether a state on the way between two policy sets lets through what both refuse, or the reverse.

use std::collections::HashSet;

use rbacd_policy::{Catalog, Decision, DryRun, Name, Profile, Request, evaluate};

use super::{
    Example, Unknown,
    engine::{Budget, Decided, Formulas, Model, Undecided},
    meaning::{outside_influences, same_profile},
    subjects::Subjects,
};

#[derive(Clone, Debug)]
pub struct Opening {
    pub workload: Name,
    pub request: Example,
}

/// A request that `between` treats more kindly than both `from` and `to` do. `None` proves that there is none.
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
    let gained = stray_request([&after, &before, &before], budget, |level, decision| decision.openness() >= level);
    matches!(gained, Ok(Some(_)))
}

/// Whether a decision lies on the unwanted side of a level of openness.
type IsBeyond = fn(u8, Decision) -> bool;

fn find(catalogs: [&Catalog; 3], budget: u64, is_beyond: IsBeyond) -> Result<Option<Opening>, Unknown> {
    let subjects = Subjects::of(&catalogs);
    let (mut seen, mut unknown) = (HashSet::new(), subjects.doubts.first().cloned());
    for subject in
        subjects.list.iter().filter(|subject| subject.workloads[0].is_some() && seen.insert(&subject.profiles))
    {
        let [between, from, to] = &subject.profiles[..] else { continue };
        if same_profile(between, from) || same_profile(between, to) {
            continue;
        }
        let workload = subject.name.clone();
        match stray_request([between, from, to], Budget(budget), is_beyond) {
            Ok(Some(request)) => return Ok(Some(Opening { workload, request: Example(request) })),
            Ok(None) => {}
            Err(Undecided(reason)) => unknown = unknown.or(Some(Unknown { workload, reason })),
        }
    }
    unknown.map_or(Ok(None), Err)
}

fn stray_request(profiles: [&Profile; 3], budget: Budget, is_beyond: IsBeyond) -> Decided<Option<Request>> {
    let mut model = Model::new(Formulas::new(), &profiles, budget)?;
    let levels = [Decision::External, Decision::Allow].map(Decision::openness);
    let mut strays = Vec::new();
    for level in levels {
        let [between, from, to] = [0, 1, 2].map(|side| model.deciding(side, |decision| is_beyond(level, decision)));
        let either = model.space.or(from?, to?)?;
        strays.push(model.space.minus(between?, either)?);
    }
    let strays = model.space.union(&strays)?;
    let found = model.space.example(strays, |request| {
        let [between, from, to] = profiles.map(|profile| evaluate(profile, &request, DryRun::Ignore).decision);
        let strays_at = |level| is_beyond(level, between) && !is_beyond(level, from) && !is_beyond(level, to);
        levels.into_iter().any(strays_at).then_some(request)
    })?;
    // The model takes one issuer's tokens to be well signed on every side, which holds only while its keys stay.
    let doubt = profiles[1..].iter().flat_map(|end| outside_influences(end, profiles[0])).next();
    match (found, doubt) {
        (None, Some(reason)) => Err(Undecided(reason)),
        (found, _) => Ok(found),
    }
}
