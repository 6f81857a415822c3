//! A question about a Deployment or other owner is one about each of its Pods, which may differ.

use rbacd_policy::{Attribute, Catalog, Name, Workload};
use serde::{Deserialize, Serialize};

use crate::{Explanation, Question, QuestionError, Verdict};

/// Of a called Pod and a calling one that the policies may tell apart from the others.
const MAX_PAIRS: usize = 256;
const MIXED: &str = "mixed";

/// The output of `explain -o json`, and the body of `POST /v1/explain`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Explained {
    /// The Pods of the workload or of the caller are not all decided by the same rules.
    Several {
        /// That of every group, or else `mixed`.
        decision: String,
        reason: String,
        workload: Name,
        groups: Vec<Group>,
    },
    One(Box<Group>),
}

/// An explanation that holds for each of these callers at each of these Pods.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Group {
    #[serde(flatten)]
    pub explanation: Explanation,
    /// Empty unless the question names an owner. So is `callers`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<Name>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub callers: Vec<Name>,
}

impl Explained {
    pub fn groups_mut(&mut self) -> &mut [Group] {
        match self {
            Self::Several { groups, .. } => groups,
            Self::One(group) => std::slice::from_mut(&mut **group),
        }
    }
}

/// A question about single workloads, and the Pods for which it stands.
pub(crate) struct Case {
    pub question: Question,
    pub pods: Vec<Name>,
    pub callers: Vec<Name>,
}

/// `explain` answers for one Pod and one caller.
pub fn explain_all(
    catalog: &Catalog,
    question: &Question,
    explain: impl Fn(&Question) -> Result<Explanation, QuestionError>,
) -> Result<Explained, QuestionError> {
    let mut by_caller: Vec<Group> = Vec::new();
    for Case { question, pods, callers } in cases(catalog, question)? {
        let explanation = explain(&question)?;
        match by_caller.iter_mut().find(|it| it.pods == pods && agree(&it.explanation, &explanation)) {
            Some(known) => known.callers.extend(callers),
            None => by_caller.push(Group { explanation, pods, callers }),
        }
    }
    let mut groups: Vec<Group> = Vec::new();
    for group in by_caller {
        match groups.iter_mut().find(|it| it.callers == group.callers && agree(&it.explanation, &group.explanation)) {
            Some(known) => known.pods.extend(group.pods),
            None => groups.push(group),
        }
    }
    let workload = question.workload.clone();
    if groups.len() == 1 {
        let mut only = groups.remove(0);
        only.explanation.workload = workload;
        return Ok(Explained::One(Box::new(only)));
    }
    let first = groups[0].explanation.verdict.decision;
    let (decision, reason) = match groups.iter().all(|group| group.explanation.verdict.decision == first) {
        true => (first.to_string(), "the Pods differ, but the decision is the same for all"),
        false => (MIXED.to_owned(), "the decision depends on the Pod"),
    };
    Ok(Explained::Several { decision, reason: reason.to_owned(), workload, groups })
}

fn agree(a: &Explanation, b: &Explanation) -> bool {
    let gist = |it: &Verdict| (it.decision, it.reason.clone(), it.rule.clone());
    gist(&a.verdict) == gist(&b.verdict)
        && a.dry_run.as_ref().map(gist) == b.dry_run.as_ref().map(gist)
        && (&a.via, &a.waypoint) == (&b.via, &b.waypoint)
        && (&a.policies, &a.enforcer, &a.request.from) == (&b.policies, &b.enforcer, &b.request.from)
}

/// At least one. A name that the catalog lacks is left for the question itself to describe or refuse.
pub(crate) fn cases(catalog: &Catalog, question: &Question) -> Result<Vec<Case>, QuestionError> {
    let owned = |name: &Name| catalog.members(name).ok().filter(|members| members.iter().any(|it| it.name != *name));
    let targets = owned(&question.workload).map_or(vec![Vec::new()], |members| alike(catalog, members));
    let callers = question.from.as_ref().and_then(|from| owned(&from.parse().ok()?));
    let mut cases = Vec::new();
    for pods in targets {
        let target = pods.first().copied().or_else(|| catalog.workload(&question.workload).map(|it| &**it));
        let classes = callers.clone().map_or(vec![Vec::new()], |callers| {
            // Other labels bring other rules.
            let by_address = question.labels.is_some() || target.is_none_or(|it| reads_addresses(catalog, it));
            let address = |it: &Workload| it.addresses.first().copied().filter(|_| by_address);
            classes(callers, |it| (it.service_account.clone(), catalog.enforcer(it), address(it)))
        });
        if cases.len() + classes.len() > MAX_PAIRS {
            let message = format!("the Pods of the workload and the caller differ in over {MAX_PAIRS} ways");
            return Err(QuestionError { message, remedy: "name one Pod".to_owned() });
        }
        for callers in classes {
            let question = Question {
                workload: pods.first().map_or(&question.workload, |pod| &pod.name).clone(),
                from: callers.first().map(|caller| caller.name.to_string()).or(question.from.clone()),
                ..question.clone()
            };
            cases.push(Case { question, pods: names(&pods), callers: names(&callers) });
        }
    }
    Ok(cases)
}

fn reads_addresses(catalog: &Catalog, workload: &Workload) -> bool {
    let is_address = |attribute: &Attribute| matches!(attribute, Attribute::SourceIp | Attribute::RemoteIp);
    catalog.routes(workload).iter().any(|(_, profile)| profile.looks_at(is_address))
}

/// In groups whose members decide every request the same way.
pub(crate) fn alike<'a>(catalog: &Catalog, members: Vec<&'a Workload>) -> Vec<Vec<&'a Workload>> {
    classes(members, |it| (catalog.routes(it), catalog.enforcer(it), it.ports.clone()))
}

fn classes<K: PartialEq>(members: Vec<&Workload>, key: impl Fn(&Workload) -> K) -> Vec<Vec<&Workload>> {
    let mut classes: Vec<(K, Vec<&Workload>)> = Vec::new();
    for member in members {
        let own = key(member);
        match classes.iter_mut().find(|(known, _)| *known == own) {
            Some((_, class)) => class.push(member),
            None => classes.push((own, vec![member])),
        }
    }
    classes.into_iter().map(|(_, class)| class).collect()
}

pub(crate) fn names(workloads: &[&Workload]) -> Vec<Name> {
    workloads.iter().map(|workload| workload.name.clone()).collect()
}
