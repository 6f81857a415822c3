//! What one sidecar asks for and holds in order to call others.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use rbacd_index::{Demand, Origin};
use rbacd_xds::{Interest, Resource};

use super::target::CompiledLayout;
use crate::{
    outbound::{self, DestinationName, Route, Routes, Stage},
    proto::resource,
};

/// Bounds the work of one request. Envoy names new destinations a few at a time.
const MAX_NEW_NAMES: usize = 20_000;
/// In tens of seconds: how old a lookup may be, on a new stream, for a connection to be waiting for it still.
const LOOKUP_AGE: u64 = 1;

pub(super) struct Calls {
    /// Those of the last request.
    pub demands: Vec<Demand>,
    clusters: BTreeMap<Arc<str>, Resource>,
    routes: Routes,
    listeners: Vec<Resource>,
    /// The layout that `listeners` were made for, until `routes` call for others.
    laid_out: Option<Arc<CompiledLayout>>,
}

impl Default for Calls {
    fn default() -> Self {
        let sniffer = outbound::sniffer_cluster();
        let sniffer = resource(&sniffer.name, &sniffer);
        let clusters = [(sniffer.name.clone(), sniffer)].into();
        Self { demands: Vec::new(), clusters, routes: Routes::default(), listeners: Vec::new(), laid_out: None }
    }
}

impl Calls {
    /// An empty `cluster` withdraws the one of that name.
    pub fn supply(&mut self, name: DestinationName, cluster: Resource) {
        let is_withdrawn = cluster.body.is_empty();
        if name.stage == Stage::Dialled {
            let is_http = outbound::next_stage(&cluster) == Some(Stage::Http);
            let route = (!is_withdrawn).then_some(if is_http { Route::Http } else { Route::Dialled });
            self.route(name, route);
        }
        if is_withdrawn {
            self.clusters.remove(&cluster.name);
        } else {
            self.clusters.insert(cluster.name.clone(), cluster);
        }
    }

    fn route(&mut self, name: DestinationName, route: Option<Route>) {
        let Routes { known, otherwise } = &mut self.routes;
        let before = (known.get(&name.address).copied().unwrap_or(*otherwise), *otherwise);
        match route {
            Some(route) => _ = known.insert(name.address, route),
            None => {
                known.remove(&name.address);
                // Envoy would wait for that name without asking again. The held are fewer to list than the released.
                *otherwise = Route::Lookup;
            }
        }
        if before != (route.unwrap_or(*otherwise), *otherwise) {
            self.laid_out = None;
        }
    }

    pub fn clusters(&self) -> impl Iterator<Item = &Resource> {
        self.clusters.values()
    }

    /// As of the last `lay_out`.
    pub fn listeners(&self) -> &[Resource] {
        &self.listeners
    }

    pub fn lay_out(&mut self, layout: &Arc<CompiledLayout>) {
        if self.laid_out.as_ref().is_some_and(|old| Arc::ptr_eq(old, layout)) {
            return;
        }
        self.listeners = layout.spec.caller_listeners(&self.routes);
        self.laid_out = Some(layout.clone());
    }
}

/// Takes the destinations out of a request for clusters. Envoy never unsubscribes from one, so as subscriptions they
/// would grow until the stream is refused. The wildcard carries them instead.
pub(super) fn take_demands(interest: &mut Interest, is_first: bool, now: Timestamp) -> Vec<Demand> {
    let Interest::Delta { subscribe, held, .. } = interest else { return Vec::new() };
    let mut asked = Vec::new();
    subscribe.retain(|name| DestinationName::parse(name).inspect(|name| asked.push(*name)).is_none());
    let demand = |name: DestinationName, origin| Demand { name: name.to_string().into(), origin };
    if !is_first {
        return asked.into_iter().take(MAX_NEW_NAMES).map(|name| demand(name, Origin::Call)).collect();
    }
    let tens = now.as_second().unsigned_abs() / 10;
    let is_awaited =
        |name: &&DestinationName| matches!(name.stage, Stage::Lookup(time) if time.saturating_add(LOOKUP_AGE) >= tens);
    let awaited = asked.iter().filter(is_awaited).take(MAX_NEW_NAMES).map(|name| demand(*name, Origin::Call));
    // What it holds comes first, in case there is no room for all.
    let held = held.iter().filter_map(|(name, _)| Some((DestinationName::parse(name)?, Origin::Held)));
    let inherited = held.chain(asked.iter().map(|name| (*name, Origin::EarlierRequest)));
    let inherited = inherited.map(|(name, origin)| match name.stage {
        Stage::Lookup(_) => demand(Stage::Dialled.of(name.address), origin),
        _ => demand(name, origin),
    });
    inherited.chain(awaited).collect()
}
