//! The listener to which capture sends every call.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use envoy_types::pb::{
    envoy::{
        config::{
            core::v3::TrafficDirection,
            listener::v3::{FilterChain, Listener},
        },
        extensions::matching::{
            common_inputs::network::v3::{DestinationIpInput, DestinationPortInput},
            input_matchers::ip::v3::Ip,
        },
    },
    google::protobuf::StringValue,
    xds::r#type::matcher::v3::{
        Matcher, StringMatcher,
        matcher::{
            MatcherList, MatcherType, OnMatch,
            matcher_list::{
                FieldMatcher, Predicate,
                predicate::{MatchType, SinglePredicate, single_predicate},
            },
            on_match,
        },
        string_matcher::MatchPattern,
    },
};
use ipnet::IpNet;
use rbacd_policy::well_known::OUTBOUND_PORT;

use super::{
    PASSTHROUGH, http,
    name::Stage,
    relay::{DIALLED, on_demand, remember_destination, text_state, to_cluster},
    sniffer,
};
use crate::{
    listener::parts::{chain, original_destination},
    proto::{cidr, flag, matcher_extension, socket_address},
};

const PASSTHROUGH_CHAIN: &str = "passthrough";
const CLOSED_CHAIN: &str = "closed";

/// The filter chain that takes a connection within the cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Route {
    /// To the cluster of [`Stage::Dialled`].
    #[default]
    Dialled,
    /// Straight to an HTTP connection manager.
    Http,
    /// To a cluster of [`Stage::Lookup`].
    Lookup,
}

/// What one sidecar's listener knows of its destinations.
#[derive(Debug, Default)]
pub struct Routes {
    pub known: BTreeMap<SocketAddr, Route>,
    pub otherwise: Route,
}

/// Those of a sidecar that has called nothing in the cluster.
pub fn listeners(cluster_ranges: &[IpNet]) -> [Listener; 1] {
    [captured(cluster_ranges, &Routes::default())]
}

/// They take the place of [`listeners`]. No change of `routes` drains a connection.
pub fn caller_listeners(cluster_ranges: &[IpNet], routes: &Routes, detection_timeout: Duration) -> [Listener; 4] {
    let mut captured = captured(cluster_ranges, routes);
    captured.filter_chains.extend([Route::Http, Route::Lookup].map(Route::chain));
    let [pacer, sniffer] = sniffer::listeners(detection_timeout);
    [captured, http::listener(), pacer, sniffer]
}

fn captured(cluster_ranges: &[IpNet], routes: &Routes) -> Listener {
    Listener {
        name: "virtualOutbound".to_owned(),
        address: socket_address("127.0.0.1", OUTBOUND_PORT),
        traffic_direction: TrafficDirection::Outbound.into(),
        enable_reuse_port: flag(false),
        listener_filters: vec![original_destination()],
        filter_chain_matcher: Some(by_destination(cluster_ranges, routes)),
        filter_chains: vec![
            Route::Dialled.chain(),
            chain(PASSTHROUGH_CHAIN, to_cluster(PASSTHROUGH)),
            chain(CLOSED_CHAIN, Vec::new()),
        ],
        ..Default::default()
    }
}

impl Route {
    fn name(self) -> &'static str {
        match self {
            Self::Dialled => "in_cluster",
            Self::Http => "http",
            Self::Lookup => "lookup",
        }
    }

    fn chain(self) -> FilterChain {
        let cluster = Stage::Dialled.name(DIALLED);
        let filters = match self {
            Self::Dialled => on_demand(vec![remember_destination()], &cluster),
            Self::Http => vec![http::connection_manager(DIALLED)],
            Self::Lookup => {
                // Nine of its ten digits. Envoy can cut the text of a filter state, but not that of a time.
                let state = vec![remember_destination(), text_state("rbacd.time", "%START_TIME(%s)%")];
                on_demand(state, &format!("{cluster}|%FILTER_STATE(rbacd.time:PLAIN):9%"))
            }
        };
        chain(self.name(), filters)
    }
}

/// Unlike a chain's own match, this can change without draining the chain.
fn by_destination(cluster_ranges: &[IpNet], routes: &Routes) -> Matcher {
    let otherwise = routes.otherwise.name();
    let by_port = |ports: Vec<(u16, Route)>| {
        let cases = ports.into_iter().map(|(port, route)| when(is_port(port), choose(route.name())));
        nested(cases.collect(), otherwise)
    };
    let known = exceptions(routes).into_iter().map(|(ports, addresses)| when(is_in(&addresses), by_port(ports)));
    let in_cluster = when(is_in(cluster_ranges), nested(known.collect(), otherwise));
    // Capture leaves 127.0.0.1 alone, so such a connection was made to this listener itself, and would loop.
    let mut cases = vec![when(is_in(&[IpAddr::from([127, 0, 0, 1]).into()]), choose(CLOSED_CHAIN))];
    cases.extend((!cluster_ranges.is_empty()).then_some(in_cluster));
    first_of(cases, PASSTHROUGH_CHAIN)
}

/// The addresses with ports that have a route of their own, grouped by those.
fn exceptions(routes: &Routes) -> BTreeMap<Vec<(u16, Route)>, Vec<IpNet>> {
    let mut ports: BTreeMap<IpAddr, Vec<(u16, Route)>> = BTreeMap::new();
    for (address, route) in routes.known.iter().filter(|(_, route)| **route != routes.otherwise) {
        ports.entry(address.ip()).or_default().push((address.port(), *route));
    }
    let mut groups: BTreeMap<_, Vec<IpNet>> = BTreeMap::new();
    for (ip, ports) in ports {
        groups.entry(ports).or_default().push(ip.into());
    }
    groups
}

/// Envoy's tree of ranges would do too, but logs a warning for each range at each update.
fn is_in(ranges: &[IpNet]) -> SinglePredicate {
    let ranges = Ip { cidr_ranges: ranges.iter().map(cidr).collect(), stat_prefix: "outbound".to_owned() };
    SinglePredicate {
        input: Some(matcher_extension("address", &DestinationIpInput {})),
        matcher: Some(single_predicate::Matcher::CustomMatch(matcher_extension("ranges", &ranges))),
    }
}

fn is_port(port: u16) -> SinglePredicate {
    let number = StringMatcher { match_pattern: Some(MatchPattern::Exact(port.to_string())), ignore_case: false };
    SinglePredicate {
        input: Some(matcher_extension("port", &DestinationPortInput {})),
        matcher: Some(single_predicate::Matcher::ValueMatch(number)),
    }
}

fn when(test: SinglePredicate, then: OnMatch) -> FieldMatcher {
    let predicate = Predicate { match_type: Some(MatchType::SinglePredicate(test)) };
    FieldMatcher { predicate: Some(predicate), on_match: Some(then) }
}

/// A list, because a map would be encoded in no fixed order.
fn first_of(matchers: Vec<FieldMatcher>, otherwise: &str) -> Matcher {
    let list = MatcherType::MatcherList(MatcherList { matchers });
    Matcher { matcher_type: Some(list), on_no_match: Some(Box::new(choose(otherwise))) }
}

fn nested(cases: Vec<FieldMatcher>, otherwise: &str) -> OnMatch {
    if cases.is_empty() {
        return choose(otherwise);
    }
    OnMatch { on_match: Some(on_match::OnMatch::Matcher(Box::new(first_of(cases, otherwise)))), ..Default::default() }
}

fn choose(chain: &str) -> OnMatch {
    let action = matcher_extension(chain, &StringValue { value: chain.to_owned() });
    OnMatch { on_match: Some(on_match::OnMatch::Action(action)), ..Default::default() }
}
