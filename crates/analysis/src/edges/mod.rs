//! The answer of `who_can`, folded into the few edges that a person can read. Nobody is added, and nobody left out.

mod callers;
mod origin;
mod terms;

use std::collections::{BTreeMap, BTreeSet};

pub use callers::Callers;
use origin::Names;
pub use origin::{Origin, account_of};
use rbacd_policy::{DryRun, Name, Pattern, Profile, Request, Via, Workload, evaluate};
use terms::Grant;

use crate::diff::{Access, Caller, Query, Unknown, who_can};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Admission {
    pub from: Origin,
    /// What a request must be like. Empty if every request passes.
    pub terms: Vec<String>,
    /// How many of an owner's Pods are admitted, and how many it has, unless that is all of them.
    pub part: Option<(usize, usize)>,
    /// The known workloads that a wide origin stands for, by owner.
    pub members: Vec<Name>,
    /// Those that it does not.
    pub except: Vec<Origin>,
}

#[derive(Clone, Debug)]
pub struct Edge {
    pub admission: Admission,
    /// `None` stands for the ports that nothing names.
    pub ports: BTreeSet<Option<u16>>,
    /// The ALLOW rules that admit it and that the reader may read, by policy and index.
    pub rules: BTreeSet<(Name, usize)>,
    /// A Pod and a request to it. `None` if that might quote a policy that the reader may not read.
    pub example: Option<(Name, Request)>,
    /// What the example's caller dials, if the Pod has a waypoint.
    pub via: Option<Via>,
    identity: Option<String>,
}

impl Edge {
    /// Whether a caller with this identity is, as far as that tells, the edge's origin.
    pub fn is_from(&self, identity: Option<&str>) -> bool {
        match (&self.admission.from, identity) {
            (Origin::Workload(_), Some(_)) => self.identity.as_deref() == identity,
            (Origin::Account(account), Some(identity)) => account_of(identity).as_ref() == Some(account),
            (Origin::Pattern(pattern), Some(identity)) => Pattern::of(pattern).matches(identity),
            (origin, _) => origin.covers(identity),
        }
    }
}

impl Callers {
    /// `targets` are Pods of one owner, and `budget` is for each. Policies that the reader may not read count, but are never quoted.
    pub fn edges(&self, targets: &[&Workload], budget: u64) -> Result<Vec<Edge>, Unknown> {
        let query = Query { undeclared_ports: true, ..Query::default() };
        let mut edges = BTreeMap::<Admission, Edge>::new();
        for target in targets {
            let (routes, accesses) = (self.catalog.routes(target), who_can(&self.catalog, target, &query, budget)?);
            let mut resources = routes.iter().flat_map(|(_, profile)| profile.resources());
            let has_secrets = resources.any(|(_, meta)| !self.may_quote(&meta.name.namespace));
            let mut by_port = BTreeMap::<_, Vec<&Access>>::new();
            accesses.iter().for_each(|it| by_port.entry((&it.via, it.request.0.port)).or_default().push(it));
            let mut names = BTreeMap::new();
            for ((via, number), accesses) in by_port {
                let Some(profile) = accesses[0].route(&routes) else { continue };
                let names = names.entry(via).or_insert_with(|| Names::new(profile, |it| self.may_quote(it)));
                let is_named = !accesses[0].other_ports && (!has_secrets || self.may_name(target, profile, number));
                let waypoint = profile.passage.as_ref().and_then(|passage| passage.waypoint.as_ref());
                for mut line in (Port { callers: self, profile, names, number }).lines(&accesses) {
                    line.admission.terms.extend(waypoint.map(|waypoint| format!("through the waypoint {waypoint}")));
                    let edge = edges.entry(line.admission.clone()).or_insert_with(|| Edge {
                        admission: line.admission,
                        ports: BTreeSet::new(),
                        rules: BTreeSet::new(),
                        example: (!has_secrets).then(|| (target.name.clone(), line.example.clone())),
                        via: via.clone(),
                        identity: line.example.principal.clone(),
                    });
                    edge.ports.insert(is_named.then_some(accesses[0].workload_port));
                    edge.rules.extend(line.rules);
                }
            }
        }
        Ok(edges.into_values().collect())
    }

    /// Whether the reader knows of the port from elsewhere than a hidden policy.
    fn may_name(&self, target: &Workload, profile: &Profile, port: u16) -> bool {
        let readable = profile.policies.iter().filter(|policy| self.may_quote(&policy.meta.name.namespace));
        let mut conditions = readable.flat_map(|policy| &policy.rules).flat_map(|rule| rule.conditions());
        profile.ports.contains_key(&port)
            || profile.unguarded.listed.contains(&port)
            || target.ports.iter().any(|it| it.number == port)
            || conditions.any(|condition| condition.ports().any(|it| it == port))
    }
}

/// An edge on one port.
struct Line<'a> {
    admission: Admission,
    rules: BTreeSet<(Name, usize)>,
    example: &'a Request,
}

impl<'a> Line<'a> {
    fn new(from: Origin, Grant { terms, rules }: Grant, example: &'a Request) -> Self {
        Self {
            admission: Admission { from, terms, part: None, members: Vec::new(), except: Vec::new() },
            rules,
            example,
        }
    }

    fn includes(&self, other: &Self) -> bool {
        self.admission.from.covers(other.example.principal.as_deref())
            && self.admission.terms == other.admission.terms
            && other.admission.part.is_none()
    }
}

struct Port<'a> {
    callers: &'a Callers,
    profile: &'a Profile,
    names: &'a Names,
    number: u16,
}

impl Port<'_> {
    fn lines<'a>(&self, accesses: &[&'a Access]) -> Vec<Line<'a>> {
        let (mut strangers, mut owners) = (Vec::new(), BTreeMap::new());
        for access in accesses {
            let request = &access.request.0;
            let evaluation = evaluate(self.profile, request, DryRun::Ignore);
            let grant = Grant::of(self.profile, request.port, &evaluation, |it| self.callers.may_quote(it));
            match &access.caller {
                Caller::Plaintext => strangers.push(Line::new(Origin::Plaintext, grant, request)),
                Caller::Identity(identity) => {
                    strangers.push(Line::new(self.names.origin(identity, &evaluation.matcher), grant, request));
                }
                Caller::Workload(name) => {
                    for &(owner, pods) in self.callers.stood_for_by(name) {
                        owners.entry((owner, grant.clone())).or_insert((0, request)).0 += pods;
                    }
                }
            }
        }
        let mut lines = self.widest(strangers);
        let admitted = BTreeSet::from_iter(owners.keys().map(|(owner, _)| *owner));
        let mut known = Vec::from_iter(owners.into_iter().map(|((owner, grant), (pods, example))| {
            let (name, all) = &self.callers.owners[owner];
            let mut line = Line::new(Origin::Workload(name.clone()), grant, example);
            line.admission.part = (pods < *all).then_some((pods, *all));
            line
        }));
        for line in lines.iter_mut().filter(|line| line.admission.from.is_wide()) {
            line.admission.except = self.exceptions(&line.admission.from, accesses, &admitted);
            // A few chosen workloads are better named than implied.
            if known.iter().filter(|other| line.includes(other)).count() < line.admission.except.len() {
                continue;
            }
            for member in Vec::from_iter(known.extract_if(.., |other| line.includes(other))) {
                line.admission.members.extend(member.admission.from.workload().cloned());
                line.rules.extend(member.rules);
            }
        }
        lines.append(&mut known);
        lines
    }

    /// Leaves out those that a wider one includes.
    fn widest<'a>(&self, mut strangers: Vec<Line<'a>>) -> Vec<Line<'a>> {
        strangers.sort_by(|a, b| a.admission.cmp(&b.admission));
        let of_any = strangers.iter().filter(|line| line.admission.from == Origin::AnyIdentity);
        let of_any = Vec::from_iter(of_any.map(|line| line.admission.terms.clone()));
        if let Some(line) = strangers.first_mut().filter(|line| line.admission.from == Origin::Plaintext)
            && (of_any.contains(&line.admission.terms) || self.profile.unguarded.contains(self.number))
        {
            line.admission.from = Origin::Anyone;
        }
        let mut lines: Vec<Line<'a>> = Vec::new();
        for line in strangers {
            match lines.iter_mut().find(|wider| wider.includes(&line)) {
                Some(wider) => wider.rules.extend(line.rules),
                None => lines.push(line),
            }
        }
        lines
    }

    /// The workloads, accounts and namespaces within `wide` of which nothing gets through.
    fn exceptions(&self, wide: &Origin, accesses: &[&Access], admitted: &BTreeSet<usize>) -> Vec<Origin> {
        let catalog = &self.callers.catalog;
        let mut refused = self.names.refused(wide, accesses.iter().filter_map(|it| it.request.0.principal.as_deref()));
        for workload in catalog.workloads() {
            let owners = self.callers.stood_for_by(&workload.name).iter();
            let mut owners = owners.filter(|(owner, _)| !admitted.contains(owner)).peekable();
            let namespace = &workload.name.namespace;
            if owners.peek().is_some()
                && wide.covers(catalog.principal_of(workload, self.profile, self.number).as_deref())
            {
                refused.remove(&Origin::Account(Name::new(namespace, &workload.service_account)));
                if !refused.contains(&Origin::Namespace(namespace.to_string())) {
                    refused.extend(owners.map(|(owner, _)| Origin::Workload(self.callers.owners[*owner].0.clone())));
                }
            }
        }
        Vec::from_iter(refused)
    }
}
