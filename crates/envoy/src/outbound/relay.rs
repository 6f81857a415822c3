//! The parts from which outbound listeners are made, and the hop from one to the next.

use std::time::Duration;

use envoy_types::pb::envoy::{
    config::listener::v3::Filter,
    extensions::filters::{
        common::set_filter_state::v3::{FilterStateValue, filter_state_value::SharedWithUpstream},
        network::{
            set_filter_state::v3::Config,
            tcp_proxy::v3::{TcpProxy, tcp_proxy::OnDemand},
        },
    },
};

use crate::{
    listener::parts::{network_filter, tcp_proxy},
    proto::{duration, filter_state, from_ads},
};

/// How long a call to a new destination waits for rbacd before it fails.
pub const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// The address that the application dialled, as the listener that captures sees it.
pub const DIALLED: &str = "%DOWNSTREAM_LOCAL_ADDRESS%";
/// The same, in an internal listener.
pub const HANDED_OVER: &str = "%FILTER_STATE(rbacd.destination:PLAIN)%";

/// Sets `HANDED_OVER`.
pub fn remember_destination() -> FilterStateValue {
    FilterStateValue {
        shared_with_upstream: SharedWithUpstream::Transitive.into(),
        ..text_state("rbacd.destination", DIALLED)
    }
}

pub fn text_state(key: &str, format: &str) -> FilterStateValue {
    FilterStateValue { factory_key: "envoy.string".to_owned(), ..filter_state(key, format) }
}

pub fn to_cluster(cluster: &str) -> Vec<Filter> {
    vec![proxy_filter(cluster, cluster, None)]
}

/// Sets `state`, and then fetches the cluster that the format string `cluster` names. There is no fallback: it would
/// send meshed traffic in plaintext.
pub fn on_demand(mut state: Vec<FilterStateValue>, cluster: &str) -> Vec<Filter> {
    state.push(filter_state("envoy.tcp_proxy.cluster", cluster));
    let state = Config { on_new_connection: state, ..Default::default() };
    let lookup = OnDemand { odcds_config: from_ads(), timeout: duration(LOOKUP_TIMEOUT), ..Default::default() };
    vec![
        network_filter("envoy.filters.network.set_filter_state", &state),
        proxy_filter("outbound", "BlackHoleCluster", Some(lookup)),
    ]
}

fn proxy_filter(stat_prefix: &str, cluster: &str, on_demand: Option<OnDemand>) -> Filter {
    // How long a call may be silent is for its two ends to say.
    let proxy = TcpProxy { on_demand, idle_timeout: duration(Duration::ZERO), ..tcp_proxy(stat_prefix, cluster) };
    network_filter("envoy.filters.network.tcp_proxy", &proxy)
}
