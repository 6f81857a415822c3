//! A workload as people write it, and what that stands for in a catalog.

use std::{collections::BTreeSet, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Catalog, Name, Workload, WorkloadKind, nearest};

const POD: &str = "Pod";
const ENTRY: &str = "WorkloadEntry";
/// With kubectl's short names. The kind itself and its plural count too.
const KINDS: [(&str, &str); 10] = [
    (POD, "po"),
    ("Deployment", "deploy"),
    ("StatefulSet", "sts"),
    ("DaemonSet", "ds"),
    ("ReplicaSet", "rs"),
    ("ReplicationController", "rc"),
    ("Job", "job"),
    ("CronJob", "cj"),
    ("Rollout", "ro"),
    (ENTRY, "we"),
];

/// `NAME`, `NS/NAME`, `KIND/NAME` or `NS/KIND/NAME`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct WorkloadRef {
    namespace: Option<String>,
    /// As written, since it may be a namespace that is called like a kind.
    kind: Option<String>,
    name: String,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not a workload; write it like shop/orders, orders, deploy/orders or shop/deploy/orders")]
pub struct WorkloadRefError(String);

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum UnknownName {
    #[error("there is no namespace {name:?}{}", did_you_mean(.similar))]
    Namespace { name: String, similar: Option<String> },
    #[error("there is no workload {name}{}", did_you_mean(.similar))]
    Workload { name: Name, similar: Option<Name> },
    #[error("{name} is a {actual}, not a {asked}")]
    Kind { name: Name, asked: &'static str, actual: String },
}

fn did_you_mean(similar: &Option<impl fmt::Display>) -> String {
    similar.as_ref().map(|similar| format!("; did you mean {similar}?")).unwrap_or_default()
}

/// Takes `deployment.apps` too, as `kubectl get -o name` prints it.
fn kind_of(word: &str) -> Option<&'static str> {
    let word = word.split('.').next()?.to_ascii_lowercase();
    let singular =
        word.strip_suffix("ies").map_or_else(|| word.trim_end_matches('s').to_owned(), |it| format!("{it}y"));
    KINDS.iter().find(|(kind, short)| word == *short || kind.eq_ignore_ascii_case(&singular)).map(|(kind, _)| *kind)
}

impl FromStr for WorkloadRef {
    type Err = WorkloadRefError;

    fn from_str(text: &str) -> Result<Self, WorkloadRefError> {
        let fault = || WorkloadRefError(text.to_owned());
        let (namespace, kind, name) = match text.split('/').collect::<Vec<_>>()[..] {
            [name] => (None, None, name),
            [kind, name] if kind_of(kind).is_some() => (None, Some(kind), name),
            [namespace, name] => (Some(namespace), None, name),
            [namespace, kind, name] if kind_of(kind).is_some() => (Some(namespace), Some(kind), name),
            _ => return Err(fault()),
        };
        if !Name::new(namespace.unwrap_or("default"), name).is_legal() {
            return Err(fault());
        }
        Ok(Self { namespace: namespace.map(str::to_owned), kind: kind.map(str::to_owned), name: name.to_owned() })
    }
}

impl TryFrom<String> for WorkloadRef {
    type Error = WorkloadRefError;

    fn try_from(text: String) -> Result<Self, WorkloadRefError> {
        text.parse()
    }
}

impl From<WorkloadRef> for String {
    fn from(WorkloadRef { namespace, kind, name }: WorkloadRef) -> Self {
        Vec::from_iter(namespace.into_iter().chain(kind).chain([name])).join("/")
    }
}

impl WorkloadRef {
    pub fn has_namespace(&self) -> bool {
        self.namespace.is_some()
    }

    /// Only a catalog can then say what it stands for.
    pub fn has_kind(&self) -> bool {
        self.kind.is_some()
    }

    /// In `namespace`, unless it names its own.
    pub fn name_in(&self, namespace: &str) -> Name {
        Name::new(self.namespace.as_deref().unwrap_or(namespace), &self.name)
    }

    /// With its first part for the namespace, even if that is called like a kind.
    pub fn literal(&self) -> Option<Name> {
        Some(Name::new(self.namespace.as_ref().or(self.kind.as_ref())?, &self.name)).filter(Name::is_legal)
    }
}

impl Workload {
    /// The kind of what `name` is to it, which is either itself or its owner.
    fn kind_as(&self, name: &Name) -> &str {
        match (self.kind, &self.owner) {
            (WorkloadKind::Entry, _) => ENTRY,
            (WorkloadKind::Pod, _) if self.name == *name => POD,
            (_, owner) => owner.as_ref().map_or(POD, |owner| &*owner.kind),
        }
    }
}

impl Catalog {
    /// `namespace` is for a reference that names none. A name that the catalog lacks is no error here, since a proxy
    /// may describe it, and evidence outlives a Pod.
    pub fn resolve(&self, reference: &WorkloadRef, namespace: &str) -> Result<Name, UnknownName> {
        let name = reference.name_in(namespace);
        let Some(asked) = reference.kind.as_deref().and_then(kind_of) else { return Ok(name) };
        let kinds = BTreeSet::from_iter(self.workloads_named(&name).map(|it| it.kind_as(&name).to_owned()));
        // `jobs/worker` is first of all a workload of the namespace `jobs`.
        if let Some(literal) = reference.literal().filter(|_| !reference.has_namespace()) {
            let is_known = self.workloads_named(&literal).next().is_some();
            if is_known || (kinds.is_empty() && self.check_namespace(&literal.namespace).is_ok()) {
                return Ok(literal);
            }
        }
        match kinds.first() {
            Some(actual) if !kinds.contains(asked) => Err(UnknownName::Kind { name, asked, actual: actual.clone() }),
            _ => Ok(name),
        }
    }

    /// The workload of this name, or the Pods of this owner. Those that have finished count only if all have.
    pub fn members(&self, name: &Name) -> Result<Vec<&Workload>, UnknownName> {
        let in_namespace = self.workloads_in(&name.namespace).map(|it| &**it);
        let is_owned = |it: &Workload| it.owner.as_ref().is_some_and(|owner| owner.name == name.name);
        let mut members = Vec::from_iter(in_namespace.filter(|it| it.name == *name || is_owned(it)));
        if members.iter().any(|it| !it.marks.has_finished) {
            members.retain(|it| !it.marks.has_finished);
        }
        if members.is_empty() {
            return Err(UnknownName::Workload { name: name.clone(), similar: self.near_miss(name) });
        }
        Ok(members)
    }

    pub fn check_namespace(&self, name: &str) -> Result<(), UnknownName> {
        if self.namespace(name).is_some() && !self.hides(name) {
            return Ok(());
        }
        let similar = nearest(name, self.namespaces()).map(str::to_owned);
        Err(UnknownName::Namespace { name: name.to_owned(), similar })
    }

    /// The workload or owner that was probably meant, in the same namespace if there is one.
    pub fn near_miss(&self, wanted: &Name) -> Option<Name> {
        let owners = BTreeSet::from_iter(self.workloads().map(|workload| workload.owner_name()));
        let namespace = nearest(&wanted.namespace, self.namespaces()).unwrap_or(&*wanted.namespace);
        let here = || owners.iter().filter(|owner| *owner.namespace == *namespace);
        // A Pod that is gone starts with its owner's name.
        let overlaps =
            |it: &&Name| wanted.name.starts_with(&format!("{}-", it.name)) || it.name.starts_with(&*wanted.name);
        (nearest_name(wanted, here()))
            .or_else(|| owners.iter().find(|owner| owner.name == wanted.name))
            .or_else(|| here().filter(overlaps).max_by_key(|owner| owner.name.len().min(wanted.name.len())))
            .or_else(|| nearest_name(wanted, self.workloads_in(namespace).map(|workload| &workload.name)))
            .or_else(|| nearest_name(wanted, owners.iter()))
            .cloned()
    }
}

fn nearest_name<'a>(wanted: &Name, candidates: impl Iterator<Item = &'a Name>) -> Option<&'a Name> {
    let candidates = Vec::from_iter(candidates);
    let found = nearest(&wanted.name, candidates.iter().copied().map(|candidate| &*candidate.name))?;
    candidates.into_iter().find(|candidate| *candidate.name == *found)
}
