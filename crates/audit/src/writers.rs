//! Who has a hold on an asset, directly or in several steps.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    rc::Rc,
};

use serde::Serialize;

use crate::{
    Access, Asset, Cluster, Subject,
    cluster::Index,
    holdings::Holdings,
    takeover::{Takeovers, takeovers},
};

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Writer {
    pub subject: Subject,
    /// A component of Kubernetes that has only its default bindings.
    pub built_in: bool,
    #[serde(flatten)]
    pub access: Access,
}

/// Every subject that a binding names. What a subject has only as a member of a group is listed under the group.
pub fn writers(cluster: &Cluster, asset: Asset<'_>) -> Vec<Writer> {
    let index = Index::new(cluster);
    let mut search = Search { index: &index, asset, known: BTreeMap::new() };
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

/// All that one user can do to it, counting `groups` and the groups that Kubernetes puts it in.
pub fn writers_as(cluster: &Cluster, asset: Asset<'_>, user: &Subject, groups: &[String]) -> Vec<Writer> {
    let index = Index::new(cluster);
    let identity = signed_in(user).into_iter().chain(groups.iter().cloned().map(Subject::Group)).collect();
    let reach = Search { index: &index, asset, known: BTreeMap::new() }.reach(identity);
    reach.into_iter().map(|access| Writer { subject: user.clone(), built_in: false, access }).collect()
}

fn signed_in(subject: &Subject) -> Vec<Subject> {
    [subject.clone()].into_iter().chain(subject.implied_groups()).collect()
}

struct Search<'i, 'a> {
    index: &'i Index<'a>,
    asset: Asset<'i>,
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
            if found.iter().any(|access| self.asset.is_wholly_in(access)) {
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
            Rc::new((self.asset.accesses(&held), takeovers(self.index, &held)))
        });
        powers.clone()
    }
}
