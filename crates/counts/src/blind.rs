//! Where a rule may be in use without being counted.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rbacd_policy::{AuthorizationPolicy, Catalog, Enforcer, Name, Rule, Workload};
use rbacd_status::{ProxyStatus, SIDECAR};
use serde::{Deserialize, Serialize};

use crate::is_counted;

/// What a proxy counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Counting {
    Nothing,
    OnlyHttp,
    Everything,
}

impl Counting {
    pub fn misses(self, rule: &Rule) -> bool {
        match self {
            Self::Nothing => true,
            Self::OnlyHttp => !rule.conditions().any(|condition| condition.attribute.is_http_only()),
            Self::Everything => false,
        }
    }
}

/// Why a workload's traffic is not counted. Each text follows the workload's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum Blind {
    #[strum(to_string = "is enforced by Istio, which has reported nothing; see `rbacd telemetry`")]
    Istio,
    #[strum(to_string = "is enforced by ztunnel, which reports nothing")]
    Ztunnel,
    #[strum(to_string = "has no proxy")]
    Unprotected,
    #[strum(to_string = "has no connected proxy")]
    NotConnected,
    #[strum(to_string = "has a proxy that is disconnected")]
    Disconnected,
    #[strum(to_string = "has a proxy that does not count; restart it, with a new bootstrap if it has a stored one")]
    OldBootstrap,
    #[strum(to_string = "has a proxy that does not hold the current policy")]
    Behind,
    #[strum(to_string = "has a proxy with its own listeners, which counts no TCP connections")]
    OwnListeners,
    #[strum(to_string = "has a port that may be TCP, and Istio reports no connection that is still open")]
    OpenConnections,
}

impl Blind {
    fn counts_http(self) -> bool {
        matches!(self, Self::OwnListeners | Self::OpenConnections)
    }
}

#[derive(Default)]
struct Spots {
    is_counted_somewhere: bool,
    /// By their owners' names.
    workloads: BTreeMap<Blind, BTreeSet<Name>>,
}

/// For each counted policy, the workloads at which it is not counted just now.
#[derive(Default)]
pub struct BlindSpots(HashMap<Name, Spots>);

impl BlindSpots {
    /// `catalog` knows of the streams, `proxies` are those of all replicas, and `counting` has the workloads of which
    /// some proxy does not count everything, and those whose sidecar of Istio's reports.
    pub fn new<'a>(
        catalog: &Catalog,
        workloads: impl Iterator<Item = &'a Workload>,
        proxies: &[ProxyStatus],
        counting: &BTreeMap<Name, Counting>,
    ) -> Self {
        let mut by_workload = HashMap::<&Name, Vec<&ProxyStatus>>::new();
        for proxy in proxies.iter().filter(|proxy| proxy.assigned) {
            proxy.workload.iter().for_each(|name| by_workload.entry(name).or_default().push(proxy));
        }
        let mut all = Self::default();
        for workload in workloads.filter(|workload| !workload.marks.has_finished) {
            let proxies = by_workload.get(&workload.name).map_or(&[][..], Vec::as_slice);
            let is_connected = proxies.iter().any(|proxy| proxy.disconnected_at.is_none());
            // Nothing calls a Pod that has yet to start, or is on its way out.
            if !is_connected && (workload.terminating || is_starting(workload)) {
                continue;
            }
            let (enforcer, counting) = (catalog.enforcer(workload), counting.get(&workload.name).copied());
            for policy in catalog.served_profiles(workload).policies().filter(|policy| is_counted(policy)) {
                let blind = match enforcer {
                    Enforcer::Istio if counting == Some(Counting::Everything) => None,
                    Enforcer::Istio if counting == Some(Counting::OnlyHttp) => Some(Blind::OpenConnections),
                    Enforcer::Istio => Some(Blind::Istio),
                    Enforcer::Ztunnel => Some(Blind::Ztunnel),
                    Enforcer::None(_) => match catalog.unprotected(workload, &policy.meta, &policy.attachment) {
                        Some(_) => Some(Blind::Unprotected),
                        None => continue,
                    },
                    Enforcer::Rbacd if !is_connected => Some(Blind::NotConnected),
                    Enforcer::Rbacd => of_proxies(policy, proxies, counting),
                };
                let spots = all.0.entry(policy.meta.name.clone()).or_default();
                spots.is_counted_somewhere |= blind.is_none_or(Blind::counts_http);
                if let Some(blind) = blind {
                    spots.workloads.entry(blind).or_default().insert(workload.owner_name());
                }
            }
        }
        all
    }

    /// Why a use of the rule could go unseen. It names only workloads of the namespaces that `shows` picks.
    pub(crate) fn reason(&self, policy: &Name, rule: &Rule, shows: impl Fn(&str) -> bool) -> Option<String> {
        let spots = self.0.get(policy);
        let mut found = spots.into_iter().flat_map(|spots| &spots.workloads);
        let Some((blind, workloads)) = found.find(|(blind, _)| !blind.counts_http() || Counting::OnlyHttp.misses(rule))
        else {
            let is_counted = spots.is_some_and(|spots| spots.is_counted_somewhere);
            return (!is_counted).then(|| "its policy selects no workload that runs".to_owned());
        };
        let mut shown = workloads.iter().filter(|workload| shows(&workload.namespace));
        Some(match (shown.next(), shown.count()) {
            (None, _) => "it is not counted in a namespace that you may not read".to_owned(),
            (Some(first), 0) => format!("{first} {blind}"),
            (Some(first), more) => format!("{first}, like {more} more, {blind}"),
        })
    }
}

fn is_starting(workload: &Workload) -> bool {
    workload.is_live() && workload.marks.sidecar.is_some() && !workload.running && workload.addresses.is_empty()
}

/// At least one of `proxies` is connected.
fn of_proxies(policy: &AuthorizationPolicy, proxies: &[&ProxyStatus], counting: Option<Counting>) -> Option<Blind> {
    let (gone, connected): (Vec<&ProxyStatus>, Vec<_>) = proxies.iter().partition(|it| it.disconnected_at.is_some());
    let is_behind =
        |proxy: &&ProxyStatus| proxy.policies.is_none() || proxy.pending_policies.contains(&policy.meta.name);
    match counting {
        Some(Counting::Nothing) => Some(Blind::OldBootstrap),
        // A Pod has one sidecar, so the other was that of an earlier Pod of its name.
        _ if gone
            .iter()
            .any(|proxy| proxy.kind.as_deref().is_none_or(|kind| ![SIDECAR, "waypoint"].contains(&kind))) =>
        {
            Some(Blind::Disconnected)
        }
        _ if connected.iter().any(is_behind) => Some(Blind::Behind),
        Some(Counting::OnlyHttp) => Some(Blind::OwnListeners),
        _ => None,
    }
}
