use std::time::Duration;

use envoy_types::pb::{
    envoy::{
        config::{
            core::v3::{CidrRange, TrafficDirection},
            listener::v3::{
                Filter, FilterChain, FilterChainMatch, Listener,
                listener::{InternalListenerConfig, ListenerSpecifier},
            },
        },
        extensions::{
            filters::{
                common::set_filter_state::v3::{FilterStateValue, filter_state_value::SharedWithUpstream},
                network::{
                    set_filter_state::v3::Config,
                    tcp_proxy::v3::{TcpProxy, tcp_proxy::OnDemand},
                },
            },
            matching::common_inputs::network::v3::DestinationIpInput,
        },
    },
    google::protobuf::StringValue,
    xds::r#type::matcher::v3::{
        Matcher,
        matcher::{MatcherTree, MatcherType, OnMatch, matcher_tree::TreeType, on_match},
    },
};
use ipnet::IpNet;
use prost::{Message, Name};
use rbacd_policy::well_known::OUTBOUND_PORT;

use super::{NAME_PREFIX, PASSTHROUGH, SNIFFED_SUFFIX, SNIFFER};
use crate::{
    listener::{PLAINTEXT_HTTP, http_inspector, network_filter, original_destination, tcp_proxy},
    proto::{cidr, duration, filter_state as state, flag, from_ads, matcher_extension, socket_address},
    tls::HTTP_ALPN,
};

const CLUSTER_KEY: &str = "envoy.tcp_proxy.cluster";
const DESTINATION_KEY: &str = "rbacd.destination";
const IN_CLUSTER: &str = "in_cluster";
/// How long a connection to a new destination waits for rbacd before it is closed.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// envoy-types lacks this message.
#[derive(Clone, PartialEq, Message)]
struct IpMatcher {
    #[prost(message, repeated, tag = "1")]
    range_matchers: Vec<IpRangeMatcher>,
}

#[derive(Clone, PartialEq, Message)]
struct IpRangeMatcher {
    #[prost(message, repeated, tag = "1")]
    ranges: Vec<CidrRange>,
    #[prost(message, optional, tag = "2")]
    on_match: Option<OnMatch>,
}

impl Name for IpMatcher {
    const NAME: &str = "IPMatcher";
    const PACKAGE: &str = "xds.type.matcher.v3";

    /// prost's default has no host. Envoy takes that, but then fails to print its configuration.
    fn type_url() -> String {
        format!("type.googleapis.com/{}", Self::full_name())
    }
}

pub fn listeners(cluster_ranges: &[IpNet]) -> [Listener; 2] {
    [captured(cluster_ranges), sniffer()]
}

fn captured(cluster_ranges: &[IpNet]) -> Listener {
    let destination = FilterStateValue {
        factory_key: "envoy.string".to_owned(),
        shared_with_upstream: SharedWithUpstream::Once.into(),
        ..state(DESTINATION_KEY, "%DOWNSTREAM_LOCAL_ADDRESS%")
    };
    let cluster = state(CLUSTER_KEY, &format!("{NAME_PREFIX}%DOWNSTREAM_LOCAL_ADDRESS%"));
    let passthrough = network_filter("envoy.filters.network.tcp_proxy", &tcp_proxy(PASSTHROUGH, PASSTHROUGH));
    Listener {
        name: "virtualOutbound".to_owned(),
        address: socket_address("127.0.0.1", OUTBOUND_PORT),
        traffic_direction: TrafficDirection::Outbound.into(),
        enable_reuse_port: flag(false),
        listener_filters: vec![original_destination()],
        filter_chain_matcher: Some(by_destination(cluster_ranges)),
        filter_chains: vec![
            chain(IN_CLUSTER, on_demand(vec![cluster, destination])),
            chain("passthrough", vec![passthrough]),
            chain("closed", Vec::new()),
        ],
        ..Default::default()
    }
}

/// Unlike a chain's own match, this can change without draining the chain.
fn by_destination(cluster_ranges: &[IpNet]) -> Matcher {
    let choose = |chain: &str| OnMatch {
        on_match: Some(on_match::OnMatch::Action(matcher_extension(chain, &StringValue { value: chain.to_owned() }))),
        ..Default::default()
    };
    let route = |ranges: &[IpNet], chain| IpRangeMatcher {
        ranges: ranges.iter().map(cidr).collect(),
        on_match: Some(choose(chain)),
    };
    // Capture leaves 127.0.0.1 alone, so such a connection was made to this listener itself, and would loop.
    let own_address = route(&[IpNet::from(std::net::IpAddr::from([127, 0, 0, 1]))], "closed");
    let mut range_matchers = vec![own_address];
    range_matchers.extend((!cluster_ranges.is_empty()).then(|| route(cluster_ranges, IN_CLUSTER)));
    let tree = MatcherTree {
        input: Some(matcher_extension("destination", &DestinationIpInput {})),
        tree_type: Some(TreeType::CustomMatch(matcher_extension("ranges", &IpMatcher { range_matchers }))),
    };
    Matcher { matcher_type: Some(MatcherType::MatcherTree(tree)), on_no_match: Some(Box::new(choose("passthrough"))) }
}

fn sniffer() -> Listener {
    let cluster =
        || state(CLUSTER_KEY, &format!("{NAME_PREFIX}%FILTER_STATE({DESTINATION_KEY}:PLAIN)%{SNIFFED_SUFFIX}"));
    // The far side's codec tells the HTTP versions apart by itself.
    let as_http = state("envoy.network.application_protocols", HTTP_ALPN[0]);
    let is_http =
        FilterChainMatch { application_protocols: PLAINTEXT_HTTP.map(str::to_owned).into(), ..Default::default() };
    Listener {
        name: SNIFFER.to_owned(),
        listener_specifier: Some(ListenerSpecifier::InternalListener(InternalListenerConfig::default())),
        listener_filters: vec![http_inspector()],
        listener_filters_timeout: duration(Duration::ZERO),
        filter_chains: vec![
            FilterChain { filter_chain_match: Some(is_http), ..chain("http", on_demand(vec![cluster(), as_http])) },
            chain("tcp", on_demand(vec![cluster()])),
        ],
        ..Default::default()
    }
}

fn chain(name: &str, filters: Vec<Filter>) -> FilterChain {
    FilterChain { name: name.to_owned(), filters, ..Default::default() }
}

/// There is no fallback: it would send meshed traffic in plaintext.
fn on_demand(on_new_connection: Vec<FilterStateValue>) -> Vec<Filter> {
    let on_demand =
        Some(OnDemand { odcds_config: from_ads(), timeout: duration(LOOKUP_TIMEOUT), ..Default::default() });
    let proxy = TcpProxy { on_demand, ..tcp_proxy("outbound", "BlackHoleCluster") };
    vec![
        network_filter("envoy.filters.network.set_filter_state", &Config { on_new_connection, ..Default::default() }),
        network_filter("envoy.filters.network.tcp_proxy", &proxy),
    ]
}
