//! What Istio's sidecars report. Their filters are istiod's, so rbacd has to infer what its own would say.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use rbacd_policy::{
    Action, Catalog, Enforcer, Name, Profile, Protocol, ServedProfiles, Workload, well_known::ISTIO_OWN_PORTS,
};

use crate::{
    Call, DryRunAllow, Report,
    replay::{Replayer, Truth},
};

pub enum IstioEntry {
    Report(Box<IstioReport>),
    /// The same event is in the sidecar's other log.
    Other,
}

pub struct IstioReport {
    /// It has no stamp.
    pub report: Report,
    /// Of a call that the Pod made itself, this is not the Pod's address.
    pub destination: IpAddr,
    /// How long the request or connection lasted.
    pub age: Duration,
    pub met_dry_run_deny: bool,
    /// The last enforced rule that matched, by policy and index. Envoy names none on TCP.
    pub last_rule: Option<(Name, usize)>,
}

impl IstioReport {
    /// Whether it met dry-run rules of just the actions that `profile` has them for.
    pub fn fits(&self, profile: &Profile) -> bool {
        let is_tried = |action| profile.policies.iter().any(|policy| policy.dry_run && policy.action == action);
        self.met_dry_run_deny == is_tried(Action::Deny)
            && (self.report.sighting.dry_run_allow != DryRunAllow::NotAsked) == is_tried(Action::Allow)
    }
}

/// Only these can report. istiod gives the logs of servers to no gateway.
pub fn has_istios_sidecar(catalog: &Catalog, workload: &Workload) -> bool {
    catalog.enforcer(workload) == Enforcer::Istio && !catalog.is_istio_gateway(workload)
}

/// What the proxy that reports for `workload` is to hold.
pub(crate) fn reported_profiles(catalog: &Catalog, workload: &Workload) -> ServedProfiles {
    if has_istios_sidecar(catalog, workload) {
        return catalog.effective_profile(workload).into();
    }
    catalog.served_profiles(workload)
}

/// The declared ports that may not be HTTP. Istio's sidecar reports no connection there for as long as it is open.
pub fn tcp_ports(profile: &Profile, workload: &Workload) -> BTreeSet<u16> {
    let declared = profile.ports.keys().copied().chain(workload.ports.iter().map(|port| port.number));
    let captured = declared.filter(|port| !ISTIO_OWN_PORTS.contains(port) && !profile.unguarded.contains(*port));
    captured.filter(|port| profile.protocol(*port) != Protocol::Http).collect()
}

/// An enforced ALLOW rule that admits a call, or may do so by something that is not reported.
pub struct Admission {
    pub policy: Name,
    pub index: usize,
    pub digest: u64,
    pub is_certain: bool,
}

/// In Envoy's order, up to the first that certainly matches.
pub fn admissions(profile: &Profile, call: &Call) -> Vec<Admission> {
    let mut matching = Replayer::new(profile).replay(call, |replay| {
        let policies = profile.policies.iter().filter(|policy| policy.action == Action::Allow && !policy.dry_run);
        let rules = policies.flat_map(|policy| policy.rules.iter().enumerate().map(move |(at, it)| (policy, at, it)));
        let tried = rules.map(|(policy, index, rule)| (policy, index, replay.matches(Action::Allow, rule)));
        Vec::from_iter(tried.filter(|(.., truth)| *truth != Truth::No))
    });
    matching.sort_by_cached_key(|(policy, index, _)| policy.rule_name(*index));
    if let Some(first) = matching.iter().position(|(.., truth)| *truth == Truth::Yes) {
        matching.truncate(first + 1);
    }
    let is_certain = matching.len() == 1;
    let admissions = matching.into_iter().map(|(policy, index, _)| Admission {
        policy: policy.meta.name.clone(),
        index,
        digest: policy.rules[index].digest,
        is_certain,
    });
    admissions.collect()
}
