//! Inbound listeners.

mod access_log;
pub mod checkpoint;
mod file_log;
mod filter_chain;
mod http;
pub mod informer;
mod inspector;
pub mod parts;
mod scheme;
mod tcp;
pub mod tunnel_end;

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

pub use access_log::{AGE_TAG, CALLER_TAG, CHAIN_TAG, DETAILS_TAG, REPORT_INTERVAL, SOURCE_TAG};
use envoy_types::pb::envoy::{
    config::{
        core::v3::TrafficDirection,
        listener::v3::{
            FilterChain, FilterChainMatch, Listener, ListenerFilter, ListenerFilterChainMatchPredicate,
            listener_filter_chain_match_predicate::{MatchSet, Rule},
        },
    },
    extensions::filters::listener::{http_inspector::v3::HttpInspector, tls_inspector::v3::TlsInspector},
    r#type::v3::Int32Range,
};
pub use filter_chain::PLAINTEXT_HTTP;
pub use inspector::inspector_resource;
use parts::{listener_filter, original_destination};
use rbacd_policy::{
    MtlsMode, Protocol,
    well_known::{HBONE_PORT, INBOUND_PORT},
};

use crate::{
    Epochs, Exposure, Layout, Ports,
    layout::{Entrance, Inbound, RESERVED_PORTS},
    proto::{duration, flag, number, socket_address},
};

pub fn standalone(layout: &Layout, exposure: &Exposure, epochs: &Epochs) -> Option<Listener> {
    let inbound = layout.inbound.iter().find(|inbound| inbound.ports == Ports::One(exposure.workload_port))?;
    let listener = for_one_port(layout, inbound, exposure.socket(), epochs);
    Some(Listener { tcp_keepalive: layout.limits.listener_keepalive(), ..listener })
}

/// A sidecar's listeners for the ports that stop waiting sooner than the others, since a listener has one timeout.
/// They bind nothing: `captured` hands connections over. Every mTLS mode has one, so that a change drains no other port.
pub fn server_first(layout: &Layout, epochs: &Epochs) -> Vec<Listener> {
    let listener = |(port, inbound)| Listener {
        bind_to_port: flag(false),
        ..for_one_port(layout, inbound, (Ipv4Addr::UNSPECIFIED, port).into(), epochs)
    };
    handed_over(layout).map(listener).collect()
}

fn handed_over(layout: &Layout) -> impl Iterator<Item = (u16, &Inbound)> {
    layout.inbound.iter().filter_map(|inbound| match inbound.ports {
        Ports::One(port) if inbound.is_server_first => Some((port, inbound)),
        _ => None,
    })
}

fn for_one_port(layout: &Layout, inbound: &Inbound, socket: SocketAddr, epochs: &Epochs) -> Listener {
    let tls = match inbound.mode {
        MtlsMode::Disable => layout.switches_inspector(inbound).then(|| inspector::discovered(&inbound.ports)),
        _ => Some(tls_inspector()),
    };
    let http = (inbound.protocol == Protocol::Sniffed).then(http_inspector);
    let (host, port) = (socket.ip(), socket.port());
    Listener {
        name: format!("{host}_{port}"),
        address: socket_address(host, port),
        listener_filters: tls.into_iter().chain(http).collect(),
        filter_chains: filter_chain::chains(layout, inbound, epochs),
        ..inbound_base(layout, inbound.detection_timeout)
    }
}

/// A sidecar's listener, to which capture sends every port, that of the tunnels too.
pub fn captured(layout: &Layout, epochs: &Epochs) -> Listener {
    let own = || layout.inbound.iter().filter(|inbound| !inbound.is_server_first);
    // Until a port's own listener is up, its connections must not meet the rules for other ports.
    let closed = RESERVED_PORTS.into_iter().chain(handed_over(layout).map(|(port, _)| port)).map(closed_chain);
    let tunnels = layout.takes_tunnels().then(|| on_port(HBONE_PORT, tunnel_end::filter_chain(layout)));

    // An inspector waits for the client's first bytes, which never come where the server speaks first.
    let skipping = |filter, skips: &dyn Fn(&Inbound) -> bool| ListenerFilter {
        filter_disabled: on_ports(layout.inbound.iter().filter(|inbound| skips(inbound))),
        ..filter
    };
    let mut listener_filters = vec![
        original_destination(),
        skipping(tls_inspector(), &|inbound| inbound.is_server_first || layout.switches_inspector(inbound)),
    ];
    let switched = own().filter(|inbound| layout.switches_inspector(inbound));
    listener_filters.extend(switched.map(|inbound| switched_inspector(inbound, &layout.inbound)));
    listener_filters.push(skipping(http_inspector(), &|inbound| inbound.protocol == Protocol::Tcp));

    let chains = own().flat_map(|inbound| port_chains(layout, inbound, epochs));
    Listener {
        name: "virtualInbound".to_owned(),
        address: socket_address("0.0.0.0", INBOUND_PORT),
        listener_filters,
        filter_chains: chains.chain(closed).chain(tunnels).collect(),
        tcp_keepalive: layout.limits.listener_keepalive(),
        use_original_dst: handed_over(layout).next().and(flag(true)),
        ..inbound_base(layout, layout.mesh.protocol_detection_timeout)
    }
}

/// A waypoint's only socket.
pub fn for_tunnels(layout: &Layout, address: IpAddr) -> Listener {
    Listener {
        name: format!("{address}_{HBONE_PORT}"),
        address: socket_address(address, HBONE_PORT),
        filter_chains: vec![tunnel_end::filter_chain(layout)],
        tcp_keepalive: layout.limits.listener_keepalive(),
        ..inbound_base(layout, Duration::ZERO)
    }
}

/// The internal listener that enforces. Each destination has its own, so that a change of its ports drains no other.
pub fn entrance(layout: &Layout, entrance: &Entrance, epochs: &Epochs) -> Listener {
    let all = &entrance.inbound;
    let mut chains: Vec<FilterChain> = all.iter().flat_map(|inbound| port_chains(layout, inbound, epochs)).collect();
    if entrance.fronted.is_none() {
        chains.extend(RESERVED_PORTS.into_iter().chain([HBONE_PORT]).map(closed_chain));
    }
    let switched = all.iter().filter(|inbound| layout.switches_inspector(inbound));
    let declared = all.iter().filter(|inbound| inbound.protocol != Protocol::Sniffed);
    let mut listener_filters = vec![original_destination()];
    listener_filters.extend(switched.map(|inbound| switched_inspector(inbound, all)));
    listener_filters.push(ListenerFilter { filter_disabled: on_ports(declared), ..http_inspector() });
    Listener {
        listener_filters,
        listener_filters_timeout: duration(layout.mesh.protocol_detection_timeout),
        continue_on_listener_filters_timeout: true,
        traffic_direction: TrafficDirection::Inbound.into(),
        ..parts::internal_listener(&entrance.name(), chains)
    }
}

/// For a listener that serves many ports.
fn port_chains(layout: &Layout, inbound: &Inbound, epochs: &Epochs) -> Vec<FilterChain> {
    let chains = filter_chain::chains(layout, inbound, epochs);
    match inbound.ports.number() {
        Some(port) => chains.into_iter().map(|chain| on_port(port, chain)).collect(),
        None => chains,
    }
}

fn closed_chain(port: u16) -> FilterChain {
    on_port(port, parts::chain(&format!("closed_{port}"), Vec::new()))
}

fn on_port(port: u16, mut chain: FilterChain) -> FilterChain {
    chain.filter_chain_match.get_or_insert_with(FilterChainMatch::default).destination_port = number(port);
    chain
}

/// It runs only on the ports of `inbound`, which is one of `all`.
fn switched_inspector(inbound: &Inbound, all: &[Inbound]) -> ListenerFilter {
    let elsewhere = match on_ports([inbound].into_iter()) {
        Some(here) => Some(ListenerFilterChainMatchPredicate { rule: Some(Rule::NotMatch(Box::new(here))) }),
        None => on_ports(all.iter()),
    };
    ListenerFilter { filter_disabled: elsewhere, ..inspector::discovered(&inbound.ports) }
}

fn inbound_base(layout: &Layout, detection_timeout: Duration) -> Listener {
    Listener {
        access_log: access_log::of_listener(layout),
        traffic_direction: TrafficDirection::Inbound.into(),
        listener_filters_timeout: duration(detection_timeout),
        continue_on_listener_filters_timeout: true,
        // With port reuse a second Envoy would share the port unnoticed, and both would be SYNCED.
        enable_reuse_port: flag(false),
        ..Default::default()
    }
}

fn on_ports<'a>(served: impl Iterator<Item = &'a Inbound>) -> Option<ListenerFilterChainMatchPredicate> {
    let predicate = |rule| ListenerFilterChainMatchPredicate { rule: Some(rule) };
    let only = |port: u16| Int32Range { start: port.into(), end: i32::from(port) + 1 };
    let ports = served.filter_map(|inbound| inbound.ports.number());
    let mut rules: Vec<_> = ports.map(|port| predicate(Rule::DestinationPortRange(only(port)))).collect();
    if rules.len() > 1 { Some(predicate(Rule::OrMatch(MatchSet { rules }))) } else { rules.pop() }
}

fn tls_inspector() -> ListenerFilter {
    listener_filter("envoy.filters.listener.tls_inspector", &TlsInspector::default())
}

pub fn http_inspector() -> ListenerFilter {
    listener_filter("envoy.filters.listener.http_inspector", &HttpInspector::default())
}
