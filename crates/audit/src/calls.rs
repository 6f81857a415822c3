//! Who may call whom: the answers of `who_can` for each workload, with replicas under their owner's name.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
};

use rbacd_analysis::diff::{Access, Caller, Query, Unguarded, blind_spots, who_can};
use rbacd_policy::{Attribute, Catalog, Change, Decision, Name, Object, Profile, Shared, Workload};
use serde::Serialize;

/// Some request of `caller` to `workload` has this outcome.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Call {
    pub workload: Name,
    pub workload_kind: String,
    pub ports: String,
    /// Empty for `plaintext` and `anyone`.
    pub caller: String,
    /// That of a workload, or else `identity`, `plaintext` or `anyone`.
    pub caller_kind: String,
    pub decision: Outcome,
    /// It holds for only some Pods of the workload or of the caller.
    pub partial: bool,
    pub reason: String,
    /// The flags of `explain` for such a request.
    pub example: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    Unknown,
    Unprotected,
    Allow,
    External,
    /// Of every request, from anyone.
    Deny,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Ports {
    AllBut(Vec<u16>),
    One(u16),
    /// Those that no container, Service or policy names.
    Others,
}

impl fmt::Display for Ports {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AllBut(ports) if ports.is_empty() => write!(out, "all"),
            Self::AllBut(ports) => {
                write!(out, "all but {}", Vec::from_iter(ports.iter().map(u16::to_string)).join(" "))
            }
            Self::One(port) => write!(out, "{port}"),
            Self::Others => write!(out, "others"),
        }
    }
}

/// A name and a kind.
type Owner = (Name, String);

fn owner_of(workload: &Workload) -> Owner {
    let kind = workload.owner.as_ref().map_or_else(|| workload.kind.to_string(), |owner| owner.kind.to_string());
    (workload.owner_name(), kind)
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Anyone,
    Plaintext,
    Owner(Owner),
    Identity(String),
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Row {
    ports: Ports,
    source: Source,
    outcome: Outcome,
    reason: String,
}

/// A row with its example, and for how many of the caller's Pods it holds.
type Found = (Row, String, usize);

pub struct Calls<'a> {
    catalog: &'a Catalog,
    budget: u64,
    owners: BTreeMap<Owner, Vec<&'a Shared<Workload>>>,
    /// Without the replicas that only their addresses tell from one that stays.
    thinned: Catalog,
    /// How many each that stays stands for.
    weights: HashMap<&'a Name, usize>,
}

impl<'a> Calls<'a> {
    /// `budget` is for each workload.
    pub fn new(catalog: &'a Catalog, budget: u64) -> Self {
        let (mut owners, mut weights) = (BTreeMap::<Owner, Vec<_>>::new(), HashMap::new());
        let (mut firsts, mut surplus) = (HashMap::new(), Vec::new());
        for workload in catalog.workloads() {
            let owner = owner_of(workload);
            let arrival = (owner.clone(), &workload.service_account, catalog.enforcer(workload));
            let first = *firsts.entry(arrival).or_insert(&workload.name);
            *weights.entry(first).or_default() += 1;
            if *first != workload.name {
                surplus.push(Change::Remove(Object::Workload(workload.clone()).key()));
            }
            owners.entry(owner).or_default().push(workload);
        }
        Self { catalog, budget, owners, thinned: catalog.with(surplus), weights }
    }

    /// The calls to one owner at a time, since a large mesh has millions.
    pub fn to(&self, is_asked: impl Fn(&str) -> bool) -> impl Iterator<Item = Vec<Call>> {
        let asked = self.owners.iter().filter(move |((name, _), _)| is_asked(&name.namespace));
        asked.map(|(owner, pods)| self.to_owner(owner, pods))
    }

    fn to_owner(&self, (workload, workload_kind): &Owner, pods: &[&Shared<Workload>]) -> Vec<Call> {
        // A waypoint's calls are listed for the workloads behind it.
        let is_called = |pod: &Workload| !pod.marks.has_finished && self.catalog.waypoint_run_by(pod).is_none();
        let pods = Vec::from_iter(pods.iter().filter(|pod| is_called(pod)));
        let (mut variants, mut places) = (Vec::new(), HashMap::new());
        for pod in &pods {
            let (routes, doubts) = (self.catalog.routes(pod), blind_spots(self.catalog, pod));
            let place =
                *places.entry((self.catalog.enforcer(pod), routes, doubts, &pod.ports)).or_insert(variants.len());
            if place == variants.len() {
                variants.push((pod, 0));
            }
            variants[place].1 += 1;
        }
        let mut rows = BTreeMap::<Row, (String, usize)>::new();
        for (pod, replicas) in variants {
            for (row, example, callers) in self.to_pod(pod) {
                rows.entry(row).or_insert((example, 0)).1 += replicas * callers;
            }
        }
        let call = |(Row { ports, source, outcome, reason }, (example, pairs)): (Row, (String, usize))| {
            let (callers, caller, caller_kind) = match source {
                Source::Owner(owner) => (self.owners[&owner].len(), owner.0.to_string(), owner.1),
                Source::Identity(identity) => (1, identity, "identity".to_owned()),
                Source::Plaintext => (1, String::new(), "plaintext".to_owned()),
                Source::Anyone => (1, String::new(), "anyone".to_owned()),
            };
            Call {
                workload: workload.clone(),
                workload_kind: workload_kind.clone(),
                ports: ports.to_string(),
                caller,
                caller_kind,
                decision: outcome,
                partial: pairs < pods.len() * callers,
                reason,
                example,
            }
        };
        rows.into_iter().map(call).collect()
    }

    fn to_pod(&self, pod: &Workload) -> Vec<Found> {
        let for_anyone = |ports, outcome, reason: &str| {
            (Row { ports, source: Source::Anyone, outcome, reason: reason.to_owned() }, String::new(), 1)
        };
        let (all, profile) = (|| Ports::AllBut(Vec::new()), self.catalog.effective_profile(pod));
        let mut found = Vec::new();
        match Unguarded::of(self.catalog.enforcer(pod), &profile) {
            Some(Unguarded { all_but: true, ports, cause, .. }) if ports.is_empty() => {
                return vec![for_anyone(all(), Outcome::Unprotected, cause)];
            }
            Some(Unguarded { all_but: true, ports, cause, .. }) => {
                found.push(for_anyone(Ports::AllBut(ports), Outcome::Unprotected, cause));
            }
            Some(Unguarded { ports, cause, .. }) => {
                found.extend(ports.into_iter().map(|port| for_anyone(Ports::One(port), Outcome::Unprotected, cause)));
            }
            None => {}
        }
        found.extend(blind_spots(self.catalog, pod).iter().map(|reason| for_anyone(all(), Outcome::Unknown, reason)));
        let is_thinned = !self.catalog.routes(pod).iter().any(|(_, profile)| looks_at_addresses(profile));
        let callers = if is_thinned { &self.thinned } else { self.catalog };
        match who_can(callers, pod, &Query { undeclared_ports: true, ..Query::default() }, self.budget) {
            Ok(accesses) => {
                let guarded = accesses.into_iter().filter(|access| !profile.unguarded.contains(access.workload_port));
                found.extend(guarded.map(|access| self.row(access, is_thinned)));
            }
            Err(unknown) => found.push(for_anyone(all(), Outcome::Unknown, &unknown.reason)),
        }
        if found.is_empty() {
            found.push(for_anyone(all(), Outcome::Deny, "no request gets through"));
        }
        found
    }

    fn row(&self, access: Access, is_thinned: bool) -> Found {
        let example = access.flags();
        let (source, callers) = match access.caller {
            Caller::Workload(name) => {
                let weight = self.weights.get(&name).filter(|_| is_thinned).copied().unwrap_or(1);
                (self.catalog.workload(&name).map_or(Source::Anyone, |it| Source::Owner(owner_of(it))), weight)
            }
            Caller::Identity(identity) => (Source::Identity(identity), 1),
            Caller::Plaintext => (Source::Plaintext, 1),
        };
        let ports = if access.other_ports { Ports::Others } else { Ports::One(access.workload_port) };
        let outcome = if access.decision == Decision::External { Outcome::External } else { Outcome::Allow };
        (Row { ports, source, outcome, reason: access.reason }, example, callers)
    }
}

fn looks_at_addresses(profile: &Profile) -> bool {
    profile.looks_at(|attribute| matches!(attribute, Attribute::SourceIp | Attribute::RemoteIp))
}
