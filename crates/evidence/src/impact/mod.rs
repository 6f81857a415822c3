//! What enforcing some dry-run policies together would change, and how much evidence that rests on.
//!
//! Envoy's shadow counters cannot say: they are about all dry-run policies, and ignore the enforced ones.

mod traffic;
mod trial;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
};

use rbacd_analysis::is_abandoned;
use rbacd_policy::{Action, AuthorizationPolicy, Catalog, Decision, Enforcer, Fronted, Name, Shared, Workload};
use serde::{Deserialize, Serialize};
pub use traffic::{Enough, Judged, Shortfall, Traffic};
use trial::{Change, Finding, Trial};

use crate::{
    Call, Coverage, Evidence, Sighting, Tally,
    evidence::{Counted, File, summed},
    istio::{has_istios_sidecar, reported_profiles},
    labels::Peers,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Impact {
    /// The first of `policies`.
    pub policy: Name,
    pub action: Action,
    pub policies: Vec<Tried>,
    /// How many workloads they select, of those that exist or have reported.
    pub workloads: usize,
    /// Only with this does the lack of a change mean anything.
    pub enough: bool,
    #[serde(flatten)]
    pub judged: Judged,
    /// Reports of proxies that held other versions, or none. They count for nothing.
    pub outdated: u64,
    pub traffic: Vec<Traffic>,
    /// What is missing beyond single workloads.
    pub doubts: Vec<String>,
    /// Refusals first, and then the most frequent.
    pub changes: Vec<Changed>,
    #[serde(flatten)]
    pub coverage: Coverage,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tried {
    pub policy: Name,
    pub action: Action,
    pub workloads: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Changed {
    pub workload: Name,
    #[serde(flatten)]
    pub call: Call,
    pub before: Decision,
    pub after: Decision,
    /// False if it depends on something that was not kept.
    pub certain: bool,
    /// The rule that matches. `None` for a request that the ALLOW policies leave out.
    pub rule: Option<String>,
    #[serde(flatten)]
    pub tally: Tally,
}

type Policy = Shared<AuthorizationPolicy>;

/// A workload that some of the policies select.
struct Subject<'a> {
    workload: Workload,
    exists: bool,
    policies: Vec<&'a Policy>,
    files: Vec<&'a File>,
}

/// What the reports about all subjects come to.
#[derive(Default)]
struct Findings<'a> {
    total: Judged,
    outdated: u64,
    by_workload: BTreeMap<&'a Name, Judged>,
    by_peers: BTreeMap<(Peers, &'a Name), Judged>,
    /// At waypoints, by what was dialled and by policy.
    by_destination: BTreeMap<(&'a Fronted, &'a Name), Judged>,
    changes: Vec<((&'a Name, &'a Call, Change), Tally)>,
}

/// Looks only at workloads in the namespaces that `in_view` accepts. `None` without policies.
pub fn impact(
    catalog: &Catalog,
    policies: &[Policy],
    evidence: &Evidence,
    enough: Enough,
    in_view: impl Fn(&str) -> bool,
) -> Option<Impact> {
    let (first, subjects) = (policies.first()?, subjects(catalog, policies, evidence, in_view));
    let mut found = Findings::default();
    subjects.iter().take_while(|_| !is_abandoned()).for_each(|subject| found.add(catalog, subject, evidence));

    let shortfall = |subject: &Subject<'_>| {
        let of_amount = |policy: &&Policy| {
            let judged = found.by_peers.get(&(Peers::of(&subject.workload), &policy.meta.name)).copied();
            if judged.is_none() && has_istios_sidecar(catalog, &subject.workload) {
                return Some(Shortfall::of_silent_istio());
            }
            Shortfall::of_amount(judged.unwrap_or_default(), enough, (policies.len() > 1).then_some(&policy.meta.name))
        };
        let of_proxy = subject.policies.iter().find_map(|it| Shortfall::of_proxy(catalog, &subject.workload, it));
        of_proxy
            .or_else(|| subject.policies.iter().find_map(of_amount))
            .or_else(|| found.of_services(catalog, subject, enough))
    };
    let traffic = Vec::from_iter(subjects.iter().map(|subject| Traffic {
        workload: subject.workload.name.clone(),
        judged: found.by_workload.get(&subject.workload.name).copied().unwrap_or_default(),
        shortfall: if subject.exists { shortfall(subject) } else { None },
    }));

    let (mut tried, mut doubts) = (Vec::new(), Vec::new());
    for policy in policies {
        let (name, selected) = (&policy.meta.name, subjects.iter().filter(|it| it.policies.contains(&policy)));
        if !selected.clone().any(|subject| subject.exists) {
            doubts.push(format!("{name} selects no workload of the mesh"));
        }
        if *name.namespace == *catalog.mesh().root_namespace && !catalog.is_whole() {
            doubts.push(format!("{name} may select workloads in namespaces that you may not read"));
        }
        if reaches_hidden_namespace(catalog, policy) {
            doubts
                .push(format!("{name} also applies through a waypoint that a namespace shares which you may not read"));
        }
        tried.push(Tried { policy: name.clone(), action: policy.action, workloads: selected.count() });
    }
    if found.total.count == 0 {
        doubts.push("no request was judged".to_owned());
    }
    let coverage = evidence.dry_run_coverage(subjects.iter().flat_map(|subject| subject.files.iter().copied()));
    if coverage.dropped > 0
        || coverage.losses.iter().any(|loss| found.total.first_seen.is_some_and(|it| it <= loss.until))
    {
        doubts.push("reports from that time are missing".to_owned());
    }
    Some(Impact {
        policy: first.meta.name.clone(),
        action: first.action,
        policies: tried,
        workloads: subjects.len(),
        enough: doubts.is_empty() && traffic.iter().all(|it| it.shortfall.is_none()),
        judged: found.total,
        outdated: found.outdated,
        traffic,
        doubts,
        changes: rows(found.changes),
        coverage,
    })
}

impl Impact {
    /// Its siblings' traffic says nothing of a workload whose proxy cannot report.
    pub fn doubt_those(&mut self, cannot_report: impl Fn(&Name) -> bool) {
        for traffic in self.traffic.iter_mut().filter(|it| it.shortfall.is_none() && cannot_report(&it.workload)) {
            (traffic.shortfall, self.enough) = (Some(Shortfall::of_absent_proxy()), false);
        }
    }
}

fn reaches_hidden_namespace(catalog: &Catalog, policy: &Policy) -> bool {
    let own = &*policy.meta.name.namespace;
    policy.attachment.targets.iter().any(|target| match catalog.targeted(own, target) {
        Some(front) => catalog.binding(front).name().is_some_and(|waypoint| catalog.hides(&waypoint.namespace)),
        None => target.is_gateway() && catalog.has_hidden_waypoint_users(own),
    })
}

/// In the order of their names.
fn subjects<'a>(
    catalog: &Catalog,
    policies: &'a [Policy],
    evidence: &'a Evidence,
    in_view: impl Fn(&str) -> bool,
) -> Vec<Subject<'a>> {
    let subject = |workload: &Workload, exists: bool| {
        let is_unproxied = exists && matches!(catalog.enforcer(workload), Enforcer::None(_));
        let at_waypoint = catalog.waypoint_run_by(workload).map(|_| catalog.served_profiles(workload));
        let selects = |policy: &&Policy| {
            if let Some(profiles) = &at_waypoint {
                return profiles.fronted.values().any(|profile| profile.policies.contains(policy));
            }
            let own = &*policy.meta.name.namespace;
            (own == catalog.mesh().root_namespace || own == &*workload.name.namespace)
                && policy.attachment.selects(own, workload)
                // Outside the mesh, or left unprotected on purpose.
                && (!is_unproxied || catalog.unprotected(workload, &policy.meta, &policy.attachment).is_some())
        };
        let policies = Vec::from_iter(policies.iter().filter(selects));
        (in_view(&workload.name.namespace) && !policies.is_empty()).then(|| Subject {
            workload: workload.clone(),
            exists,
            policies,
            files: Vec::new(),
        })
    };
    let names = BTreeSet::from_iter(catalog.workloads().map(|workload| &workload.name));
    let living = names.into_iter().filter_map(|name| catalog.workload(name)).filter(|it| !it.marks.has_finished);
    let mut subjects: BTreeMap<Name, Subject<'a>> =
        living.filter_map(|workload| Some((workload.name.clone(), subject(workload, true)?))).collect();
    for file in &evidence.files {
        if !subjects.contains_key(&file.workload) {
            subjects.extend(subject(&file.workload(catalog), false).map(|gone| (file.workload.clone(), gone)));
        }
        subjects.entry(file.workload.clone()).and_modify(|subject| subject.files.push(file));
    }
    subjects.into_values().collect()
}

impl<'a> Findings<'a> {
    /// The traffic of one Service behind a waypoint says nothing of another's.
    fn of_services(&self, catalog: &Catalog, subject: &Subject<'_>, enough: Enough) -> Option<Shortfall> {
        catalog.waypoint_run_by(&subject.workload)?;
        for (fronted, profile) in &catalog.served_profiles(&subject.workload).fronted {
            let Fronted::Service(service) = fronted else { continue };
            for policy in subject.policies.iter().filter(|policy| profile.policies.contains(policy)) {
                let judged = self.by_destination.get(&(fronted, &policy.meta.name)).copied().unwrap_or_default();
                if let Some(shortfall) = Shortfall::of_amount(judged, enough, Some(service)) {
                    return Some(shortfall);
                }
            }
        }
        None
    }

    fn add(&mut self, catalog: &Catalog, subject: &'a Subject<'a>, evidence: &Evidence) {
        if subject.files.is_empty() {
            return;
        }
        let (name, peers) = (&subject.workload.name, Peers::of(&subject.workload));
        let profiles = reported_profiles(catalog, &subject.workload);
        let mut trials = BTreeMap::from([(None, Trial::new(&profiles.own, &subject.policies))]);
        for (fronted, profile) in &profiles.fronted {
            let own = Vec::from_iter(subject.policies.iter().copied().filter(|it| profile.policies.contains(it)));
            trials.insert(Some(fronted), Trial::new(profile, &own));
        }
        // For what has left the waypoint, or is hidden.
        let for_all = Vec::from_iter(subject.policies.iter().copied().filter(|it| profiles.own.policies.contains(it)));
        let elsewhere = Trial::new(&profiles.own, &for_all);
        let mut tallies = HashMap::<&'a Sighting, Tally>::new();
        for (sighting, Counted { tally, .. }) in subject.files.iter().flat_map(|file| &file.records) {
            tallies.entry(&**sighting).and_modify(|sum| sum.add(*tally)).or_insert(*tally);
        }
        for (sighting, tally) in tallies.into_iter().map(|(sighting, tally)| (sighting, tally.at_least_one())) {
            match trials.get(&sighting.call.destination.as_deref()).unwrap_or(&elsewhere).judge(sighting) {
                Finding::Beside => {}
                Finding::Outdated => self.outdated = self.outdated.saturating_add(tally.count),
                Finding::Judged { by, change } => {
                    let judged = Judged::of(tally, evidence.window_start);
                    self.total.add(judged);
                    self.by_workload.entry(name).or_default().add(judged);
                    by.iter()
                        .for_each(|it| self.by_peers.entry((peers.clone(), &it.meta.name)).or_default().add(judged));
                    for key in by.iter().filter_map(|it| Some((sighting.call.destination.as_deref()?, &it.meta.name))) {
                        self.by_destination.entry(key).or_default().add(judged);
                    }
                    self.changes.extend(change.map(|change| ((name, &sighting.call, change), tally)));
                }
            }
        }
    }
}

fn rows(changes: Vec<((&Name, &Call, Change), Tally)>) -> Vec<Changed> {
    let rows = summed(changes).into_iter().map(|((workload, call, Change { after, certain, rule }), tally)| Changed {
        workload: workload.clone(),
        call: call.clone(),
        before: if after == Decision::Deny { Decision::Allow } else { Decision::Deny },
        after,
        certain,
        rule,
        tally,
    });
    let mut rows: Vec<Changed> = rows.collect();
    rows.sort_by_key(|change| (change.before, !change.certain, Reverse(change.tally.count)));
    rows
}
