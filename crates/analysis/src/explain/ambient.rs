//! What an explanation says of ztunnel and waypoints.

use rbacd_policy::{Enforcer, Hop, Redirection, Verdicts, Via};

use super::scene::Scene;
use crate::hops::{IS_WAYPOINT, doubts_about_one, relay_of};

/// More would bury the verdict, and `validate` lists them all.
const MAX_NARROWINGS: usize = 5;

impl Scene<'_> {
    /// Why the decision is not known.
    pub(crate) fn blind_spots(&self) -> Vec<String> {
        let mut reasons = doubts_about_one(self.catalog, self.profile);
        if self.profile.hop == Hop::Waypoint && self.profile.passage.is_none() {
            reasons.push(IS_WAYPOINT.to_owned());
        }
        reasons
    }

    /// Why a call meets no waypoint, though a label asks for one.
    pub(super) fn missed_waypoints(&self) -> Vec<String> {
        let asked = self.question.via.as_ref();
        if self.profile.passage.is_some() || asked == Some(&Via::Direct) {
            return Vec::new();
        }
        let mut notes = Vec::new();
        for (front, binding) in self.catalog.fronts_of(self.target) {
            let leads_here = || front.ports_to(self.target).is_none_or(|it| it.values().any(|to| *to == self.port));
            let Some(waypoint) = binding.name().filter(|_| leads_here()) else { continue };
            let note = match binding.fault() {
                _ if asked.is_some_and(|via| *via != front.via()) => continue,
                Some(fault) if self.catalog.ambient_verdicts() == Verdicts::Istio => {
                    format!("{fault}, so Istio sends the call straight, and enforces no policy that targets it")
                }
                _ if self.question.caller_honours_waypoints(self.catalog) => continue,
                _ => format!("this caller is not sent through waypoints, so it goes round {waypoint}"),
            };
            if !notes.contains(&note) {
                notes.push(note);
            }
        }
        notes
    }

    pub(super) fn missed_capture(&self) -> Option<String> {
        let is_missed = self.target.is_live() && self.target.marks.redirection == Redirection::Absent;
        (self.enforcer == Enforcer::Ztunnel && is_missed).then(|| {
            format!("istio-cni has not marked {} as captured, and until it does, everything passes", self.target.name)
        })
    }

    /// The rules that ztunnel does not enforce as they are written.
    pub(super) fn narrowings(&self) -> Vec<String> {
        let profile = relay_of(self.profile).map_or(self.profile, |relay| &relay.profile);
        let at_ztunnel = profile.policies.iter().filter(|_| profile.hop == Hop::Ztunnel);
        let notes = at_ztunnel.flat_map(|policy| {
            let narrowings = policy.narrowings(profile.verdicts).into_iter();
            narrowings.map(|narrowing| format!("{} {}: {narrowing}", policy.action, policy.meta.name))
        });
        notes.take(MAX_NARROWINGS).collect()
    }
}
