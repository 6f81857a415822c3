use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rbacd_policy::{Attachment, Catalog, DryRun, Name, Object, Via, evaluate};
use serde_json::json;

use super::Veil;
use crate::diff::{self, Diff, DrainedPorts, Effect, Notice, Outcome, Unknown, compare};

const WHY: &str = "the details depend on a mesh-wide rule";
const ELSEWHERE: &str = "what this changes in namespaces that you may not read is not compared";
/// These say only what happens to a workload, and quote no rule.
const PLAIN_NOTICES: [&str; 4] = ["default-deny-on", "default-deny-off", "drain", "cut-short"];

impl Veil {
    /// `new` hides the same. A change that only a hidden rule can describe is listed as unknown, with its effect.
    /// The outcome is exact all the same.
    pub fn diff(&self, new: &Self, budget: u64, drained_ports: DrainedPorts) -> (Diff, Outcome) {
        let mut diff = compare(&self.real, &new.real, budget, drained_ports);
        let elsewhere = if self.real.is_whole() { BTreeSet::new() } else { self.felt_elsewhere(new, &diff) };
        let outcome = Outcome { unknown: !diff.unknown.is_empty() || !elsewhere.is_empty(), ..diff.outcome() };
        if let (Some(before), Some(after)) = (&self.own, &new.own) {
            diff = redact(diff, compare(before, after, budget, drained_ports), &self.real, &new.real);
        }
        diff.unknown.extend(elsewhere.into_iter().map(|workload| Unknown { workload, reason: ELSEWHERE.to_owned() }));
        (diff, outcome)
    }

    /// The workloads that will call as someone else, the namespaces of edited Gateways, which select anywhere, and those
    /// whose waypoints now decide otherwise for others.
    fn felt_elsewhere(&self, new: &Self, diff: &Diff) -> BTreeSet<Name> {
        let callers = diff.notices.iter().filter(|notice| ["account", "enforcer"].contains(&notice.code));
        let callers = callers.flat_map(|notice| &notice.workloads).filter(|it| self.real.workload(it).is_some());
        let edited = new.real.gateways().filter(|it| !self.real.gateways().any(|old| **old == ***it));
        let shared = [[&self.real, &new.real], [&new.real, &self.real]].into_iter().flat_map(hosts_with_own_version);
        let namespaces = edited.map(|gateway| gateway.name.namespace.clone()).chain(shared);
        callers.cloned().chain(namespaces.map(|namespace| Name::new(&namespace, "*"))).collect()
    }
}

/// The namespace of each resource that reaches the hidden guests of a waypoint, and that `other` lacks as it is.
fn hosts_with_own_version([one, other]: [&Catalog; 2]) -> impl Iterator<Item = Arc<str>> {
    let digest = |object: &Object| Some(object.meta()?.digest.clone());
    let reaches_guests = |it: &Attachment| it.is_unreadable || it.targets.iter().any(|target| target.is_gateway());
    let for_guests = one.objects().filter(move |object| {
        object.attachment().is_some_and(reaches_guests) && one.has_hidden_waypoint_users(&object.key().name.namespace)
    });
    let edited = for_guests.filter(move |it| other.object(&it.key()).and_then(|it| digest(&it)) != digest(it));
    edited.map(|object| object.key().name.namespace)
}

/// What `own` says, as far as it also holds in `whole`.
fn redact(whole: Diff, own: Diff, now: &Catalog, then: &Catalog) -> Diff {
    // Where no workload exists, the diff makes some up from selectors, the root's too.
    let shown = |name: &Name| match now.workload(name).or(then.workload(name)) {
        Some(_) => name.clone(),
        None => Name::new(&name.namespace, "*"),
    };
    let (real, own_changes) = (by_workload(&whole.changes), by_workload(&own.changes));

    let (mut changes, mut unknown) = (Vec::new(), BTreeSet::new());
    for (workload, real) in real {
        let own = own_changes.get(workload).map_or(&[][..], Vec::as_slice);
        if json!(own) == json!(real) {
            changes.extend(own.iter().copied().cloned());
            continue;
        }
        changes.extend(own.iter().copied().filter(|change| holds(change, now, then)).cloned());
        let untold = real.iter().filter(|change| !own.iter().any(|own| json!(own) == json!(change)));
        unknown.extend(untold.map(|change| (shown(workload), format!("{}; {WHY}", effect(change.effect)))));
    }
    let (caller_changes, untold): (Vec<_>, Vec<_>) = (whole.caller_changes.into_iter())
        .partition(|real| own.caller_changes.iter().any(|own| json!(own) == json!(real)));
    unknown.extend(untold.iter().map(|it| (shown(&it.workload), format!("{}; {WHY}", effect(it.effect)))));
    for doubt in &whole.unknown {
        let is_own = own.unknown.iter().any(|it| (&it.workload, &it.reason) == (&doubt.workload, &doubt.reason));
        unknown.insert(if is_own {
            (doubt.workload.clone(), doubt.reason.clone())
        } else {
            (shown(&doubt.workload), WHY.to_owned())
        });
    }
    let is_plain = |notice: &Notice| {
        PLAIN_NOTICES.contains(&notice.code) || own.notices.iter().any(|own| own.message == notice.message)
    };
    let notices = whole.notices.into_iter().filter(is_plain).map(|notice| {
        let workloads: BTreeSet<Name> = notice.workloads.iter().map(shown).collect();
        Notice { workloads: workloads.into_iter().collect(), ..notice }
    });
    Diff {
        changes,
        caller_changes,
        unknown: unknown.into_iter().map(|(workload, reason)| Unknown { workload, reason }).collect(),
        notices: notices.collect(),
        ..own
    }
}

fn by_workload(changes: &[diff::Change]) -> BTreeMap<&Name, Vec<&diff::Change>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for change in changes {
        groups.entry(&change.workload).or_default().push(change);
    }
    groups
}

/// Whether its example is decided as it says.
fn holds(change: &diff::Change, now: &Catalog, then: &Catalog) -> bool {
    let decide = |catalog: &Catalog| {
        let mut routes = catalog.routes(catalog.workload(&change.workload)?).into_iter();
        let (_, profile) = routes.find(|(via, _)| via == change.via.as_ref().unwrap_or(&Via::Direct))?;
        Some(evaluate(&profile, &change.request.0, DryRun::Ignore).decision)
    };
    (decide(now), decide(then)) == (Some(change.before), Some(change.after))
}

fn effect(effect: Effect) -> &'static str {
    match effect {
        Effect::Gain => "some requests gain access",
        Effect::Loss => "some requests lose access",
        Effect::Refusal => "some requests are refused in another way",
        Effect::Syntax => "some ill-formed requests are treated otherwise",
    }
}
