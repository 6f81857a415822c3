//! When a proxy's TCP chains are drained.
//!
//! Envoy decides a connection once, so a chain gets a new epoch whenever its rules may refuse what they admitted.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rbacd_xds::{Resource, Subscription, SyncState};

use super::{
    chain::Chain,
    target::{EnvoyTarget, Plan},
};
use crate::{Layout, Ports, TcpSlot};

/// The TCP filters that a proxy asks for, with their epochs.
pub(super) type WantedTcp = BTreeMap<Ports, BTreeSet<(u32, TcpSlot)>>;

#[derive(Default)]
pub(super) struct TcpEpochs {
    chains: BTreeMap<Ports, OfferedChain>,
}

struct OfferedChain {
    epoch: u32,
    /// `None` once no listener has the chain. Its filters fall behind while it drains, so it never comes back.
    chain: Option<Arc<Chain>>,
}

impl TcpEpochs {
    /// Also of a chain that no listener has any more.
    pub fn latest(&self, ports: &Ports) -> Option<u32> {
        self.chains.get(ports).map(|offered| offered.epoch)
    }

    pub fn of<'a>(&'a self, layout: &'a Layout) -> impl Iterator<Item = (&'a Ports, u32)> {
        layout.tcp_ports().filter_map(|ports| Some((ports, self.latest(ports)?)))
    }

    pub fn are_kept_by(&self, plan: &Plan) -> bool {
        let is_kept = |(ports, offered): (&Ports, &OfferedChain)| {
            offered.chain.as_ref().is_none_or(|chain| Arc::ptr_eq(chain, &plan.chain(ports)))
        };
        self.chains.iter().all(is_kept)
    }

    pub fn clear(&mut self) {
        self.chains.clear();
    }

    /// Returns the chains whose epoch the proxy brings from an earlier stream.
    pub fn offer<'a>(&mut self, EnvoyTarget { plan, layout }: &'a EnvoyTarget, wanted: &WantedTcp) -> Vec<&'a Ports> {
        let served: BTreeSet<&Ports> = layout.spec.tcp_ports().collect();
        for (_, gone) in self.chains.iter_mut().filter(|(ports, _)| !served.contains(ports)) {
            gone.chain = None;
        }
        // Pods come and go behind a waypoint without end. Envoy keeps no filter that it has stopped asking for.
        self.chains.retain(|ports, it| it.chain.is_some() || ports.fronted().is_none() || wanted.contains_key(ports));
        let mut inherited = Vec::new();
        for ports in layout.spec.tcp_ports() {
            let chain = plan.chain(ports);
            let may_replace = |old: &Arc<Chain>| Arc::ptr_eq(old, &chain) || plan.only_widens(ports, old);
            let epoch = match (self.chains.get(ports), wanted.get(ports).and_then(BTreeSet::last)) {
                (Some(old), _) if old.chain.as_ref().is_some_and(may_replace) => old.epoch,
                (Some(old), _) => old.epoch.wrapping_add(1),
                (None, Some((epoch, _))) => {
                    inherited.push(ports);
                    *epoch
                }
                (None, None) => 0,
            };
            self.chains.insert(ports.clone(), OfferedChain { epoch, chain: Some(chain) });
        }
        inherited
    }

    /// An inherited chain that is not the current one may have admitted anyone. True if any gets a new epoch.
    pub fn drain_outdated(&mut self, inherited: &[&Ports], plan: &Plan, filters: &Subscription) -> bool {
        let is_held = |filter: &Resource| filters.state_of(&filter.name) == SyncState::Synced;
        let mut drained_any = false;
        for (ports, offered) in self.chains.iter_mut().filter(|(ports, _)| inherited.contains(ports)) {
            if !plan.tcp(ports, offered.epoch).iter().all(is_held) {
                offered.epoch = offered.epoch.wrapping_add(1);
                drained_any = true;
            }
        }
        drained_any
    }
}
