//! Who may call a screenful of Deployments and other owners.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use rbacd_analysis::{
    diff::{self, Unguarded},
    edges::{Callers, Edge},
};
use rbacd_policy::{Catalog, Change, Name, Object, Shared, Workload};
use rbacd_status::ProxyStatus;

use super::{View, Window};
use crate::error::ApiError;

/// Every target is asked about every workload, so a large mesh gets few at a time.
const LARGE_MESH: usize = 500;
const TARGETS: usize = 48;
const TARGETS_IN_LARGE_MESH: usize = 6;
/// For one screenful. No target gets more than a quarter.
const BUDGET: u64 = 2 * diff::DEFAULT_BUDGET;

pub struct GraphQuestion {
    pub namespace: Option<String>,
    /// A workload, or the owner of some.
    pub workload: Option<Name>,
    pub search: String,
    /// `None` asks for all targets, or for none if they are more than a screenful.
    pub offset: Option<usize>,
}

pub struct Graph {
    pub targets: Vec<Target>,
    pub window: Window,
    /// Otherwise the workloads of other namespaces are known only as accounts.
    pub is_whole: bool,
}

pub struct Target {
    pub name: Name,
    /// `None` if rbacd cannot tell.
    pub edges: Option<Vec<Edge>>,
    pub doubts: BTreeSet<String>,
    pub gap: Option<Unguarded>,
}

impl View {
    pub async fn graph(&self, question: GraphQuestion) -> Result<Graph, ApiError> {
        self.require_ready()?;
        let scope = self.scope(None, &[]).await?;
        let proxies = self.fleet().recent_proxies().await?;
        let view = self.clone();
        self.analyse(None, move || {
            let whole = view.with_described(view.fleet().index.catalog(), &proxies.answer);
            let streams = proxies.answer.iter().filter_map(|proxy| proxy.served_workload().cloned());
            let catalog = scope.governing_catalog(whole).with_streams(streams);
            let lagging = proxies.answer.iter().filter(|proxy| !proxy.is_confirmed() && !proxy.has_ended(&catalog));
            let lagging = BTreeSet::from_iter(lagging.filter_map(|proxy| proxy.workload.as_ref()));
            draw(&catalog, &question, &lagging, scope.shows(&catalog.mesh().root_namespace))
        })
        .await
    }

    /// Adds the workloads that only these proxies describe.
    pub fn with_described(&self, catalog: Catalog, proxies: &[ProxyStatus]) -> Catalog {
        let unknown =
            proxies.iter().filter_map(ProxyStatus::served_workload).filter(|it| catalog.workload(it).is_none());
        let described = unknown.filter_map(|name| self.described(name));
        catalog.with(described.map(|workload| Change::Put(Object::Workload(Shared::new(workload)))))
    }

    /// `None` for one that the source holds.
    pub fn described(&self, name: &Name) -> Option<Workload> {
        let index = self.fleet().index.read();
        let proxies = index.catalog().workload(name).is_none().then(|| index.proxies_of(name))?;
        proxies.iter().rev().find_map(|proxy| Some(index.workload_of(proxy.description()?)?.into_owned()))
    }
}

fn draw(catalog: &Catalog, question: &GraphQuestion, lagging: &BTreeSet<&Name>, may_read_root: bool) -> Graph {
    let mut owners = BTreeMap::<Name, Vec<&Workload>>::new();
    match (&question.workload, &question.namespace) {
        (Some(name), _) => {
            catalog.workloads_named(name).for_each(|it| owners.entry(name.clone()).or_default().push(it))
        }
        (None, asked) => {
            for workload in
                catalog.workloads().filter(|it| asked.as_ref().is_none_or(|own| **own == *it.name.namespace))
            {
                owners.entry(workload.owner_name()).or_default().push(workload);
            }
            // A waypoint's calls are drawn to the workloads behind it.
            owners.retain(|_, pods| pods.iter().any(|pod| catalog.waypoint_run_by(pod).is_none()));
            owners.retain(|name, _| name.to_string().contains(&question.search));
        }
    }
    let size = if catalog.workloads().nth(LARGE_MESH).is_some() { TARGETS_IN_LARGE_MESH } else { TARGETS };
    let window = Window::new(question.offset.unwrap_or(0), size, owners.len());
    let mut graph = Graph { targets: Vec::new(), window, is_whole: catalog.is_whole() };
    if question.offset.is_none() && window.total > size {
        return graph;
    }
    let shown = Vec::from_iter(window.of(owners).map(|(name, pods)| (name, distinct(catalog, pods))));
    let callers = Callers::new(catalog, shown.iter().flat_map(|(_, pods)| pods.iter().copied()), may_read_root);
    let budget = BUDGET / shown.len().max(4) as u64;
    for (name, pods) in shown {
        let found = callers.edges(&pods, budget / pods.len() as u64);
        let mut doubts = BTreeSet::from_iter(pods.iter().flat_map(|pod| diff::blind_spots(catalog, pod)));
        doubts.extend(found.as_ref().err().map(|unknown| match may_read_root {
            true => unknown.reason.clone(),
            false => "the reason may quote a mesh-wide policy".to_owned(),
        }));
        doubts.extend((pods.len() > 1).then(|| "its Pods differ, so a caller may reach only some of them".to_owned()));
        if found.as_ref().is_ok_and(Vec::is_empty)
            && catalog.workloads_named(&name).any(|it| lagging.contains(&it.name))
        {
            doubts.insert("its policies admit nobody, but a proxy has not confirmed them".to_owned());
        }
        let gap = pods.iter().find_map(|pod| Unguarded::of(catalog.enforcer(pod), &catalog.effective_profile(pod)));
        graph.targets.push(Target { name, edges: found.ok(), doubts, gap });
    }
    graph
}

/// One for all that decide every request alike.
fn distinct<'a>(catalog: &Catalog, mut pods: Vec<&'a Workload>) -> Vec<&'a Workload> {
    let mut seen = HashSet::new();
    pods.retain(|pod| {
        let ports = Vec::from_iter(pod.ports.iter().map(|port| port.number));
        seen.insert((catalog.enforcer(pod), catalog.routes(pod), ports))
    });
    pods
}
