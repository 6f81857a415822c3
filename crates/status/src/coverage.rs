//! The workloads that a policy selects, and that no known proxy of ours guards in full.

use std::{collections::BTreeSet, fmt};

use rbacd_policy::{
    Catalog, Gap, Key, Name, Unprotected,
    well_known::{IGNORE, UNPROTECTED},
};
use serde::{Deserialize, Serialize};

use crate::{
    Survey,
    guard::{Enforcement, Guard, Presence},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Coverage {
    pub unprotected: Vec<UnprotectedWorkload>,
    pub missing_proxies: Vec<MissingProxy>,
    /// How many workloads have Istio's proxy or ztunnel.
    pub unconfirmable: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UnprotectedWorkload {
    pub workload: Name,
    pub gap: Gap,
    /// Empty if it is the whole workload, or all but a few of its ports.
    pub ports: BTreeSet<u16>,
    /// Those that go unenforced.
    pub policies: BTreeSet<Name>,
    pub cause: String,
    pub remedy: String,
}

/// A workload that should have a proxy of ours, while no replica knows of one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MissingProxy {
    pub workload: Name,
    pub message: String,
}

impl UnprotectedWorkload {
    /// With no policies yet.
    pub fn new(workload: &Name, Unprotected { gap, ports }: &Unprotected) -> Self {
        Self {
            workload: workload.clone(),
            gap: *gap,
            ports: ports.iter().copied().collect(),
            policies: BTreeSet::new(),
            cause: gap.cause().to_owned(),
            remedy: format!("{}; {}", gap.remedy(), how_to_accept()),
        }
    }

    /// `None` if none of `enforcements` is unprotected.
    pub(crate) fn of(workload: &Name, enforcements: &[(&Key, &Enforcement)]) -> Option<Self> {
        let mut whole = None;
        for (policy, enforcement) in enforcements {
            let Enforcement::Unprotected(part) = enforcement else { continue };
            let whole = whole.get_or_insert_with(|| Self::new(workload, part));
            whole.ports.extend(&part.ports);
            whole.policies.insert(policy.name.clone());
        }
        whole
    }

    /// What is open and why, without the workload's name.
    pub fn finding(&self) -> String {
        let ports: Vec<String> = self.ports.iter().map(u16::to_string).collect();
        match &ports[..] {
            [] => format!("unprotected: {}", self.cause),
            [port] => format!("unprotected on port {port}: {}", self.cause),
            ports => format!("unprotected on ports {}: {}", ports.join(", "), self.cause),
        }
    }
}

impl fmt::Display for UnprotectedWorkload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {}; {}", self.workload, self.finding(), self.remedy)
    }
}

impl MissingProxy {
    pub(crate) fn new(guard: &Guard<'_>) -> Self {
        let message = match guard.workload.filter(|workload| workload.is_live()) {
            Some(pod) if pod.marks.sidecar.is_some() => {
                "the Pod runs with a sidecar, which is connected to no replica".to_owned()
            }
            Some(pod) if pod.gateway().is_some() => "the Pod is a waypoint, and is connected to no replica".to_owned(),
            Some(_) => "the Pod is in ambient mode, and its node's ztunnel is connected to no replica".to_owned(),
            None => format!("no proxy of this workload is connected; start one, {}", how_to_accept()),
        };
        Self { workload: guard.name.clone(), message }
    }
}

fn how_to_accept() -> String {
    format!("or accept that with the annotation {IGNORE}: {UNPROTECTED} on the workload or the policy")
}

/// For people, about workloads that Istio's proxies or ztunnel guard.
pub fn describe_unconfirmable(count: usize) -> String {
    let workloads = if count == 1 { "workload has" } else { "workloads have" };
    format!("not confirmable: {count} {workloads} Istio's sidecar, gateway or ztunnel, which rbacd does not configure")
}

/// All of a catalog that has been told of any streams.
pub fn unprotected_workloads(catalog: &Catalog) -> Vec<UnprotectedWorkload> {
    Survey::of_gaps(catalog).coverage(None).unprotected
}

impl Survey<'_> {
    /// As it bears on the resources of this name, or on all.
    pub fn coverage(&self, policy: Option<&Name>) -> Coverage {
        let mut coverage = Coverage::default();
        let first_without_proxy = self.guards.partition_point(|guard| guard.proxy().is_some());
        for alike in self.guards[first_without_proxy..].chunk_by(Guard::is_like) {
            let all = alike[0].enforcements(&self.catalog);
            let asked: Vec<_> = all.iter().filter(|(key, _)| policy.is_none_or(|name| key.name == *name)).collect();
            let is_missed = if policy.is_some() { !asked.is_empty() } else { alike[0].is_awaited(&all) };
            match alike[0].presence {
                Presence::MissingProxy if is_missed => {
                    coverage.missing_proxies.extend(alike.iter().map(MissingProxy::new))
                }
                Presence::OtherProxy if !asked.is_empty() => coverage.unconfirmable += alike.len(),
                Presence::Nobody(_) => {
                    coverage.unprotected.extend(alike.iter().filter_map(|it| UnprotectedWorkload::of(it.name, &asked)));
                }
                _ => {}
            }
        }
        coverage
    }
}
