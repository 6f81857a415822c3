//! Two catalogs, workload by workload.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    rc::Rc,
};

use rbacd_policy::{Catalog, Enforcer, Hop, Key, Name, Profile};

use super::{
    Change, Diff, Effect, Unknown, caller_changes,
    callers::{Callers, Cohorts},
    changes::{self, Findings},
    detours::detours,
    edits::Edits,
    engine::{Budget, Formulas, Model, Undecided},
    meaning::{outside_influences, same_profile},
    notices::Notices,
    opening::widens_under_istio,
    owners::Owners,
    sides::completed,
    stand_ins::stand_ins,
    subjects::Subject,
    unmodelled,
    variants::add_variants,
};

/// The ports whose open TCP connections an edit closes, with `None` for undeclared ones. Only the compiler knows.
pub type DrainedPorts = fn(&Profile, &Profile) -> BTreeSet<Option<u16>>;

/// Every way in which `new` decides requests otherwise than `old`.
pub fn compare(old: &Catalog, new: &Catalog, budget: u64, drained_ports: DrainedPorts) -> Diff {
    let catalogs = completed(&[old, new]);
    let callers = Callers::new(&catalogs[0], &catalogs[1]);
    let (mut edits, callers_change) = (Edits::between(&catalogs), callers.any_changes());
    edits.reach_all |= callers_change;

    let mut subjects = Subject::all_known(&catalogs);
    let has_workloads = !subjects.is_empty();
    let (made_up, mut unknown) = stand_ins(&catalogs, &edits);
    subjects.extend(made_up);
    let through_waypoints = detours(&mut subjects, &catalogs);
    add_variants(&mut subjects, &catalogs, &edits);
    subjects.extend(through_waypoints);
    subjects.sort_by_key(|subject| (subject.is_guess, !subject.is_known));
    unknown.extend(unmodelled::about_resources(&catalogs, &edits, &subjects));

    let mut comparison = Comparison {
        catalogs: &catalogs,
        edits: &edits,
        callers,
        callers_change,
        has_workloads,
        asks_about_istio: new.stated_verdicts().is_none(),
        budget: Budget(budget),
        drained_ports,
        findings: HashMap::new(),
        drained: HashMap::new(),
        told: BTreeMap::new(),
        notices: Notices::about_policies(&catalogs[1], &edits, &subjects),
        diff: Diff { unknown, owners: Owners::of(new), ..Diff::default() },
    };
    subjects.iter().for_each(|subject| comparison.add(subject));
    Diff { notices: comparison.notices.into_list(), ..comparison.diff }
}

/// How much the answer for one workload matters.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Weight {
    #[default]
    Nothing,
    Change,
    /// Or an unknown answer.
    Gain,
    DefaultDenyEnds,
}

struct Comparison<'a> {
    catalogs: &'a [Catalog],
    edits: &'a Edits,
    callers: Callers<'a>,
    callers_change: bool,
    has_workloads: bool,
    asks_about_istio: bool,
    budget: Budget,
    drained_ports: DrainedPorts,
    findings: HashMap<[&'a Profile; 2], Rc<Findings>>,
    drained: HashMap<[&'a Profile; 2], BTreeSet<Option<u16>>>,
    /// The most that has been listed for the workloads on which these edits bear.
    told: BTreeMap<BTreeSet<&'a Key>, Weight>,
    notices: Notices,
    diff: Diff,
}

impl<'a> Comparison<'a> {
    /// Guesses come last.
    fn add(&mut self, subject: &'a Subject) {
        if !subject.is_guess && !subject.is_detour() {
            self.diff.compared += 1;
            self.notices.add_presence(subject);
            self.notices.add_scrape(self.catalogs, subject);
        }
        let ([before, after], [was, Some(_)]) = (&subject.profiles[..], &subject.workloads[..]) else { return };
        let (profiles, existed, differs) = ([before, after], was.is_some(), !same_profile(before, after));
        let causes = subject.causes(self.edits);
        let ends_default_deny = before.denies_by_default() && !after.denies_by_default();
        let of_gain = if ends_default_deny { Weight::DefaultDenyEnds } else { Weight::Gain };
        let told = if subject.is_guess { self.told_of(&causes) } else { Weight::Nothing };
        let mut doubts = unmodelled::about_subject(self.catalogs, subject, self.edits, differs);
        let has_new_doubt = doubts.iter().any(|doubt| self.diff.unknown.iter().all(|told| told.reason != *doubt));
        if told >= of_gain && !has_new_doubt {
            return;
        }

        let findings = self.findings(&subject.name, profiles, differs);
        doubts.extend(findings.doubts.iter().cloned());
        // Nobody can lose access to a workload that did not exist.
        let counts = |change: &&Change| existed || change.effect == Effect::Gain;
        let weight = match findings.all_changes().find(counts) {
            _ if findings.has_gain() || !doubts.is_empty() => of_gain,
            Some(_) => Weight::Change,
            None => Weight::Nothing,
        };
        if subject.is_guess && weight <= told && !has_new_doubt {
            return;
        }
        self.diff.compared += usize::from(subject.is_guess && !subject.is_detour());
        let most = self.told.entry(causes).or_default();
        *most = weight.max(*most);

        let name = &subject.name;
        let named = |change: &Change| Change { workload: name.clone(), via: subject.via.clone(), ..change.clone() };
        self.diff.changes.extend(findings.changes.iter().filter(counts).map(named));
        self.diff.caller_changes.extend(findings.caller_changes.iter().filter(counts).map(named));
        self.diff.unknown.extend(doubts.into_iter().map(|reason| Unknown { workload: name.clone(), reason }));
        if self.has_workloads && !subject.is_known {
            self.notices.add_stand_in(name);
        }
        if subject.is_detour() {
            self.notices.add_waypoint(subject);
        } else if differs || !existed || subject.enforcers[0] != subject.enforcers[1] {
            self.notices.add_enforcer(subject);
        }
        if differs && existed {
            self.notices.add_workload(name, before, after, &findings);
        }
        let are_sidecars = profiles.iter().all(|profile| profile.hop == Hop::Sidecar && profile.passage.is_none());
        if differs && existed && are_sidecars && subject.enforcers == [Enforcer::Rbacd; 2] {
            let drained = self.drained.entry(profiles).or_insert_with(|| (self.drained_ports)(before, after));
            self.notices.add_drain(name, drained);
        }
    }

    fn told_of(&self, causes: &BTreeSet<&Key>) -> Weight {
        let alike = self.told.iter().filter(|(others, _)| causes.iter().all(|cause| others.contains(cause)));
        alike.map(|(_, weight)| *weight).max().unwrap_or_default()
    }

    fn findings(&mut self, name: &Name, profiles: [&'a Profile; 2], differs: bool) -> Rc<Findings> {
        if !differs && !self.callers_change {
            return Rc::default();
        }
        if let Some(known) = self.findings.get(&profiles) {
            return known.clone();
        }
        let [before, after] = profiles;
        let doubts = if differs { outside_influences(before, after) } else { Vec::new() };
        let mut findings = Findings { doubts, ..Findings::default() };
        let mut cohorts = Cohorts::new(&mut self.callers, profiles);
        let searched = Model::new(Formulas::new(), &profiles, self.budget).and_then(|mut model| {
            changes::find(name, profiles, &mut model, &mut cohorts, &mut findings)?;
            caller_changes::find(name, profiles, &mut model, &mut cohorts, &mut findings.caller_changes)
        });
        findings.doubts.extend(searched.err().map(|Undecided(reason)| reason));
        findings.changes.sort_by_key(|change| (change.effect, change.other_ports, change.request.0.port));
        findings.widens_under_istio =
            differs && self.asks_about_istio && !findings.has_gain() && widens_under_istio(before, after, self.budget);
        self.findings.entry(profiles).or_insert(Rc::new(findings)).clone()
    }
}
