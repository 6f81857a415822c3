//! Who can write policies, directly or in several steps.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    rc::Rc,
};

use serde::Serialize;

use crate::{
    Cluster, Step, Subject,
    cluster::Index,
    holdings::{Holdings, Right, names},
    takeover::{Takeovers, takeovers},
};

const RESOURCES: [&str; 3] = ["authorizationpolicies", "peerauthentications", "requestauthentications"];
const VERBS: [&str; 5] = ["create", "update", "patch", "delete", "deletecollection"];

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Writer {
    pub subject: Subject,
    /// A component of Kubernetes that has only its default bindings.
    pub built_in: bool,
    #[serde(flatten)]
    pub access: Access,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Access {
    /// `None` stands for every namespace.
    pub namespace: Option<String>,
    pub resources: Vec<&'static str>,
    pub verbs: Vec<&'static str>,
    /// Empty for objects of any name.
    pub resource_names: Vec<String>,
    /// The binding and role that allow the write.
    pub grant: String,
    /// What the subject must do first. Empty if the API server allows the write as things are.
    pub steps: Vec<Step>,
}

impl Access {
    pub fn has_every_verb(&self) -> bool {
        ["create", "update", "patch", "delete"].iter().all(|verb| self.verbs.contains(verb))
    }

    pub fn has_every_resource(&self) -> bool {
        self.resources == RESOURCES
    }

    fn includes(&self, other: &Self) -> bool {
        (self.namespace.is_none() || self.namespace == other.namespace)
            && other.resources.iter().all(|resource| self.resources.contains(resource))
            && (self.has_every_verb() || other.verbs.iter().all(|verb| self.verbs.contains(verb)))
            && (self.resource_names.is_empty() || self.resource_names == other.resource_names)
    }
}

/// Every subject that a binding names. What a subject has only as a member of a group is listed under the group.
pub fn writers(cluster: &Cluster) -> Vec<Writer> {
    let index = Index::new(cluster);
    let mut search = Search { index: &index, known: BTreeMap::new() };
    let mut writers = Vec::new();
    for (subject, grants) in &index.grants {
        let inherited = search.reach(subject.implied_groups());
        let is_component = match subject {
            Subject::Account(name) => &*name.namespace == "kube-system",
            Subject::User(name) => name.starts_with("system:kube-"),
            Subject::Group(_) => false,
        };
        let built_in = is_component && grants.iter().all(|grant| grant.is_built_in);
        let own = search.reach(signed_in(subject)).into_iter().filter(|access| !inherited.contains(access));
        writers.extend(own.map(|access| Writer { subject: subject.clone(), built_in, access }));
    }
    writers
}

/// All that one user can write, counting `groups` and the groups that Kubernetes puts it in.
pub fn writers_as(cluster: &Cluster, user: &Subject, groups: &[String]) -> Vec<Writer> {
    let index = Index::new(cluster);
    let identity = signed_in(user).into_iter().chain(groups.iter().cloned().map(Subject::Group)).collect();
    let reach = Search { index: &index, known: BTreeMap::new() }.reach(identity);
    reach.into_iter().map(|access| Writer { subject: user.clone(), built_in: false, access }).collect()
}

fn signed_in(subject: &Subject) -> Vec<Subject> {
    [subject.clone()].into_iter().chain(subject.implied_groups()).collect()
}

struct Search<'i, 'a> {
    index: &'i Index<'a>,
    known: BTreeMap<Vec<Subject>, Rc<(Vec<Access>, Takeovers)>>,
}

impl Search<'_, '_> {
    /// Every direct grant, and a shortest way to whatever else is in reach.
    fn reach(&mut self, identity: Vec<Subject>) -> Vec<Access> {
        let mut found: Vec<Access> = Vec::new();
        let mut visited = BTreeSet::new();
        let mut queue = VecDeque::from([(identity, Vec::new())]);
        while let Some((identity, way)) = queue.pop_front() {
            let powers = self.powers(identity);
            for access in &powers.0 {
                let access = Access { steps: [&way[..], &access.steps].concat(), ..access.clone() };
                let is_direct = access.steps.is_empty();
                if !found.iter().any(|known| if is_direct { *known == access } else { known.includes(&access) }) {
                    found.retain(|known| known.steps.is_empty() || !access.includes(known));
                    found.push(access);
                }
            }
            let is_total = |access: &Access| {
                let is_unlimited = access.namespace.is_none() && access.resource_names.is_empty();
                is_unlimited && access.has_every_verb() && access.has_every_resource()
            };
            if found.iter().any(is_total) {
                break;
            }
            for (other, steps) in powers.1.iter().filter(|(other, _)| visited.insert((*other).clone())) {
                queue.push_back((signed_in(other), [&way[..], steps].concat()));
            }
        }
        found
    }

    fn powers(&mut self, identity: Vec<Subject>) -> Rc<(Vec<Access>, Takeovers)> {
        let powers = self.known.entry(identity).or_insert_with_key(|identity| {
            let held = Holdings::of(self.index, identity);
            Rc::new((writes(&held), takeovers(self.index, &held)))
        });
        powers.clone()
    }
}

fn writes(held: &Holdings<'_>) -> Vec<Access> {
    let mut writes = Vec::new();
    for holding in &held.0 {
        for rule in holding.grant.rules {
            let allows =
                |verbs: &[&str], resource: &str| Right { verbs, group: "security.istio.io", resource }.is_in(rule);
            let resources: Vec<_> = RESOURCES.into_iter().filter(|resource| allows(&VERBS, resource)).collect();
            let Some(first) = resources.first() else { continue };
            writes.push(Access {
                namespace: holding.grant.scope.map(str::to_owned),
                verbs: VERBS.into_iter().filter(|verb| allows(&[verb], first)).collect(),
                resources,
                resource_names: names(rule).to_vec(),
                grant: holding.grant.origin.clone(),
                steps: holding.steps.clone(),
            });
        }
    }
    writes
}
