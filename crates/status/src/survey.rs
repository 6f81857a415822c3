//! Who guards each of some workloads.

use std::collections::BTreeSet;

use rbacd_policy::{Catalog, Enforcer, Name, Workload};

use crate::{
    ProxyStatus,
    guard::{Guard, Presence, is_our_ztunnel},
};

pub struct Survey<'a> {
    /// It knows of the streams.
    pub(crate) catalog: Catalog,
    /// Sorted by the kind of presence, so that alike ones stay in a row.
    pub(crate) guards: Vec<Guard<'a>>,
}

impl<'a> Survey<'a> {
    /// Of `workloads`, and of whatever `proxies` serve. Those must be all that `workloads` have, on any replica.
    pub fn new(
        catalog: &'a Catalog,
        workloads: impl IntoIterator<Item = &'a Name>,
        proxies: impl IntoIterator<Item = &'a ProxyStatus>,
    ) -> Self {
        let find = |name| catalog.workload(name).map(|workload| &**workload);
        let (mut guards, mut wards) = (Vec::new(), Vec::new());
        for proxy in proxies.into_iter().filter(|proxy| !proxy.has_ended(catalog)) {
            let guard = |name| Guard { name, workload: find(name), presence: Presence::Proxy(proxy) };
            guards.extend(proxy.served_workload().map(guard));
            wards.extend(proxy.ward().map(guard));
        }
        let catalog = catalog.clone().with_streams(guards.iter().map(|guard| guard.name.clone()));
        // Another replica may not have seen yet that the Pod has left the mesh.
        wards.retain(|ward| ward.workload.is_some_and(|pod| is_our_ztunnel(&catalog, catalog.enforcer(pod))));
        guards.append(&mut wards);
        let served: BTreeSet<&Name> = guards.iter().map(|guard| guard.name).collect();

        let (mut missing, mut others, mut gaps) = (Vec::new(), Vec::new(), Vec::new());
        for workload in BTreeSet::from_iter(workloads).into_iter().filter_map(find) {
            let enforcer = catalog.enforcer(workload);
            match enforcer {
                _ if !is_running(workload) => {}
                _ if served.contains(&workload.name) => {}
                _ if enforcer == Enforcer::Rbacd || is_our_ztunnel(&catalog, enforcer) => {
                    missing.push(guard(workload, Presence::MissingProxy))
                }
                Enforcer::Istio | Enforcer::Ztunnel => others.push(guard(workload, Presence::OtherProxy)),
                Enforcer::Rbacd | Enforcer::None(_) => {}
            }
            gaps.extend(gap(&catalog, workload, enforcer));
        }
        guards.extend([missing, others, gaps].concat());
        Self { catalog, guards }
    }

    /// Of only the ports that no proxy sees, in a catalog that has been told of any streams.
    pub(crate) fn of_gaps(catalog: &'a Catalog) -> Self {
        let guards =
            catalog.workloads().filter_map(|workload| gap(catalog, workload, catalog.enforcer(workload))).collect();
        Self { catalog: catalog.clone(), guards }
    }
}

fn guard<'a>(workload: &'a Workload, presence: Presence<'a>) -> Guard<'a> {
    Guard { name: &workload.name, workload: Some(workload), presence }
}

fn gap<'a>(catalog: &Catalog, workload: &'a Workload, enforcer: Enforcer) -> Option<Guard<'a>> {
    let leaves_ports_out = !workload.uncaptured_ports.is_empty() || workload.marks.included_ports.is_some();
    // A Pod that is starting or being deleted can answer for as long as it has an address.
    let can_answer = is_running(workload) || !workload.addresses.is_empty();
    // ztunnel checks no tokens.
    let has_gap = matches!(enforcer, Enforcer::None(_)) || leaves_ports_out || is_our_ztunnel(catalog, enforcer);
    (has_gap && can_answer).then(|| guard(workload, Presence::Nobody(enforcer)))
}

/// Only a cluster's Pod says whether it runs.
fn is_running(workload: &Workload) -> bool {
    if workload.is_live() { workload.running } else { !workload.marks.has_finished }
}
