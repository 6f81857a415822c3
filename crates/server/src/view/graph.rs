//! Who may call a screenful of applications.

use std::collections::{BTreeMap, BTreeSet, HashMap, hash_map::Entry};

use rbacd_analysis::diff::{self, Access, Caller, who_can};
use rbacd_api::page::{Edge, GraphQuestion, Origin, Slice, Target};
use rbacd_evidence::application_labels;
use rbacd_policy::{Catalog, Change, Decision, Enforcer, Object, Shared, Workload};

use super::View;
use crate::error::ApiError;

const TARGETS: usize = 8;
const MAX_CALLERS: usize = 12;
const BUDGET: u64 = diff::DEFAULT_BUDGET / 10;

impl View {
    pub async fn graph(&self, question: GraphQuestion) -> Result<Slice<Target>, ApiError> {
        self.require_ready()?;
        let scope = self.scope(None, &[]).await?;
        let proxies = self.fleet().recent_proxies().await?;
        let catalog = scope.governing_catalog(self.fleet().index.catalog());
        self.analyse(None, move || {
            let names_identities = scope.shows(&catalog.mesh().root_namespace);
            let streams = proxies.answer.iter().filter_map(|proxy| proxy.served_workload().cloned());
            let mut catalog = catalog.with_streams(streams);
            let mut targets = reduce_to_applications(&mut catalog);
            targets.retain(|(workload, _)| {
                question.namespace.as_ref().is_none_or(|wanted| **wanted == *workload.name.namespace)
                    && workload.name.to_string().contains(&question.search)
            });
            let draw =
                |(workload, pods): (Shared<Workload>, usize)| target(&catalog, &workload, pods, names_identities);
            Slice::of(targets, question.offset, TARGETS).map(draw)
        })
        .await
    }
}

/// Leaves one workload for all that share an application, an account, an enforcer and their policies, and tells how many those are.
fn reduce_to_applications(catalog: &mut Catalog) -> Vec<(Shared<Workload>, usize)> {
    let (mut applications, mut places, mut surplus) = (Vec::new(), HashMap::new(), Vec::new());
    for workload in catalog.workloads() {
        let (namespace, account) = (&workload.name.namespace, &workload.service_account);
        let guard = (catalog.enforcer(workload), catalog.effective_profile(workload));
        match places.entry((namespace, account, application_labels(&workload.labels), guard)) {
            Entry::Vacant(place) => {
                place.insert(applications.len());
                applications.push((workload.clone(), 1));
            }
            Entry::Occupied(place) => {
                applications[*place.get()].1 += 1;
                surplus.push(Object::Workload(workload.clone()).key());
            }
        }
    }
    surplus.into_iter().for_each(|key| _ = catalog.apply(Change::Remove(key)));
    applications
}

fn target(catalog: &Catalog, workload: &Workload, pods: usize, names_identities: bool) -> Target {
    let found = who_can(catalog, workload, &diff::Query::default(), BUDGET);
    let reason = |unknown: &diff::Unknown| match names_identities {
        true => unknown.reason.clone(),
        false => "rbacd cannot tell, and the reason may quote the root namespace".to_owned(),
    };
    let unknown = found.as_ref().err().map(reason).or_else(|| diff::blind_spots(catalog, workload).pop());
    let gap = if let Enforcer::None(gap) = catalog.enforcer(workload) { Some(gap) } else { None };
    let mut by_port = BTreeMap::<u16, Vec<Access>>::new();
    found.into_iter().flatten().for_each(|access| by_port.entry(access.request.0.port).or_default().push(access));

    let mut edges = BTreeMap::<Origin, Edge>::new();
    for (port, accesses) in by_port {
        for (from, access) in origins(catalog, &accesses, names_identities) {
            let example = names_identities.then(|| access.request.clone());
            let edge =
                edges.entry(from.clone()).or_insert(Edge { from, ports: BTreeSet::new(), external: true, example });
            edge.ports.insert(port);
            edge.external &= access.decision == Decision::External;
        }
    }
    let more_callers = edges.len().saturating_sub(MAX_CALLERS);
    let callers = edges.into_values().take(MAX_CALLERS).collect();
    Target { workload: workload.name.clone(), pods, callers, more_callers, unknown, gap }
}

/// Names a namespace, or everyone, in place of all their workloads.
fn origins<'a>(catalog: &Catalog, accesses: &'a [Access], names_identities: bool) -> Vec<(Origin, &'a Access)> {
    let mut admitted = HashMap::<&str, usize>::new();
    for access in accesses {
        if let Caller::Workload(name) = &access.caller {
            *admitted.entry(&name.namespace).or_default() += 1;
        }
    }
    let total: usize = admitted.values().sum();
    let is_everyone = total > 1 && total == catalog.workloads().count();
    admitted.retain(|namespace, count| *count > 1 && *count == catalog.workloads_in(namespace).count());
    let origin = |caller: &Caller| match caller {
        Caller::Plaintext => Origin::Plaintext,
        Caller::Workload(_) if is_everyone => Origin::EveryWorkload,
        Caller::Workload(name) if admitted.contains_key(&*name.namespace) => {
            Origin::Namespace(name.namespace.to_string())
        }
        Caller::Workload(name) => Origin::Workload(name.clone()),
        Caller::Identity(_) if is_everyone => Origin::Identity(None),
        Caller::Identity(identity) => match identity.split('/').nth(2).filter(|name| admitted.contains_key(name)) {
            Some(namespace) => Origin::Namespace(namespace.to_owned()),
            None => Origin::Identity(names_identities.then(|| identity.clone())),
        },
    };
    accesses.iter().map(|access| (origin(&access.caller), access)).collect()
}
