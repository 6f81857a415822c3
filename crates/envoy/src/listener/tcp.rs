//! The network filters of a TCP chain, which dial the application only once the gate has admitted the caller.

use std::time::Duration;

use envoy_types::pb::envoy::{
    config::{
        core::v3::BackoffStrategy,
        listener::v3::{Filter, filter::ConfigType},
    },
    extensions::filters::{
        common::set_filter_state::v3::FilterStateValue,
        network::{
            ext_authz::v3::ExtAuthz,
            rbac::v3::Rbac,
            set_filter_state::v3::Config,
            tcp_proxy::v3::{TcpProxy, UpstreamConnectMode},
        },
    },
};
use prost::Name;
use rbacd_policy::Transport;

use super::{
    access_log, checkpoint,
    parts::{network_filter, tcp_proxy},
};
use crate::{
    Epochs, FilterName, Layout, TcpSlot,
    cluster::HOLD,
    counters,
    filter::gate::{ADMIT, ASK, key},
    layout::Inbound,
    proto::{discovery, duration, filter_state, number},
};

/// With the back-off below, a refused connection lasts about half a second. That is time for a first byte, at which the
/// RBAC filters close it and count it in their statistics.
const CONNECT_ATTEMPTS: u32 = 10;
/// Each pause is a random part of this. It must not grow: a chain's connections share one back-off, which never resets.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// Without room for early data Envoy reads nothing, not even the handshake, until it has dialled.
const EARLY_DATA_BYTES: u32 = 16 * 1024;

pub fn filters(layout: &Layout, inbound: &Inbound, epochs: &Epochs, has_client_hello: bool) -> Vec<Filter> {
    let epoch = epochs.tcp.get(&inbound.ports).copied().unwrap_or_default();
    let discovered = |slot| {
        let type_urls = match slot {
            TcpSlot::Gate => vec![Config::type_url()],
            TcpSlot::Custom => vec![Rbac::type_url(), ExtAuthz::type_url()],
            TcpSlot::Mark | TcpSlot::Deny | TcpSlot::Allow => vec![Rbac::type_url()],
        };
        Filter {
            name: FilterName::Tcp { ports: inbound.ports.clone(), slot, epoch }.to_string(),
            config_type: Some(ConfigType::ConfigDiscovery(discovery(type_urls))),
        }
    };
    let mut filters = Vec::new();
    if !has_client_hello {
        let flag = filter_state(key::NO_CLIENT_HELLO, "true");
        filters.push(after_handshake(vec![FilterStateValue { factory_key: "envoy.string".to_owned(), ..flag }]));
    }
    filters.extend(TcpSlot::ALL.map(discovered));
    filters.push(after_handshake(route(layout, inbound)));
    filters.push(network_filter("envoy.filters.network.tcp_proxy", &gated_proxy(layout, inbound)));
    filters
}

/// Picks the cluster by the gate's verdict.
fn route(layout: &Layout, inbound: &Inbound) -> Vec<FilterStateValue> {
    let (verdict, application) = (format!("filter_state['{}']", key::VERDICT), inbound.cluster_name(Transport::Tcp));
    let has_verdict = format!("'{}' in filter_state", key::VERDICT);
    let asking = if layout.has_checkpoint() { checkpoint::NAME } else { &application };
    let cluster = format!(
        "%CEL({has_verdict}&&{verdict}==b'{ADMIT}'?'{application}':{has_verdict}&&{verdict}==b'{ASK}'?'{asking}':'{HOLD}')%"
    );
    let mut route = vec![filter_state(key::CLUSTER, &cluster)];
    if layout.has_checkpoint() {
        let is_direct = format!("%CEL(!({has_verdict}&&{verdict}==b'{ASK}'))%");
        route.push(filter_state("envoy.tcp_proxy.disable_tunneling", &is_direct));
    }
    route
}

/// Without the runtime flag that new bootstraps set, Envoy picks the cluster before the handshake, and again for each
/// retry. Then the first attempt fails on `HOLD`, and the second follows after a pause.
fn gated_proxy(layout: &Layout, inbound: &Inbound) -> TcpProxy {
    let (cluster, via) = (inbound.cluster_name(Transport::Tcp), inbound.ports.via());
    let backoff = BackoffStrategy { base_interval: duration(RETRY_INTERVAL), max_interval: duration(RETRY_INTERVAL) };
    let connect_mode = match inbound.dials_at_first_byte {
        true => UpstreamConnectMode::OnDownstreamData,
        false => UpstreamConnectMode::OnDownstreamTlsHandshake,
    };
    TcpProxy {
        upstream_connect_mode: connect_mode.into(),
        idle_timeout: duration(layout.limits.tcp_idle_timeout),
        max_early_data_bytes: number(EARLY_DATA_BYTES),
        max_connect_attempts: number(CONNECT_ATTEMPTS),
        backoff_options: Some(backoff),
        tunneling_config: layout.has_checkpoint().then(|| checkpoint::tunnel(&cluster, via)),
        access_log: [access_log::logs(layout, Transport::Tcp, via), vec![counters::of_connections()]].concat(),
        access_log_options: access_log::tcp_options(),
        ..tcp_proxy(&cluster, HOLD)
    }
}

fn after_handshake(on_downstream_tls_handshake: Vec<FilterStateValue>) -> Filter {
    let config = Config { on_downstream_tls_handshake, ..Default::default() };
    network_filter("envoy.filters.network.set_filter_state", &config)
}
